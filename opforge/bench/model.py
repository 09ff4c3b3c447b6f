"""Times a converted Llama's decoder layers beside bf16, PyTorch's FP8 and FBGEMM's."""

import random
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from opforge.api.spec import load
from opforge.bench.gemm_race import floor, require
from opforge.bench.result import Result
from opforge.bench.timing import Timing, elapsed_ms, torch_has_gpu
from opforge.errors import ArgumentError, DeviceError

MODES = ("eager", "graph")
_HEAD, _SHARING = 128, 4  # The width of a head, and the heads that share their keys.
_ROUNDS, _WARM_ROUNDS, _REPEATS = 7, 2, 8
_MOST_ERROR = 0.2  # Rounding gives about 0.08.


def measure(name: str, shape: Sequence[int], mode: str) -> Result:
    """One layer's time, of several that run in turn. In a graph, the peers are also compiled."""
    batch, length, width, inner = shape
    if width % (_HEAD * _SHARING):
        raise ArgumentError(f"a model's H is {width}; expected a multiple of {_HEAD * _SHARING}")
    if not (torch_has_gpu() and find_spec("transformers")):
        raise DeviceError("the model family needs transformers, and PyTorch for this GPU")
    from opforge.bench.model_layers import LAYERS, Layers, graphed, peers

    plain = Layers.random(width, inner, width // _HEAD, width // _HEAD // _SHARING, batch, length)
    ours = plain.converted()
    require(name, error := ours.error(plain), _MOST_ERROR)
    calls: dict[str, Callable[[], object]] = {"opforge": graphed(ours) if mode == "graph" else ours}
    refused = {}
    for peer, make in peers(compiled=mode == "graph").items():
        try:
            (layers := make(plain))()
            calls[peer] = graphed(layers) if mode == "graph" else layers
        except RuntimeError as refusal:
            refused[peer] = str(refusal).partition("\n")[0]
    timings = race(calls, LAYERS)
    own, weights = timings.pop("opforge"), width * (3 * inner + 2 * (width + width // _SHARING))
    extra = {"shape": list(shape), "error": error, "spread": own.spread}
    extra |= {"peer_spread": min(timings.values(), default=Timing(0)).spread}
    least = floor(load("std.gemm", emulate=False).op(), 2 * batch * length * weights, weights)
    times = {peer: timing.ms for peer, timing in timings.items()}
    return Result(name, own.ms, least, times, extra | ({"refused": refused} if refused else {}))


def race(calls: dict[str, Callable[[], object]], layers: int) -> dict[str, Timing]:
    """By the wall clock, in an order that varies."""
    samples: dict[str, list[float]] = {who: [] for who in calls}
    for _ in range(_WARM_ROUNDS + _ROUNDS):
        for who in random.sample(list(calls), len(calls)):
            ms = elapsed_ms(lambda _, call=calls[who]: call(), _REPEATS, 1)  # type: ignore[misc]
            samples[who].append(ms / layers)
    return {who: Timing.of(each[_WARM_ROUNDS:]) for who, each in samples.items()}

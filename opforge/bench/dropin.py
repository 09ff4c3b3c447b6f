"""An embedding workload through the drop-in module: a step's elapsed time, beside FBGEMM's."""

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from opforge.bench import embedding, fbgemm_tables
from opforge.bench.fbgemm_tables import FORMATS, OPTIMIZERS
from opforge.bench.result import Result
from opforge.bench.spot_check import spot_check
from opforge.bench.timing import Timing, Work, copy_rate, elapsed, torch_has_gpu
from opforge.bench.workloads import Array, EmbeddingCase, draw_batch
from opforge.errors import ArgumentError, DeviceError, OpforgeError

_POOLINGS = ("sum", "mean", "none")
_ROUND_MS = 40  # So long that the wait at its end does not count.
_FULLNESS = (1, 0.8, 1.1, 0.95, 1.2, 0.9, 1.05)


def runnable(cases: Mapping[str, EmbeddingCase]) -> list[tuple[str, EmbeddingCase]]:
    """Those with tables on the device."""
    chosen = [(name, case) for name, case in cases.items() if case.placement == "device"]
    if not chosen:
        raise ArgumentError("dropin times only workloads with tables on the device")
    names = {"optimizer": OPTIMIZERS, "weights": FORMATS, "output": FORMATS, "pooling": _POOLINGS}
    for (name, case), (setting, known) in product(chosen, names.items()):
        if (value := getattr(case, setting)) not in known:
            raise ArgumentError(f"{name}.{setting} is {value}; FBGEMM has {', '.join(known)}")
    if not torch_has_gpu():
        raise DeviceError("dropin needs PyTorch with a GPU")
    return chosen


def live_batches(case: EmbeddingCase) -> list[tuple[list[Array], Array]]:
    """No two have the same number of ids, as in a real job."""
    return [draw_batch(case, seed, fullness) for seed, fullness in enumerate(_FULLNESS)]


def measure(name: str, case: EmbeddingCase) -> Result:
    """`ms` is a new rate, forward and backward, by the wall clock, for the better type of ids."""
    import cupy
    import torch

    drawn = live_batches(case)
    inputs = embedding.device_batches(case, drawn)
    module = fbgemm_tables.build(case, library="opforge.compat.fbgemm")
    module.init_embedding_weights_uniform(-0.01, 0.01)
    group: Any = _AsGroup(module)
    grads = [cupy.from_dlpack(torch.randn_like(group.run(*batch))) for batch in inputs[0]]
    other = fbgemm_tables.build(case) if fbgemm_tables.can_run(case) else None
    if other is not None:
        fbgemm_tables.compare_steps(
            module, other, lambda each: fbgemm_tables.calls(each, inputs[0], grads)[1](0)
        )
    for batches in inputs:
        if wrong := [c for c in spot_check(group, batches[0], grads[0]) if not c.ok]:
            raise OpforgeError(f"{name} gives wrong results, so it is not timed: {wrong[0]}")
    floor_bytes = _floor_bytes(group, drawn[0][0], grads[0].nbytes)
    ours = _steps(module, inputs, grads)
    extra = {"spread": min(ours).spread, "int64_ms": ours[0].ms, "int32_ms": ours[1].ms}
    del module, group
    _release()
    peers = {}
    if other is not None:
        peer = _steps(other, inputs, grads)
        peers["fbgemm"], extra["peer_spread"] = min(peer).ms, min(peer).spread
        extra |= {"peer_int64_ms": peer[0].ms, "peer_int32_ms": peer[1].ms}
        del other
        _release()
    return Result(name, min(ours).ms, floor_bytes / copy_rate(), peers, extra)


def _steps(module: Any, inputs: list[list[Any]], grads: list[Any]) -> list[Timing]:
    times = []
    for batches in inputs:
        step = partial(_scheduled, module, fbgemm_tables.calls(module, batches, grads)[1])
        for repeat in range(len(batches)):
            step(repeat)
        turns = min(max(round(_ROUND_MS / elapsed(step, len(batches), 1).ms / len(batches)), 1), 20)
        times.append(elapsed(step, turns * len(batches), 7))
    return times


def _scheduled(module: Any, step: Work, repeat: int) -> None:
    module.set_learning_rate(0.01 / (1 + repeat % 8))
    step(repeat)


def _floor_bytes(group: Any, ids: list[Any], output_bytes: int) -> int:
    """The backward's, with the ids and each touched row read once more, and the output written."""
    tables = zip(ids, group.weights, strict=True)
    rows = sum(np.count_nonzero(np.bincount(some)) * (w.nbytes // len(w)) for some, w in tables)
    forward = int(rows) + 8 * sum(map(len, ids)) + output_bytes
    return forward + embedding.backward_bytes(group, ids, output_bytes)


def _release() -> None:
    embedding.release()
    fbgemm_tables.release()


class _AsGroup:
    """The module with as much of a table group's face as `spot_check` uses, on CuPy arrays."""

    def __init__(self, module: Any) -> None:
        import cupy

        self._module = module
        self.weights = tuple(map(cupy.from_dlpack, module.split_embedding_weights()))
        self.state = {
            name: tuple(map(cupy.from_dlpack, module._views(name)))
            for name in module._state_names()
        }
        self.parameters = module._numbers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module._tables.current, name)

    @property
    def step(self) -> int:
        return int(self._module.iter)

    def run(self, *batch: Any) -> Any:
        import torch

        self._output = self._module(*(a if a is None else torch.from_dlpack(a) for a in batch))
        return self._output.detach()

    def forward(self, *batch: Any) -> Any:
        import cupy

        return cupy.from_dlpack(self.run(*batch))

    def backward(self, grad: Any) -> None:
        import torch

        self._output.backward(torch.from_dlpack(grad))

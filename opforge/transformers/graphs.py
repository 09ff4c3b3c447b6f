"""Decoding in a CUDA graph, with no `torch.compile`."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, StaticLayer, StaticSlidingWindowLayer

from opforge.errors import ArgumentError

_CACHES = ("past_key_values", "cache")


class Steps:
    """A model's `forward`, for keyword arguments with a static cache among them.

    Of calls in a row with the same cache and shapes, the first runs as it is and the second is
    recorded. All but the first replay that.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._form: Any = None
        self._memory: list[Tensor] = []  # The cache's, at which the graph points.
        self._recorded: tuple[Any, list[Tensor], Any] | None = None

    @torch.no_grad()
    def __call__(self, **inputs: Any) -> Any:
        cache = {key: inputs.pop(key) for key in _CACHES if inputs.get(key) is not None}
        layers = _static_layers(*cache.values())
        leaves, tree = tree_flatten(inputs)
        form = tree, [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        if form != self._form or list(map(id, _memory(layers))) != list(map(id, self._memory)):
            result = self._model(**inputs, **cache)
            self._form, self._memory, self._recorded = form, _memory(layers), None
            return result
        if self._recorded is None:
            held = tree_map_only(Tensor, Tensor.clone, leaves)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(self._model.device), torch.cuda.graph(graph):
                result = self._model(**tree_unflatten(held, tree), **cache)
            self._recorded = graph, held, result
        graph, held, result = self._recorded
        for old, new in zip(held, leaves, strict=True):
            if isinstance(old, Tensor):
                old.copy_(new)
        graph.replay()
        copies = {k: v if k in _CACHES else _cloned(v) for k, v in result.items()}
        return type(result)(**copies)


def capture(model: PreTrainedModel) -> Steps:
    """A function like the model, for a decoding loop with a `StaticCache`, that replays a graph."""
    _check_devices(model)
    return Steps(model)


def generate(model: PreTrainedModel, /, *inputs: Any, **options: Any) -> Any:
    """`model.generate`, with a static cache, and with each decoding step replayed from a graph."""
    steps, config = capture(model), options.get("generation_config") or model.generation_config
    for key in ("num_beams", "assistant_model", "prompt_lookup_num_tokens"):
        if options.get(key, getattr(config, key, None)) not in (None, 1):
            raise ArgumentError(f"a graph cannot decode with {key}; call model.generate for that")
    if options.get("use_cache", config.use_cache) is False:
        raise ArgumentError("a graph needs a cache; pass use_cache=True")

    def prepare_cache(*args: Any, **kwargs: Any) -> Cache:
        """A sliding window's layer counts in Python. A whole one does not, and the mask slides."""
        cache = type(model)._prepare_static_cache(view, *args, **kwargs)
        length = vars(view)["_previous_max_cache_length"]
        for at, layer in enumerate(getattr(cache, "layers", ())):
            if type(layer) is StaticSlidingWindowLayer:
                cache.layers[at] = StaticLayer(length)
        _static_layers(cache)
        return cache

    view = copy.copy(model)
    vars(view).update(
        _prepare_static_cache=prepare_cache,
        _valid_auto_compile_criteria=lambda *_, **__: True,
        get_compiled_call=lambda _: steps,
    )
    if all(options.get(key) is None for key in _CACHES):
        options["cache_implementation"] = "static"
    try:
        return view.generate(*inputs, **options)
    finally:
        vars(view).clear()  # It is in a cycle, which would keep the graph's memory.


def _check_devices(model: PreTrainedModel) -> None:
    devices = {str(tensor.device) for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) > 1 or model.device.type != "cuda":
        raise ArgumentError(
            f"a CUDA graph needs the model on one GPU, and it is on {', '.join(sorted(devices))}"
        )


def _static_layers(cache: Any = None) -> list[StaticLayer]:
    layers = getattr(cache, "layers", None) or [cache]
    if getattr(cache, "offloading", False):
        raise ArgumentError("a graph cannot use a cache that is offloaded")
    for layer in layers:
        if type(layer) is not StaticLayer:
            raise ArgumentError(
                "a graph needs a StaticCache whose layers are all StaticLayer, and got "
                f"{'no cache' if layer is None else f'a {type(layer).__name__}'}"
            )
    return layers


def _memory(layers: list[StaticLayer]) -> list[Tensor]:
    return [t for layer in layers for t in (layer.keys, layer.values, layer.cumulative_length)]


def _cloned(value: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, value)

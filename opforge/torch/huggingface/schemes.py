"""What a checkpoint's `quantization_config` says of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from opforge.errors import ArgumentError
from opforge.torch.products import BLOCK, checked_bound

Settings = Mapping[str, Any]
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


@dataclass(frozen=True)
class Scheme:
    """`weights` is what one scale covers: a `channel`, the `tensor` or a `block`.

    With `static`, each layer also has a scale for its input.
    """

    settings: Settings
    weights: str
    static: bool
    bound: float | None = None
    scale_name: str = "weight_scale"
    input_name: str = "input_scale"
    scale_dtype: torch.dtype = torch.float32

    @property
    def method(self) -> str:
        return str(self.settings["quant_method"])

    @property
    def single_shape(self) -> tuple[int, ...]:
        """Of a scale that is one number."""
        return () if self.method == "fp8" else (1,)

    def ignoring(self, names: list[str]) -> dict[str, Any]:
        """The settings of a checkpoint that has all linear layers in FP8 but these."""
        if self.method != "compressed-tensors":
            return {**self.settings, "modules_to_not_convert": names}
        group = {**next(iter(self.settings["config_groups"].values())), "targets": ["Linear"]}
        return {**self.settings, "config_groups": {"group_0": group}, "ignore": names}


def scheme_of(settings: Settings) -> Scheme:
    """It refuses all but those of FP8 weights and FP8 activations."""
    method = settings.get("quant_method")
    if method not in _READERS:
        _refuse("quant_method", method, ", ".join(_READERS))
    return _READERS[method](settings)


def _refuse(key: str, value: object, known: str) -> NoReturn:
    raise ArgumentError(
        f"this checkpoint's quantization_config has {key} = {value!r}, which opforge does not run; "
        f"it takes {known}"
    )


def _choice(settings: Settings, key: str, *allowed: object, within: str = "") -> Any:
    """The first that is `allowed` is the default."""
    value = settings.get(key, allowed[0])
    value = list(value) if isinstance(value, tuple) else value
    if value not in allowed:
        _refuse(within + key, value, " or ".join(map(repr, allowed)))
    return value


def _fp8(settings: Settings) -> Scheme:
    _choice(settings, "fmt", "e4m3", None)
    static = _choice(settings, "activation_scheme", "dynamic", "static") == "static"
    blocks = _choice(settings, "weight_block_size", [BLOCK, BLOCK], None)
    names = "weight_scale_inv", "activation_scale"
    return Scheme(settings, "block" if blocks else "tensor", static, None, *names)


def _fbgemm(settings: Settings) -> Scheme:
    bound = checked_bound(settings.get("activation_scale_ub", 1200.0))
    return Scheme(settings, "channel", False, bound)


def _compressed(settings: Settings) -> Scheme:
    for key in ("kv_cache_scheme", "transform_config"):
        _choice(settings, key, None, {})
    _choice(settings.get("sparsity_config") or {}, "format", "dense", within="sparsity_config.")
    groups = settings.get("config_groups") or {}
    kinds = {_group(f"config_groups.{name}.", group) for name, group in groups.items()}
    _choice(settings, "format", "float-quantized", "naive-quantized")
    if len(kinds) != 1:
        _refuse("config_groups", groups, "groups that all have one scheme")
    return Scheme(settings, *kinds.pop())


def _group(name: str, group: Any) -> tuple[str, bool]:
    if not isinstance(group, Mapping):
        _refuse(name[:-1], group, "the settings of weights and of input_activations")
    for side in ("weights", "input_activations"):
        if not isinstance(group.get(side), Mapping):
            _refuse(name + side, group.get(side), "only FP8 weights with FP8 activations")
        for key, value in _FP8.items():
            _choice({"type": "int", **group[side]}, key, value, within=f"{name}{side}.")
    _choice(group, "output_activations", None, within=name)
    weights, inputs = group["weights"], group["input_activations"]
    within = f"{name}weights."
    strategy = _choice(weights, "strategy", "tensor", "channel", "block", within=within)
    if strategy == "block":
        _choice(weights, "block_structure", [BLOCK, BLOCK], "128x128", within=within)
    within = f"{name}input_activations."
    static = not _choice(inputs, "dynamic", False, True, within=within)
    regions = ("tensor",) if static else ("token", "tensor", "group")
    if _choice(inputs, "strategy", *regions, within=within) == "group":
        _choice(inputs, "group_size", BLOCK, within=within)
    return strategy, static


_READERS = {"compressed-tensors": _compressed, "fp8": _fp8, "fbgemm_fp8": _fbgemm}
_GROUP = {
    "weights": _FP8 | {"strategy": "channel", "dynamic": False},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
BY_ROWS = scheme_of(  # What `convert` makes.
    {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": _GROUP},
    }
)

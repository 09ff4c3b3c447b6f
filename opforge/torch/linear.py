"""A linear layer in FP8, for inference."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from opforge.errors import ArgumentError
from opforge.torch.fp8_buffers import REMEDY, Buffers
from opforge.torch.inference_op import inference_op
from opforge.torch.tensor_call import FLOATS, TensorCall, call_of, format_of, rows_of, shaped

_AS_BITS = {"weight": torch.uint8, "weight_scale": torch.int32}


@cache
def _quantizer(name: str, dtype: torch.dtype) -> TensorCall:
    return call_of("std.quantize_row", x_format=format_of(name, dtype, FLOATS))


@cache
def _gemm(accumulation: str, dtype: torch.dtype, biased: bool) -> TensorCall:
    y_format, labels = format_of("the output", dtype, FLOATS), "a=input w=weight sw=weight_scale"
    return call_of(
        "std.gemm", None, labels, accumulation=accumulation, y_format=y_format, biased=biased
    )


@inference_op(
    "fp8_linear(Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias, ScalarType dtype, "
    "str accumulation) -> Tensor"
)
def _fp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulation: str,
) -> Tensor:
    if input.shape[-1:] != weight.shape[-1:]:
        raise ArgumentError(
            f"input has shape {tuple(input.shape)}; expected (..., {weight.shape[-1]})"
        )
    a, sa = _quantizer("input", input.dtype)(rows_of("input", input))
    gemm = _gemm(accumulation, dtype, bias is not None)
    (y,) = gemm(a, weight, sa, weight_scale, *([] if bias is None else [bias.to(dtype)]))
    return shaped(y, *input.shape[:-1], weight.shape[0])


def _refuse_extras(linear: nn.Linear) -> None:
    """Only `x W^T + b` is copied, so the layer must compute no more."""
    forward = getattr(linear.forward, "__func__", None), getattr(linear.forward, "__self__", None)
    if forward != (nn.Linear.forward, linear) or type(linear).__call__ is not nn.Linear.__call__:
        raise ArgumentError(
            f"this {type(linear).__name__} has a forward of its own, which an FP8Linear would "
            "drop. Merge what it adds into a plain nn.Linear, or convert only the product inside it"
        )
    if linear._forward_pre_hooks or linear._forward_hooks:
        raise ArgumentError(
            f"this {type(linear).__name__} has forward hooks, which an FP8Linear would drop. "
            "Remove them first, and register on the FP8Linear those that it needs"
        )


def _in_eval(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias. In training, reading a parametrized one may draw or change it."""
    modes = {module: module.training for module in linear.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            weight, bias = linear.weight, linear.bias
        return weight.detach(), None if bias is None else bias.detach().clone()
    finally:
        for module, training in modes.items():
            module.training = training


def _moved(tensor: Tensor, bits: torch.dtype, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`half()` and `to(dtype)` leave integers alone. Of `type(dtype)`, only the device is taken."""
    result = fn(tensor.view(bits))
    return result.view(tensor.dtype) if result.dtype == bits else tensor.to(result.device)


class FP8Linear(nn.Module):
    """A copy of `linear` with e4m3 weights and a scale for each output feature.

    A call quantizes each row of its input likewise, and gives the input's dtype, or autocast's.
    `accumulation` is `"precise"` or `"fast"`.
    """

    _version = 1  # Of the state_dict.
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Linear, *, accumulation: str = "precise") -> None:
        super().__init__()
        if not isinstance(linear, nn.Linear):
            raise ArgumentError(f"linear is a {type(linear).__name__}; expected an nn.Linear")
        if accumulation not in ("precise", "fast"):
            raise ArgumentError(f"accumulation is {accumulation!r}; expected 'precise' or 'fast'")
        _refuse_extras(linear)
        plain, bias = _in_eval(linear)
        self.out_features, self.in_features = plain.shape
        self.accumulation, self._buffers = accumulation, Buffers()
        weight, scale = _quantizer("linear.weight", plain.dtype)(plain)
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        kind = "cuda" if input.is_cuda else input.device.type  # That is slow to read.
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else input.dtype
        return _fp8_linear(
            input, self.weight, self.weight_scale, self.bias, dtype, self.accumulation
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, accumulation={self.accumulation}"
        )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """An assignment casts nothing on the way, so its FP8 values are taken as they are."""
        if name == "weight" and getattr(tensor, "itemsize", None) == 1:
            self._buffers.update(weight=None)
        super().register_buffer(name, tensor, persistent)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": Buffers(state["_buffers"])})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the weights and their scales, but never casts them."""
        kept = {name: self._buffers[name] for name in _AS_BITS}
        self._buffers.update(dict.fromkeys(kept))
        try:
            super()._apply(fn, recurse)
            kept = {name: _moved(kept[name], bits, fn) for name, bits in _AS_BITS.items()}
        finally:
            self._buffers.update(kept)
        return self

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *reports: Any
    ) -> None:
        """Torch would cast the weights of an `nn.Linear` to FP8, with no regard to the scales."""
        errors, weight = reports[-1], state.get(f"{prefix}weight", self.weight)
        if (version := metadata.get("version", 1)) > self._version:
            errors.append(f"{prefix}weight is of version {version}; upgrade opforge to load it")
        elif weight.dtype != self.weight.dtype:
            errors.append(
                f"{prefix}weight has dtype {weight.dtype}; expected {self.weight.dtype}. {REMEDY}"
            )
        else:
            super()._load_from_state_dict(state, prefix, metadata, *reports)

"""A linear layer in FP8, for inference."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from opforge.errors import ArgumentError
from opforge.torch.inference_op import inference_op
from opforge.torch.tensor_call import FLOATS, call_of, format_of, rows_of, shaped

_AS_BITS = {"weight": torch.uint8, "weight_scale": torch.int32}


def _quantize(name: str, matrix: Tensor) -> list[Tensor]:
    x_format = format_of(name, matrix.dtype, FLOATS)
    return call_of("std.quantize_row", x_format=x_format)(matrix)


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
    a, sa = _quantize("input", rows_of("input", input))
    gemm = call_of(
        "std.gemm",
        labels="a=input w=weight sw=weight_scale",
        accumulation=accumulation,
        y_format=format_of("the output", dtype, FLOATS),
        biased=bias is not None,
    )
    (y,) = gemm(a, weight, sa, weight_scale, *([] if bias is None else [bias.to(dtype)]))
    return shaped(y, *input.shape[:-1], weight.shape[0])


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
        self.out_features, self.in_features = linear.weight.shape
        self.accumulation = accumulation
        weight, scale = _quantize("linear.weight", linear.weight.detach())
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", None if linear.bias is None else linear.bias.detach().clone())

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()` and `to(dtype)` cast all that is floating, so these two pass as integers."""
        dtypes = {name: self._buffers[name].dtype for name in _AS_BITS}
        for name, bits in _AS_BITS.items():
            self._buffers[name] = self._buffers[name].view(bits)
        try:
            super()._apply(fn, recurse)
        finally:
            for name, dtype in dtypes.items():
                self._buffers[name] = self._buffers[name].view(dtype)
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
                f"{prefix}weight has dtype {weight.dtype}; expected {self.weight.dtype}. Load "
                "unquantized weights into the nn.Linear, before making the FP8Linear"
            )
        else:
            super()._load_from_state_dict(state, prefix, metadata, *reports)

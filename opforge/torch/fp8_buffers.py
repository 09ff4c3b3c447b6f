"""Keeps unquantized weights out of an `FP8Linear`, whichever loader brings them."""

from typing import Any

import torch
from torch import Tensor

from opforge.errors import ArgumentError

REMEDY = "Load unquantized weights into the nn.Linear, before making the FP8Linear"
_MAGNITUDE, _HIGH, _NAN = 0x7F, 0x70, 0x7F  # Of e4m3's codes. _HIGH is a quarter of the range.


class Buffers(dict[str, Any]):
    """A layer's `_buffers`. `update` is not checked.

    accelerate casts a checkpoint's tensor to the dtype of its buffer, and writes it here. Only the
    values then tell that weights were never scaled: none is near the top of FP8's range.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if (held := self.get(name)) is not None and value is not None and value is not held:
            if name in ("weight", "weight_scale") and value.itemsize != held.itemsize:
                raise ArgumentError(
                    f"an FP8Linear's {name} cannot be {value.dtype}; expected {held.dtype}. Load "
                    f"its state with no dtype. {REMEDY}"
                )
            if name == "weight" and _real(value) and _real(held) and _unscaled(value, held):
                raise ArgumentError(
                    f"an FP8Linear was given weights that were cast to FP8 with no scale. {REMEDY}"
                )
        super().__setitem__(name, value)


def _real(tensor: Tensor) -> bool:
    """Tracers and function transforms put stand-ins in a module's buffers."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _unscaled(weight: Tensor, held: Tensor) -> bool:
    if weight.is_meta:
        return False
    bits = weight.view(torch.uint8)
    codes = bits & _MAGNITUDE
    if ((codes >= _HIGH) & (codes != _NAN)).any():
        return False
    if held.is_meta:
        return bool(codes.any())
    return not torch.equal(bits, held.view(torch.uint8).to(bits.device))  # Else they only move.

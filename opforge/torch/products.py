"""The kernels of FP8 layers, as functions on matrices: the inside of their custom ops."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.api.spec import load
from opforge.api.tensor_op import TensorOp
from opforge.dsl.shapes import measure
from opforge.errors import ArgumentError
from opforge.runtime.arguments import real_number
from opforge.torch.tensor_call import FLOATS, TensorCall, format_of

BLOCK = 128
NO_BOUND = torch.finfo(torch.float32).max
_A_SCALES = ("tensor", "row", "block")  # By their number of dimensions.
_LABELS = {"a": "input", "w": "weight", "sw": "weight_scale", "sw_block": "weight_scale"}


class Use(NamedTuple):
    """One call of an op."""

    op: TensorOp
    sizes: tuple[int, ...]


_USES: ContextVar[list[Use] | None] = ContextVar("uses", default=None)


@contextmanager
def noting_uses() -> Iterator[list[Use]]:
    """Lists the calls that layers make on fake tensors."""
    token = _USES.set(uses := list[Use]())
    try:
        yield uses
    finally:
        _USES.reset(token)


class Kernel(TensorCall):
    def _prepared(
        self, tensors: Sequence[Tensor], params: Mapping[str, float], out: Tensor | None
    ) -> list[Tensor]:
        if (uses := _USES.get()) is not None:
            sizes, _ = measure(self._op._described)(*(tensor.shape for tensor in tensors))
            uses.append(Use(self._op, sizes))
        return super()._prepared(tensors, params, out)


@cache
def kernel(spec: str, **variant: object) -> Kernel:
    return Kernel(load(spec).op(**variant), _LABELS)


@cache
def quantizer(spec: str, name: str, dtype: torch.dtype, **variant: object) -> Kernel:
    """For a matrix that the caller knows as `name`."""
    return kernel(spec, x_format=format_of(name, dtype, FLOATS), **variant)


def check_accumulation(accumulation: str) -> None:
    if accumulation not in ("precise", "fast"):
        raise ArgumentError(f"accumulation is {accumulation!r}; expected 'precise' or 'fast'")


def checked_bound(bound: float | None) -> float | None:
    if bound is not None and not real_number("input_bound", bound) > 0:
        raise ArgumentError(f"input_bound is {bound}; expected a positive number")
    return None if bound is None else min(float(bound), NO_BOUND)


def quantize(
    x: Tensor, blocks: bool, given: Tensor | None, bound: float | None
) -> Sequence[Tensor]:
    """FP8 values and their scales: those that are `given`, or else of each row or 1 x 128 block."""
    x = x.contiguous()  # A view has kernels of its own, which `build_kernels` cannot foresee.
    if given is not None:
        static = quantizer("std.quantize_static", "input", x.dtype, scales=_A_SCALES[given.dim()])
        return static(x, given)
    spec = "std.quantize_1x128" if blocks else "std.quantize_row"
    return quantizer(spec, "input", x.dtype)(x, params={"bound": bound or NO_BOUND})


@cache
def _gemm(
    a_dims: int,
    w_dims: int,
    dtype: torch.dtype,
    biased: bool,
    residual: bool,
    accumulation: str,
    batch_invariant: bool,
) -> Kernel:
    shared = {"y_format": format_of("the output", dtype, FLOATS), "biased": biased}
    shared |= {"batch_invariant": batch_invariant}
    if (a_dims, w_dims, residual) == (1, 1, False):  # Tuning files have entries for this one.
        return kernel("std.gemm", accumulation=accumulation, **shared)
    return kernel(
        "std.linear",
        accumulation="precise" if 2 in (a_dims, w_dims) else accumulation,
        a_scales=_A_SCALES[a_dims],
        w_scales="block" if w_dims == 2 else "row",
        residual=residual,
        **shared,
    )


def multiply(
    a: Tensor,
    sa: Tensor,
    w: Tensor,
    sw: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulation: str,
    batch_invariant: bool,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """What a scale covers follows from its number of dimensions."""
    biased, added = bias is not None, [] if residual is None else [residual]
    gemm = _gemm(sa.dim(), sw.dim(), dtype, biased, bool(added), accumulation, batch_invariant)
    if bias is not None:
        added.insert(0, bias.to(dtype))
    return gemm(a, w, sa, sw, *added, out=out)[0]

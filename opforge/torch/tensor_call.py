"""Runs a GEMM or a quantizer on torch tensors, real or fake: the inside of a custom op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from opforge.api.parameters import check_ranges
from opforge.api.spec import load
from opforge.api.tensor_op import TensorOp
from opforge.dsl import ir
from opforge.dsl.dtypes import DTYPES, DType
from opforge.dsl.shapes import Measure, measure
from opforge.errors import ArgumentError, DeviceError
from opforge.runtime.arguments import no_memory, refuse_other_fp8, refuse_overlap
from opforge.runtime.torch_device import TORCH_DTYPES, torch_device

_OURS = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
FLOATS = ("bf16", "f16", "f32")
FP8 = ("e4m3", "e5m2")
_unsafe_view = torch.ops.aten._unsafe_view.default
_kind, _shape = attrgetter("dtype", "device"), attrgetter("shape")
_contiguous, _address = torch.Tensor.contiguous, torch.Tensor.data_ptr


def format_of(name: str, dtype: torch.dtype, formats: Sequence[str]) -> str:
    """The one of `formats` that a spec would call this dtype."""
    found = _OURS[dtype].name.removesuffix("fnuz") if dtype in _OURS else ""
    if found not in formats:
        expected = " or ".join(str(TORCH_DTYPES[DTYPES[known]]) for known in formats)
        raise ArgumentError(f"{name} has dtype {dtype}; expected {expected}")
    return found


def has_values(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, FakeTensor) or tensor.is_meta)


class _Placed(NamedTuple):
    """What calls on one device need. Fake and meta tensors have no `op`."""

    op: TensorOp[Any] | None
    signature: ir.TensorOp
    measure: Measure
    kinds: list[tuple[torch.dtype, torch.device]]
    outputs: list[partial[torch.Tensor]]
    gpu: int | None


class TensorCall:
    """`labels` are the caller's names for the inputs, where those differ from the spec's."""

    def __init__(self, op: TensorOp[Any], labels: Mapping[str, str] | None = None) -> None:
        self._op, self._labels = op, labels or {}
        self._defaults = dict(op.parameters)
        self._placed = cache(self._place)

    def __call__(
        self,
        *tensors: torch.Tensor,
        params: Mapping[str, float] | None = None,
        out: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """`out` takes the place of the only output. `params` has all of them, in order."""
        where, fake = tensors[0].device, type(tensors[0]) is FakeTensor
        op, signature, measure, kinds, outputs, gpu = self._placed(where, fake)
        if [*map(_kind, tensors)] != kinds:
            self._check(signature, tensors)
        sizes, shapes = measure(*map(_shape, tensors))
        if out is None:
            results = [*map(_allocated, outputs, shapes)]
        else:
            results = [_fit(out, shapes[0], outputs[0].keywords["dtype"], where)]
        if op is None:
            return results
        if params and signature.constraints:
            check_ranges(op._ir, params)
        arrays = [*map(_contiguous, tensors)]
        if out is not None:
            others = [("an input", array.data_ptr(), array.nbytes) for array in arrays]
            refuse_overlap("output", out.data_ptr(), out.nbytes, others)
            torch.autograd.graph.increment_version(out)
        addresses = [*map(_address, arrays + results)]
        if 0 in addresses and any(t.numel() and not t.data_ptr() for t in arrays + results):
            raise no_memory("a tensor")
        if gpu is None:
            op._refuse_values(arrays, sizes, self._labels)
        stream = 0 if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)
        values = (params or self._defaults).values()
        op._run(stream, sizes, *addresses, *values)
        return results

    def _place(self, where: torch.device, fake: bool) -> _Placed:
        """FP8 formats depend on the device, but none is needed to learn them."""
        emulate = self._op._emulate if where.type == "meta" else where.type == "cpu"
        if self._op._emulate not in (None, emulate):
            raise DeviceError(
                f"{self._op.name} was loaded with emulate={self._op._emulate}, and cannot take "
                f"tensors on {where}; leave emulate out, and the tensors decide"
            )
        real = not fake and where.type != "meta"
        op = self._op._placed(torch_device(where, self._op._target)) if real else None
        signature = op._ir if op else replace(self._op, _emulate=emulate)._expected
        kinds = [(TORCH_DTYPES[tensor.dtype], where) for tensor in signature.inputs]
        outputs = [
            partial(torch.empty, dtype=TORCH_DTYPES[tensor.dtype], device=where)
            for tensor in signature.outputs
        ]
        checked = measure(signature, self._labels, limit=real)
        return _Placed(op, signature, checked, kinds, outputs, op._device.gpu if op else None)

    def _check(self, op: ir.TensorOp, tensors: Sequence[torch.Tensor]) -> None:
        names, where = [self._labels.get(t.name, t.name) for t in op.inputs], tensors[0].device
        for name, wanted, given in zip(names, op.inputs, tensors, strict=True):
            if given.device != where:
                raise ArgumentError(
                    f"{name} is on device {given.device}, but {names[0]} is on {where}"
                )
            _check_dtype(name, given.dtype, wanted.dtype)


def _allocated(empty: Callable[..., torch.Tensor], shape: tuple[int, ...]) -> torch.Tensor:
    return empty(*shape) if shape else empty(())  # PyTorch parses a tuple more slowly.


@cache
def call_of(spec: str, name: str | None = None, labels: str = "", **variant: object) -> TensorCall:
    """For an op of a file that ships with opforge. `labels` is like `"a=XQ w=WQ"`."""
    op = load(spec).op(name, **variant)
    return TensorCall(op, dict(pair.split("=") for pair in labels.split()))


def rows_of(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix, with all dimensions but the last as its rows."""
    if not (dims := tensor.dim()):
        raise ArgumentError(f"{name} has shape (); expected one dimension or more")
    return tensor[None] if dims == 1 else tensor if dims == 2 else tensor.flatten(0, -2)


def shaped(result: torch.Tensor, *shape: int) -> torch.Tensor:
    """A new result in another shape, which autograd does not take for a view."""
    return result if result.dim() == len(shape) else _unsafe_view(result, shape)


def _check_dtype(name: str, given: torch.dtype, wanted: DType) -> None:
    if given != TORCH_DTYPES[wanted] and not (wanted.is_fp8 and given == torch.uint8):
        if given in _OURS:
            refuse_other_fp8(name, _OURS[given].numpy, [wanted])
        raise ArgumentError(f"{name} has dtype {given}; expected {TORCH_DTYPES[wanted]}")


def _fit(
    out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if (out.shape, out.dtype, out.device) != (shape, dtype, device):
        raise ArgumentError(
            f"output is {out.dtype} {tuple(out.shape)} on {out.device}; expected {dtype} {shape} "
            f"on {device}"
        )
    if not out.is_contiguous():
        raise ArgumentError("output has the strides of a view; pass a contiguous tensor")
    return out

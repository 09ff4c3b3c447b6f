"""Runs a GEMM or a quantizer on torch tensors, real or fake: the inside of a custom op."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from opforge.api.spec import load
from opforge.api.tensor_op import TensorOp, checking_order, refuse_too_large
from opforge.dsl import ir
from opforge.dsl.dtypes import DTYPES, DType
from opforge.errors import ArgumentError, DeviceError
from opforge.runtime.arguments import refuse_other_fp8
from opforge.runtime.torch_device import TORCH_DTYPES, torch_device

_OURS = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
FLOATS = ("bf16", "f16", "f32")
FP8 = ("e4m3", "e5m2")
_unsafe_view = torch.ops.aten._unsafe_view.default

Kind = tuple[Sequence[int], torch.dtype, torch.device]  # What the checks see of a tensor.


class _Checked(NamedTuple):
    sizes: dict[str, int]
    outputs: list[tuple[tuple[int, ...], torch.dtype]]


def format_of(name: str, dtype: torch.dtype, formats: Sequence[str]) -> str:
    """The one of `formats` that a spec would call this dtype."""
    found = _OURS[dtype].name.removesuffix("fnuz") if dtype in _OURS else ""
    if found not in formats:
        expected = " or ".join(str(TORCH_DTYPES[DTYPES[known]]) for known in formats)
        raise ArgumentError(f"{name} has dtype {dtype}; expected {expected}")
    return found


def has_values(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, FakeTensor) or tensor.is_meta)


class TensorCall:
    """`labels` are the caller's names for the inputs, where those differ from the spec's."""

    def __init__(self, op: TensorOp[Any], labels: Mapping[str, str] | None = None) -> None:
        self._op, self._labels = op, labels or {}
        self._defaults = {name: v for name, v in op.parameters.items() if v is not None}
        self._ready = lru_cache(maxsize=4096)(self._prepare)
        self._placed = cache(lambda where: op._placed(torch_device(where, op._target)))

    def __call__(
        self,
        *tensors: torch.Tensor,
        params: Mapping[str, float] | None = None,
        out: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """`out` takes the place of the only output."""
        first, kinds = tensors[0], tuple([(t.shape, t.dtype, t.device) for t in tensors])
        if not has_values(first):
            op, checked = None, self._check(kinds)
        else:
            op, checked = self._ready(kinds)
        if out is None:
            results = [first.new_empty(shape, dtype=dtype) for shape, dtype in checked.outputs]
        else:
            results = [_fit(out, *checked.outputs[0], first.device)]
        if op is not None:
            values = {**self._defaults, **(params or {})}
            if op._ir.constraints:
                op._check_ranges(**values)
            arrays = [tensor.contiguous() for tensor in tensors]
            if first.is_cpu:
                op._refuse_values(arrays, checked.sizes, self._labels)
            if out is not None:
                _refuse_overlap(out, arrays)
                torch.autograd.graph.increment_version(out)
            values.update(zip(op._names, [a.data_ptr() for a in arrays + results], strict=True))
            with op._device.on() as stream:
                op._run(checked.sizes, values, stream)
        return results

    def _prepare(self, kinds: tuple[Kind, ...]) -> tuple[TensorOp[Any], _Checked]:
        checked = self._check(kinds)
        op = self._placed(kinds[0][2])
        refuse_too_large(op._ir, checked.sizes)
        return op, checked

    def _signature(self, where: torch.device) -> ir.TensorOp:
        """Its FP8 formats depend on the device, but none is needed to learn them."""
        emulate = self._op._emulate if where.type == "meta" else where.type == "cpu"
        if self._op._emulate not in (None, emulate):
            raise DeviceError(
                f"{self._op.name} was loaded with emulate={self._op._emulate}, and cannot take "
                f"tensors on {where}; leave emulate out, and the tensors decide"
            )
        signature: ir.TensorOp = replace(self._op, _emulate=emulate)._expected
        return signature

    def _check(self, kinds: Sequence[Kind]) -> _Checked:
        """Sizes may be symbolic."""
        where = kinds[0][2]
        op, sizes = self._signature(where), dict[str, int]()
        for position, tensor in checking_order(op):
            name, (shape, dtype, device) = self._label(tensor), kinds[position]
            if device != where:
                first = self._label(op.inputs[0])
                raise ArgumentError(f"{name} is on device {device}, but {first} is on {where}")
            _check_dtype(name, dtype, tensor.dtype)
            if not tensor.axes and tuple(shape) == (1,):
                continue
            wanted = [_blocks(sizes[i.name], i) if i.name in sizes else None for i in tensor.axes]
            if len(shape) != len(wanted) or any(
                want is not None and want != size for want, size in zip(wanted, shape, strict=True)
            ):
                expected = str(tuple(wanted)).replace("None", "any")
                raise ArgumentError(f"{name} has shape {tuple(shape)}; expected {expected}")
            for index, size in zip(tensor.axes, shape, strict=True):
                if index.block == 1:
                    sizes.setdefault(index.name, size)
        outputs = [
            (tuple(_blocks(sizes[index.name], index) for index in t.axes), TORCH_DTYPES[t.dtype])
            for t in op.outputs
        ]
        return _Checked(sizes, outputs)

    def _label(self, tensor: ir.Tensor) -> str:
        return self._labels.get(tensor.name, tensor.name)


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


def _blocks(size: int, index: ir.Index) -> int:
    return (size + index.block - 1) // index.block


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


def _refuse_overlap(out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
    start = out.data_ptr()
    for other in inputs:
        if max(start, other.data_ptr()) < min(start + out.nbytes, other.data_ptr() + other.nbytes):
            raise ArgumentError("output shares memory with an input; pass a separate tensor")

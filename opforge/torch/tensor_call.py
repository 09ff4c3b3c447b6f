"""Runs a GEMM or a quantizer on torch tensors, real or fake: the inside of a custom op."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from opforge.api.spec import load
from opforge.api.tensor_op import TensorOp
from opforge.dsl import ir
from opforge.dsl.dtypes import DTYPES, DType
from opforge.dsl.shapes import Measure, measure
from opforge.errors import ArgumentError, DeviceError
from opforge.runtime.arguments import no_memory, refuse_other_fp8
from opforge.runtime.torch_device import TORCH_DTYPES, torch_device
from opforge.runtime.torch_tensors import plain
from opforge.torch.runner import Run, fitting, runner

_OURS = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
FLOATS = ("bf16", "f16", "f32")
FP8 = ("e4m3", "e5m2")
_unsafe_view = torch.ops.aten._unsafe_view.default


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
    """What calls on one device need. Fake and meta tensors have nothing to `run`."""

    signature: ir.TensorOp
    measure: Measure
    run: Run | None


class TensorCall:
    """`labels` are the caller's names for the inputs, where those differ from the spec's."""

    def __init__(self, op: TensorOp, labels: Mapping[str, str] | None = None) -> None:
        self._op, self._labels = op, labels or {}
        self._defaults: Any = dict(op.parameters)
        self._placed = cache(self._place)
        self._latest: Run = lambda *_: None

    def __call__(
        self,
        *tensors: torch.Tensor,
        params: Mapping[str, float] | None = None,
        out: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """`out` takes the place of the only output. `params` has all of them, in order."""
        given = params or self._defaults
        return self._latest(tensors, given, out) or self._prepared(tensors, given, out)

    def _prepared(
        self, tensors: Sequence[torch.Tensor], params: Mapping[str, float], out: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """For tensors that the last call's function does not take as they are."""
        where = tensors[0].device
        signature, measure, run = self._placed(where, type(tensors[0]) is FakeTensor)
        self._check(signature, tensors)
        _, shapes = measure(*(tensor.shape for tensor in tensors))
        if run is None:
            dtypes = [TORCH_DTYPES[tensor.dtype] for tensor in signature.outputs]
            if out is not None:
                return [fitting(out, shapes[0], dtypes[0], where)]
            pairs = zip(shapes, dtypes, strict=True)
            return [torch.empty(shape, dtype=dtype, device=where) for shape, dtype in pairs]
        self._latest = run
        arrays = [
            plain(wanted.name, tensor).contiguous().view(TORCH_DTYPES[wanted.dtype])
            for tensor, wanted in zip(tensors, signature.inputs, strict=True)
        ]
        with torch.cuda.device(where.index if where.type == "cuda" else -1):
            if results := run(arrays, params, out):
                return results
        raise no_memory("a tensor")

    def _place(self, where: torch.device, fake: bool) -> _Placed:
        """FP8 formats depend on the device, but none is needed to learn them."""
        emulate = self._op._emulate if where.type == "meta" else where.type == "cpu"
        if self._op._emulate not in (None, emulate):
            raise DeviceError(
                f"{self._op.name} was loaded with emulate={self._op._emulate}, and cannot take "
                f"tensors on {where}; leave emulate out, and the tensors decide"
            )
        if fake or where.type == "meta":
            signature = replace(self._op, _emulate=emulate)._expected
            return _Placed(signature, measure(signature, self._labels, limit=False), None)
        op = self._op._placed(torch_device(where, self._op._target))
        checked = measure(op._ir, self._labels)
        return _Placed(op._ir, checked, runner(op, where, checked, self._labels))

    def _check(self, op: ir.TensorOp, tensors: Sequence[torch.Tensor]) -> None:
        names, where = [self._labels.get(t.name, t.name) for t in op.inputs], tensors[0].device
        for name, wanted, given in zip(names, op.inputs, tensors, strict=True):
            if given.device != where:
                raise ArgumentError(
                    f"{name} is on device {given.device}, but {names[0]} is on {where}"
                )
            _check_dtype(name, given.dtype, wanted.dtype)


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
    stand_in = wanted.size == 1 and given == (torch.uint8 if wanted.is_fp8 else torch.bool)
    if given != TORCH_DTYPES[wanted] and not stand_in:
        if given in _OURS:
            refuse_other_fp8(name, _OURS[given].numpy, [wanted])
        raise ArgumentError(f"{name} has dtype {given}; expected {TORCH_DTYPES[wanted]}")

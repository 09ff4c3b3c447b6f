"""Runs a GEMM or a quantizer on torch tensors, real or fake: the inside of a custom op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from opforge.api.spec import load
from opforge.api.tensor_op import Strided, TensorOp
from opforge.dsl import ir
from opforge.dsl.dtypes import DTYPES, DType
from opforge.dsl.shapes import Measure, measure
from opforge.errors import ArgumentError, DeviceError
from opforge.runtime.arguments import no_memory, refuse_other_fp8
from opforge.runtime.torch_device import TORCH_DTYPES, torch_device
from opforge.runtime.torch_tensors import plain
from opforge.torch.runner import Outs, Run, fitting, runner, strides_of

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
    """What calls on one device need. Fake and meta tensors have no `runs`."""

    signature: ir.TensorOp
    measure: Measure
    runs: Callable[[Strided], Run] | None = None
    takes: Callable[[Strided], bool] | None = None  # Whether it has kernels for those views.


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
        out: torch.Tensor | Outs = None,
    ) -> list[torch.Tensor]:
        """`out` is the only output's tensor, or one or None for each. `params` has all of them."""
        given = params or self._defaults
        outs = (out,) if out is not None and isinstance(out, torch.Tensor) else out
        return self._latest(tensors, given, outs) or self._prepared(tensors, given, outs)

    def _prepared(
        self, tensors: Sequence[torch.Tensor], params: Mapping[str, float], out: Outs
    ) -> list[torch.Tensor]:
        """For tensors that the last call's function does not take as they are."""
        where = tensors[0].device
        signature, measure, runs, takes = self._placed(where, type(tensors[0]) is FakeTensor)
        self._check(signature, tensors)
        _, shapes = measure(*(tensor.shape for tensor in tensors))
        dtypes = [TORCH_DTYPES[tensor.dtype] for tensor in signature.outputs]
        outs = list(zip(out or [None] * len(shapes), shapes, dtypes, strict=True))
        given = [x if x is None else fitting(x, shape, dtype, where) for x, shape, dtype in outs]
        if runs is None or takes is None:
            return [
                torch.empty(shape, dtype=dtype, device=where) if x is None else x
                for x, shape, dtype in outs
            ]
        arrays = [plain(t.name, x) for t, x in zip(signature.inputs, tensors, strict=True)]
        pairs = zip(signature.inputs + signature.outputs, arrays + given, strict=True)
        strided = tuple(t.name for t, x in pairs if x is not None and strides_of(x, written=False))
        if strided and not takes(strided):
            strided = tuple(t.name for t in signature.outputs if t.name in strided)
        arrays = [
            (x if t.name in strided else x.contiguous()).view(TORCH_DTYPES[t.dtype])
            for t, x in zip(signature.inputs, arrays, strict=True)
        ]
        self._latest = run = runs(strided)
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
            return _Placed(signature, measure(signature, self._labels, limit=False))
        op = self._op._placed(torch_device(where, self._op._target))
        checked = measure(op._ir, self._labels)
        runs = cache(partial(runner, op, where, checked, self._labels))
        return _Placed(op._ir, checked, runs, op._takes_views)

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

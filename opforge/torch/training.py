"""Any GEMM as a differentiable function of float tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.api.gemm import GemmOp
from opforge.api.parameters import check_ranges
from opforge.dsl import training
from opforge.dsl.diagnostics import Problem, suggest
from opforge.dsl.dtypes import DTYPES, I8, DType
from opforge.dsl.shapes import measure
from opforge.dsl.unscaled import unscaled
from opforge.errors import ArgumentError
from opforge.runtime.arguments import real_number
from opforge.torch.gemm import binder, digest, registered_once
from opforge.torch.inference_op import composite_op
from opforge.torch.linear import output_dtype
from opforge.torch.routines import Place, Run, refuse_second_derivative, runner
from opforge.torch.tensor_call import FLOATS, format_of

_INTS = ("i8", "i16", "i32", "i64")


class _Case(NamedTuple):
    """What the specs of a call depend on."""

    dtypes: tuple[tuple[str, DType], ...]
    wanted: frozenset[str]


class Trainable:
    """`labels` are the caller's names for the inputs, where those differ from the spec's."""

    def __init__(
        self,
        op: GemmOp,
        keep: Iterable[str] = (),
        save_fp8: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self._ir, self._place = op._expected, Place(op._target, op._emulate)
        try:
            self.gemm = gemm = replace(unscaled(self._ir, set(keep)), saves_fp8=save_fp8)
            training.check_derivative(gemm)
        except Problem as problem:
            raise problem.as_error() from None
        self.labels = {name: (labels or {}).get(own, own) for name, own in gemm.labels}
        given = {self.labels[param.name] for param in gemm.params}
        rules = tuple(rule for rule in self._ir.constraints if given >= set(rule.names))
        self._ruled = replace(self._ir, constraints=rules)
        signature = replace(self._ir, inputs=gemm.inputs, outputs=gemm.outputs, lookups=())
        self._measure = measure(signature, self.labels, limit=False)
        self.forward, self.backward = cache(self._forward), cache(self._backward)
        self._dtypes = cache(self._dtypes_of)

    def __call__(
        self, *tensors: Tensor, params: Sequence[float] = (), dtype: torch.dtype | None = None
    ) -> tuple[Tensor, ...]:
        """`dtype` is that of the outputs that the spec gives in FP8."""
        gemm, first = self.gemm, tensors[0]
        for declared, tensor in zip(gemm.inputs, tensors, strict=True):
            if tensor.device != first.device:
                name, other = self.labels[declared.name], self.labels[gemm.inputs[0].name]
                raise ArgumentError(
                    f"{name} is on device {tensor.device}, but {other} is on {first.device}"
                )
        (_, _, _, count, *_), _ = self._measure(*(tensor.shape for tensor in tensors))
        if dtype is None:
            dtype = output_dtype(tensors[gemm.inputs.index(gemm.operands[0])])
        dtypes = self._dtypes(tuple(tensor.dtype for tensor in tensors), dtype)
        pairs = zip(gemm.inputs, tensors, strict=True) if torch.is_grad_enabled() else ()
        case = _Case(dtypes, frozenset(t.name for t, x in pairs if x.requires_grad))
        named = self._named(params)
        if not self._ir.batched:
            return _Through.apply(self, case, named, *tensors)  # type: ignore[no-any-return]
        if not count:
            raise ArgumentError(f"{gemm.name} got a batch of no matrices; expected one or more")
        parts = (
            x.unbind() if t.stacked else [x] * count
            for t, x in zip(gemm.inputs, tensors, strict=True)
        )
        results = (_Through.apply(self, case, named, *each) for each in zip(*parts, strict=True))
        return tuple(map(torch.stack, zip(*results, strict=True)))

    def _named(self, params: Sequence[float]) -> dict[str, float]:
        pairs = list(zip(self.gemm.params, params, strict=True))
        own = {self.labels[p.name]: real_number(self.labels[p.name], x) for p, x in pairs}
        if self._ruled.constraints:
            check_ranges(self._ruled, own)
        return {param.name: own[self.labels[param.name]] for param, _ in pairs}

    def _dtypes_of(
        self, given: tuple[torch.dtype, ...], wide: torch.dtype
    ) -> tuple[tuple[str, DType], ...]:
        found = []
        for tensor, dtype in zip(self.gemm.inputs, given, strict=True):
            if tensor.kind == "int" and dtype == torch.bool:
                found.append((tensor.name, I8))
            else:
                formats = _INTS if tensor.kind == "int" else FLOATS
                found.append(
                    (tensor.name, DTYPES[format_of(self.labels[tensor.name], dtype, formats)])
                )
        instead = DTYPES[format_of("the output", wide, FLOATS)]
        return (
            *found,
            *((t.name, instead if t.dtype.is_fp8 else t.dtype) for t in self.gemm.outputs),
        )

    def _forward(self, case: _Case) -> tuple[list[Run], tuple[str, ...]]:
        try:
            plan = training.forward(self.gemm, dict(case.dtypes), case.wanted)
            self.backward(case, training.real_outputs(self.gemm))  # What it refuses, it does now.
        except Problem as problem:
            raise problem.as_error() from None
        return [runner(routine, self._place) for routine in plan.routines], plan.saved

    def _backward(
        self, case: _Case, seeded: tuple[str, ...]
    ) -> tuple[list[Run], training.Backward]:
        plan = training.backward(self.gemm, dict(case.dtypes), case.wanted, seeded)
        return [runner(routine, self._place) for routine in plan.routines], plan


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: Trainable, case: _Case, params: Mapping[str, float], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        gemm, (runs, saved) = op.gemm, op.forward(case)
        values = {t.name: x for t, x in zip(gemm.inputs, tensors, strict=True)}
        for run in runs:
            run(values, params)
        ctx.call = op, case, params, [tensor.shape for tensor in tensors]
        ctx.save_for_backward(*(values[name] for name in saved))
        ctx.set_materialize_grads(False)
        return tuple(values[tensor.name] for tensor in gemm.outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        op, case, params, shapes = ctx.call
        gemm = op.gemm
        refuse_second_derivative(gemm.name)
        pairs = zip(gemm.outputs, given, strict=True)
        seeds = {t.name: dy for t, dy in pairs if dy is not None and t.kind == "real"}
        runs, plan = op.backward(case, tuple(seeds))
        values = dict(zip(op.forward(case)[1], ctx.saved_tensors, strict=True))
        values |= {seed: seeds[output] for output, seed in plan.seeds}
        for run in runs:
            run(values, params)
        found = {name: values[result] for name, result in plan.results}
        gradients = (
            x.view(shape) if (x := found.get(t.name)) is not None and not t.indices else x
            for t, shape in zip(gemm.inputs, shapes, strict=True)
        )
        return None, None, None, *gradients


def trainable(
    op: GemmOp, *, keep: str | Iterable[str] = (), save_fp8: bool = False
) -> Callable[..., Any]:
    """A `GemmOp` as a differentiable function of bf16, f16 or f32 tensors.

    It takes the op's inputs and parameters, but its operands come unquantized and with no scales.
    An FP8 output is given unquantized too. `keep` names inputs that only multiply an operand, and
    yet are not its scale. With `save_fp8`, the products that backward reads are kept in FP8.
    """
    if not isinstance(op, GemmOp):
        raise ArgumentError(
            f'op is a {type(op).__name__}; expected a GemmOp, such as opforge.load("std.gemm").op()'
        )
    keep = (keep,) if isinstance(keep, str) else tuple(keep)
    for name in keep:
        if name not in op.inputs:
            hint = suggest(str(name), op.inputs)
            raise ArgumentError(f"keep has {name!r}, which is no input of {op.name}; {hint}")
    run = Trainable(op, keep, bool(save_fp8))
    gemm, labels, count = run.gemm, run.labels, len(run.gemm.inputs)

    def body(*arguments: Any) -> Any:
        results = run(*arguments[:count], params=arguments[count:])
        return results[0] if len(results) == 1 else results

    takes = [f"Tensor {t.name}_" for t in gemm.inputs] + [f"float {p.name}_" for p in gemm.params]
    name = f"{op.name}_trainable_{digest(op, keep, bool(save_fp8))}"
    schema = f"{name}({', '.join(takes)}) -> ({', '.join(['Tensor'] * len(gemm.outputs))})"
    registered = registered_once(name, lambda: composite_op(schema)(body))
    defaults = {labels[param.name]: param.default for param in gemm.params}
    unused = tuple(param.name for param in op._expected.params if not param.used)
    bind, usage = binder(op.name, tuple(labels[t.name] for t in gemm.inputs), defaults, unused)

    def call(*tensors: Tensor, **named: Any) -> Any:
        return registered(*bind(tensors, named))

    call.__name__, call.__doc__ = op.name, f"{op._expected.variant.of(op.name)}: {usage}."
    return call

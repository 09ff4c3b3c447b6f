"""Runs a GEMM or a quantizer once, and holds each output against the float64 reference."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from opforge.api.tensor_op import TensorOp
from opforge.dsl import ir
from opforge.dsl.reference.evaluator import Array
from opforge.dsl.reference.tensors import Call
from opforge.dsl.shapes import outside, with_extents
from opforge.dsl.subscripts import WIDEST, first_outside
from opforge.errors import ArgumentError
from opforge.verify.compare import Comparison, Trial, compare, fault
from opforge.verify.inputs import chosen_sizes, given_tensor

# No multiple of any tile; and more than one block of each index, with a short one.
_WITH_PRODUCTS, _WITHOUT = {"m": 150, "n": 272, "k": 656, "g": 4}, {"m": 150, "n": 328}
_EXTENT = 61  # Fewer than m, so rows repeat; and enough that some are left out.
# A product's error, as a share of the sum of its terms' magnitudes.
_PRECISE, _FAST = 2.0**-11, 2.0**-9
_FAST_FOR_EACH_K = 2.0**-18  # Tensor cores cut a running sum to 14 bits after each 32 of k.
_REORDERED = 2.0**-18  # The relative error of the same arithmetic in another order.
_SHORTENED = ("tanh", "erf", "log1p")  # An epilogue's may be off by an eighth of an output's ulp.
_MOST_INPUT, _MOST_CELLS = 2**28, 2**25  # The reference keeps several float64 arrays of each.


def verify(
    op: TensorOp,
    arrays: Mapping[str, Array] | None,
    parameters: Mapping[str, float],
    seed: int,
) -> list[Comparison]:
    """With no `arrays`, the inputs are random. FP8 and bf16 may come as raw bytes or as floats."""
    return checker(op._ir, arrays, parameters, seed)(op)


def checker(
    op: ir.TensorOp,
    arrays: Mapping[str, Array] | None,
    parameters: Mapping[str, float],
    seed: int,
    sizes: Mapping[str, int] | None = None,
) -> Callable[[TensorOp], list[Comparison]]:
    """Computes the reference once, for any number of ops that differ only in their schedules."""
    return _case(op, arrays, parameters, seed, sizes or {}).check


def trials(
    op: TensorOp,
    arrays: Mapping[str, Array] | None,
    parameters: Mapping[str, float],
    seed: int,
    sizes: Mapping[str, int],
    steps: int | None,
) -> Iterator[Trial]:
    if steps is not None:
        raise ArgumentError(
            f"{op.name} keeps no state, so it has no steps; --size and --seed vary it"
        )
    case = _case(op._ir, arrays, parameters, seed, sizes)
    comparisons = case.check(op)
    yield Trial("", comparisons, fault(comparisons, case.call.sheets()), case.call.trace)


def _case(
    op: ir.TensorOp,
    arrays: Mapping[str, Array] | None,
    parameters: Mapping[str, float],
    seed: int,
    sizes: Mapping[str, int],
) -> "Case":
    if arrays is not None:
        return Case(op, {t.name: given_tensor(t, arrays) for t in op.inputs}, parameters)
    return Case(
        op, random_inputs(op, sizes_for(op, sizes), np.random.default_rng(seed)), parameters
    )


class Case:
    """The arguments of one call, and what it should give."""

    def __init__(
        self, op: ir.TensorOp, inputs: Mapping[str, Array], parameters: Mapping[str, float]
    ) -> None:
        self.op, self.inputs, self.parameters = op, inputs, parameters

    @cached_property
    def call(self) -> Call:
        return Call(self.op, self.inputs, self.parameters)

    @cached_property
    def exact(self) -> dict[str, Array]:
        return self.call.outputs()

    @cached_property
    def allowed(self) -> dict[str, Array]:
        """The error of each output, before it is rounded."""
        fast = self.op.fast_accumulation
        share = max(_FAST, self.call.sizes["k"] * _FAST_FOR_EACH_K) if fast else _PRECISE
        bounds = self.call.errors(share)
        allowed = {
            t.name: bounds[t.name] + _REORDERED * np.abs(self.exact[t.name]) * (t.kind == "real")
            for t in self.op.outputs
        }
        for tensor in self.op.outputs if self.op.products else ():
            nodes = (
                x for e in ir.needed(self.op.equations, [tensor.name]) for x in ir.walk(e.expr)
            )
            if count := sum(isinstance(x, ir.Call) and x.function in _SHORTENED for x in nodes):
                allowed[tensor.name] += count * tensor.dtype.spacing(self.exact[tensor.name]) / 8
        return allowed

    def run(self, op: TensorOp) -> dict[str, Array]:
        named = {op._keywords.get(name, name): value for name, value in self.parameters.items()}
        if "call" not in vars(self):
            op(*self.inputs.values(), **named)  # Refuses bad arguments better than the reference.
        device, tensors = op._device, self.op.outputs
        with device.on():
            # Fresh memory could still hold the results of another call.
            poison = [
                t.dtype.round(
                    np.full(t.shape(self.call.sizes), np.nan if t.kind == "real" else -99)
                )
                for t in tensors
            ]
            views = [device.upload(array) for array in poison]
            op(*self.inputs.values(), out=[view.owner for view in views], **named)
            return {t.name: device.download(view) for t, view in zip(tensors, views, strict=True)}

    def check(self, op: TensorOp) -> list[Comparison]:
        got = self.run(op)
        return [
            compare(t.name, got[t.name], self.exact[t.name], t.dtype, self.allowed[t.name])
            for t in self.op.outputs
        ]


def sizes_for(op: ir.TensorOp, given: Mapping[str, int]) -> dict[str, int]:
    """Awkward ones, for those that are not `given`."""
    own = {index.name for tensor in op.inputs for index in tensor.axes}
    usual = _WITH_PRODUCTS if "k" in own else _WITHOUT
    usual = {name: size for name, size in usual.items() if name in own}
    sizes = chosen_sizes(given, usual | dict.fromkeys(op.extents, _EXTENT))
    sizes = {name: size for name, size in sizes.items() if name in usual or name in given}
    if "n" not in given:  # A neighbour needs whole blocks.
        wider = (sizes | {"n": sizes["n"] + more} for more in range(WIDEST))
        sizes = next((x for x in wider if not outside(op, with_extents(op, x, _EXTENT))), sizes)
    sizes = with_extents(op, sizes, _EXTENT)
    cells = sizes["m"] * sizes["n"] * (sizes["g"] if op.outputs[0].stacked else 1)
    counts = [("a result", cells, _MOST_CELLS)]
    counts += [(t.name, math.prod(t.shape(sizes)), _MOST_INPUT) for t in op.inputs]
    for name, count, most in counts:
        if count > most:
            raise ArgumentError(
                f"at these sizes {name} has {count:,} values; the reference takes at most {most:,}"
            )
    return sizes


def is_operand(op: ir.TensorOp, tensor: ir.Tensor) -> bool:
    """Whether it is a matrix that the op multiplies or, with no product, works on."""
    return ir.K in tensor.indices if op.products else tensor.sets_sizes


def random_inputs(
    op: ir.TensorOp, sizes: Mapping[str, int], rng: np.random.Generator
) -> dict[str, Array]:
    """Scales are positive, and small enough to keep activations away from their flat ends."""

    def drawn(tensor: ir.Tensor) -> Any:
        shape = tensor.shape(sizes)
        if tensor == op.group_sizes:
            return as_groups(tensor, _group_sizes(sizes["m"], sizes["g"], rng))
        if tensor.dtype.is_integer:
            return drawn_ints(op, tensor, sizes, rng)
        return (
            rng.standard_normal(shape) if is_operand(op, tensor) else rng.uniform(0.1, 0.4, shape)
        )

    return {tensor.name: tensor.dtype.round(drawn(tensor)) for tensor in op.inputs}


def drawn_ints(
    op: ir.TensorOp,
    tensor: ir.Tensor,
    sizes: Mapping[str, int],
    rng: np.random.Generator,
) -> Array:
    """By their use. A subscript stays in range, and what is compared with an index goes beyond."""
    if lookups := [x for x in op.lookups if tensor.name in ir.names_in(x.subscript)]:
        return _drawn_subscripts(op, tensor, lookups, sizes, rng)
    shape = tensor.shape(sizes)
    calls = (x for e in op.equations for x in ir.walk(e.expr) if isinstance(x, ir.Call))
    for call in calls:
        if call.kind == "bool" and tensor.name in ir.names_in(call):
            for node in ir.walk(call):
                if isinstance(node, ir.Position):
                    return rng.integers(-1, sizes[node.name] // node.index.block + 1, shape)
    return rng.integers(0, 3, shape)


def _drawn_subscripts(
    op: ir.TensorOp,
    tensor: ir.Tensor,
    lookups: list[ir.Lookup],
    sizes: Mapping[str, int],
    rng: np.random.Generator,
) -> Array:
    """From the widest range that it finds legal, with any other int input at 0."""
    arrays = {t.name: np.zeros(t.shape(sizes), np.int64) for t in op.inputs if t.kind == "int"}
    most = min(-(-sizes[x.extent.name] // x.extent.block) for x in lookups)
    shapes = {t.name: t.indices for t in op.inputs}
    while True:
        arrays[tensor.name] = rng.integers(0, max(most, 1), tensor.shape(sizes))
        if most <= 1 or not any(first_outside(x, sizes, arrays, shapes) for x in lookups):
            return arrays[tensor.name]
        most //= 2


def as_groups(tensor: ir.Tensor, sizes: Any) -> Array:
    """The sizes, or their offsets if that is what it holds."""
    return tensor.dtype.round(np.cumsum([0, *sizes]) if tensor.offsets else sizes)


def _group_sizes(m: int, g: int, rng: np.random.Generator) -> list[int]:
    """With an empty group and one of a single row, if there are enough."""
    first = [m // 4, 0, 1][: g - 1]
    rest = g - len(first)
    return first + (
        [m - sum(first)] if rest == 1 else [*rng.multinomial(m - sum(first), [1 / rest] * rest)]
    )

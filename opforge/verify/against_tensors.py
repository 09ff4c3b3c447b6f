"""A GEMM or a quantizer against a user's function, on inputs that show small mistakes."""

import math
import warnings
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from opforge.api.tensor_op import TensorOp
from opforge.api.tuned import spell
from opforge.dsl import ir
from opforge.dsl.reference.blame import spelled
from opforge.dsl.reference.evaluator import Array
from opforge.dsl.reference.tensors import Call
from opforge.dsl.shapes import outside
from opforge.errors import ArgumentError, OpforgeWarning
from opforge.runtime.host_copy import numbers_of
from opforge.verify.compare import compare, fault
from opforge.verify.function import Function, Refused, Result, Terms, heading
from opforge.verify.tensors import Case, is_operand, random_inputs, sizes_for

_SMALL = {"m": 1, "n": 40, "k": 48}
_TINY = 1e-14  # Under the floors that specs put on scales.


def difference(op: TensorOp, function: Function, terms: Terms) -> str:
    """The first that it finds, or nothing."""
    spec = op._ir
    if unknown := terms.inputs.keys() - (names := [tensor.name for tensor in spec.inputs]):
        raise ArgumentError(f"{spec.name} has no input {min(unknown)}; it has {', '.join(names)}")
    given = {
        t.name: t.dtype.round(numbers_of(t.name, terms.inputs[t.name], t.dtype))
        for t in spec.inputs
        if t.name in terms.inputs
    }
    fixed = {
        index.name: size - tensor.offsets
        for tensor in spec.inputs
        if tensor.name in given
        for index, size in zip(tensor.axes, given[tensor.name].shape, strict=False)
        if index.block == 1
    } | dict(terms.sizes)
    usual = sizes_for(spec, fixed)
    small = usual | {name: x for name, x in _SMALL.items() if name in usual.keys() - fixed.keys()}
    small = usual if outside(spec, small) else small
    try:
        return _first(op, function, terms, given, usual, small)
    except Refused as refusal:
        blocks = _blocks(spec)
        whole = [
            {i: size if i in fixed else -(-size // blocks[i]) * blocks[i] for i, size in x.items()}
            for x in (usual, small)
        ]
        if whole == [usual, small]:
            raise
        found = _first(op, function, terms, given, *whole)
        if terms.usual:
            message = f"only whole blocks were checked, since {refusal}"
            warnings.warn(message, OpforgeWarning, stacklevel=3)
        return found


def _equations(op: ir.TensorOp) -> tuple[ir.Equation, ...]:
    return op.written + (op.scatter.equations if op.scatter else ())


def _blocks(op: ir.TensorOp) -> dict[str, int]:
    """For each index, the least size that has no short block."""
    indices = [i for t in op.inputs for i in t.indices] + [i for e in op.written for i in e.indices]
    return {
        name: math.lcm(*(i.block for i in indices if i.name == name))
        for name in ("m", "n", "k", "g", *op.extents)
    }


def _first(
    op: TensorOp,
    function: Function,
    terms: Terms,
    given: Mapping[str, Array],
    usual: Mapping[str, int],
    small: Mapping[str, int],
) -> str:
    spec = op._ir
    for turn, (kind, sizes, drawn) in enumerate(_cases(spec, usual, small, terms.rng)):
        if len(given) == len(drawn) and turn:
            break
        case = Case(spec, {name: given.get(name, x) for name, x in drawn.items()}, terms.parameters)
        title = f"{'the given inputs' if len(given) == len(drawn) else kind} at {spell(sizes)}"
        got, shapes = case.run(op), {t.name: t.shape(sizes) for t in spec.outputs}
        wanted = function(case.inputs, terms.rounded, shapes)
        if missing := [name for name in shapes if name not in wanted]:
            raise ArgumentError(f"{function.name} gives no {missing[0]}; give {', '.join(shapes)}")
        results = {
            t: Result(
                t.name,
                t.dtype,
                got[t.name],
                wanted[t.name],
                case.exact[t.name],
                case.allowed[t.name],
            )
            for t in sorted(
                spec.outputs, key=lambda t: [e.name for e in _equations(spec)].index(t.name)
            )
        }
        differences = (
            x.difference(function, terms, partial(_there, case.call, t)) for t, x in results.items()
        )
        found = next(filter(None, differences), "")
        if found or (terms.usual and not turn):
            own = [
                compare(x.name, x.kernels, x.equations, x.dtype, x.allowed)
                for x in results.values()
            ]
            problem = fault(own, case.call.sheets())
            if found:
                return "\n".join(
                    filter(None, [heading(spec, function, title, terms), found, problem])
                )
            if problem:
                cure = "If it is not meant for such values, give it others with `inputs=`."
                return f"{spec.name} is not finite on {title}\n{problem}\n{cure}"
    return ""


def _cases(
    op: ir.TensorOp, usual: Mapping[str, int], small: Mapping[str, int], rng: np.random.Generator
) -> Iterator[tuple[str, Mapping[str, int], dict[str, Array]]]:
    yield "random values", usual, random_inputs(op, usual, rng)
    for kind, draw in (
        ("whole numbers", _whole),
        ("rows of zeros, tiny and large values", _wide),
        ("tiny values", _tiny),
    ):
        inputs = random_inputs(op, usual, rng)
        for tensor in (tensor for tensor in op.inputs if not tensor.dtype.is_integer):
            values = draw(op, tensor, inputs[tensor.name].astype(np.float64), rng)
            inputs[tensor.name] = np.ascontiguousarray(tensor.dtype.round(values)).reshape(
                values.shape
            )
        yield kind, usual, inputs
    if small != usual:
        yield "random values", small, random_inputs(op, small, rng)


def _whole(op: ir.TensorOp, tensor: ir.Tensor, usual: Array, rng: np.random.Generator) -> Array:
    """Their products add up exactly, so nothing hides the error of an epilogue. They also tie."""
    if is_operand(op, tensor):
        most = 2 if op.products else 8
        return np.asarray(rng.integers(-most, most + 1, usual.shape))
    nodes = (node for equation in op.equations for node in ir.walk(equation.expr))
    sums = (x for x in nodes if isinstance(x, ir.Call) and x.function in ("+", "-"))
    added = any(isinstance(arg, ir.Ref) and arg.name == tensor.name for x in sums for arg in x.args)
    return np.asarray(rng.standard_normal(usual.shape) if added or tensor.sets_sizes else usual)


def _wide(op: ir.TensorOp, tensor: ir.Tensor, usual: Array, rng: np.random.Generator) -> Array:
    """Each row has a magnitude of its own."""
    if ir.M not in tensor.axes:
        return usual
    shape = [size if i == ir.M else 1 for i, size in zip(tensor.axes, usual.shape, strict=True)]
    least, most = (
        (-3, 2) if tensor.dtype.is_fp8 else (math.log10(_TINY), 3 * is_operand(op, tensor))
    )
    rows = 10.0 ** rng.uniform(least, most, shape)
    if is_operand(op, tensor):
        rows.flat[1::7] = 0
    return np.asarray(usual * rows)


def _tiny(op: ir.TensorOp, tensor: ir.Tensor, usual: Array, rng: np.random.Generator) -> Array:
    """For what spans rows. FP8 and f16 round these to zeros."""
    return usual * _TINY if is_operand(op, tensor) and ir.M in tensor.axes else usual


def _there(call: Call, output: ir.Tensor, at: tuple[int, ...]) -> list[str]:
    """The inputs and equations that have one value there."""
    op, trace = call.op, call.trace()
    where = {index.name: (index.block, x) for index, x in zip(output.axes, at, strict=True)}
    before = ir.needed(_equations(op), [output.name])
    read = ir.names_in(*(equation.expr for equation in before))
    values = [(t.name, t.axes, call.arrays[t.name]) for t in op.inputs if t.name in read]
    values += [(e.name, e.indices, trace[e.name]) for e in before if e.name in trace]
    lines = []
    for name, indices, array in values:
        if all(i.name in where and i.block % where[i.name][0] == 0 for i in indices):
            position = [where[i.name][1] * where[i.name][0] // i.block for i in indices]
            lines.append(f"{name}{position or ''} = {spelled(array[tuple(position)])}")
    return lines

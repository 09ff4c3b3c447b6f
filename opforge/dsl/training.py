"""The specs that train through a GEMM: its forward pass from floats, and its derived backward.

A left operand is quantized both ways from one spec, and only its FP8 transpose is kept. A right
operand, which is usually a weight, keeps its scales, and gives the same FP8 values in backward.
The gradient of a product is never stored: one quantizer derives it, and gives it both ways.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from opforge.dsl import ir, nodes
from opforge.dsl.builtins import FAST, exact_name
from opforge.dsl.derivative import FLAT, Gradients, gradients
from opforge.dsl.diagnostics import Problem
from opforge.dsl.dtypes import BF16, E4M3, F32, I32, DType
from opforge.dsl.folding import fresh
from opforge.dsl.ir import Index, K, M, N
from opforge.dsl.regions import TILE
from opforge.dsl.unscaled import Unscaled, unscaled
from opforge.dsl.writing import Indices, Writer, Written, dtype_name, file_of

DTypes = Mapping[str, DType]  # Of each input and output of a call.
_NB, _KB = Index("n", 128), Index("k", 128)
_LEAST = "1e-30"  # Of a region's largest magnitude. Gradients may be tiny.
# A weight's gradient sums over the tokens, so its k is the size that changes from call to call.
_SUMS_TOKENS = ir.Schedule(key=(("m", False), ("n", False), ("k", True)))


class Step(NamedTuple):
    """A call of the one op of `spec`. If it `adds`, its result replaces its last argument."""

    spec: Written
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    adds: bool = False


@dataclass(frozen=True)
class Routine:
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        made = {name for step in self.steps for name in step.results}
        read = (name for step in self.steps for name in step.arguments)
        return tuple(dict.fromkeys(name for name in read if name not in made))


@dataclass(frozen=True)
class Forward:
    """A left operand has a routine to itself, so that GEMMs which share one can share that."""

    routines: tuple[Routine, ...]
    saved: tuple[str, ...]


@dataclass(frozen=True)
class Backward:
    """`seeds` names each output's gradient, and `results` each input's, which may be a seed.

    The epilogue's gradient is a routine by itself, so that what it reads can be freed after it.
    """

    routines: tuple[Routine, ...]
    seeds: tuple[tuple[str, str], ...]
    results: tuple[tuple[str, str], ...]

    @property
    def whole(self) -> Routine:
        steps = tuple(step for routine in self.routines for step in routine.steps)
        return Routine(steps, tuple(name for _, name in self.results))


class _Forms(NamedTuple):
    """The names of a matrix in FP8, and of its transpose."""

    q: str
    scale: str
    t: str
    t_scale: str


class _Names:
    """They are the same whichever gradients are asked for."""

    def __init__(self, gemm: Unscaled) -> None:
        tensors, products = (*gemm.inputs, *gemm.outputs), [p.name for p in gemm.products]
        self.taken = {name for name, _ in gemm.labels} | {e.name for e in gemm.equations}
        self.taken |= {*products, "m", "n", "k"}
        self.gradient = {t.name: fresh(f"d{t.name}", self.taken) for t in tensors}
        self.saved = {name: fresh(f"{name}_saved", self.taken) for name in products}
        self.saved_scale = {name: fresh(f"{name}_saved_scale", self.taken) for name in products}
        stems = {t.name: t.name for t in gemm.operands} | {name: f"d{name}" for name in products}
        self.forms = {
            name: _Forms(*(fresh(f"{stem}_{part}", self.taken) for part in _Forms._fields))
            for name, stem in stems.items()
        }


def usual_dtypes(gemm: Unscaled) -> dict[str, DType]:
    """The spec's own, with bf16 for FP8."""
    return {t.name: BF16 if t.dtype.is_fp8 else t.dtype for t in (*gemm.inputs, *gemm.outputs)}


def real_outputs(gemm: Unscaled) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in gemm.outputs if tensor.kind == "real")


def check_derivative(gemm: Unscaled) -> None:
    """Some gradient must reach a product."""
    products = [product.name for product in gemm.products]
    if not (seeded := real_outputs(gemm)):
        name = gemm.outputs[0].name
        loc = next(equation.loc for equation in gemm.equations if equation.name == name)
        raise Problem(loc, f"`{name}` is an int, which has no derivative", "give a real output")
    found = _derive(gemm, _Names(gemm), products, seeded)
    _Gradient(gemm, usual_dtypes(gemm), _Names(gemm), seeded, found.equations).split()
    if not all(isinstance(value, ir.Const) and not value.value for value in found.of.values()):
        return
    active, blamed = set(products), ("this", gemm.products[0].loc)
    for equation in ir.needed(gemm.equations, seeded):
        for node in (node for node in ir.walk(equation.expr) if ir.names_in(node) & active):
            active.add(equation.name)
            if isinstance(node, ir.Call | ir.Reduce):
                name = node.op if isinstance(node, ir.Reduce) else exact_name(node)
                if name != "real" and (name in FLAT or node.kind != "real"):
                    blamed = f"`{name}`", node.loc
    cause = f"{blamed[0]} has no slope, so no gradient would reach the operands"
    raise Problem(blamed[1], cause, "use a smooth function, or `cast`, which passes gradients on")


def forward(gemm: Unscaled, dtypes: DTypes, wanted: Collection[str]) -> Forward:
    """It keeps what the gradients of the inputs in `wanted` need."""
    names, seeded = _Names(gemm), real_outputs(gemm)
    back = backward(gemm, dtypes, wanted, seeded)
    saved = [name for name in back.whole.inputs if name not in dict(back.seeds).values()]
    if wanted and not all(t.sets_sizes for t in gemm.outputs if t.name in seeded):
        saved += [t.name for t in _saved(gemm, dtypes, names, gemm.products[0].name)]  # For sizes.
    routines, steps = [], []
    for operand in gemm.operands:
        forms, left = names.forms[operand.name], M in operand.indices
        step = _quantizing(gemm, operand, dtypes[operand.name], forms, left and forms.t in saved)
        if left:
            routines.append(Routine((step,), step.results))
        else:
            steps.append(step)
    steps.append(_multiplying(gemm, dtypes, names, saved))
    made = (name for step in steps for name in step.results)
    outputs = [tensor.name for tensor in gemm.outputs]
    routines.append(Routine(tuple(steps), tuple(x for x in made if x in outputs or x in saved)))
    return Forward(tuple(routines), tuple(dict.fromkeys(saved)))


def backward(
    gemm: Unscaled, dtypes: DTypes, wanted: Collection[str], seeded: Collection[str]
) -> Backward:
    """From the gradients of the outputs in `seeded`. A right operand may be FP8 already."""
    names = _Names(gemm)
    reached = ir.names_in(*(equation.expr for equation in ir.needed(gemm.equations, seeded)))
    products = [p for p in gemm.products if p.name in reached and {p.left, p.right} & set(wanted)]
    others = [t for t in gemm.inputs if t.name in wanted and t.name in reached]
    seeds = tuple((name, names.gradient[name]) for name in seeded)
    if not (products or others):
        return Backward((), seeds, ())
    found = _derive(gemm, names, [p.name for p in products] + [t.name for t in others], seeded)
    passed = {t.name: seed for t in others if (seed := _seed_of(gemm, names, t, found))}
    others = [tensor for tensor in others if tensor.name not in passed]
    steps, gradient = _Gradient(gemm, dtypes, names, seeded, found.equations).split()
    if products or others:
        steps.append(_deriving(gradient, found, products, others, wanted))
    results = {tensor.name: names.gradient[tensor.name] for tensor in others}
    routines, later = [Routine(tuple(steps), steps[-1].results)] if steps else [], list[Step]()
    for operand in sorted(gemm.operands, key=lambda tensor: M in tensor.indices):
        own = [p for p in products if operand.name in (p.left, p.right) and operand.name in wanted]
        for at, product in enumerate(own):
            later += _product_steps(gemm, dtypes, names, operand, product, adds=at > 0)
            results[operand.name] = names.gradient[operand.name]
    if later:
        routines.append(Routine(tuple(later), tuple(results.values())[len(others) :]))
    return Backward(tuple(routines), seeds, tuple((results | passed).items()))


def format_training(op: ir.TensorOp) -> str:
    """Both passes for bf16 operands, as a file of specs that starts with the calls; or why not."""
    try:
        gemm = unscaled(op)
        check_derivative(gemm)
        return _formatted(gemm)
    except Problem as problem:
        return f"# There is none: {problem.cause}."


def _formatted(gemm: Unscaled) -> str:
    dtypes, seeded, wanted, notes = usual_dtypes(gemm), real_outputs(gemm), [], []
    for tensor in (tensor for tensor in gemm.inputs if tensor.kind == "real"):
        try:
            _derive(gemm, _Names(gemm), [tensor.name], seeded)
            wanted.append(tensor.name)
        except Problem as problem:
            notes.append(f"# {tensor.name} gets no gradient: {problem.cause}")
    plan = backward(gemm, dtypes, wanted, seeded)
    notes += [f"# d{x} = {seed}" for x, seed in plan.results if seed in dict(plan.seeds).values()]
    first = [step for each in forward(gemm, dtypes, wanted).routines for step in each.steps]
    calls, blocks, taken = [], dict[Written, str](), set[str]()
    for step in (*first, *plan.whole.steps):
        if step.spec not in blocks:
            blocks[step.spec] = fresh(step.spec.name, taken)
        call = f"{blocks[step.spec]}({', '.join(step.arguments)})"
        calls.append(f"#   {', '.join(step.results)} = {call}")
    head = ["# Forward:", *calls[: len(first)], "# Backward:", *calls[len(first) :], *notes, ""]
    specs = (replace(spec, name=name) for spec, name in blocks.items())
    return "\n".join(head) + "\n" + file_of(*specs)


def _derive(gemm: Unscaled, names: _Names, of: list[str], seeded: Collection[str]) -> Gradients:
    loc = gemm.products[0].loc
    seeds = []
    for tensor in gemm.outputs:
        if tensor.name in seeded:
            output = ir.Ref("real", frozenset(tensor.indices), loc, tensor.name)
            seeds.append((output, replace(output, name=names.gradient[tensor.name])))
    matrices = {t.name for t in gemm.inputs if t.indices == (M, N)}
    matrices |= {e.name for e in gemm.equations if e.indices == (M, N)}
    matrices |= {product.name for product in gemm.products}
    return gradients(gemm.equations, seeds, of, names.taken, matrices=matrices)


def _seed_of(gemm: Unscaled, names: _Names, tensor: ir.Tensor, found: Gradients) -> str | None:
    """The output's gradient that is this input's too, as with a residual."""
    value = found.of[tensor.name]
    alike = [names.gradient[t.name] for t in gemm.outputs if t.indices == tensor.indices]
    return value.name if type(value) is ir.Ref and not value.at and value.name in alike else None


def _scale_indices(gemm: Unscaled, rows: Index, along: Index, *, tiles: bool = False) -> Indices:
    """Of the scales of a matrix whose products sum `along` that index."""
    if not gemm.blocks:
        return (rows,)
    block = Index(along.name, 128)
    return (Index(rows.name, 128), block) if tiles else (block, rows)


def _unit(top: str, fp8: DType) -> str:
    return f"max({top}, {_LEAST}) / largest({dtype_name(fp8)})"


def _quantize(
    spec: Writer, value: str, names: tuple[str, str], axes: Indices, scales: Indices, fp8: DType
) -> None:
    """Gives `value` two outputs: FP8 with these axes, and its scales."""
    top = f"abs({value})"
    for index in (N, M):
        top = top if index in scales else f"max({index.name}: {top})"
    spec.declare("output", names[0], axes, fp8)
    scale = spec.declare("output", names[1], scales, F32)
    spec.define(names[1], scales, _unit(top, fp8))
    spec.define(names[0], axes, f"{value} * (1 / {scale})")


def _quantizing(
    gemm: Unscaled, operand: ir.Tensor, dtype: DType, forms: _Forms, both_ways: bool
) -> Step:
    spec = Writer("quantizer", "both_ways" if both_ways else "quantize")
    x, tiles = spec.declare("input", "x", (M, N), dtype), N in operand.indices
    _quantize(spec, x, ("q", "s"), (M, N), _scale_indices(gemm, M, N, tiles=tiles), operand.dtype)
    if both_ways:
        _quantize(spec, x, ("t", "st"), (N, M), _scale_indices(gemm, N, M), operand.dtype)
    return Step(spec.written(), (operand.name,), forms[: len(spec.outputs)])


def _saved(gemm: Unscaled, dtypes: DTypes, names: _Names, product: str) -> list[ir.Tensor]:
    """The factors of a product as backward reads it: its values, and any scales."""
    if gemm.saves_fp8:
        right = next(each.right for each in gemm.products if each.name == product)
        return [
            ir.Tensor(names.saved[product], (M, N), E4M3),
            ir.Tensor(names.saved_scale[product], (M, _NB), F32),
            *[ir.Tensor(names.forms[right].scale, (N,), F32)] * (not gemm.blocks),
        ]
    wide = all(dtypes[name] == F32 for name in (gemm.products[0].left, *real_outputs(gemm)))
    return [ir.Tensor(names.saved[product], (M, N), F32 if wide else BF16)]


def _multiplying(gemm: Unscaled, dtypes: DTypes, names: _Names, saved: Collection[str]) -> Step:
    spec, values, factors = Writer("gemm", f"{gemm.name}_forward", names.taken), {}, {}
    for operand in sorted(gemm.operands, key=lambda tensor: N in tensor.indices):
        forms, rows = names.forms[operand.name], operand.indices[0]
        values[operand.name] = spec.declare("input", forms.q, operand.indices, operand.dtype)
        scales = _scale_indices(gemm, rows, K, tiles=rows == N)
        factors[operand.name] = spec.declare("input", forms.scale, scales, F32)
    for word, tensors in (("input", gemm.inputs), ("output", gemm.outputs)):
        for tensor in (tensor for tensor in tensors if K not in tensor.indices):
            spec.declare(word, tensor.name, tensor.indices, dtypes[tensor.name])
    if gemm.fast_accumulation and not gemm.blocks:
        spec.line("accumulate fast")
    for product in gemm.products:
        (a, sa), (w, sw) = ((values[x], factors[x]) for x in (product.left, product.right))
        kept, *scale = _saved(gemm, dtypes, names, product.name)
        value = spec.define(product.name, (M, N), f"sum(k: {a} * {sa} * {w} * {sw})")
        if kept.name not in saved:
            continue
        spec.declare("output", kept.name, (M, N), kept.dtype)
        if scale:
            if not gemm.blocks:  # Reducing scaled sums would hold them beside the plain ones.
                plain = fresh(f"{product.name}_sum", spec.taken)
                value = spec.define(plain, (M, N), f"sum(k: {a} * {w})")
            unit = fresh(f"{product.name}_unit", spec.taken)
            unit = spec.define(unit, (M, _NB), _unit(f"max(n: abs({value}))", E4M3))
            spec.declare("output", scale[0].name, (M, _NB), F32)
            spec.define(scale[0].name, (M, _NB), unit + f" * {sa}" * (not gemm.blocks))
            value += f" * (1 / {unit})"
        spec.define(kept.name, (M, N), value)
    for equation in gemm.equations:
        spec.equation(equation.name, equation.indices, equation.expr)
    return Step(spec.written(gemm.params, gemm.schedule), spec.inputs, spec.outputs)


@dataclass(frozen=True)
class _Gradient:
    """The equations of an epilogue's gradient. `given` are those whose values come as inputs."""

    gemm: Unscaled
    dtypes: DTypes
    names: _Names
    seeded: Collection[str]
    equations: tuple[ir.Equation, ...]
    given: tuple[ir.Tensor, ...] = ()

    def quantizer(self, name: str, values: list[ir.Expr]) -> Writer:
        """With the inputs and the equations that `values` need."""
        gemm, dtypes, names = self.gemm, self.dtypes, self.names
        equations = ir.needed(self.equations, ir.names_in(*values))
        exprs = [*values, *(equation.expr for equation in equations)]
        read = ir.names_in(*exprs)
        spec = Writer("quantizer", f"{gemm.name}_{name}", names.taken | read)
        spec.fast_math = _only_exponentials(exprs)
        outputs = (tensor for tensor in gemm.outputs if tensor.name in self.seeded)
        inputs = [ir.Tensor(names.gradient[t.name], t.indices, dtypes[t.name]) for t in outputs]
        kept = [product.name for product in gemm.products if product.name in read]
        if not kept and not any(tensor.sets_sizes for tensor in inputs):
            kept = [gemm.products[0].name]
        stored = {product: _saved(gemm, dtypes, names, product) for product in kept}
        inputs += [tensor for tensors in stored.values() for tensor in tensors]
        inputs.sort(key=lambda tensor: not tensor.sets_sizes)
        others = (*(replace(t, dtype=dtypes[t.name]) for t in gemm.inputs), *self.given)
        for tensor in (*inputs, *(tensor for tensor in others if tensor.name in read)):
            spec.declare("input", tensor.name, tensor.indices, tensor.dtype)
        for product, tensors in (item for item in stored.items() if item[0] in read):
            spec.define(product, (M, N), " * ".join(spec.use(tensor.name) for tensor in tensors))
        for equation in equations:
            spec.equation(equation.name, equation.indices, equation.expr)
        return spec

    def step(self, spec: Writer) -> Step:
        return Step(spec.written(self.gemm.params), spec.inputs, spec.outputs)

    def split(self) -> tuple[list[Step], "_Gradient"]:
        """A block such as 96 fits no tile. It, and each that it waits for, is reduced first."""
        reductions = {e.name: e.expr for e in self.equations if isinstance(e.expr, ir.Reduce)}
        odd = [x for x, e in reductions.items() if e.block and TILE % e.block and e.block % TILE]
        steps, rest, taken = [], self, self.names.taken | {e.name for e in self.equations}
        for equation in (e for e in ir.needed(self.equations, odd) if e.name in reductions):
            node = reductions[equation.name]
            if equation.name in odd and node.index == "m":
                cause = f"a reduction over blocks of {node.block} rows has no derivative"
                raise Problem(node.loc, cause, f"use a divisor or a multiple of {TILE}")
            name, indices, instead = equation.name, equation.indices, list[ir.Equation]()
            if name in odd and M not in indices:  # Such a quantizer gives a value for each row.
                name, indices = fresh(f"{name}_rows", taken), (M, *indices)
                rows = ir.Ref(node.kind, frozenset(indices), node.loc, name)
                any_row: ir.Expr = nodes.reduce("max", "m", nodes.as_real(rows), None, node.loc)
                any_row = any_row if node.kind == "real" else nodes.call("int", node.loc, any_row)
                instead = [replace(equation, expr=any_row)]
            tensor = ir.Tensor(name, indices, F32 if node.kind == "real" else I32)
            spec = rest.quantizer("reduction", [node])
            spec.declare("output", name, indices, tensor.dtype)
            spec.equation(name, indices, node)
            steps.append(self.step(spec))
            others = (x for e in rest.equations for x in (instead if e is equation else [e]))
            rest = replace(rest, equations=tuple(others), given=(*rest.given, tensor))
        return steps, rest


def _deriving(
    gradient: _Gradient,
    found: Gradients,
    products: Iterable[ir.Product],
    others: Iterable[ir.Tensor],
    wanted: Collection[str],
) -> Step:
    """The epilogue's gradient: in FP8 for each product, and as it is for the other inputs."""
    gemm, dtypes, names = gradient.gemm, gradient.dtypes, gradient.names
    values = [found.of[p.name] for p in products] + [found.of[t.name] for t in others]
    spec = gradient.quantizer("backward", values)
    for tensor in others:
        name = names.gradient[tensor.name]
        spec.declare("output", name, tensor.indices, dtypes[tensor.name])
        spec.equation(name, tensor.indices, found.of[tensor.name])
    for product in products:
        expr, forms = found.of[product.name], names.forms[product.name]
        if type(expr) is ir.Ref and expr.varies == {M, N} and not expr.at:
            value = spec.use(expr.name)
        else:
            value = spec.equation(fresh(f"d{product.name}", spec.taken), (M, N), expr)
        if product.left in wanted:
            scaled = value
            if not gemm.blocks:  # The other operand's scales vary along this product's sum.
                scaled += f" * {spec.declare('input', names.forms[product.right].scale, (N,), F32)}"
            _quantize(spec, scaled, forms[:2], (M, N), _scale_indices(gemm, M, N), E4M3)
        if product.right in wanted:
            _quantize(spec, value, forms[2:], (N, M), _scale_indices(gemm, N, M), E4M3)
    return gradient.step(spec)


def _only_exponentials(exprs: Iterable[ir.Expr]) -> bool:
    """`math fast` then costs nothing that FP8 could show: the others' errors are absolute."""
    calls = [node for expr in exprs for node in ir.walk(expr) if isinstance(node, ir.Call)]
    affected = {call.function for call in calls} & {*FAST, "extern"}
    return bool(affected) and affected <= {"exp", "exp2"}


def _product_steps(
    gemm: Unscaled, dtypes: DTypes, names: _Names, operand: ir.Tensor, of: ir.Product, adds: bool
) -> Iterator[Step]:
    """What one product gives to the gradient of one of its operands."""
    left = operand.name == of.left
    other = next(t for t in gemm.operands if t.name == (of.right if left else of.left))
    gradient, forms = names.forms[of.name], names.forms[other.name]
    if left:
        yield _transposing(gemm, other, dtypes[other.name], forms)
        arguments = [*gradient[:2], forms.t, *[forms.scale] * gemm.blocks]
        scales = (_KB, _NB) * gemm.blocks
    else:
        arguments, scales = [*gradient[2:], *forms[2:]], _scale_indices(gemm, N, K)
    spec = Writer("gemm", "add_" * adds + ("input" if left else "weight") + "_gradient")
    factors = [
        spec.declare("input", "a", (M, K), E4M3),
        spec.declare("input", "sa", _scale_indices(gemm, M, K), F32),
        spec.declare("input", "w", (N, K), other.dtype),
    ]
    factors += [spec.declare("input", "sw", scales, F32)] if scales else []
    dtype, result = dtypes[operand.name], names.gradient[operand.name]
    before = f"{spec.declare('input', 'before', (M, N), dtype)} + " if adds else ""
    spec.declare("output", "y", (M, N), dtype)
    spec.define("y", (M, N), f"{before}sum(k: {' * '.join(factors)})")
    written = spec.written(schedule=None if left else _SUMS_TOKENS)
    yield Step(written, (*arguments, *[result] * adds), (result,), adds)


def _transposing(gemm: Unscaled, operand: ir.Tensor, dtype: DType, forms: _Forms) -> Step:
    spec = Writer("quantizer", "transpose")
    value = spec.declare("input", "x", (M, N), dtype)
    if not dtype.is_fp8:
        scale = spec.declare("input", "s", _scale_indices(gemm, M, N, tiles=True), F32)
        value += f" * (1 / {scale})"
    spec.declare("output", "t", (N, M), operand.dtype)
    spec.define("t", (N, M), value)
    return Step(spec.written(), (operand.name, forms.scale)[: len(spec.inputs)], (forms.t,))

"""The reverse-mode derivative, from equations to equations.

A broadcast becomes a sum, and a sum a broadcast. Where `max`, `min` or `clamp` has a tie, the first
of the equal values gets all of the gradient. What a choice does not take gets exactly 0, even where
its own slope is infinite.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from opforge.dsl import ir, nodes
from opforge.dsl.builtins import exact_name
from opforge.dsl.diagnostics import Problem
from opforge.dsl.folding import fresh
from opforge.dsl.ir import Equation, Expr
from opforge.dsl.neighbours import distances
from opforge.dsl.subscripts import is_own

Term = Expr | float
Build = Callable[..., Expr]  # Takes a builtin's name, and terms.
_DEEPEST = 8  # A value that is used once is written out where it is used, up to this depth.

# From a builder of calls, the gradient g of the value y, y itself and the arguments: the gradient
# of each argument.
_RULES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "+": lambda f, g, y, a, b: (g, g),
    "-": lambda f, g, y, a, b: (g, f("negate", g)),
    "negate": lambda f, g, y, x: (f("negate", g),),
    "*": lambda f, g, y, a, b: (f("*", g, b), f("*", g, a)),
    "/": lambda f, g, y, a, b: (f("/", g, b), f("negate", f("/", f("*", g, y), b))),
    "%": lambda f, g, y, a, b: (g, f("negate", f("*", g, f("//", a, b)))),
    "^": lambda f, g, y, a, b: (
        f("*", g, f("if", f("==", b, 0.0), 0.0, f("*", b, f("^", a, f("-", b, 1.0))))),
        f("*", g, f("if", f("==", a, 0.0), 0.0, f("*", y, f("log", a)))),
    ),
    "atan2": lambda f, g, y, a, b: (
        f("/", f("*", g, b), radius := f("+", f("*", a, a), f("*", b, b))),
        f("/", f("*", g, f("negate", a)), radius),
    ),
    "abs": lambda f, g, y, x: (f("*", g, f("sign", x)),),
    "sqrt": lambda f, g, y, x: (f("*", g, f("/", 0.5, y)),),
    "rsqrt": lambda f, g, y, x: (f("*", g, f("/", f("*", -0.5, y), x)),),
    "cbrt": lambda f, g, y, x: (f("*", g, f("/", 1 / 3, f("*", y, y))),),
    # Where y overflows, as in a sigmoid's tail, g has become 0.
    "exp": lambda f, g, y, x: (f("if", f("==", g, 0.0), 0.0, f("*", g, y)),),
    "exp2": lambda f, g, y, x: (f("*", g, f("*", math.log(2), y)),),
    "expm1": lambda f, g, y, x: (f("*", g, f("exp", x)),),
    "log": lambda f, g, y, x: (f("/", g, x),),
    "log2": lambda f, g, y, x: (f("/", g, f("*", math.log(2), x)),),
    "log1p": lambda f, g, y, x: (f("/", g, f("+", 1.0, x)),),
    "sin": lambda f, g, y, x: (f("*", g, f("cos", x)),),
    "cos": lambda f, g, y, x: (f("negate", f("*", g, f("sin", x))),),
    "tanh": lambda f, g, y, x: (f("*", g, f("-", 1.0, f("*", y, y))),),
    "erf": lambda f, g, y, x: (
        f("*", g, f("*", 2 / math.sqrt(math.pi), f("exp", f("negate", f("*", x, x))))),
    ),
    "cast": lambda f, g, y, x: (g,),  # As in PyTorch.
}
FLAT = ("sign", "floor", "ceil", "round", "//", "real")
_KEEP_ZERO = ("+", "-", "negate", "cast", "exp")
_FIRST_WINS = {"max": ">=", "min": "<="}


class Gradients(NamedTuple):
    """`of` has each gradient's value. `equations` are those that they need, forward ones too."""

    equations: tuple[Equation, ...]
    of: Mapping[str, Expr]

    def formula(self, name: str) -> ir.Formula:
        return ir.Formula(ir.needed(self.equations, ir.names_in(self.of[name])), self.of[name])


def gradients(
    equations: Sequence[Equation],
    seeds: Iterable[tuple[Expr, Expr]],
    inputs: Collection[str],
    taken: Collection[str] = (),
    label: str = "y",
    matrices: Collection[str] = (),
) -> Gradients:
    """Of `inputs`, from values over the equations, each with its own gradient.

    A value stands for all the indices that it or its gradient varies with. The gradient of an input
    is for the indices of its uses, and may vary with fewer. No new name is among `taken`, and
    the parts of the values are named after `label`. Of the gathers, only those from a neighbouring
    column of one of the `matrices`, which are `[m, n]`, have a derivative.
    """
    pairs = list(seeds)
    roots = [*(e.expr for e in equations), *(expr for pair in pairs for expr in pair)]
    names = {*taken, *ir.names_in(*roots), *(equation.name for equation in equations)}
    tape = _Tape(set(inputs), names, matrices)
    for equation in equations:
        tape.define(equation)
    for value, gradient in pairs:
        seed = _Share(tape.leaf(gradient, f"d{label}"), False)
        tape.give(tape.leaf(value, f"{label}_part"), seed, value.varies | gradient.varies)
    for equation in reversed(list(tape.equations)):
        tape.go_back(equation)
    zero = nodes.const(0.0, pairs[0][0].loc)
    found = {name: tape.total(name).value if name in tape.shares else zero for name in inputs}
    return _tidied(ir.needed(tuple(tape.equations), ir.names_in(*found.values())), found, tape.own)


class _Share(NamedTuple):
    value: Expr
    chosen: bool  # Whether a choice may have made it 0.


class _Tape:
    """Equations of one operation each."""

    def __init__(self, inputs: set[str], taken: set[str], matrices: Collection[str]) -> None:
        self.equations: list[Equation] = []
        self.shares: dict[str, list[_Share]] = defaultdict(list)
        self.own: set[str] = set()  # Names that only hold a step of a longer expression.
        self._active, self._taken, self._matrices = inputs, taken, matrices
        self._named: dict[Expr, ir.Ref] = {}
        self._meanings: dict[str, Expr] = {}  # Of values that are differentiated in another form.

    def define(self, equation: Equation) -> ir.Ref:
        name, expr = equation.name, equation.expr
        if expr.varies != set(equation.indices):  # The broadcast is an operation of its own.
            expr = self.leaf(expr, f"{name}_part")
        elif isinstance(expr, ir.Call | ir.Reduce):
            expr = nodes.mapped(expr, lambda part: self.leaf(part, f"{name}_part"))
        if expr.kind == "real" and not self._active.isdisjoint(ir.names_in(expr)):
            if (meaning := _meaning(expr)) is not None:
                self._meanings[name] = self.leaf(meaning, f"{name}_part")
            self._active.add(name)
        self.equations.append(replace(equation, expr=expr))
        ref = ir.Ref(expr.kind, frozenset(equation.indices), expr.loc, name)
        if ref.varies == expr.varies and isinstance(expr, ir.Call | ir.Reduce):
            self._named.setdefault(expr, ref)
        return ref

    def leaf(self, expr: Expr, hint: str) -> Expr:
        """`expr`, or a name for it."""
        if not isinstance(expr, ir.Call | ir.Reduce):
            return expr
        stem = hint.removesuffix("_part")
        expr = nodes.mapped(expr, lambda part: self.leaf(part, f"{stem}_part"))
        if expr not in self._named:
            name = fresh(f"{stem}_{expr.op}" if isinstance(expr, ir.Reduce) else hint, self._taken)
            self.own.add(name)
            self.define(Equation(name, ir.ordered(expr.varies), expr, expr.loc))
        return self._named[expr]

    def give(self, to: Expr, share: _Share, over: frozenset[ir.Index]) -> None:
        """`share` has a value for each place of `over`, of which `to` may stand for many."""
        if not isinstance(to, ir.Ref) or isinstance(to, ir.Position) or to.name not in self._active:
            return
        if to.at:
            return self._give_to_neighbours(to, share, over)
        value, own = share.value, ir.blocks_of(to.varies)
        for index, block in sorted(ir.blocks_of(over).items()):
            if own.get(index) != block:
                if block > 1:  # A sum meets a block's value once for each of its elements.
                    value = _build(to.loc)("/", value, _count(index, block, to.loc))
                value = nodes.reduce("sum", index, value, own.get(index), to.loc)
        return self.shares[to.name].append(share._replace(value=value))

    def _give_to_neighbours(self, to: ir.Ref, share: _Share, over: frozenset[ir.Index]) -> None:
        """Each column collects from the few that may have read it: itself, xor a distance."""
        loc, f, found = to.loc, _build(to.loc), []
        if to.name in self._matrices and is_own(to.at[0], ir.M) and not ir.names_in(to.at[1]):
            with suppress(Problem):
                found = distances(to.at[1]) if {i.name for i in to.at[1].varies} == {"n"} else []
        if not found:
            cause = f"`{to.name}` is gathered here, and a gather has no derivative"
            raise Problem(loc, cause, "gather it beforehand, and pass the result")
        value = share.value
        if (block := ir.blocks_of(over)["n"]) > 1:
            value = f("/", value, float(block))
        for distance in found:
            partner, name = _partner(distance, loc), fresh(f"d{to.name}_sent", self._taken)
            sent = f("if", f("==", to.at[1], partner), value, 0.0)
            self.equations.append(Equation(name, (ir.M, ir.N), sent, loc))
            ref = ir.Ref("real", frozenset({ir.M, ir.N}), loc, name)
            received = nodes.subscripted(ref, (to.at[0], partner)) if distance else ref
            self.shares[to.name].append(_Share(received, True))

    def total(self, name: str) -> _Share:
        (value, _), *others = shares = self.shares[name]
        for other, _ in others:
            value = self.leaf(_build(value.loc)("+", value, other), f"d{name}_part")
        return _Share(self.leaf(value, f"d{name}"), any(share.chosen for share in shares))

    def go_back(self, equation: Equation) -> None:
        if equation.name not in self.shares:
            return
        (g, chosen), expr = self.total(equation.name), equation.expr
        over, f = frozenset(equation.indices), _build(expr.loc)
        if equation.name in self._meanings or isinstance(expr, ir.Ref):
            return self.give(self._meanings.get(equation.name, expr), _Share(g, chosen), over)
        y = ir.Ref("real", over, expr.loc, equation.name)
        if isinstance(expr, ir.Reduce):
            if expr.op != "sum":
                body = expr.body if expr.op == "max" else f("negate", expr.body)
                best = nodes.reduce("argmax", expr.index, body, expr.block, expr.loc)
                here = nodes.position(ir.Index(expr.index), expr.loc)
                g, chosen = f("if", f("==", here, best), g, 0.0), True
            return self.give(expr.body, _Share(g, chosen), over | {ir.Index(expr.index)})
        assert isinstance(expr, ir.Call)
        function, args = exact_name(expr).partition(" ")[0], expr.args
        if function in ("if", *_FIRST_WINS):
            first = f(_FIRST_WINS[function], *args) if function in _FIRST_WINS else args[0]
            self.give(args[-2], _Share(f("if", first, g, 0.0), True), over)
            self.give(args[-1], _Share(f("if", first, 0.0, g), True), over)
        elif function not in FLAT:
            for arg, value in zip(args, _RULES[function](f, g, y, *args), strict=True):
                if chosen and function not in _KEEP_ZERO:
                    value = f("if", f("==", g, 0.0), 0.0, value)
                self.give(arg, _Share(value, chosen), over)
        return None


def _meaning(expr: Expr) -> Expr | None:
    """The same value, from operations that have rules. Its operands are names or constants."""
    f = _build(expr.loc)
    if isinstance(expr, ir.Extern):
        given = dict(zip(expr.callee.params, expr.args, strict=True))
        return nodes.rewritten(expr.callee.meaning, given)
    if isinstance(expr, ir.Reduce) and expr.op == "mean":
        return f("/", replace(expr, op="sum"), _count(expr.index, expr.block, expr.loc))
    if isinstance(expr, ir.Call) and expr.function == "clamp":
        return f("min", f("max", *expr.args[:2]), expr.args[2])
    return None


def _partner(distance: int, loc: ir.Loc) -> Expr:
    """n xor `distance`."""
    f, column = _build(loc), nodes.position(ir.N, loc)
    found: Expr = column
    for bit in (1 << at for at in range(distance.bit_length()) if distance >> at & 1):
        is_set = f("%", nodes.position(ir.Index("n", bit), loc), nodes.const(2, loc))
        found = f(
            "-", f("+", found, nodes.const(bit, loc)), f("*", nodes.const(2 * bit, loc), is_set)
        )
    return found


def _count(index: str, block: int | None, loc: ir.Loc) -> Expr:
    return nodes.reduce("sum", index, nodes.const(1.0, loc), block, loc)


def _build(loc: ir.Loc) -> Build:
    def call(function: str, *terms: Term) -> Expr:
        args = [nodes.const(term, loc) if isinstance(term, float) else term for term in terms]
        values = [arg.value if isinstance(arg, ir.Const) else None for arg in args]
        if function == "if" and values[0] is not None:
            return args[1 if values[0] else 2]
        if function in ("==", "-") and values[0] is not None and values[1] is not None:
            return nodes.const(
                values[0] == values[1] if function == "==" else values[0] - values[1], loc
            )
        if function in ("*", "^") and values[1] == 1:
            return args[0]
        return args[1] if function == "*" and values[0] == 1 else nodes.call(function, loc, *args)

    return call


def _tidied(equations: tuple[Equation, ...], found: dict[str, Expr], own: set[str]) -> Gradients:
    """Writes out the steps that are used once. A reduction keeps a name."""
    roots = [*found.values(), *(equation.expr for equation in equations)]
    uses = Counter(n.name for root in roots for n in ir.walk(root) if type(n) is ir.Ref)
    inline: dict[str, Expr] = {}
    kept = []
    for equation in equations:
        expr = nodes.rewritten(equation.expr, inline)
        small = not isinstance(expr, ir.Reduce) and max(_depths(expr)) < _DEEPEST
        if equation.name in own and uses[equation.name] == 1 and small:
            inline[equation.name] = expr
        else:
            kept.append(replace(equation, expr=expr))
    return Gradients(tuple(kept), {n: nodes.rewritten(e, inline) for n, e in found.items()})


def _depths(expr: Expr, depth: int = 1) -> Iterator[int]:
    yield depth
    for arg in expr.args if isinstance(expr, ir.Call) else ():
        yield from _depths(arg, depth + 1)

"""A spec's equations as the lines of a C++ functor.

What is the same for every row goes to the constructor, per-row values are scalars, and per-element
values are arrays over the elements that a lane holds.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from opforge.dsl import ir, nodes
from opforge.dsl.reductions import REDUCTIONS
from opforge.lowering.marks import mark
from opforge.lowering.printer import C_KINDS, Names, cite, expression

COLUMN = "@d"  # The input that has each element's index, for equations that read that.

_WORDS = {"+": "plus", "-": "minus", "*": "times", "/": "over", "^": "to_the"}
_NUMBERS = {0: "zero", 1: "one", 2: "two", 0.5: "half"}
_LONGEST_NAME = 28


@dataclass(frozen=True)
class Routine:
    name: str
    returns: str
    parameters: tuple[str, ...]
    members: tuple[str, ...]
    setup: tuple[str, ...]
    body: tuple[str, ...]
    arrays: int = 0  # How many values it computes for each element.
    in_step: bool = False  # Whether it reduces a row within a pass over a bag.
    by_table: bool = False  # Whether its constructor takes a table's number.


@dataclass(frozen=True)
class Input:
    """An argument of the functor. It takes the value named `result`, if that is given."""

    name: str
    kind: ir.Kind = "real"
    per_element: bool = False
    result: str | None = None


def routine(
    name: str,
    inputs: Sequence[Input],
    slots: Mapping[str, int],
    equations: Sequence[ir.Equation],
    returned: ir.Expr | None = None,
    team: bool = False,
    by_table: Sequence[str] = (),
) -> Routine:
    """`slots` places parameters and table-wide values in the constructor's `values`.

    Each table has a value for each of `by_table`, after those of the table before it.
    """
    writer = Writer(inputs, slots, by_table)
    for equation in equations:
        with writer.lines_from(equation.loc):
            writer.define(equation)
    marks = {equation.name: mark(equation.loc) for equation in equations}
    for item in inputs:
        if item.result:
            each = marks[item.result] + "EACH(e, HELD) " * item.per_element
            writer.body.append(f"{each}{writer.spell(item.name)} = {writer.spell(item.result)};")
    if returned is not None:
        if not equations and returned.loc.line:
            writer.body.append(cite(returned.loc))
        writer.owner = "result"
        with writer.lines_from(returned.loc):
            writer.body.append(f"return {writer.print(returned)};")
    parameters = ["const Team& team"] * team + [writer.parameter(item) for item in inputs]
    return writer.finished(name, parameters, C_KINDS[returned.kind] if returned else "void")


def _with_columns(expr: ir.Expr) -> ir.Expr:
    if not isinstance(expr, ir.Position):
        return nodes.mapped(expr, _with_columns)
    column, block = ir.Ref("int", expr.varies, expr.loc, COLUMN), expr.index.block
    return (
        column if block == 1 else nodes.call("//", expr.loc, column, nodes.const(block, expr.loc))
    )


def _first_best(node: ir.Reduce) -> ir.Expr:
    """An `argmax` over a row, from reductions of reals."""
    loc, term = node.loc, node.body
    best = nodes.call("==", loc, term, replace(node, kind="real", op="max"))
    wins = nodes.call("or", loc, best, nodes.call("!=", loc, term, term))
    column = nodes.as_real(nodes.position(ir.D, loc))
    columns = nodes.call("if", loc, wins, column, nodes.const(math.inf, loc))
    return nodes.call("int", loc, nodes.reduce("min", "d", columns, node.block, loc))


def _in_words(expr: ir.Expr) -> str:
    """Such as `one minus b1`, to name a part of an equation. Empty if that would not be plain."""
    if isinstance(expr, ir.Const):
        return _NUMBERS.get(expr.value, "")
    if isinstance(expr, ir.Ref):
        return expr.name.replace("'", "_next")
    if not isinstance(expr, ir.Call) or any(isinstance(arg, ir.Call) for arg in expr.args):
        return ""
    words = [_in_words(arg) for arg in expr.args]
    if expr.function in _WORDS and len(words) == 2:
        words.insert(1, _WORDS[expr.function])
    else:
        words.insert(0, "minus" if expr.function == "negate" else expr.function)
    name, plain = " ".join(words), all(word[:1].isalpha() for word in words)
    return name if plain and len(name) <= _LONGEST_NAME else ""


class Writer:
    def __init__(
        self, inputs: Sequence[Input], slots: Mapping[str, int], by_table: Sequence[str] = ()
    ) -> None:
        self.names, self.slots, self.by_table = Names(), slots, by_table
        self.members: list[str] = []
        self.setup: list[str] = []
        self.body: list[str] = []
        self.varying = {item.name for item in inputs}
        self.arrays = {item.name for item in inputs if item.per_element}
        self.has_arrays, self.given_arrays = bool(self.arrays), len(self.arrays)
        self.known = set(self.varying)
        self.hoisted: dict[ir.Expr, str] = {}
        self.divisors: set[str] = set()
        self.places: dict[int, str] = {}  # The name of each slot that is read.
        self.owner = ""  # The equation that is being written.

    def finished(self, name: str, parameters: Sequence[str], returns: str = "void") -> Routine:
        places = ", ".join(f"{place} = {slot}" for slot, place in sorted(self.places.items()))
        members = (*[f"enum {{ {places} }};  // In `values`."] * bool(places), *self.members)
        arrays = len(self.arrays) - self.given_arrays
        lines = tuple(self.setup), tuple(self.body)
        by_table = not self.known.isdisjoint(self.by_table)
        return Routine(name, returns, (*parameters,), members, *lines, arrays, by_table=by_table)

    @contextmanager
    def lines_from(self, loc: ir.Loc) -> Iterator[None]:
        """Marks the statements that are written meanwhile."""
        starts = [(lines, len(lines)) for lines in (self.setup, self.body)]
        yield
        for lines, start in starts:
            lines[start:] = [line + mark(loc) for line in lines[start:]]

    def parameter(self, item: Input) -> str:
        kind, name, const = C_KINDS[item.kind], self.names[item.name], "const " * (not item.result)
        if item.per_element:
            return f"{const}{kind} (&{name})[HELD]"
        return f"{kind}{'&' * bool(item.result)} {name}"

    def spell(self, name: str) -> str:
        return self.names[name] + "[e]" * (name in self.arrays)

    def citation(self, loc: ir.Loc) -> list[str]:
        return [cite(loc)] * bool(loc.line)

    def declare(self, name: str, per_element: bool) -> None:
        """A value of the body."""
        self.known.add(name)
        self.varying.add(name)
        self.arrays |= {name} if per_element else set()

    def define(self, equation: ir.Equation) -> None:
        kind, name = C_KINDS[equation.expr.kind], self.names[equation.name]
        equation = replace(equation, expr=_with_columns(equation.expr))
        citation = self.citation(equation.loc)
        self.owner = equation.name.replace("'", "_next")
        if self._uniform(equation.expr):
            value = expression(equation.expr, self._leaf)
            self.setup += citation
            self._member(kind, name, value)
        else:
            self.body += citation
            value = self.print(equation.expr)
            self.declare(equation.name, self.has_arrays and bool(equation.expr.varies))
            if equation.name in self.arrays:
                self.body += [f"{kind} {name}[HELD];", f"EACH(e, HELD) {name}[e] = {value};"]
            else:
                self.body.append(f"const {kind} {name} = {value};")
        self.known.add(equation.name)

    def print(self, expr: ir.Expr) -> str:
        return expression(self._hoist(_with_columns(expr)), self._leaf)

    def _uniform(self, expr: ir.Expr) -> bool:
        reduces = any(isinstance(node, ir.Reduce) for node in ir.walk(expr))
        return not reduces and self.varying.isdisjoint(ir.names_in(expr))

    def _member(self, kind: str, name: str, value: str) -> None:
        self.members.append(f"{kind} {name};")
        self.setup.append(f"{name} = {value};")

    def _hoist(self, expr: ir.Expr, in_loop: bool = False) -> ir.Expr:
        """`expr` with its largest parts named that are the same for every row, or every element."""
        if not isinstance(expr, ir.Call):
            return expr
        uniform = self._uniform(expr)
        if not uniform and (expr.varies or not in_loop):
            args = tuple(
                self._hoist(arg, self.has_arrays and bool(expr.varies)) for arg in expr.args
            )
            if expr.function == "/" and self.has_arrays and expr.varies and not args[1].varies:
                args = (args[0], self._divisor(args[1]))
            return replace(expr, args=args)
        if expr not in self.hoisted:
            value = expression(expr, self._leaf) if uniform else self.print(expr)
            name = _in_words(expr) or f"{self.owner} term"
            while name in self.known:
                name += " "  # `Names` numbers those that would be spelled alike.
            self.hoisted[expr] = name
            self.known.add(name)
            if uniform:
                self._member(C_KINDS[expr.kind], self.names[name], value)
            else:
                self.body.append(f"const {C_KINDS[expr.kind]} {self.names[name]} = {value};")
        return ir.Ref(expr.kind, expr.varies, expr.loc, self.hoisted[expr])

    def _divisor(self, expr: ir.Expr) -> ir.Expr:
        """What all of a row's elements are divided by is inverted once."""
        if isinstance(expr, ir.Const):
            return expr
        value = expression(expr, self._leaf)
        if (name := f"over {value}") not in self.divisors:
            self.known.add(name)
            self.divisors.add(name)
            self.body.append(f"const Divisor {self.names[name]}({value});")
        return ir.Ref(expr.kind, expr.varies, expr.loc, name)

    def _leaf(self, node: ir.Ref | ir.Reduce) -> str:
        if isinstance(node, ir.Reduce):
            return self._reduce(node)
        if node.name not in self.known:
            self.known.add(node.name)
            value = "step"
            if node.name in self.slots:
                place = self.places[self.slots[node.name]] = f"{self.names[node.name]}slot"
                own = f" + {len(self.by_table)} * table" * (node.name in self.by_table)
                value = f"values[{place}{own}]"
            self._member(C_KINDS[node.kind], self.names[node.name], value)
        return self.spell(node.name)

    def _reduce(self, node: ir.Reduce) -> str:
        if REDUCTIONS[node.op].ranks:
            return self.print(_first_best(node))
        if node not in self.hoisted:
            term, reducer = self.print(node.body), REDUCTIONS[node.op]
            start, join = reducer.start, reducer.join
            self.hoisted[node] = name = self.names.fresh(f"{self.owner} {node.op}")
            own, each = (
                f"{name}[e / VEC]" if node.block else name,
                "EACH(e, HELD) if (team.has(e / VEC))",
            )
            adding = f"{each} {own} = {join}()({own}, {term});"
            if block := node.block:
                size = f"of_clamp(team.dim - team.column(p) / {block} * {block}, 1, {block})"
                self.hoisted[node] = own
                self.body += [
                    f"float {name}[PIECES];",
                    f"EACH(p, PIECES) {name}[p] = {start};",
                    adding,
                    f"reduce_blocks<{block}>(team, {name}, {join}());",
                    *[f"EACH(p, PIECES) {name}[p] /= {size};"] * reducer.averages,
                ]
            else:
                total = f"team.reduce({name}, {join}()){' / team.dim' * reducer.averages}"
                self.body += [f"float {name} = {start};", adding, f"{name} = {total};"]
        return self.hoisted[node]

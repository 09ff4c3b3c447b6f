"""A pooling that is no weighted sum, as passes over a bag's lookups.

A walk over each bag, before any row changes, saves what the bag's lookups share. From that, the
update computes a lookup's gradient element by element, and so stores no array of them. The forward
is that walk, unless the gradient has a reduction that reads `dy`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from opforge.dsl import ir, nodes
from opforge.dsl.folding import fresh
from opforge.dsl.ir import D, Equation, Expr, J
from opforge.dsl.pooling import backward, without_j
from opforge.dsl.reductions import REDUCTIONS
from opforge.lowering.embedding.routines import COLUMN, Input, Routine, Writer, routine

_POSITION, _FOUND, _AT, _ID = "@j", "@found", "@at", "@id"
_OF_A_BAG = (Input("bag_len", "int"), Input(ir.DIM, "int"), Input(COLUMN, "int", True))
_OF_A_LOOKUP = (Input(_POSITION, "int"), Input("sample_weight"), Input("w", per_element=True))


@dataclass(frozen=True)
class Saved:
    """What an update needs: arrays for each bag, and single values for each lookup.

    An array of ints holds positions in its bag.
    """

    equations: tuple[Equation, ...]
    arrays: tuple[Expr, ...]
    singles: tuple[Expr, ...]
    gradient: ir.Formula  # Of a lookup. It reads those as `@array0`, `@single0` and so on.
    by_forward: bool  # If so, none of them depends on `dy`, which `gradient` reads itself.

    @cached_property
    def reads_row(self) -> bool:
        return "w" in ir.inputs_of(self.gradient)

    @cached_property
    def selects(self) -> bool:
        """Whether a bag leaves only positions, as a maximum does. Most of a gradient is then 0."""
        return bool(self.arrays) and all(each.kind == "int" for each in self.arrays)

    @cached_property
    def notes(self) -> int:
        """The words for each lookup. If its row is read, the last is its id."""
        return len(self.singles) + self.reads_row


def saved_by(op: ir.Embedding) -> Saved:
    formula = _tight(backward(op).formula("w"))
    definitions = {equation.name: equation.expr for equation in formula.equations}
    uniform = {param.name for param in op.params}
    for equation in formula.equations:
        if _is_uniform(equation.expr, uniform):
            uniform.add(equation.name)
    late = {"dy"}
    for equation in formula.equations:
        if not late.isdisjoint(ir.names_in(equation.expr)):
            late.add(equation.name)
    reductions = (node for node in formula.nodes() if isinstance(node, ir.Reduce))
    by_forward = late.isdisjoint(ir.names_in(*reductions))
    kept: dict[bool, list[Expr]] = {True: [], False: []}

    def cut(expr: Expr) -> Expr:
        """Saves its largest parts that do not vary with both indices. Ints must fit 32 bits."""
        if (isinstance(expr, ir.Position) and expr.index == D) or _is_uniform(
            expr, {*uniform, ir.DIM}
        ):
            return expr
        source = definitions.get(expr.name, expr) if type(expr) is ir.Ref else expr
        is_leaf = isinstance(source, ir.Reduce) or (source is expr and isinstance(expr, ir.Ref))
        waits = by_forward and not late.isdisjoint(ir.names_in(expr))
        if waits or expr.varies == {J, D} or not (expr.kind == "real" or is_leaf):
            return nodes.mapped(expr, cut)
        alike = kept[wide := D in expr.varies]
        alike += [expr] * (expr not in alike)
        name = f"@{'array' if wide else 'single'}{alike.index(expr)}"
        return ir.Ref(expr.kind, expr.varies, expr.loc, name)

    equations: list[Equation] = []
    wanted = ir.names_in(result := cut(formula.result))
    for equation in reversed(formula.equations):
        if equation.name in wanted:
            equations.insert(0, replace(equation, expr=cut(equation.expr)))
            wanted |= ir.names_in(equations[0].expr)
    gradient = ir.Formula(tuple(equations), result)
    return Saved(formula.equations, tuple(kept[True]), tuple(kept[False]), gradient, by_forward)


def _is_uniform(expr: Expr, names: set[str]) -> bool:
    plain = not any(isinstance(node, ir.Reduce | ir.Position) for node in ir.walk(expr))
    return plain and ir.names_in(expr) <= names


def _tight(formula: ir.Formula) -> ir.Formula:
    """Each name varies with just what its value does."""
    refs: dict[str, Expr] = {}
    equations = []
    for equation in formula.equations:
        expr = nodes.rewritten(equation.expr, refs)
        refs[equation.name] = ir.Ref(expr.kind, expr.varies, equation.loc, equation.name)
        equations.append(replace(equation, indices=ir.ordered(expr.varies), expr=expr))
    return ir.Formula(tuple(equations), nodes.rewritten(formula.result, refs))


def forward(op: ir.Embedding, slots: Mapping[str, int]) -> Routine:
    """A bag with no lookup gives zeros."""
    assert op.pooling
    pooling = _tight(op.pooling)
    loc, zero = pooling.result.loc, nodes.const(0.0, pooling.result.loc)
    some = nodes.call(">", loc, nodes.reduce("max", "j", nodes.const(1.0, loc), None, loc), zero)
    output = nodes.call("if", loc, some, pooling.result, zero)
    if not (saved := saved_by(op)).by_forward:
        return _passes(slots, pooling.equations, output)
    own = {equation.name for equation in pooling.equations}
    equations = (*pooling.equations, *(e for e in saved.equations if e.name not in own))
    return _passes(slots, equations, output, saved.arrays, saved.singles, saved.reads_row)


def saving(op: ir.Embedding, slots: Mapping[str, int]) -> Routine:
    saved = saved_by(op)
    return _passes(slots, saved.equations, None, saved.arrays, saved.singles, saved.reads_row)


def weighing(op: ir.Embedding, slots: Mapping[str, int]) -> Routine:
    formula = _tight(backward(op).formula("sample_weight"))
    return _passes(slots, formula.equations, None, [], [formula.result])


def lookup_gradient(op: ir.Embedding, slots: Mapping[str, int]) -> Routine:
    saved = saved_by(op)
    formula = saved.gradient.changed(without_j)
    last = Equation("@dw", (D,), formula.result, formula.result.loc)
    inputs = [Input("@out", per_element=True, result=last.name), Input("w", per_element=True)]
    inputs += [Input("dy", per_element=True), *_OF_A_BAG[1:]]
    inputs += [Input(f"@array{at}", each.kind, True) for at, each in enumerate(saved.arrays)]
    inputs += [Input(f"@single{at}", each.kind) for at, each in enumerate(saved.singles)]
    return routine("Gradient", inputs, slots, (*formula.equations, last))


def _passes(
    slots: Mapping[str, int],
    equations: Sequence[Equation],
    output: Expr | None,
    arrays: Sequence[Expr] = (),
    singles: Sequence[Expr] = (),
    notes_row: bool = False,
) -> Routine:
    """A functor that gives `output` and `arrays` for its bag, and `singles` for each lookup."""
    taken = {*slots, *(equation.name for equation in equations)}
    results = [
        Equation(fresh("result", taken), ir.ordered(expr.varies), expr, expr.loc)
        for expr in (*arrays, *singles, *([output] if output else []))
    ]
    notes = [e.name for e in results[len(arrays) :][: len(singles)]] + [_ID] * notes_row
    staged = _with_named_totals(ir.needed((*equations, *results), [e.name for e in results]), taken)
    levels: dict[str, int] = {}  # How many passes a value waits for.
    for equation in staged:
        before = (levels.get(name, 0) for name in ir.names_in(equation.expr))
        levels[equation.name] = max(before, default=0) + _is_total(equation.expr)
    of_lookups = tuple(equation for equation in staged if J in equation.expr.varies)
    writer = _BagWriter(slots)
    for level in range(max(levels.values(), default=0) + 1):
        now = [e for e in staged if levels[e.name] == level and J not in e.expr.varies]
        if totals := [equation for equation in now if _is_total(equation.expr)]:
            known = all(levels.get(name, 0) < level for name in notes)
            writer.reduce(totals, notes if known else [], of_lookups)
            notes = [] if known else notes
        writer.define_all(equation for equation in now if equation not in totals)
    if output:
        writer.give("give(", results[-1].name)
    for number, equation in enumerate(results[: len(arrays)]):
        writer.give(f"save{'_positions' * (equation.expr.kind == 'int')}({number}, ", equation.name)
    if notes:
        writer.reduce([], notes, of_lookups)
    parameters = ["const Team& team", "const Lookups& bag"]
    functor = writer.finished("Pooling", [*parameters, *map(writer.parameter, writer.given)])
    return replace(functor, in_step=writer.in_step)


def _is_total(expr: Expr) -> bool:
    return isinstance(expr, ir.Reduce) and expr.index == "j"


def _with_named_totals(equations: Iterable[Equation], taken: set[str]) -> list[Equation]:
    """Each reduction over j is the whole of an equation."""
    staged: list[Equation] = []
    named: dict[Expr, ir.Ref] = {}

    def visit(expr: Expr) -> Expr:
        if isinstance(expr, ir.Position) and expr.index == J:
            return ir.Ref("int", expr.varies, expr.loc, _POSITION)
        if not (isinstance(expr := nodes.mapped(expr, visit), ir.Reduce) and _is_total(expr)):
            return expr
        if expr not in named:
            named[expr] = ir.Ref(expr.kind, expr.varies, expr.loc, fresh(f"bag {expr.op}", taken))
            staged.append(Equation(named[expr].name, ir.ordered(expr.varies), expr, expr.loc))
        return named[expr]

    for equation in equations:
        expr = visit(equation.expr)
        staged.append(replace(equation, expr=expr))
    return staged


class _BagWriter(Writer):
    def __init__(self, slots: Mapping[str, int]) -> None:
        self.given = (*_OF_A_BAG, Input("dy", per_element=True))
        super().__init__((*self.given, *_OF_A_LOOKUP), slots)
        self._walks, self.in_step = 0, False

    def define_all(self, equations: Iterable[Equation]) -> None:
        for equation in equations:
            with self.lines_from(equation.loc):
                self.define(replace(equation, expr=without_j(equation.expr)))

    def reduce(
        self, totals: Sequence[Equation], notes: Sequence[str], of_lookups: tuple[Equation, ...]
    ) -> None:
        """One pass gives them all, and each lookup's `notes`."""
        terms, ends = [], []
        for equation in totals:
            total = equation.expr
            assert isinstance(total, ir.Reduce)
            reducer, name = REDUCTIONS[total.op], self.names[equation.name]
            each, size, at = ("EACH(e, HELD) ", "[HELD]", "[e]") if total.varies else ("", "", "")
            with self.lines_from(equation.loc):
                self.body += self.citation(equation.loc)
                if reducer.ranks:
                    own = self.names.fresh(f"{equation.name} best")
                    self.body += [f"Best {own}{size};", f"of_i64 {name}{size};"]
                    joining = f"{each}{own}{at}.meet({self.names[_POSITION]}, "
                    ends.append(f"{each}{name}{at} = bag.position_of({own}{at});")
                else:
                    self.body += [f"float {name}{size};", f"{each}{name}{at} = {reducer.start};"]
                    joining = f"{each}{name}{at} = {reducer.join}()({name}{at}, "
                    ends.append(f"{each}{name}{at} = bag.join({name}{at}, {reducer.join}());")
            terms.append((equation, total.body, joining))
        noted = [ir.Ref("real", frozenset(), ir.Loc("", 0, 0, ""), name) for name in notes]
        start = self._open([*(term for _, term, _ in terms), *noted], of_lookups)
        found, position = self.names[_FOUND], self.names[_AT]
        for equation, term, joining in terms:
            with self.lines_from(equation.loc):
                self.owner = equation.name
                value = self.print(without_j(term))
                self.body.append(f"if ({found}) {joining}{value});")
        for number, name in enumerate(notes):
            value = f"of_i64(bag.a.ids[{position}])" if name == _ID else self.spell(name)
            self.body.append(f"if ({found}) bag.note({position}, {number}, {value});")
        self._close(*start)
        self.body += ends
        for equation in totals:
            self.declare(equation.name, bool(equation.expr.varies))

    def give(self, call: str, name: str) -> None:
        self.body.append(f"bag.{call}[&](int e) {{ return {self.spell(name)}; }});")

    def _open(
        self, values: Sequence[Expr], of_lookups: tuple[Equation, ...]
    ) -> tuple[int, set[Expr], set[str]]:
        """Starts a pass, with the equations that `values` need. Gives what `_close` takes."""
        own = ir.needed(of_lookups, ir.names_in(*values))
        parts = (node for root in (*values, *(e.expr for e in own)) for node in ir.walk(root))
        in_step = any(isinstance(node, ir.Reduce) for node in parts)
        self.in_step |= in_step
        parameters = [f"int {self.names[_AT]}", f"bool {self.names[_FOUND]}"]
        parameters += map(self.parameter, _OF_A_LOOKUP)
        flags, self._walks = f"{in_step}, {not self._walks}".lower(), self._walks + 1
        self.body.append(f"bag.each<{flags}>([&]({', '.join(parameters)}) {{")
        outside = len(self.body), set(self.hoisted), set(self.divisors)
        self.define_all(own)
        return outside

    def _close(self, start: int, hoisted: set[Expr], divisors: set[str]) -> None:
        self.body[start:] = [*(f"  {line}" for line in self.body[start:]), "});"]
        self.hoisted = {expr: name for expr, name in self.hoisted.items() if expr in hoisted}
        self.divisors = divisors

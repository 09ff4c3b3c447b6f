"""What every block checks alike: parameters, variants, rules, declarations and equations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from opforge.dsl import checked, ir, limits, nodes, syntax
from opforge.dsl.checked import Axis, Choice, TypeUse
from opforge.dsl.diagnostics import Problem, Report, suggest
from opforge.dsl.dtypes import DType
from opforge.dsl.expressions import Context, Overflow, Typer, kind_of, number, truth
from opforge.dsl.folding import Folder
from opforge.dsl.ir import Equation, Expr, Kind, Loc
from opforge.dsl.scopes import FileScope, Scope, Symbol, in_dependency_order, platform_of

S = TypeVar("S", bound=syntax.Node)

HOMES: dict[type[syntax.Node], tuple[str, ...]] = {
    syntax.Import: ("file",),
    syntax.Fn: ("file",),
    syntax.Code: ("file",),
    syntax.Type: ("file",),
    syntax.Math: ("optimizer", "embedding", "gemm", "quantizer", "file"),
    syntax.Variant: ("optimizer", "embedding", "gemm", "quantizer", "file"),
    syntax.Rule: ("optimizer", "embedding", "gemm", "quantizer", "schedule", "file"),
    syntax.Equation: ("optimizer", "embedding", "gemm", "quantizer", "file"),
    syntax.State: ("optimizer",),
    syntax.Read: ("optimizer",),
    syntax.Global: ("optimizer",),
    syntax.Table: ("embedding",),
    syntax.Update: ("embedding",),
    syntax.Output: ("embedding", "gemm", "quantizer"),
    syntax.Input: ("gemm", "quantizer"),
    syntax.Accumulate: ("gemm",),
    syntax.Group: ("gemm",),
    syntax.Tune: ("schedule",),
    syntax.Key: ("schedule",),
}
_NOUNS = {"equation": "an equation", "rule": "a rule", "code": "the body of an `extern fn`"}
_NO_RULE_REDUCTION = ("this must be a constant, so it cannot hold a reduction", "remove it")


def placed(statements: Iterable[syntax.Node], home: str, report: Report) -> Iterator[syntax.Node]:
    """The statements, with each that belongs elsewhere reported and made `Broken`."""
    for statement in statements:
        homes = HOMES.get(type(statement), (home,))
        if home in homes:
            yield statement
            continue
        word = type(statement).__name__.lower()
        what = _NOUNS.get(word, f"`{word}`")
        blocks = " or ".join(f"`{name}`" for name in homes if name != "file")
        fix = f"move it into a block: {blocks}" if blocks else "move it out of the block"
        where = "outside a block" if home == "file" else f"in `{home}`"
        report.add(statement.loc, f"{what} is not allowed {where}", fix)
        yield syntax.Broken(statement.loc, frozenset(_defined_by(statement)))


def _defined_by(statement: syntax.Node) -> list[str]:
    match statement:
        case syntax.Equation() | syntax.State() | syntax.Table():
            return [statement.target.text]
        case syntax.Input() | syntax.Output():
            return [target.text for target in statement.targets]
        case syntax.Fn() | syntax.Type() | syntax.Global() | syntax.Variant():
            return [statement.name]
        case syntax.Import():
            return [name.text for name in statement.names]
    return []


class Body:
    """The state of checking one block."""

    def __init__(self, block: syntax.Block, file: FileScope, report: Report):
        self.block, self.report = block, report
        self._errors_before = report.count
        shared = [] if block.keyword == "schedule" else file.shared
        if any(isinstance(statement, syntax.Math) for statement in block.body):
            shared = [statement for statement in shared if not isinstance(statement, syntax.Math)]
        self._statements = [*shared, *placed(block.body, block.keyword, report)]
        broken = {name for statement in self.all(syntax.Broken) for name in statement.names}
        self.scope = Scope(replace(file, broken=file.broken | broken), broken=broken)
        self.intact = not self.all(syntax.Broken)  # If not, nothing is reported as missing.
        self._file, self._typer, self._folder = file, Typer(report), Folder({})
        self._defined: dict[str, Loc] = {}
        self._room = limits.NODES
        self._failed = not self.intact

    def within_limits(self) -> bool:
        tensors = [
            t
            for kind in (syntax.Input, syntax.Output)
            for s in self.all(kind)
            for t in _defined_by(s)
        ]
        arguments = [
            *self.block.params,
            *self.all(syntax.State),
            *self.all(syntax.Global),
            *tensors,
        ]
        for count, limit, what in (
            (len(arguments), limits.ARGUMENTS, "parameters, states and tensors"),
            (len(self.all(syntax.Rule)), limits.RULES, "rules"),
        ):
            if count > limit:
                cause = f"this block is over the limit of {limit} {what}"
                self.report.add(self.block.loc, cause, "split it into several ops")
                return False
        return True

    @property
    def ok(self) -> bool:
        return not self._failed and self.report.count == self._errors_before

    def fail(self) -> None:
        """Marks the block as unusable for an error that was reported elsewhere."""
        self._failed = True

    def all(self, kind: type[S]) -> list[S]:
        return [statement for statement in self._statements if isinstance(statement, kind)]

    def one(self, kind: type[S]) -> S | None:
        found = self.all(kind)
        for extra in found[1:]:
            cause = f"a second `{kind.__name__.lower()}`: the first is on line {found[0].loc.line}"
            self.report.add(extra.loc, cause, "keep one; a variant can choose between cases")
        return found[0] if found else None

    def claim(self, name: str, loc: Loc) -> bool:
        """Whether `name` was free to define."""
        if name in self._defined:
            cause = f"`{name}` is already defined on line {self._defined[name].line}"
            is_state = name in self.scope.symbols and self.scope.symbols[name].noun == "state"
            fix = f"its next value is `{name}'`" if is_state else "choose another name"
            self.report.add(loc, cause, fix)
        elif name in self.scope.symbols or name in ("true", "false"):
            fix = "the updated row is `w'[d]`" if name == "w" else "choose another name"
            self.report.add(loc, f"`{name}` is built in, and cannot be defined", fix)
        else:
            self._defined[name] = loc
            return True
        self.intact = False
        return False

    def declare(self, name: str, loc: Loc, symbol: Symbol) -> None:
        if self.claim(name, loc):
            self.scope.symbols[name] = symbol

    def params(self, reserved: Iterable[str] = ()) -> tuple[checked.Param, ...]:
        params = []
        for param in self.block.params:
            if param.name in ("self", *reserved) and param.name not in self.scope.symbols:
                self.report.add(param.loc, f"a parameter cannot be `{param.name}`", "rename it")
            self.declare(param.name, param.loc, Symbol("parameter", "real"))
        for param in self.block.params:
            written = param.default
            default = self.static(written, "real", "a default", axes=False) if written else None
            params.append(checked.Param(param.name, default, param.loc))
        return tuple(params)

    def axes(self) -> tuple[Axis, ...]:
        for variant in self.all(syntax.Variant):
            values = self.distinct(variant.values)
            if len(values) > limits.AXIS_VALUES or len(self.scope.axes) == limits.AXES:
                most = f"{limits.AXES} variants of {limits.AXIS_VALUES} values"
                self.report.add(variant.loc, f"over the limit of {most}", "use parameters")
                self.scope.broken.add(variant.name)
            elif self.claim(variant.name, variant.loc):
                self.scope.axes[variant.name] = Axis(variant.name, values, variant.loc)
        return tuple(self.scope.axes.values())

    def distinct(self, words: Iterable[syntax.Word]) -> tuple[str, ...]:
        seen: dict[str, None] = {}
        for word in words:
            if word.text in seen:
                self.report.add(word.loc, f"`{word.text}` is listed twice", "remove one")
            seen[word.text] = None
        return tuple(seen)

    def interface(
        self, params: tuple[checked.Param, ...], axes: tuple[Axis, ...]
    ) -> checked.Interface:
        rules = self.rules(params=[param.name for param in params])
        ranges = tuple(r for r in rules if any(type(n) is ir.Ref for n in ir.walk(r.condition)))
        return checked.Interface(params, axes, tuple(r for r in rules if r not in ranges), ranges)

    def rules(self, static: bool = True, params: Iterable[str] = ()) -> tuple[checked.Rule, ...]:
        rules = []
        for rule in self.all(syntax.Rule):
            if static and rule.required:
                condition = self.static(rule.condition, "bool", "a rule", params=params)
            elif static:
                condition = self.static(rule.condition, "bool", "`prefer`")
            else:
                condition = self.value(rule.condition, "bool")
            if not (reason := (rule.reason or "").strip()):
                self.report.add(rule.loc, "a rule needs a reason", 'add `because "..."`')
            with self.report.catching():
                platform = platform_of(rule.platform)
                if condition:
                    rules.append(checked.Rule(rule.required, platform, condition, reason, rule.loc))
        return tuple(rules)

    def static(
        self,
        expr: syntax.Expr,
        kind: Kind | None,
        what: str,
        axes: bool = True,
        params: Iterable[str] = (),
    ) -> Expr | None:
        """A value that is constant once the variant is chosen, and `params` are set."""
        given = {name: self.scope.symbols[name] for name in params if name in self.scope.symbols}
        fix = "use only numbers" + ", parameters" * bool(given) + " and variants" * axes
        names = {*self.scope.symbols, *self._defined} - set(self.scope.axes if axes else ())
        symbols = {
            node.text: Symbol("", None, refusal=(f"{what} cannot depend on `{node.text}`", fix))
            for node, _ in syntax.walk(expr)
            if isinstance(node, syntax.Name) and node.text in names
        }
        scope = replace(
            self.scope, symbols=symbols | given, no_reductions=_NO_RULE_REDUCTION, built_in={}
        )
        return self.value(expr, kind, context=Context(scope if axes else replace(scope, axes={})))

    def value(
        self, expr: syntax.Expr, kind: Kind | None, context: Context | None = None
    ) -> Expr | None:
        """The typed and folded expression, converted to `kind` if there is one."""
        if self._room > 0 and self._file.nodes <= limits.FILE_NODES:
            steps = self._typer.steps
            try:
                with self.report.catching():
                    if typed := self._typer.check(expr, context or Context(self.scope)):
                        return self._folder.fold(self._charge(_convert(typed, kind), expr.loc))
            except Overflow as overflow:
                self.report.add(overflow.problem.loc, overflow.problem.cause, overflow.problem.fix)
                self._room = 0
            finally:
                self._file.nodes += self._typer.steps - steps
                if self._file.nodes > limits.FILE_NODES:
                    with self.report.catching():
                        raise nodes.too_large(expr.loc, limits.FILE_NODES, "file")
        self.fail()
        return None

    def _charge(self, expr: Expr, loc: Loc) -> Expr:
        try:
            self._room -= nodes.measure(expr, loc, self._room - 1)
        except Problem as problem:
            raise Overflow(problem) from None
        return expr

    def type_use(
        self, word: syntax.Word, legal: Callable[[DType], bool], cause: str, fix: str
    ) -> TypeUse | None:
        with self.report.catching():
            if use := self.scope.type_use(word):
                for dtype in use.dtypes:
                    if not legal(dtype):
                        raise Problem(word.loc, f"{cause} {dtype}", fix)
                kind_of(use)
                return use
        self.fail()
        return None

    def switch(self, word: syntax.Word | None, on: str, off: str, default: bool) -> Expr:
        """Whether a mode, given by name or by a variant, is `on`."""
        if word is None or word.text in (on, off):
            return nodes.const(word.text == on if word else default, self.block.loc)
        axis = self.scope.axes.get(word.text)
        if axis and not set(axis.values) <= {on, off}:
            cause = f"`{axis.name}` has values other than `{on}` and `{off}`"
            self.report.add(word.loc, cause, f"write `variant {axis.name} in {{{off}, {on}}}`")
        elif not axis and word.text not in self.scope.file.broken:
            cause = f"expected `{on}`, `{off}` or a variant, found `{word.text}`"
            self.report.add(word.loc, cause, suggest(word.text, [on, off, *self.scope.axes]))
        elif not axis:
            self.fail()
        return Choice("bool", nodes.NOWHERE, word.loc, word.text, on)

    def fast_math(self) -> Expr | None:
        math = self.one(syntax.Math)
        return self.switch(math.mode, "fast", "precise", default=False) if math else None

    def equations(self, targets: Mapping[str, Symbol], no_prime: str) -> tuple[Equation, ...]:
        """Checks every equation. `targets` fixes the kind and indices of those with a meaning."""
        given = {}
        for equation in self.all(syntax.Equation):
            if self.claim(name := equation.target.text, equation.loc):
                given[name] = equation
                self.scope.symbols[name] = Symbol("value", None)
        equations = []
        fix = "`x` is a state's old value and `x'` its next one; give each step its own name"
        for equation in in_dependency_order(given, self._uses, self.report, fix):
            name = equation.target.text
            if name.endswith("'") and name not in targets and name[:-1] not in self.scope.broken:
                primed = [target for target in targets if target.endswith("'")]
                cause = f"`{name[:-1]}` has no next value"
                self.report.add(equation.loc, cause, suggest(name, primed, no_prime))
                self.intact = False
            with self.report.catching():
                if typed := self.equation(equation, targets.get(name)):
                    equations.append(self._folder.equation(typed))
                    self.scope.symbols[name] = Symbol("value", typed.expr.kind, typed.indices)
        return tuple(equations)

    def _uses(self, equation: syntax.Equation) -> Iterator[tuple[str, Loc]]:
        values: set[Loc] = set()  # In `decay == l2`, `l2` is not an equation of that name.
        parts = (equation.value, *filter(None, (each.value for each in equation.target.subscripts)))
        for node in (node for part in parts for node, _ in syntax.walk(part)):
            match node:
                case syntax.Apply(_, "==" | "!=", (syntax.Name() as a, syntax.Name() as b)):
                    for axis, value in ((a, b), (b, a)):
                        known = self.scope.axes.get(axis.text)
                        if known and value.text in known.values:
                            values.add(value.loc)
                case syntax.Name(loc, text) if loc not in values:
                    yield text, loc

    def equation(self, equation: syntax.Equation, target: Symbol | None) -> Equation | None:
        left = equation.target
        if left.text in self.scope.scatters:
            return self._scatter(equation, target)
        indices = self.scope.indices(left)
        if target and target.kind and indices != target.indices:
            wanted = self.scope.spell(left.text, target.indices)
            cause = f"the {target.noun} is `{wanted}`, not `{self.scope.spell(left.text, indices)}`"
            raise Problem(left.loc, cause, f"write `{wanted} = ...`")
        bound = {index.name: s for index, s in zip(indices, left.subscripts, strict=True)}
        context = Context(self.scope, bound, {index.name: index.block for index in indices})
        expr = self.value(equation.value, target.kind if target else None, context)
        return Equation(left.text, indices, expr, left.loc) if expr else None

    def _scatter(self, equation: syntax.Equation, target: Symbol | None) -> Equation | None:
        """`y[row, n] = x` means `y[t, n] = sum(m: if row == t then x else 0)`."""
        left, scope = equation.target, self.scope
        first, *rest = left.subscripts
        roles, rows = scope.roles or {}, scope.scatters[left.text]
        if roles.get(rows) not in ir.EXTENTS:
            cause = "the rows of a scattered sum need an index of their own"
            raise Problem(left.loc, cause, f"declare or read it as `{left.text}[t, n]`")
        if scope.indices(replace(left, subscripts=tuple(rest))) != (ir.N,):
            raise Problem(left.loc, "only whole rows are scattered", "write `y[token[m], n] = ...`")
        if "g" in roles.values() and not scope.grouped:
            raise Problem(
                left.loc, "a batched GEMM cannot scatter", "use groups in place of the batch"
            )
        if target and target.kind == "int":
            raise Problem(left.loc, "a scattered sum is a real", "store `int(...)` of it")
        along_m = syntax.Subscript(first.loc, scope.spell("", [ir.M]).strip("[]"), 1)
        assert first.value
        row = self.value(first.value, None, Context(scope, {"m": along_m}))
        term = self.value(equation.value, "real", Context(scope, {"m": along_m, "n": rest[0]}))
        if row is None or term is None:
            return None
        if row.kind != "int":
            raise Problem(first.loc, "a subscript is an int", "use ints, and `//` to divide")
        index, loc = ir.Index(roles[rows]), left.loc
        here = nodes.call("==", loc, row, nodes.position(index, loc))
        chosen = nodes.call("if", loc, here, term, nodes.const(0.0, loc))
        return Equation(left.text, (index, ir.N), nodes.reduce("sum", "m", chosen, None, loc), loc)

    def restrict(
        self,
        expr: Expr,
        equations: tuple[Equation, ...],
        allowed: Callable[[str], bool],
        what: str,
        fix: str,
        reductions: bool = False,
    ) -> None:
        """Reports what `expr` reads, directly or not, that is not allowed."""
        used = ir.needed(equations, ir.names_in(expr))
        helpers = {equation.name for equation in equations if not equation.name.endswith("'")}
        for root in (expr, *(equation.expr for equation in reversed(used))):
            for node in ir.walk(root):
                if isinstance(node, ir.Reduce) and not reductions:
                    return self.report.add(node.loc, f"{what} cannot depend on a reduction", fix)
                if isinstance(node, ir.Position) and not reductions:
                    return self.report.add(node.loc, f"{what} cannot depend on an index", fix)
                if type(node) is ir.Ref and node.name not in helpers and not allowed(node.name):
                    name = node.name.removeprefix("@").split()[0]
                    return self.report.add(node.loc, f"{what} cannot depend on `{name}`", fix)
        return None


def _convert(expr: Expr, kind: Kind | None) -> Expr:
    if kind == "bool":
        return truth(expr)
    if kind == "int" and number(expr).kind == "real":
        raise Problem(expr.loc, "an integer dtype cannot hold a real", "convert it with `int(...)`")
    return nodes.as_real(number(expr)) if kind == "real" else expr

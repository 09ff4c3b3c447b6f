"""Types one expression: looks names up, checks indices and kinds, and expands `fn` calls."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opforge.dsl import advice, ir, limits, nodes, syntax
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.checked import Axis, Choice, Largest, TypeUse
from opforge.dsl.diagnostics import Problem, Report, suggest
from opforge.dsl.ir import Expr, Index, Loc
from opforge.dsl.lexer import RESERVED
from opforge.dsl.reductions import REDUCTIONS
from opforge.dsl.scopes import Function, Scope

_BUILTINS = {
    **{syntax.MINUS if name == "negate" else name: entry for name, entry in BUILTINS.items()},
    "pow": BUILTINS["^"],
}
FUNCTIONS = (
    *(name for name in _BUILTINS if name.isidentifier() and name not in RESERVED),
    *("isfinite", "cast", "largest"),
)
CONSTANTS = {"pi": math.pi, "inf": math.inf}
IN_FN = ("a `fn` works on single values, so it cannot hold a reduction", "reduce in an equation")


@dataclass(frozen=True)
class Context:
    scope: Scope
    bound: Mapping[str, syntax.Subscript] = field(default_factory=dict)  # By role.
    blocks: Mapping[str, int] = field(default_factory=dict)  # Of the equation's left side.
    arguments: Mapping[str, Expr | None] = field(default_factory=dict)
    call: syntax.Apply | None = None  # The outermost call being expanded.


class Overflow(Exception):
    """A limit was passed, which ends the typing of the whole expression."""

    def __init__(self, problem: Problem):
        self.problem = problem


class Typer:
    """None stands for a value whose error was reported; whatever uses it is None too."""

    def __init__(self, report: Report):
        self._report = report
        self.steps = 0

    def check(self, expr: syntax.Expr, context: Context, depth: int = 1) -> Expr | None:
        loc = context.call.loc if context.call else expr.loc
        self.steps += 1
        if depth > limits.DEPTH:
            raise Overflow(nodes.too_deep(loc))
        if self.steps > 2 * limits.NODES:
            raise Overflow(nodes.too_large(loc))
        try:
            if isinstance(expr, syntax.Number):
                return nodes.const(expr.value, loc)
            if isinstance(expr, syntax.Name):
                return (
                    self._access(expr, context, depth)
                    if _is_access(expr, context)
                    else _name(expr, context)
                )
            if isinstance(expr, syntax.Reduction):
                return self._reduction(expr, context, depth)
            return self._apply(expr, context, loc, depth)
        except Problem as problem:
            if context.call:
                self._report.add(loc, f"in `{context.call.function}`: {problem.cause}", problem.fix)
            else:
                self._report.add(problem.loc, problem.cause, problem.fix)
            return None

    def _reduction(self, expr: syntax.Reduction, context: Context, depth: int) -> Expr | None:
        scope, name = context.scope, expr.index.text
        if scope.no_reductions:
            raise Problem(expr.loc, *scope.no_reductions)
        op, ranks = "argmax" if expr.op == "argmin" else expr.op, scope.roles is not None
        if op not in REDUCTIONS or REDUCTIONS[op].ranks > ranks:
            fix = advice.for_reduction(expr.op, ranks)
            raise Problem(expr.loc, f"unknown reduction `{expr.op}`", fix)
        if scope.roles is None and name in ("row", "rows"):
            raise Problem(
                expr.loc,
                "rows update independently, so an equation cannot reduce across them",
                f"for a table-wide value, write `global NAME = {expr.op}(row: ...) every PERIOD`",
            )
        role = scope.role(name, expr.index.loc)
        block = context.blocks.get(role, 1)
        if role == "k" and (expr.op != "sum" or block > 1):
            cause = f"matrix cores can only sum products over the whole of `{name}`"
            raise Problem(expr.loc, cause, "compute this beforehand, and pass it as an input")
        if role == "g" or (role == "m" and scope.grouped):
            what = "groups" if scope.grouped else "the matrices of a batch"
            cause = f"{what} are computed apart, so nothing can reduce over `{name}`"
            raise Problem(expr.loc, cause, "output the terms, and reduce them afterwards")
        if role in ir.EXTENTS:
            cause = f"only a subscript reaches `{name}`, so nothing can reduce over it"
            raise Problem(expr.loc, cause, "do this in an op of its own")
        bound = {**context.bound, role: syntax.Subscript(expr.index.loc, name, 1)}
        body = self.check(expr.body, replace(context, bound=bound), depth + 1)
        if body is None:
            return None
        body = nodes.as_real(number(body))
        body = nodes.call("negate", expr.loc, body) if expr.op == "argmin" else body
        return nodes.reduce(op, role, body, block if block > 1 else None, expr.loc)

    def _access(self, name: syntax.Name, context: Context, depth: int) -> Expr | None:
        """A use whose subscripts are int expressions."""
        symbol = context.scope.symbols[name.text]
        if symbol.refusal:
            raise Problem(name.loc, *symbol.refusal)
        if symbol.kind is None:
            return None
        declared = context.scope.spell(name.text, symbol.indices)
        if len(name.subscripts) != len(symbol.indices):
            cause = f"the {symbol.noun} is `{declared}`, with {len(symbol.indices)} subscript(s)"
            raise Problem(name.loc, cause, "give it one for each index")
        at: list[Expr] = []
        for written, index in zip(name.subscripts, symbol.indices, strict=True):
            if index.name in ("g", "k"):
                if (
                    written.value
                    or context.scope.role(written.name, written.loc) != index.name
                    or written.block != index.block
                ):
                    cause = f"this subscript of `{declared}` cannot be computed"
                    raise Problem(written.loc, cause, "write it as it is declared")
                _check_bound(written, index, context)
                at += [nodes.position(index, written.loc)] * (index != ir.G)
            elif subscript := self._subscript(written, context, depth + 1):
                at.append(subscript)
            else:
                return None
        return nodes.subscripted(ir.Ref(symbol.kind, nodes.NOWHERE, name.loc, name.text), at)

    def _subscript(self, written: syntax.Subscript, context: Context, depth: int) -> Expr | None:
        if written.value is None:
            return _position(written, context)
        if (value := self.check(written.value, context, depth)) and value.kind != "int":
            raise Problem(written.loc, "a subscript is an int", "use ints, and `//` to divide")
        return value

    def _apply(self, expr: syntax.Apply, context: Context, loc: Loc, depth: int) -> Expr | None:
        name, file = expr.function, context.scope.file
        if name in file.functions:  # A spec's own names come before built-in ones.
            return self._call(expr, context, loc, depth)
        if name == "cast":
            return self._cast(expr, context, loc, depth)
        if name == "largest":
            return _largest(expr, context.scope, loc)
        if name in ("==", "!=") and (test := _variant_test(expr, context.scope)):
            return test if name == "==" else nodes.call("not", loc, test)
        if name in ("==", "!=") and any(_is_broken(arg, context.scope) for arg in expr.args):
            return None  # It may be a variant, and the other side one of its values.
        if name in ("sum", "mean"):
            raise Problem(expr.loc, f"`{name}` needs an index", f"write `{name}(d: ...)`")
        if name in ("argmax", "argmin") and context.scope.roles:
            raise Problem(expr.loc, f"`{name}` needs an index", f"write `{name}(n: ...)`")
        if name in ("max", "min") and len(expr.args) == 1:
            fix = f"write `{name}(d: ...)` or `{name}(a, b)`"
            raise Problem(expr.loc, f"`{name}` needs an index, or two values or more", fix)
        if name == "//":
            return self._floor_division(expr, context, loc, depth)
        checked = [self.check(arg, context, depth + 1) for arg in expr.args]
        args = [arg for arg in checked if arg is not None]
        if name == "isfinite":
            _check_arity(expr, ["x"])
            sizes = [_builtin("abs", [arg], loc) for arg in args]
            return _builtin("<", [*sizes, nodes.const(math.inf, loc)], loc) if args else None
        if builtin := _BUILTINS.get(name):
            if not (name in ("max", "min") and len(checked) > 2):
                _check_arity(expr, list("yx" if name == "atan2" else "abc"[: builtin.arity]))
            return _builtin(builtin.name, args, loc) if len(args) == len(checked) else None
        if name in file.broken:
            return None
        if name in {*context.arguments, *context.scope.symbols, *file.constants, *CONSTANTS}:
            fix = "indices go in `[ ]`, and a product is written with `*`"
            raise Problem(expr.loc, f"`{name}` is a value, not a function", fix)
        fix = advice.for_function(name, [*file.functions, *FUNCTIONS])
        raise Problem(expr.loc, f"unknown function `{name}`", fix)

    def _floor_division(
        self, expr: syntax.Apply, context: Context, loc: Loc, depth: int
    ) -> Expr | None:
        """The left side is judged first, since the right may be the words of a comment."""
        match expr.args:
            case (syntax.Name(_, name, ()), syntax.Number(_, int(block))) if (
                block > 1 and _is_index(name, context) and block <= limits.INDEX_BLOCK
            ):
                return _position(syntax.Subscript(expr.args[0].loc, name, block), context)
        args = []
        for side in expr.args:
            if (arg := self.check(side, context, depth + 1)) and arg.kind == "real":
                fix = "start a comment with `#`, or write `floor(a / b)` to divide and round down"
                raise Problem(expr.loc, "`//` divides ints, and here it has a real", fix)
            args += [arg] if arg else []
        return _builtin("//", args, loc) if len(args) == 2 else None

    def _cast(self, expr: syntax.Apply, context: Context, loc: Loc, depth: int) -> Expr | None:
        match expr.args:
            case (written, syntax.Name(_, _, ()) as name):
                value, use = self.check(written, context, depth + 1), context.scope.type_use(name)
            case _:
                raise Problem(expr.loc, "`cast` takes a value and a dtype", "write `cast(x, bf16)`")
        if value is None or use is None:
            return None
        to = Largest(kind_of(use), nodes.NOWHERE, loc, "largest()", use)
        return nodes.call("cast", loc, number(value), to)

    def _call(self, expr: syntax.Apply, context: Context, loc: Loc, depth: int) -> Expr | None:
        checked = [self.check(arg, context, depth + 1) for arg in expr.args]
        if (function := context.scope.file.functions[expr.function]) is None:
            return None
        fn, args = function.definition, [arg for arg in checked if arg is not None]
        params = [param.text for param in fn.params]
        _check_arity(expr, params)
        if len(args) < len(checked):
            return None
        inner = fn_context(function, own_arguments(fn) if fn.extern else list(args))
        value = self.check(fn.body, replace(inner, call=context.call or expr), depth + 1)
        if value is None or not fn.extern:
            return value
        callee = ir.ExternFn(fn.name, tuple(params), nodes.as_real(value), function.bodies, fn.loc)
        call = ir.Extern("real", nodes.NOWHERE, loc, "extern", (), callee)
        return nodes.with_args(call, (nodes.as_real(number(arg)) for arg in args))


def own_arguments(fn: syntax.Fn) -> list[Expr | None]:
    """What a `fn` is checked with before any call. Only those of an `extern fn` have a kind."""
    return [ir.Ref("real", nodes.NOWHERE, p.loc, p.text) if fn.extern else None for p in fn.params]


def fn_context(function: Function, args: list[Expr | None]) -> Context:
    names = [param.text for param in function.definition.params]
    scope = Scope(function.home, no_reductions=IN_FN)
    return Context(scope, arguments=dict(zip(names, args, strict=True)))


def number(expr: Expr) -> Expr:
    if expr.kind == "bool":
        fix = "write `(if CONDITION then 1 else 0)`"
        raise Problem(expr.loc, "expected a number, found a truth value", fix)
    return expr


def truth(expr: Expr) -> Expr:
    if expr.kind != "bool":
        raise Problem(expr.loc, "expected a truth value, found a number", "compare it: `x != 0`")
    return expr


def _check_arity(expr: syntax.Apply, params: list[str]) -> None:
    if len(expr.args) != len(params):
        takes = f"{len(params)} argument{'s' * (len(params) != 1)}"
        fix = f"write `{expr.function}({', '.join(params)})`"
        raise Problem(expr.loc, f"`{expr.function}` takes {takes}, not {len(expr.args)}", fix)


def _builtin(name: str, args: list[Expr], loc: Loc) -> Expr:
    typing = BUILTINS[name].typing
    if typing == "logic":
        return nodes.call(name, loc, *map(truth, args))
    condition = [truth(args.pop(0))] if typing == "select" else []
    if not (condition and all(arg.kind == "bool" for arg in args)):
        args = [number(arg) for arg in args]
    if typing == "convert":
        return args[0] if args[0].kind == name else nodes.call(name, loc, *args)
    if typing == "real" or any(arg.kind == "real" for arg in args):
        args = [nodes.as_real(arg) for arg in args]
    while len(args) > BUILTINS[name].arity:
        args[-2:] = [nodes.call(name, loc, *args[-2:])]
    return nodes.call(name, loc, *condition, *args)


def _is_broken(expr: syntax.Expr, scope: Scope) -> bool:
    if not isinstance(expr, syntax.Name) or expr.text in scope.symbols:
        return False
    return expr.text in scope.broken or expr.text in scope.file.broken


def _name(name: syntax.Name, context: Context) -> Expr | None:
    scope, text = context.scope, name.text
    constants = scope.file.constants
    is_own = text in scope.symbols or text in scope.axes
    if is_own and text in constants:
        cause = f"`{text}` is a constant of this file, and has another meaning in this block"
        raise Problem(name.loc, cause, "rename the constant")
    is_constant = text in constants or (
        text in CONSTANTS and not (is_own or _is_broken(name, scope))
    )
    if text in context.arguments or text in scope.axes or text in ("true", "false") or is_constant:
        if name.subscripts:
            raise Problem(name.subscripts[0].loc, f"`{text}` takes no index", f"write `{text}`")
        if text in context.arguments:
            return context.arguments[text]
        if text in scope.axes:
            return _axis_value(scope.axes[text], name.loc)
        if text in constants:
            return (value := constants[text]) and replace(value, loc=name.loc)
        return nodes.const(CONSTANTS.get(text, text == "true"), name.loc)
    if _is_broken(name, scope):
        return None
    if _is_index(text, context) and not name.subscripts:
        return _position(syntax.Subscript(name.loc, text, 1), context)
    if text not in scope.symbols and text in scope.built_in:
        return _built_in(name, context)
    if text not in scope.symbols:
        raise Problem(name.loc, f"unknown name `{text}`", _fix_for_unknown(text, context))
    symbol = scope.symbols[text]
    if symbol.refusal:
        raise Problem(name.loc, *symbol.refusal)
    if symbol.kind is None:
        return None
    if (indices := scope.indices(name)) != symbol.indices:
        declared = scope.spell(text, symbol.indices)
        cause = f"the {symbol.noun} is `{declared}`, not `{scope.spell(text, indices)}`"
        raise Problem(name.loc, cause, f"write `{declared}`")
    for subscript, index in zip(name.subscripts, indices, strict=True):
        _check_bound(subscript, index, context)
    return ir.Ref(symbol.kind, frozenset(indices) - {ir.G}, name.loc, text)


def _is_access(name: syntax.Name, context: Context) -> bool:
    scope = context.scope
    if scope.roles is None or name.text not in scope.symbols:
        return False
    pairs = zip(name.subscripts, scope.symbols[name.text].indices, strict=False)
    other_index = any(
        i.name in ir.EXTENTS and scope.roles.get(s.name) in ("m", "n") for s, i in pairs
    )
    return other_index or any(subscript.value for subscript in name.subscripts)


def _built_in(name: syntax.Name, context: Context) -> Expr:
    scope, indices = context.scope, context.scope.indices(name)
    forms = {ir.ordered(form.varies): form for form in scope.built_in[name.text]}
    if indices not in forms:
        known = " or ".join(f"`{scope.spell(name.text, each)}`" for each in forms)
        cause = f"there is no `{scope.spell(name.text, indices)}`"
        raise Problem(name.loc, cause, f"write {known}")
    for subscript, index in zip(name.subscripts, indices, strict=True):
        _check_bound(subscript, index, context)
    return replace(forms[indices], loc=name.loc)


def _is_index(text: str, context: Context) -> bool:
    """A spec's other names come first."""
    scope = context.scope
    indices = scope.roles or [bound.name for bound in context.bound.values()]
    others = (scope.symbols, scope.axes, scope.file.constants, scope.broken, scope.file.broken)
    return text in indices and not any(text in names for names in others)


def _position(written: syntax.Subscript, context: Context) -> Expr:
    index = Index(context.scope.role(written.name, written.loc), written.block)
    if index.name == "k":
        cause = f"matrix cores only multiply operands, so `{written.name}` is not a value"
        raise Problem(written.loc, cause, "mask an operand beforehand")
    _check_bound(written, Index("g") if index.name == "g" else index, context)
    return nodes.position(index, written.loc)


def _check_bound(subscript: syntax.Subscript, index: Index, context: Context) -> None:
    bound, name = context.bound.get(index.name), subscript.name
    if index == ir.G and context.scope.grouped and "m" in context.bound:
        return
    if bound is None:
        fix = f"add `{name}` to the left side, or reduce over it, as in `sum({name}: ...)`"
        raise Problem(subscript.loc, f"the index `{name}` is not bound here", fix)
    if bound.name != name:
        fix = f"write `{bound.name}`: different elements meet only through a reduction"
        raise Problem(subscript.loc, f"the index here is `{bound.name}`, not `{name}`", fix)
    if index.block % bound.block:
        cause = f"this varies inside a block of `{name} // {bound.block}`"
        raise Problem(subscript.loc, cause, f"reduce over the block, as in `max({name}: ...)`")


def _fix_for_unknown(text: str, context: Context) -> str:
    scope = context.scope
    if text.endswith("'") and text[:-1] in scope.symbols:
        return f"write `{text[:-1]}`, or define the next value `{text}` of a state"
    if text in scope.file.functions or text in FUNCTIONS:
        return f"call it: `{text}(...)`"
    if any(text == bound.name for bound in context.bound.values()):
        return f"it is an index here, and takes none itself: write `{text}`"
    for axis in scope.axes.values():
        if text in axis.values:
            return f"it is a value of a variant: write `{axis.name} == {text}`"
    usable = [name for name, symbol in scope.symbols.items() if not symbol.refusal]
    known = [*context.arguments, *usable, *scope.built_in, *scope.axes, *scope.file.constants]
    return advice.for_name(text, known, [*CONSTANTS, "true", "false"])


def _axis_value(axis: Axis, loc: Loc) -> Expr:
    if axis.kind is None:
        fix = f"compare it, as in `{axis.name} == {axis.values[0]}`"
        raise Problem(loc, f"the variant `{axis.name}` is not a number or a truth value", fix)
    return Choice(axis.kind, nodes.NOWHERE, loc, axis.name, "true" if axis.kind == "bool" else None)


def _variant_test(expr: syntax.Apply, scope: Scope) -> Expr | None:
    """`axis == value`, either way round, or `axis == axis`."""

    def has(axis: Axis, value: str) -> Expr:
        return Choice("bool", nodes.NOWHERE, expr.loc, axis.name, value)

    def text(side: syntax.Expr) -> str:
        if isinstance(side, syntax.Name) and not side.subscripts:
            return side.text
        return str(side.value) if isinstance(side, syntax.Number) else ""

    sides = [(scope.axes.get(text(a)), b) for a, b in (expr.args, expr.args[::-1])]
    for axis, other in sides:
        if axis and text(other) in axis.values:
            return has(axis, text(other))
    for axis, other in sides:
        if not axis or not text(other) or (axis.kind == "int" and isinstance(other, syntax.Name)):
            continue
        if twin := scope.axes.get(text(other)):
            test: Expr = nodes.const(False, expr.loc)
            for value in (value for value in axis.values if value in twin.values):
                both = nodes.call("and", expr.loc, has(axis, value), has(twin, value))
                test = nodes.call("or", expr.loc, test, both)
            return test
        cause = f"`{text(other)}` is not a value of `{axis.name}`"
        raise Problem(other.loc, cause, suggest(text(other), axis.values))
    return None


def _largest(expr: syntax.Apply, scope: Scope, loc: Loc) -> Expr | None:
    match expr.args:
        case (syntax.Name(_, _, ()) as name,):
            use = scope.type_use(name)
        case _:
            raise Problem(expr.loc, "`largest` takes a dtype", "write `largest(e4m3)`")
    if use is None:
        return None
    if len(use.dtypes) == 1:
        return nodes.const(use.dtypes[0].largest, loc)
    return Largest(kind_of(use), nodes.NOWHERE, loc, "largest()", use)


def kind_of(use: TypeUse) -> ir.Kind:
    integer = {dtype.is_integer for dtype in use.dtypes}
    if len(integer) > 1:
        raise Problem(use.loc, "this dtype is an integer in some cases only", "keep to one kind")
    return "int" if integer.pop() else "real"

"""Turns the rules of `grammar.lark` into syntax nodes as the parser reduces them."""

from dataclasses import replace
from typing import Any

from lark import Token, Transformer, v_args

from opforge.dsl import limits, syntax
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import Loc
from opforge.dsl.lexer import QUOTES
from opforge.dsl.syntax import Expr, Name, Subscript, Word

_F32_RANGE = (1e-45, 3.4028235e38)


class Located(Token):
    loc: Loc


def _word(token: Located) -> Word:
    return Word(token.loc, str(token))


def _maybe_word(token: Located | None) -> Word | None:
    return None if token is None else _word(token)


def _reason(string: Located | None) -> str | None:
    return None if string is None else "".join(c if c.isprintable() else " " for c in string[1:-1])


def _number(text: str, loc: Loc) -> int | float:
    value = abs(float(text))
    if text.lstrip("-").isdigit():
        if value >= 2**64 or abs(whole := _whole(text)) >= 2**63:
            raise Problem(loc, "this integer does not fit in 64 bits", "write a real, as in `1e20`")
        return whole
    if value > _F32_RANGE[1]:
        raise Problem(loc, "this number is too large for f32", "the largest is `largest(f32)`")
    if value < _F32_RANGE[0] and text.lower().partition("e")[0].strip("-0."):
        raise Problem(loc, "this number is 0 in f32", "the smallest normal number is 1.2e-38")
    return float(text)


def _whole(text: str) -> int:
    return int(text.lstrip("-0") or "0") * (-1 if text.startswith("-") else 1)


def _subscript(expr: Expr) -> Subscript:
    match expr:
        case Name(loc, text, ()) if not text.endswith("'"):
            return Subscript(loc, text, 1)
        case syntax.Apply(_, "//", (Name(loc, text, ()), syntax.Number(at, int(block)))):
            if not 1 <= block <= limits.INDEX_BLOCK:
                raise Problem(at, f"a block has 1 to {limits.INDEX_BLOCK} elements", "try 128")
            return Subscript(loc, text, block)
    return Subscript(expr.loc, "", 1, expr)


def _any_of(tests: list[Expr], loc: Loc) -> Expr:
    if len(tests) == 1:
        return tests[0]
    half = len(tests) // 2
    return syntax.Apply(loc, "or", (_any_of(tests[:half], loc), _any_of(tests[half:], loc)))


@v_args(inline=True)
class TreeBuilder(Transformer[Token, syntax.Node]):
    def _first(self, token: Located) -> Located:
        return token

    def _all(self, *items: Any) -> tuple[Any, ...]:
        return items

    family = strength = if_ = _first
    parameters = path = values = targets = _all

    def names(self, *names: Located) -> tuple[Word, ...]:
        return tuple(map(_word, names))

    def block(
        self, family: Located, name: Located, params: tuple[syntax.Parameter, ...] | None
    ) -> syntax.Block:
        return syntax.Block(name.loc, str(family), str(name), params or ())

    def schedule(self, name: Located, platform: Located | None) -> syntax.Block:
        return syntax.Block(name.loc, "schedule", str(name), platform=_maybe_word(platform))

    def parameter(self, name: Located, default: Expr | None) -> syntax.Parameter:
        return syntax.Parameter(name.loc, str(name), default)

    def import_(self, path: tuple[Located, ...], names: tuple[Word, ...]) -> syntax.Import:
        return syntax.Import(path[0].loc, tuple(map(str, path)), names)

    def fn(self, name: Located, params: tuple[Word, ...], body: Expr) -> syntax.Fn:
        return syntax.Fn(name.loc, str(name), params, body)

    def extern(self, fn: syntax.Fn) -> syntax.Fn:
        return replace(fn, extern=True)

    def code(self, platform: Located, quoted: Located) -> syntax.Code:
        if not quoted[len(QUOTES) :].endswith(QUOTES):
            raise Problem(quoted.loc, f"this `{QUOTES}` is never closed", f"add `{QUOTES}`")
        return syntax.Code(quoted.loc, _word(platform), quoted[len(QUOTES) : -len(QUOTES)])

    def math(self, mode: Located) -> syntax.Math:
        return syntax.Math(mode.loc, _word(mode))

    def type(self, name: Located, target: Located, reason: Located | None) -> syntax.Type:
        return syntax.Type(name.loc, str(name), _word(target), _reason(reason))

    def variant(self, name: Located, values: tuple[Word, ...]) -> syntax.Variant:
        return syntax.Variant(name.loc, str(name), values)

    def value(self, *parts: Located) -> Word:
        text, loc = "".join(parts), parts[0].loc
        if parts[-1].type == "NAME":
            return Word(loc, text)
        if not parts[-1].isdigit():
            raise Problem(loc, "a value is a name or a whole number", "make a real a parameter")
        return Word(loc, str(_number(text, loc)))

    def rule(self, strength: Located, condition: Expr, reason: Located | None) -> syntax.Rule:
        return syntax.Rule(strength.loc, strength == "require", condition, _reason(reason))

    def on(self, platform: Located, statement: syntax.Type | syntax.Rule) -> syntax.Node:
        return replace(statement, platform=_word(platform))

    def state(
        self, target: Name, dtype: Located, rounding: Located | None, initial: Expr | None
    ) -> syntax.State:
        return syntax.State(target.loc, target, _word(dtype), _maybe_word(rounding), initial)

    def table(
        self, target: Name, dtype: Located, rounding: Located | None, cached: Located | None
    ) -> syntax.Table:
        return syntax.Table(
            target.loc, target, _word(dtype), _maybe_word(rounding), _maybe_word(cached)
        )

    def input(self, targets: tuple[Name, ...], dtype: Located) -> syntax.Input:
        return syntax.Input(targets[0].loc, targets, _word(dtype))

    def output(self, targets: tuple[Name, ...] | None, dtype: Located) -> syntax.Output:
        return syntax.Output(targets[0].loc if targets else dtype.loc, targets or (), _word(dtype))

    def equation(self, target: Name, value: Expr) -> syntax.Equation:
        return syntax.Equation(target.loc, target, value)

    def read(self, value: Expr) -> syntax.Read:
        return syntax.Read(value.loc, value)

    def global_(self, name: Located, value: Expr, period: Expr) -> syntax.Global:
        return syntax.Global(name.loc, str(name), value, period)

    def update(self, name: Located) -> syntax.Update:
        return syntax.Update(name.loc, _word(name))

    def accumulate(self, mode: Located) -> syntax.Accumulate:
        return syntax.Accumulate(mode.loc, _word(mode))

    def group(self, index: Located, sizes: Located) -> syntax.Group:
        return syntax.Group(index.loc, _word(index), _word(sizes))

    def tune(self, knob: Located, values: tuple[Word, ...]) -> syntax.Tune:
        return syntax.Tune(knob.loc, str(knob), values)

    def key(self, *sizes: Expr) -> syntax.Key:
        return syntax.Key(sizes[0].loc, sizes)

    def prefix(self, function: Located, *args: Expr) -> Expr:
        return syntax.Apply(function.loc, str(function), args)

    def infix(self, left: Expr, operator: Located, right: Expr) -> Expr:
        return syntax.Apply(operator.loc, str(operator), (left, right))

    def negate(self, minus: Located, operand: Expr) -> Expr:
        if isinstance(operand, syntax.Number):
            return syntax.Number(minus.loc, -operand.value)
        return syntax.Apply(minus.loc, syntax.MINUS, (operand,))

    def member(self, left: Expr, keyword: Located, values: tuple[Word, ...]) -> Expr:
        if not isinstance(left, Name):
            raise Problem(keyword.loc, "`in` tests a name", "name this value in an equation")
        rights: list[Expr] = [
            syntax.Number(v.loc, int(v.text)) if v.text[0] in "-0123456789" else Name(v.loc, v.text)
            for v in values
        ]
        return _any_of([syntax.Apply(r.loc, "==", (left, r)) for r in rights], keyword.loc)

    def number(self, token: Located) -> Expr:
        return syntax.Number(token.loc, _number(token, token.loc))

    def reduction(self, op: Located, index: Located, body: Expr) -> Expr:
        return syntax.Reduction(op.loc, str(op), _word(index), body)

    def name(self, name: Located, subscripts: tuple[Subscript, ...] | None) -> Name:
        return Name(name.loc, str(name), subscripts or ())

    def subscripts(self, *exprs: Expr) -> tuple[Subscript, ...]:
        return tuple(map(_subscript, exprs))

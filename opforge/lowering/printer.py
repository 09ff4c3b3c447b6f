"""The one printer from IR expressions to C++, for every op family and target."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from opforge.dsl import ir
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.dtypes import DType
from opforge.lowering.marks import mark

C_KINDS: dict[ir.Kind, str] = {"real": "float", "int": "of_i64", "bool": "bool"}
_ATOM = 9
_POWERS = {2.0: "of_square", 3.0: "of_cube", 0.5: "sqrtf"}
# Per-element work uses forms that are within 2 ulp, and share work between elements.
_QUICK = {"/": "of_quick_div", "sqrt": "of_quick_sqrt"}

# In place of an `extern fn`'s name: all that `functions.py` needs to define it.
EXTERN = re.compile("\x03(.*?)\x04")

Leaf = Callable[[ir.Ref | ir.Reduce], str]


def c_type(dtype: DType) -> str:
    return "float" if dtype.name == "f32" else f"of_{dtype.name}"


class Names:
    """C names for a spec's names.

    Each ends in one underscore, which no keyword, macro or name of a skeleton does, so a user may
    call a value anything.
    """

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._given:
            self._given[name] = self.fresh(name.replace("'", "_next"))
        return self._given[name]

    def fresh(self, hint: str) -> str:
        stem = identifier(hint)
        taken = set(self._given.values())
        name, count = f"{stem}_", 1
        while name in taken:
            count += 1
            name = f"{stem}{count}_"
        self._given[f" {name}"] = name
        return name


def identifier(name: str) -> str:
    """`name` without the underscores that C++ reserves, and short enough for a file's name."""
    stem = re.sub(r"[\W_]+", "_", name, flags=re.ASCII)[:60].strip("_")
    return stem if stem[:1].isalpha() else f"v{stem}"


def comment(text: str) -> str:
    """A line comment that no text can escape from."""
    plain = "".join(c if " " <= c <= "~" else " " if c.isspace() else "?" for c in text[:200])
    return f"// {plain}".rstrip("\\ ")


def cite(loc: ir.Loc) -> str:
    """A comment with the spec's line. Folders are left out, so moving a spec keeps its source."""
    text = f"{PurePath(loc.file).name}:{loc.line}: {loc.text.partition('#')[0].strip()}"
    return comment(text) + mark(loc)


def literal(value: float | int | bool, kind: ir.Kind) -> str:
    if kind == "bool":
        return "true" if value else "false"
    if kind == "int":
        return f"{int(value)}LL" if value > -(2**63) else f"({int(value) + 1}LL - 1)"
    if math.isnan(value):
        return "of_nan()"
    if math.isinf(value):
        return "of_infinity()" if value > 0 else "-of_infinity()"
    return f"{np.float32(value)!s}f"


class Intrinsic(ir.Call):
    """A call that a skeleton has put in place of builtins. Its function is a name in C."""


def expression(expr: ir.Expr, leaf: Leaf) -> str:
    """`leaf` spells references and reductions, which depend on the skeleton."""
    return _print(expr, leaf)[0]


def _extern(fn: ir.ExternFn) -> str:
    names, code = Names(), fn.bodies[0] if fn.bodies else None

    def leaf(node: ir.Ref | ir.Reduce) -> str:
        assert isinstance(node, ir.Ref), "a `fn` has no reduction"
        return names[node.name]

    parts = {
        "name": fn.name,
        "c_name": f"extern_{identifier(fn.name)}",
        "citation": cite(fn.loc),
        "meaning_params": ", ".join(f"float {names[param]}" for param in fn.params),
        "meaning": expression(fn.meaning, leaf),
        "params": ", ".join(f"float {param}" for param in fn.params),
        "body": "",
    }
    if code:
        lines = code.text.split("\n")
        marks = [
            mark(replace(code.loc, line=code.loc.line + at, text="")) for at in range(len(lines))
        ]
        joined = [line.endswith("\\") for line in lines]  # No `#line` may come between these.
        marked = [
            line + marks[at] * (not any(joined[max(at - 1, 0) : at + 1]))
            for at, line in enumerate(lines)
            if line.strip() or 0 < at < len(lines) - 1
        ]
        parts |= {"mark": mark(code.loc), "body": "\n".join(marked), "end_mark": marks[-1]}
    return f"\x03{json.dumps(parts)}\x04"


def _print(expr: ir.Expr, leaf: Leaf) -> tuple[str, int]:
    """The text, and the precedence of its outermost operator."""
    if isinstance(expr, ir.Const):
        text = literal(expr.value, expr.kind)
        return text, 7 if text.startswith("-") else _ATOM
    if not isinstance(expr, ir.Call):
        return leaf(expr), _ATOM

    def operand(index: int, least: int = 0) -> str:
        text, precedence = _print(expr.args[index], leaf)
        return text if precedence >= least else f"({text})"

    def call(function: str, count: int = len(expr.args)) -> tuple[str, int]:
        return f"{function}({', '.join(operand(i) for i in range(count))})", _ATOM

    if isinstance(expr, Intrinsic):
        return call(expr.function)
    if isinstance(expr, ir.Extern):
        return call(_extern(expr.callee))
    builtin, last = BUILTINS[expr.function], expr.args[-1]
    if expr.function == "^" and isinstance(last, ir.Const) and last.value in _POWERS:
        return call(_POWERS[last.value], 1)
    if expr.function in _QUICK and len(expr.varies) and expr.kind == "real":
        return call(_QUICK[expr.function])
    level = builtin.precedence
    if level is None:
        return call(builtin.c)
    if builtin.arity == 1:
        return f"{builtin.c}{operand(0, level + 1)}", level
    if builtin.arity == 3:
        return f"{operand(0, level + 1)} ? {operand(1, level + 1)} : {operand(2, level)}", level
    left = level + (builtin.typing == "compare")
    return f"{operand(0, left)} {builtin.c} {operand(1, level + 1)}", level

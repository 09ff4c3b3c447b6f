"""What the name at a place in a spec means, and where it is defined. The spec may have errors."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from opforge.dsl import checked, ir, syntax
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.dtypes import DTYPES
from opforge.dsl.expressions import CONSTANTS, FUNCTIONS
from opforge.dsl.lexer import Lexeme, statements
from opforge.dsl.loader import File
from opforge.dsl.source import start_of

_TYPES = {"real": "f32", "int": "i64", "bool": "bool"}
_GIVEN = {
    "optimizer": {
        "w": ("w[d]: f32", "The row, before this update."),
        "g": ("g[d]: f32", "The row's gradient, summed over the batch."),
        "step": ("step: i64", "The number of this update, from 1."),
        "count": ("count: i64", "The row's lookups in this update."),
        "dim": ("dim: i64", "The length of the row."),
        "uniform": ("uniform[d]: f32", "Noise in (0, 1). Without an index, one for the row."),
        "normal": ("normal[d]: f32", "Normal noise. Without an index, one for the row."),
    },
    "embedding": {
        "sample_weight": ("sample_weight: f32", "The weight that the caller gave this lookup."),
        "bag_len": ("bag_len: i64", "The number of lookups in this bag."),
        "dim": ("dim: i64", "The length of a row."),
        "dy": ("dy[d]: f32", "The gradient of the output."),
    },
}


@dataclass(frozen=True)
class Meaning:
    """`signature` is in the spec's language. What is built in has no `home`."""

    signature: str
    note: str = ""
    home: tuple[File, ir.Loc] | None = None


def token_at(file: File, line: int, column: int) -> Lexeme | None:
    """A cursor just after a name still means that name."""
    touched = [
        token
        for statement in statements(file.text)
        for token in statement.tokens
        if token.loc.line == line and 0 <= column - token.loc.column <= len(token.text)
    ]
    return min(reversed(touched), key=lambda token: token.kind == "SYMBOL", default=None)


def meaning_of(file: File, token: Lexeme) -> Meaning | None:
    if token.kind not in ("NAME", "PRIMED"):
        return None
    name = token.text
    for top in file.statements:
        if isinstance(top, syntax.Import) and _in_path(top, token):
            if (other := file.imports.get(top.path)) is None:
                return None
            return Meaning(other.text.name, "", (other, start_of(other.text.name)))
        match _node_at(top, token.loc):
            case None:
                continue
            case syntax.Import(), _:
                return _global(file, name, object)
            case (_, syntax.Apply() | syntax.Reduction() | syntax.Fn()):
                return _global(file, name, syntax.Fn) or _built_in_function(name)
            case syntax.Update(), _:
                return _global(file, name, syntax.Block, "optimizer")
            case _, syntax.Block(keyword=keyword):
                return _global(file, name, syntax.Block, keyword.replace("schedule", ""))
            case (syntax.Variant(), syntax.Word()) | (_, syntax.Type()):
                return _type(file, name)
            case (_, syntax.Subscript() | syntax.Tune() | syntax.Rule()) | (syntax.Key(), _):
                return None
            case syntax.Reduction(index=index) | syntax.Group(index=index), node if node is index:
                return None
            case syntax.Apply(function="==" | "!=", args=(syntax.Name(text=axis), value)), node if (
                node is value and name in _values_of(file, top, axis)
            ):
                return _local(file, top, axis)
        return _local(file, top, name) or _type(file, name)
    return None


def _in_path(statement: syntax.Import, token: Lexeme) -> bool:
    start, at = statement.loc, token.loc
    before_names = all((at.line, at.column) < (n.loc.line, n.loc.column) for n in statement.names)
    return at.line == start.line and at.column >= start.column and before_names


def _node_at(top: syntax.Node, loc: ir.Loc) -> tuple[syntax.Node | None, syntax.Node] | None:
    """The innermost node that starts there, with its parent."""
    pending: list[tuple[syntax.Node | None, syntax.Node]] = [(None, top)]
    found = None
    while pending:
        parent, node = pending.pop()
        if node.loc == loc:
            found = parent, node
        for each in fields(node):
            value = getattr(node, each.name)
            children = value if isinstance(value, tuple) else (value,)
            pending += [(node, child) for child in children if isinstance(child, syntax.Node)]
    return found


def _visible(file: File, top: syntax.Node) -> Iterator[tuple[File, syntax.Node, syntax.Node]]:
    """The statements that may define a name for `top`, the nearest first, each with its block."""
    if isinstance(top, syntax.Block):
        yield from ((file, top, node) for node in (*top.params, *top.body))
        borrowed = [
            (s.optimizer.text, "optimizer") for s in top.body if isinstance(s, syntax.Update)
        ]
        lenders = {"schedule": [(top.name, "")], "embedding": borrowed}
        for name, keyword in lenders.get(top.keyword, ()):
            if found := _definition(file, name, syntax.Block, keyword):
                yield from (
                    each for each in _visible(*found) if isinstance(each[2], syntax.Variant)
                )
    yield from ((file, top, node) for node in file.statements if isinstance(node, syntax.Variant))


def _values_of(file: File, top: syntax.Node, axis: str) -> list[str]:
    variants = (node for _, _, node in _visible(file, top) if isinstance(node, syntax.Variant))
    return [value.text for node in variants if node.name == axis for value in node.values]


def _local(file: File, top: syntax.Node, name: str) -> Meaning | None:
    if isinstance(top, syntax.Fn):
        for param in (param for param in top.params if param.text == name):
            return Meaning(name, f"A parameter of `{top.name}`.", (file, param.loc))
    found = {type(each[2]): m for each in _visible(file, top) if (m := _declared(*each, name))}
    if {syntax.Output, syntax.Equation} <= set(found):  # One has its type, and one its value.
        return replace(found[syntax.Output], home=found[syntax.Equation].home)
    if found:
        return next(iter(found.values()))
    if own := _global(file, name, syntax.Equation):
        return own
    if isinstance(top, syntax.Block) and name in _GIVEN.get(top.keyword, ()):
        return Meaning(*_GIVEN[top.keyword][name])
    return Meaning(f"{name}: f32", "Built in.") if name in CONSTANTS else None


def _declared(file: File, block: syntax.Node, node: syntax.Node, name: str) -> Meaning | None:
    keyword = type(node).__name__.lower()
    match node:
        case syntax.Parameter(loc, text, default) if text == name:
            shown = f" = {default.value}" if isinstance(default, syntax.Number) else ""
            return Meaning(f"{name}: f32{shown}", "A parameter, set at run time.", (file, loc))
        case syntax.Variant(loc, text, values) if text == name:
            listed = ", ".join(value.text for value in values)
            return Meaning(f"variant {name} in {{{listed}}}", "Set at compile time.", (file, loc))
        case syntax.Global(loc, text) if text == name:
            return Meaning(f"global {name}: f32", "One value for all rows.", (file, loc))
        case syntax.Equation(loc, target) if target.text == name:
            return Meaning(_spelled(target) + _type_of(file, block, name), "", (file, loc))
        case syntax.State(_, target, dtype) | syntax.Table(_, target, dtype) if target.text == name:
            return Meaning(f"{keyword} {_spelled(target)}: {dtype.text}", "", (file, target.loc))
        case syntax.Input(_, targets, dtype) | syntax.Output(_, targets, dtype):
            for target in (target for target in targets if target.text == name):
                signature = f"{keyword} {_spelled(target)}: {dtype.text}"
                return Meaning(signature, "", (file, target.loc))
    return None


def _spelled(name: syntax.Name) -> str:
    parts = [(s.name or "...") + f" // {s.block}" * (s.block > 1) for s in name.subscripts]
    return f"{name.text}[{', '.join(parts)}]" if parts else name.text


def _type_of(file: File, block: syntax.Node, name: str) -> str:
    """Of an equation. It is not known while its block has an error."""
    assert isinstance(block, syntax.Block)
    owners = file.scope.optimizers if block.keyword == "optimizer" else file.ops
    owner: checked.Op | checked.Optimizer | None = owners.get(block.name)
    equations = owner.equations if owner else ()
    return next((f": {_TYPES[e.expr.kind]}" for e in equations if e.name == name), "")


def _definition(
    file: File, name: str, kind: type, keyword: str = ""
) -> tuple[File, syntax.Node] | None:
    """At the top of a file, or of one that it imports. With no `keyword`, a block is any op."""
    found = []
    for node in file.statements:
        match node:
            case syntax.Block() if node.keyword == "schedule" or keyword not in ("", node.keyword):
                pass
            case (
                syntax.Fn(name=text)
                | syntax.Type(name=text)
                | syntax.Block(name=text)
                | syntax.Equation(target=syntax.Name(text=text))
            ) if text == name and isinstance(node, kind):
                found.append(node)
    if found:
        return file, min(found, key=lambda node: getattr(node, "keyword", "") == "optimizer")
    for node in file.statements:
        if isinstance(node, syntax.Import) and any(word.text == name for word in node.names):
            other = file.imports.get(node.path)
            return _definition(other, name, kind, keyword) if other else None
    return None


def _global(file: File, name: str, kind: type, keyword: str = "") -> Meaning | None:
    if (found := _definition(file, name, kind, keyword)) is None:
        return None
    home, node = found
    for statement in statements(home.text):
        if any(token.loc == node.loc for token in statement.tokens):
            first, last = statement.tokens[0].loc, statement.tokens[-1]
            lines = list(home.text.lines[first.line - 1 : last.loc.line])
            lines[-1] = lines[-1][: last.loc.column - 1 + len(last.text)]
            lines[0] = lines[0][first.column - 1 :]
            return Meaning("\n".join(lines), "", (home, node.loc))
    return None


def _type(file: File, name: str) -> Meaning | None:
    if dtype := DTYPES.get(name):
        return Meaning(name, f"A dtype of {dtype.bits} bits, up to {dtype.largest:.7g}.")
    return _global(file, name, syntax.Type)


def _built_in_function(name: str) -> Meaning | None:
    if name not in FUNCTIONS:
        return None
    arguments = ", ".join("abc"[: BUILTINS[name].arity]) if name in BUILTINS else "..."
    return Meaning(f"{name}({arguments})", "Built in.")

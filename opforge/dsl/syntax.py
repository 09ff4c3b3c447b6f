"""The syntax tree: what a file says, before any name is looked up."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from opforge.dsl.ir import Loc

MINUS = "unary -"


@dataclass(frozen=True)
class Node:
    loc: Loc = field(repr=False)


@dataclass(frozen=True)
class Word(Node):
    text: str


@dataclass(frozen=True)
class Number(Node):
    value: int | float


@dataclass(frozen=True)
class Subscript(Node):
    """`name // block`; or with no name, any other `value`."""

    name: str
    block: int
    value: "Expr | None" = None


@dataclass(frozen=True)
class Name(Node):
    text: str
    subscripts: tuple[Subscript, ...] = ()


@dataclass(frozen=True)
class Apply(Node):
    """An operator, an `if`, a builtin or a `fn`."""

    function: str
    args: "tuple[Expr, ...]"


@dataclass(frozen=True)
class Reduction(Node):
    op: str
    index: Word
    body: "Expr"


Expr: TypeAlias = Number | Name | Apply | Reduction


@dataclass(frozen=True)
class Import(Node):
    path: tuple[str, ...]
    names: tuple[Word, ...]


@dataclass(frozen=True)
class Fn(Node):
    name: str
    params: tuple[Word, ...]
    body: Expr
    extern: bool = False


@dataclass(frozen=True)
class Code(Node):
    """The C++ body, on a platform, of the `extern fn` before it."""

    platform: Word
    text: str


@dataclass(frozen=True)
class Type(Node):
    name: str
    target: Word
    reason: str | None
    platform: Word | None = None


@dataclass(frozen=True)
class Variant(Node):
    name: str
    values: tuple[Word, ...]


@dataclass(frozen=True)
class Rule(Node):
    required: bool
    condition: Expr
    reason: str | None
    platform: Word | None = None


@dataclass(frozen=True)
class State(Node):
    target: Name
    dtype: Word
    rounding: Word | None
    initial: Expr | None


@dataclass(frozen=True)
class Table(Node):
    target: Name
    dtype: Word
    rounding: Word | None
    cached: Word | None


@dataclass(frozen=True)
class Input(Node):
    targets: tuple[Name, ...]
    dtype: Word


@dataclass(frozen=True)
class Output(Node):
    targets: tuple[Name, ...]
    dtype: Word


@dataclass(frozen=True)
class Equation(Node):
    target: Name
    value: Expr


@dataclass(frozen=True)
class Read(Node):
    value: Expr


@dataclass(frozen=True)
class Global(Node):
    name: str
    value: Expr
    period: Expr


@dataclass(frozen=True)
class Update(Node):
    optimizer: Word


@dataclass(frozen=True)
class Accumulate(Node):
    mode: Word


@dataclass(frozen=True)
class Math(Node):
    mode: Word


@dataclass(frozen=True)
class Group(Node):
    index: Word
    sizes: Word


@dataclass(frozen=True)
class Tune(Node):
    knob: str
    values: tuple[Word, ...]


@dataclass(frozen=True)
class Key(Node):
    sizes: tuple[Expr, ...]


@dataclass(frozen=True)
class Broken(Node):
    """A statement with a syntax error. The names that it may define raise no further errors."""

    names: frozenset[str]


@dataclass(frozen=True)
class Parameter(Node):
    name: str
    default: Expr | None


@dataclass(frozen=True)
class Block(Node):
    keyword: str
    name: str
    params: tuple[Parameter, ...] = ()
    platform: Word | None = None
    body: tuple[Node, ...] = ()


def walk(expr: Expr) -> Iterator[tuple[Expr, int]]:
    """Every node with its depth, left to right, without recursion."""
    stack = [(expr, 1)]
    while stack:
        node, depth = stack.pop()
        yield node, depth
        if isinstance(node, Apply):
            stack += [(arg, depth + 1) for arg in reversed(node.args)]
        elif isinstance(node, Reduction):
            stack.append((node.body, depth + 1))
        elif isinstance(node, Name):
            stack += [(s.value, depth + 1) for s in reversed(node.subscripts) if s.value]

"""The typed IR: one op, with its variant and platform chosen.

Nothing here depends on a variant: `if` on variants is folded, plain `fn`s are inlined, constants
are folded, unused equations are dropped, and every int that meets a real is wrapped in the `real`
builtin. Indices carry the names of their roles whatever the spec calls them: `j` and `d` in an
embedding, `m`, `n` and `k` in a GEMM, and `m` and `n` in a quantizer.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

from opforge.dsl.dtypes import DType

Kind: TypeAlias = Literal["real", "int", "bool"]  # f32, 64-bit integer, truth value
Reduction: TypeAlias = Literal["sum", "mean", "max", "min", "argmax"]


@dataclass(frozen=True)
class Loc:
    """A place in a spec. `file` is as the user gave it; `text` is the whole line."""

    file: str
    line: int
    column: int
    text: str = field(repr=False)


@dataclass(frozen=True, order=True)
class Index:
    """`n`, or `n // block`."""

    name: str
    block: int = 1


D, M, N, K = Index("d"), Index("m"), Index("n"), Index("k")
J = Index("j")  # A lookup's position in its bag.
# Picks one matrix of a GEMM's batch, or one group of its rows. A kernel computes each apart from
# the others, so it is in no `varies` and no `indices`.
G = Index("g")

# An input that a spec's own name would hide has an `@`, so that no other name is its name.
DIM = "@dim"
# The names of further indices, which only a computed subscript reaches.
EXTENTS = ("t", "u", "v", "w")


def blocks_of(indices: Iterable[Index]) -> dict[str, int]:
    """The longest stretch of each index over which a value that varies with these is constant."""
    blocks: dict[str, int] = {}
    for index in indices:
        blocks[index.name] = math.gcd(index.block, blocks.get(index.name, 0))
    return blocks


def ordered(indices: Iterable[Index]) -> tuple[Index, ...]:
    """As they are written in brackets."""
    return tuple(sorted(indices, key=lambda index: ("gjdtuvwmnk".index(index.name), index.block)))


@dataclass(frozen=True)
class _Node:
    kind: Kind
    varies: frozenset[Index]  # The indices that the value depends on.
    loc: Loc = field(compare=False, repr=False)


@dataclass(frozen=True)
class Const(_Node):
    value: float | int | bool


@dataclass(frozen=True)
class Ref(_Node):
    """An equation, parameter, state, tensor, product or built-in input. `h'` is a name.

    A use that repeats the declared indices has no `at`. Any other has an int for each of them, and
    is 0 where one of those is out of range.
    """

    name: str
    at: "tuple[Expr, ...]" = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Position(Ref):
    """An index as an int: `n`, or `n // 128`. Its `name` is that of the index."""

    index: Index


@dataclass(frozen=True)
class Call(_Node):
    """An entry of `builtins.BUILTINS`; operators and `if` on data are entries too."""

    function: str
    args: "tuple[Expr, ...]"


@dataclass(frozen=True)
class Code:
    """C++ statements, from `loc` on."""

    platform: str
    text: str
    loc: Loc = field(compare=False, repr=False)


@dataclass(frozen=True)
class ExternFn:
    """From reals to a real. `meaning` reads only `params`.

    Once the architecture is chosen, `bodies` has at most the one that runs there.
    """

    name: str
    params: tuple[str, ...]
    meaning: "Expr"
    bodies: tuple[Code, ...]
    loc: Loc = field(compare=False, repr=False)


@dataclass(frozen=True)
class Extern(Call):
    """A call of an `extern fn`. Its `function` is "extern", which is no builtin."""

    callee: ExternFn


@dataclass(frozen=True)
class Reduce(_Node):
    """An entry of `reductions.REDUCTIONS`, over the whole of `index` or each `block` of it."""

    op: Reduction
    index: str
    body: "Expr"
    block: int | None = None


Expr: TypeAlias = Const | Ref | Call | Reduce


@dataclass(frozen=True)
class Equation:
    """`indices` is the left side, in order; `expr` may vary with fewer, and is then broadcast."""

    name: str
    indices: tuple[Index, ...]
    expr: Expr
    loc: Loc = field(compare=False, repr=False)


@dataclass(frozen=True)
class Formula:
    """One value with the equations that it needs, each after those it uses."""

    equations: tuple[Equation, ...]
    result: Expr

    def nodes(self) -> Iterator[Expr]:
        for root in (*(equation.expr for equation in self.equations), self.result):
            yield from walk(root)

    def changed(self, change: Callable[[Expr], Expr]) -> "Formula":
        equations = tuple(replace(each, expr=change(each.expr)) for each in self.equations)
        return Formula(equations, change(self.result))


@dataclass(frozen=True)
class Param:
    """A real run-time value. `used` is False where this variant never reads it."""

    name: str
    default: float | None
    used: bool


@dataclass(frozen=True)
class Variant:
    """The value of every axis, and a line for each `prefer` or `on` rule that shaped it."""

    values: tuple[tuple[str, str], ...]
    reasons: tuple[str, ...]

    def of(self, name: str) -> str:
        """An op's name, followed by these values."""
        return name + "".join(f" {axis}={value}" for axis, value in self.values)


@dataclass(frozen=True)
class Constraint:
    """A `require` that the variant leaves open.

    An op's reads parameters. A schedule's reads the ints `smem`, `smem_limit` and its knobs.
    """

    condition: Expr
    reason: str

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those that it reads, in order."""
        return tuple({node.name: None for node in walk(self.condition) if isinstance(node, Ref)})


@dataclass(frozen=True)
class Schedule:
    """The values that a spec allows for knobs of `knobs.KNOBS`. Empty: the planner chooses."""

    knobs: tuple[tuple[str, tuple[int, ...]], ...] = ()
    constraints: tuple[Constraint, ...] = ()
    key: tuple[tuple[str, bool], ...] = ()  # (size, whether it is bucketed)


@dataclass(frozen=True)
class Storage:
    """The table, or one state of the optimizer. A state's `initial` reads only parameters."""

    name: str
    dtype: DType
    per_element: bool
    stochastic: bool
    initial: Formula | None = None
    block: int = 1  # So many elements share one value, if it is `per_element`.

    @property
    def indices(self) -> tuple[Index, ...]:
        return (Index("d", self.block),) * self.per_element

    def width(self, dim: int) -> int:
        """Its values in a row."""
        return -(-dim // self.block) if self.per_element else 1

    def shape(self, rows: int, dim: int) -> tuple[int, ...]:
        return (rows, self.width(dim)) if self.per_element else (rows,)


@dataclass(frozen=True)
class Aggregate:
    """`global NAME = max(row: BODY) every PERIOD`, over every row of every trained table.

    It is 0 at first, and is computed anew just before each update whose step is a multiple of the
    period, never if that is under 1. `body` reads per-row state and parameters, `period` only
    parameters; both are real.
    """

    name: str
    op: Reduction
    body: Formula
    period: Formula


@dataclass(frozen=True)
class Optimizer:
    """Inputs: `w[d]`, `g[d]`, the int `step`, parameters, states, aggregates and `update_inputs`.

    `equations` are in dependency order and define `w'`, and `x'` for each state that changes; the
    kind of `x'` is that of its storage. A state that this variant never reads is left out.
    `read` is what a lookup sees in place of `w[d]`. It holds no reduction and reads neither `g`
    nor per-element state.
    """

    name: str
    states: tuple[Storage, ...]
    aggregates: tuple[Aggregate, ...]
    equations: tuple[Equation, ...]
    read: Formula | None
    written: tuple[Equation, ...] = field(default=(), compare=False, repr=False)  # Unused ones too.


@dataclass(frozen=True)
class Embedding:
    """Table-batched lookups. The table's name is always `w`.

    `coef` is real, and reads `sample_weight`, the int `bag_len` and parameters.
    `upstream` replaces the incoming gradient `dy[d]`, element by element, and reads parameters.
    `pooling` is a bag's output, where that is no weighted sum; `coef` is then 1. It reads
    `w[j, d]`, `sample_weight[j]`, `bag_len`, `@dim` and parameters, and has no `mean` over j.
    `params` holds the embedding's own and then the optimizer's.
    `cache` is how a device cache holds the rows of `w`; it has every value of the table's dtype.
    """

    name: str
    variant: Variant
    params: tuple[Param, ...]
    table: Storage
    cache: Storage
    output: DType
    pooled: bool
    coef: Formula
    upstream: Formula | None
    optimizer: Optimizer | None
    schedule: Schedule
    cache_reasons: tuple[str, ...] = ()  # Of the rules that chose the cache's dtype.
    constraints: tuple[Constraint, ...] = ()
    unscales: bool = False  # Whether gradients come multiplied by a loss scale.
    pooling: Formula | None = None
    per_table: tuple[str, ...] = ()  # The parameters of which each table has its own value.
    written: tuple[Equation, ...] = field(default=(), compare=False, repr=False)  # Unused ones too.

    @property
    def family(self) -> Literal["embedding"]:
        return "embedding"

    @property
    def weighted(self) -> bool:
        return "sample_weight" in inputs_of(self.pooling or self.coef)


@dataclass(frozen=True)
class Tensor:
    """A row-major input or output; with no indices it holds one value."""

    name: str
    indices: tuple[Index, ...]
    dtype: DType
    stacked: bool = False  # Whether g comes before its indices.
    offsets: bool = False  # Whether it has one entry more than there are groups.
    strided: bool = False  # Whether a call gives the stride of each axis but the last.

    @property
    def axes(self) -> tuple[Index, ...]:
        """One for each dimension of its array."""
        return (G, *self.indices) if self.stacked else self.indices

    @property
    def kind(self) -> Kind:
        return "int" if self.dtype.is_integer else "real"

    @property
    def sets_sizes(self) -> bool:
        """Whether it is a whole matrix, whose shape tells the sizes of its indices."""
        return [index.block for index in self.indices] == [1, 1]

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([-(-sizes[index.name] // index.block) + self.offsets for index in self.axes])

    @property
    def on_grid(self) -> bool:
        """Whether it has no index among `EXTENTS`."""
        return not any(index.name in EXTENTS for index in self.indices)


@dataclass(frozen=True)
class Product:
    """`name[m, n] = sum(k: left[m, k] * right[n, k] * block_scale)`, of two FP8 inputs.

    Factors free of `k` have moved to the equation that uses the product. `block_scale` holds those
    that vary with `k // block`, with equations inlined: it reads only inputs and parameters.
    """

    name: str
    left: str
    right: str
    block_scale: Expr | None
    loc: Loc = field(compare=False, repr=False)


@dataclass(frozen=True)
class Gather:
    """Row m of `tensor` is `row` of the input `source`, or zeros. Equations read it by its name."""

    tensor: Tensor
    source: Tensor
    row: Expr


@dataclass(frozen=True)
class Scatter:
    """Row m of each of the `terms` is added to `row` of a sum, in the order of m.

    `equations` define the outputs that have the sums' rows. They read inputs and parameters, and
    each sum by the name of its terms.
    """

    row: Expr
    rows: Index
    terms: tuple[Tensor, ...]
    equations: tuple[Equation, ...]


@dataclass(frozen=True)
class Lookup:
    """A computed subscript of `name`, and the index whose size it must stay under."""

    name: str
    subscript: Expr
    extent: Index


@dataclass(frozen=True)
class TensorOp:
    """A GEMM or, with no products, a quantizer.

    `equations` are in dependency order, define all `results`, and never mention `k`. A use of an
    output sees its value before rounding. `written` has every equation as the spec has it, for the
    reference: unused ones too, with their sums over k, and g among their indices.

    If `batched`, every output is stacked. With `group_sizes`, none is: that input cuts m into runs
    of rows, and a row sees the part of each stacked input that belongs to its run.
    """

    name: str
    variant: Variant
    params: tuple[Param, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    equations: tuple[Equation, ...]
    schedule: Schedule
    products: tuple[Product, ...] = ()
    fast_accumulation: bool = False
    batched: bool = False
    group_sizes: Tensor | None = None
    constraints: tuple[Constraint, ...] = ()
    gathers: tuple[Gather, ...] = ()
    scatter: Scatter | None = None
    lookups: tuple[Lookup, ...] = ()
    written: tuple[Equation, ...] = field(default=(), compare=False, repr=False)

    @property
    def sources(self) -> tuple[Tensor, ...]:
        """What its products and `equations` read."""
        return (*self.inputs, *(gather.tensor for gather in self.gathers))

    @property
    def results(self) -> tuple[Tensor, ...]:
        """What its `equations` give: the outputs, or the terms of those that are scattered."""
        terms = self.scatter.terms if self.scatter else ()
        return (*(tensor for tensor in self.outputs if tensor.on_grid), *terms)

    @property
    def extents(self) -> tuple[str, ...]:
        used = {index.name for tensor in self.inputs for index in tensor.indices}
        return tuple(name for name in EXTENTS if name in used)

    def with_strides(self, names: Collection[str]) -> "TensorOp":
        """For calls in which these inputs and outputs are views."""

        def marked(tensor: Tensor) -> Tensor:
            return replace(tensor, strided=tensor.name in names)

        return replace(
            self,
            inputs=tuple(map(marked, self.inputs)),
            outputs=tuple(map(marked, self.outputs)),
            gathers=tuple(replace(each, source=marked(each.source)) for each in self.gathers),
        )

    @property
    def family(self) -> Literal["gemm", "quantizer"]:
        return "gemm" if self.products else "quantizer"


Op: TypeAlias = Embedding | TensorOp


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node of `expr`, operands first."""
    if isinstance(expr, Call):
        for arg in expr.args:
            yield from walk(arg)
    elif isinstance(expr, Reduce):
        yield from walk(expr.body)
    elif isinstance(expr, Ref):
        for subscript in expr.at:
            yield from walk(subscript)
    yield expr


def spans_row(node: Expr) -> bool:
    """Whether this node of an embedding would mean something else for a part of a row."""
    if isinstance(node, Reduce):
        return node.index == "d"
    return (
        node.index.name == "d" if isinstance(node, Position) else getattr(node, "name", "") == DIM
    )


def names_in(*exprs: Expr) -> set[str]:
    refs = (node for expr in exprs for node in walk(expr) if isinstance(node, Ref))
    return {ref.name for ref in refs if not isinstance(ref, Position)}


def needed(equations: tuple[Equation, ...], names: Iterable[str]) -> tuple[Equation, ...]:
    """The equations that `names` depend on, their own included, in their given order."""
    wanted = set(names)
    for equation in reversed(equations):
        if equation.name in wanted:
            wanted |= names_in(equation.expr)
    return tuple(equation for equation in equations if equation.name in wanted)


def inputs_of(formula: Formula) -> set[str]:
    """The names that a formula reads and does not define."""
    read = names_in(formula.result, *(equation.expr for equation in formula.equations))
    return read - {equation.name for equation in formula.equations}

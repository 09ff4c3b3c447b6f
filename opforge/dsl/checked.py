"""Ops after checking and before a variant is chosen.

Their expressions are typed IR with two more leaves, `Choice` and `Largest`, which fold to constants
once the variant and the platform are known. A call of `cast` names its dtype by a `Largest`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from opforge.dsl.dtypes import DType
from opforge.dsl.ir import Equation, Expr, Index, Kind, Loc, Reduction, Ref, walk
from opforge.dsl.platforms import KIN, VENDOR_OF


@dataclass(frozen=True)
class Axis:
    name: str
    values: tuple[str, ...]
    loc: Loc = field(repr=False)

    @property
    def kind(self) -> Kind | None:
        """What the axis is when used as a value; an axis of names can only be compared."""
        if set(self.values) <= {"false", "true"}:
            return "bool"
        return "int" if all(value.lstrip("-").isdigit() for value in self.values) else None


@dataclass(frozen=True)
class Meaning:
    """What a dtype's name stands for on one architecture, and the `on` rules that say so."""

    arch: str
    dtype: DType
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class TypeUse:
    """A dtype as written: one case for each value of `axis`, or a single case under ""."""

    axis: str | None
    cases: tuple[tuple[str, tuple[Meaning, ...]], ...] = field(repr=False)
    loc: Loc = field(repr=False)

    @property
    def dtypes(self) -> list[DType]:
        by_name = {m.dtype.name: m.dtype for _, meanings in self.cases for m in meanings}
        return list(by_name.values())

    def meaning(self, values: Mapping[str, str], arch: str) -> Meaning:
        meanings = dict(self.cases)[values[self.axis] if self.axis else ""]
        return next(meaning for meaning in meanings if meaning.arch == arch)


@dataclass(frozen=True)
class Choice(Ref):
    """Whether the axis `name` has `value`; with no `value`, the number that an int axis has."""

    value: str | None


@dataclass(frozen=True)
class Largest(Ref):
    type: TypeUse


@dataclass(frozen=True)
class Rule:
    required: bool
    platform: str | None
    condition: Expr
    reason: str
    loc: Loc = field(repr=False)


@dataclass(frozen=True)
class Param:
    name: str
    default: Expr | None  # A constant, once the architecture is known.
    loc: Loc = field(repr=False)


@dataclass(frozen=True)
class Interface:
    """What a caller sets. `rules` choose a variant, and `ranges` are those that read parameters."""

    params: tuple[Param, ...]
    axes: tuple[Axis, ...]
    rules: tuple[Rule, ...]
    ranges: tuple[Rule, ...] = ()


@dataclass(frozen=True)
class Storage:
    name: str
    type: TypeUse
    per_element: bool
    stochastic: Expr
    initial: Expr | None  # Of a state.
    loc: Loc = field(repr=False)
    block: int = 1


@dataclass(frozen=True)
class Aggregate:
    name: str
    op: Reduction
    body: Expr
    period: Expr
    loc: Loc = field(repr=False)


@dataclass(frozen=True)
class Schedule:
    platform: str | None
    knobs: tuple[tuple[str, tuple[int, ...]], ...]
    rules: tuple[Rule, ...]
    key: tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Optimizer:
    name: str
    interface: Interface
    states: tuple[Storage, ...]
    aggregates: tuple[Aggregate, ...]
    equations: tuple[Equation, ...]
    read: Expr | None
    fast_math: Expr | None = None


@dataclass(frozen=True)
class Embedding:
    """`interface` includes the optimizer's. `equations` may define `pooled` and `dy'`.

    They may also define `coef`, or else the output, whose name is `pooling`.
    """

    name: str
    interface: Interface
    table: Storage
    cache: TypeUse | None  # It has no case for `like_table`.
    output: TypeUse | None
    equations: tuple[Equation, ...]
    optimizer: Optimizer | None
    schedules: tuple[Schedule, ...] = ()
    family: Literal["embedding"] = "embedding"
    fast_math: Expr | None = None
    pooling: str | None = None
    rows: str = "w"  # What its equations call the table.


@dataclass(frozen=True)
class Tensor:
    name: str
    indices: tuple[Index, ...]
    type: TypeUse
    offsets: bool = False


@dataclass(frozen=True)
class TensorOp:
    """`index_names` is what the spec calls m, n and, in a GEMM, k."""

    name: str
    family: Literal["gemm", "quantizer"]
    interface: Interface
    index_names: tuple[str, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    equations: tuple[Equation, ...]
    fast: Expr
    group_sizes: str | None
    schedules: tuple[Schedule, ...] = ()
    fast_math: Expr | None = None


Op: TypeAlias = Embedding | TensorOp


def specificity(platform: str | None, arch: str) -> int:
    """0 where `on platform` does not cover `arch`; higher where it names it more closely."""
    return {None: 1, VENDOR_OF[arch]: 2, KIN.get(arch, arch): 3, arch: 4}.get(platform, 0)


def axes_in(expr: Expr) -> frozenset[str]:
    names = set()
    for node in walk(expr):
        if isinstance(node, Choice):
            names.add(node.name)
        elif isinstance(node, Largest) and node.type.axis:
            names.add(node.type.axis)
    return frozenset(names)

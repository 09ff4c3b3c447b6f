"""What names mean: in a file, and inside one block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from opforge.dsl import advice, checked, limits, syntax
from opforge.dsl.checked import Axis, Meaning, TypeUse
from opforge.dsl.diagnostics import Problem, Report
from opforge.dsl.dtypes import DTYPES, DType
from opforge.dsl.ir import Code, D, Expr, Index, J, Kind, Loc
from opforge.dsl.platforms import VENDOR_OF, native

T = TypeVar("T")


@dataclass(frozen=True)
class Function:
    definition: syntax.Fn
    home: "FileScope"
    bodies: tuple[Code, ...] = ()  # Of an `extern fn`.


@dataclass
class FileScope:
    """A name that maps to None, or is in `broken`, had an error: its uses raise no more."""

    functions: dict[str, Function | None] = field(default_factory=dict)
    constants: dict[str, Expr | None] = field(default_factory=dict)
    types: dict[str, tuple[Meaning, ...] | None] = field(default_factory=dict)
    optimizers: dict[str, checked.Optimizer | None] = field(default_factory=dict)
    broken: set[str] = field(default_factory=set)
    shared: list[syntax.Node] = field(default_factory=list)  # What every block takes.
    nodes: int = 0

    def meanings(self, name: str, loc: Loc) -> tuple[Meaning, ...] | None:
        if name in DTYPES:
            return tuple(_meaning(DTYPES[name], arch) for arch in VENDOR_OF)
        if name in self.types or name in self.broken:
            return self.types.get(name)
        raise Problem(loc, f"`{name}` is not a dtype", advice.for_dtype(name, self.types))


def _meaning(written: DType, arch: str) -> Meaning:
    dtype = native(written, arch)
    reason = f"on {arch} {written} is {dtype}: its FP8 formats are FNUZ"
    return Meaning(arch, dtype, () if dtype == written else (reason,))


@dataclass(frozen=True)
class Symbol:
    """`kind` is None after an error in the definition. A `refusal` is the error for any use."""

    noun: str
    kind: Kind | None
    indices: tuple[Index, ...] = ()
    refusal: tuple[str, str] | None = None


@dataclass
class Scope:
    """`roles` maps index names to m, n, k, g and extents; without it, each of them means d.

    But where bags are pooled by equations, only `column` does, and any other means j.
    """

    file: FileScope
    symbols: dict[str, Symbol] = field(default_factory=dict)
    axes: dict[str, Axis] = field(default_factory=dict)
    broken: set[str] = field(default_factory=set)
    roles: Mapping[str, str] | None = None
    # For an equation with a computed row on its left, the spec's name for the index of its rows.
    scatters: Mapping[str, str] = field(default_factory=dict)
    grouped: bool = False  # Whether a row's m also tells its g.
    no_reductions: tuple[str, str] | None = None  # The error for one, where they are refused.
    column: str | None = None
    row_blocks: bool = False  # Whether a value may belong to a block of a row's columns.
    # Inputs that a name means only if nothing else has it: for each, its forms.
    built_in: Mapping[str, tuple[Expr, ...]] = field(default_factory=dict)

    def role(self, name: str, loc: Loc) -> str:
        if self.roles is None:
            return "d" if self.column in (None, name) else "j"
        if name not in self.roles:
            raise Problem(loc, f"unknown index `{name}`", advice.for_index(self.roles))
        return self.roles[name]

    def indices(self, name: syntax.Name) -> tuple[Index, ...]:
        """The indices of a declaration, or of the left side of an equation."""
        for computed in (subscript for subscript in name.subscripts if subscript.value):
            cause = "here an index is a name, or a name `//` a whole number"
            if self.roles is None:
                fix = "reach other elements through a reduction, as in `sum(d: ...)`"
                raise Problem(computed.loc, f"{cause}: kernels cannot shift or gather", fix)
            raise Problem(computed.loc, cause, "compute subscripts where a tensor is read")
        indices = tuple(Index(self.role(s.name, s.loc), s.block) for s in name.subscripts)
        if self.column and indices not in ((), (D,), (J,), (J, D)):
            raise Problem(
                name.subscripts[-1].loc,
                f"a value belongs to a bag, a lookup `j`, a column `{self.column}`, or both",
                f"write `{name.text}[j, {self.column}]`, or leave an index out",
            )
        if self.row_blocks and len(indices) == 1:
            if indices[0].block not in (1, *limits.ROW_BLOCKS):
                cause = f"a block of columns cannot be {indices[0].block} wide"
                fix = f"use one of {', '.join(map(str, limits.ROW_BLOCKS))}"
                raise Problem(name.subscripts[0].loc, cause, fix)
        elif self.roles is None and not self.column and indices not in ((), (D,)):
            raise Problem(
                name.subscripts[-1].loc,
                "a value belongs to a row or to one element of it: rows cannot see each other",
                f"write `{name.text}` or `{name.text}[d]`",
            )
        if len({index.name for index in indices}) < len(indices):
            raise Problem(name.subscripts[-1].loc, "an index is repeated", "use each index once")
        for position, (written, index) in enumerate(zip(name.subscripts, indices, strict=True)):
            if index.name == "g" and (position or index.block > 1):
                cause = (
                    f"`{written.name}` picks a whole matrix, so it comes first and has no blocks"
                )
                raise Problem(written.loc, cause, f"write `{name.text}[{written.name}, ...]`")
            if self.grouped and index.name == "m" and index.block > 1:
                cause = "a block of rows could lie in two groups"
                raise Problem(written.loc, cause, f"write `{written.name}`")
        return indices

    def spell(self, name: str, indices: Iterable[Index]) -> str:
        names = {role: text for text, role in (self.roles or {self.column or "d": "d"}).items()}
        parts = [names.get(i.name, i.name) + f" // {i.block}" * (i.block > 1) for i in indices]
        return f"{name}[{', '.join(parts)}]" if parts else name

    def type_use(self, word: syntax.Word | syntax.Name) -> TypeUse | None:
        axis = self.axes.get(word.text)
        if axis is None and word.text in self.broken:
            return None
        cases = []
        for value in axis.values if axis else (word.text,):
            try:
                meanings = self.file.meanings(value, word.loc)
            except Problem as problem:
                if axis:
                    problem.cause = f"the value `{value}` of `{axis.name}` is not a dtype"
                else:
                    problem.fix = advice.typo(word.text, self.axes) or problem.fix
                raise
            if meanings is None:
                return None
            cases.append((value if axis else "", meanings))
        return TypeUse(axis.name if axis else None, tuple(cases), word.loc)


def platform_of(word: syntax.Word | None) -> str | None:
    known = [*dict.fromkeys(VENDOR_OF.values()), *VENDOR_OF]
    if word and word.text not in known:
        raise Problem(word.loc, f"unknown platform `{word.text}`", f"use one of {', '.join(known)}")
    return word.text if word else None


def in_dependency_order(
    definitions: Mapping[str, T],
    uses: Callable[[T], Iterable[tuple[str, Loc]]],
    report: Report,
    fix: str,
) -> Iterator[T]:
    """Each definition after those that it uses, and otherwise as given. Reports cycles."""
    done: set[str] = set()
    for root in definitions:
        path = {} if root in done else {root: iter(uses(definitions[root]))}
        while path:
            current = next(reversed(path))
            name, loc = next(path[current], (None, None))
            if name is None or loc is None:
                del path[current]
                done.add(current)
                yield definitions[current]
            elif name in path:
                names = list(path)
                cycle = [*names[names.index(name) :], name]
                shown = cycle if len(cycle) <= 8 else [*cycle[:4], "...", *cycle[-3:]]
                report.add(loc, f"`{name}` depends on itself: {' -> '.join(shown)}", fix)
            elif name in definitions and name not in done:
                path[name] = iter(uses(definitions[name]))

"""Loads a spec: reads, parses and checks it and everything that it imports."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from opforge.dsl import checked, limits, source, syntax
from opforge.dsl.blocks import placed
from opforge.dsl.check_file import check_file
from opforge.dsl.diagnostics import Problem, Report, suggest
from opforge.dsl.ir import Loc
from opforge.dsl.parser import parse
from opforge.dsl.scopes import FileScope

_STANDARD = Path(__file__).parent.parent / "specs"


@dataclass(frozen=True)
class OpInfo:
    definition: checked.Op

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def family(self) -> Literal["embedding", "gemm", "quantizer"]:
        return self.definition.family

    @property
    def axes(self) -> Mapping[str, tuple[str, ...]]:
        return MappingProxyType({a.name: a.values for a in self.definition.interface.axes})

    def __repr__(self) -> str:
        return f"OpInfo(name={self.name!r}, family={self.family!r}, axes={dict(self.axes)})"


@dataclass(frozen=True)
class Module:
    """A checked file. `name` is its path or `std.` name, as it was given but for a `~`."""

    name: str
    infos: tuple[OpInfo, ...]

    @property
    def ops(self) -> Mapping[str, OpInfo]:
        return MappingProxyType({info.name: info for info in self.infos})

    def __str__(self) -> str:
        lines = [self.name]
        for info in self.infos:
            lines.append(f"  {info.family} {info.name}")
            lines += [f"    {name} in {{{', '.join(v)}}}" for name, v in info.axes.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class File:
    """What is known of one file, errors or not. `imports` has the file of each dotted path."""

    path: Path
    text: source.SpecText
    statements: tuple[syntax.Node, ...]
    scope: FileScope
    ops: Mapping[str, checked.Op]
    imports: Mapping[tuple[str, ...], "File"]

    def with_imports(self) -> list["File"]:
        """Itself, and each that it imports at any depth."""
        found, pending = {}, [self]
        while pending:
            if id(file := pending.pop()) not in found:
                found[id(file)] = file
                pending += file.imports.values()
        return list(found.values())

    @property
    def module(self) -> Module:
        return Module(self.text.name, tuple(map(OpInfo, self.ops.values())))


def standard_specs() -> tuple[str, ...]:
    """The names, such as `std.adam`, that `load_module` and `import` take."""
    return tuple(f"std.{name.removesuffix('.op')}" for name in source.specs_in(_STANDARD))


def load_module(spec: str | os.PathLike[str]) -> Module:
    """Loads a path, or `std.NAME`. Raises `SpecError` with every error of the file."""
    if isinstance(spec, str) and _is_standard(spec):
        return _standard_module(spec)
    return _module(lambda report: load_file(spec, report))


def module_from_text(text: str, name: str = "<string>") -> Module:
    """Imports are looked for beside `name`, which by default is in the current directory."""
    return _module(lambda report: file_from_text(text, name, report))


def load_file(spec: str | os.PathLike[str], report: Report) -> File:
    """Errors go to `report`, but one that leaves nothing to show is raised as a `Problem`."""
    name, path = locate(spec)
    return _load(source.from_file(path, name), path, report, {})


def locate(spec: str | os.PathLike[str]) -> tuple[str, Path]:
    """The name by which errors cite a spec, and its path."""
    if isinstance(spec, str) and _is_standard(spec):
        return spec, _standard_path(spec, source.start_of(spec))
    return source.located(spec)


def file_from_text(
    text: str, name: str, report: Report, unsaved: Mapping[str, str] | None = None
) -> File:
    """`unsaved` has, by real path, the text to use for files that an editor holds."""
    return _load(source.from_text(text, name), Path(name), report, unsaved or {})


def _is_standard(spec: str) -> bool:
    return spec.startswith("std.") and spec[4:].isidentifier() and spec != "std.op"


def _standard_path(name: str, loc: Loc) -> Path:
    if name not in (known := standard_specs()):
        fix = suggest(name[4:], [spec[4:] for spec in known])
        raise Problem(loc, f"there is no standard spec `{name}`", fix.replace("`", "`std.", 1))
    return _STANDARD / f"{name[4:]}.op"


@cache
def _standard_module(name: str) -> Module:
    return _module(lambda report: load_file(name, report))


def _standard_tables() -> checked.Embedding:
    tables = _standard_module("std.tables").infos[0].definition
    assert isinstance(tables, checked.Embedding)
    return tables


def _module(load: Callable[[Report], File]) -> Module:
    report = Report()
    with report.catching():
        file = load(report)
    report.raise_any()
    return file.module


def _load(text: source.SpecText, path: Path, report: Report, unsaved: Mapping[str, str]) -> File:
    try:
        return _Importer(report, unsaved).load(text, path)
    except RecursionError:
        cause = "the spec is nested too deeply for what is left of Python's stack"
        raise Problem(source.start_of(text.name), cause, "split its longest expression") from None


class _Importer:
    def __init__(self, report: Report, unsaved: Mapping[str, str]):
        self._report, self._unsaved = report, unsaved
        self._loaded: dict[str, File] = {}  # By real path.
        self._open: dict[str, str] = {}  # The chain of imports: real path to name.

    def load(self, text: source.SpecText, path: Path) -> File:
        key = os.path.realpath(path)
        self._open[key] = text.name
        scope, imports = FileScope(), {}
        statements = list(placed(parse(text, self._report), "file", self._report))
        for statement in (s for s in statements if isinstance(s, syntax.Import)):
            with self._report.catching():
                imports[statement.path] = self._find(statement, path.parent)
            other = imports.get(statement.path)
            self._import(statement, other.scope if other else None, scope)
        ops = check_file(statements, scope, self._report, _standard_tables)
        del self._open[key]
        self._loaded[key] = File(path, text, tuple(statements), scope, ops, imports)
        return self._loaded[key]

    def _import(self, statement: syntax.Import, other: FileScope | None, file: FileScope) -> None:
        for word in statement.names:
            if other is None or (word.text in other.broken and not _exports(other, word.text)):
                file.broken.add(word.text)
            else:
                self._bind(word, ".".join(statement.path), other, file)

    def _bind(self, word: syntax.Word, origin: str, other: FileScope, file: FileScope) -> None:
        name = word.text
        if not _exports(other, name):
            fix = suggest(name, [known for table in _tables(other) for known in table])
            cause = f"`{origin}` has no fn, constant, type or optimizer `{name}`"
            self._report.add(word.loc, cause, fix)
            file.broken.add(name)
        for theirs, ours in zip(_tables(other), _tables(file), strict=True):
            if name in theirs and ours.setdefault(name, theirs[name]) is not theirs[name]:
                self._report.add(word.loc, f"`{name}` is already imported", "remove one import")

    def _find(self, statement: syntax.Import, folder: Path) -> File:
        dotted, loc = ".".join(statement.path), statement.loc
        if statement.path[0] == "std":
            path, name = _standard_path(dotted, loc), dotted
        else:
            path = folder.joinpath(*statement.path).with_suffix(".op")
            name = str(path)
            if not os.path.isfile(path) and os.path.realpath(path) not in self._unsaved:
                nearby = [n.removesuffix(".op") for n in source.specs_in(path.parent)]
                fix = suggest(path.stem, nearby, "a standard spec is imported as `std.NAME`")
                raise Problem(loc, f"cannot import `{dotted}`: there is no file {name}", fix)
        key = os.path.realpath(path)
        if key in self._open:
            chain = " -> ".join([*self._open.values(), name])
            raise Problem(loc, f"circular import: {chain}", "move what both need to a third file")
        if key in self._loaded:
            return self._loaded[key]
        if len(self._loaded) + len(self._open) >= limits.FILES:
            raise Problem(loc, f"over the limit of {limits.FILES} files", "merge some imports")
        if key in self._unsaved:
            return self.load(source.from_text(self._unsaved[key], name), path)
        return self.load(source.from_file(path, name), path)


def _tables(file: FileScope) -> tuple[dict[str, Any], ...]:
    return file.functions, file.constants, file.types, file.optimizers


def _exports(file: FileScope, name: str) -> bool:
    return any(name in table for table in _tables(file))

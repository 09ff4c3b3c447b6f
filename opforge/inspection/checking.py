"""`check`: every diagnostic of a spec. It needs no GPU and no compiler."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from opforge.dsl import syntax
from opforge.dsl.diagnostics import Problem, Report, error_at
from opforge.dsl.loader import File, load_file
from opforge.dsl.resolve import resolve
from opforge.dsl.source import specs_under, start_of
from opforge.errors import Diagnostic, SpecError, VariantError
from opforge.lowering.targets import Target
from opforge.runtime.choose import expected_target


@dataclass(frozen=True)
class Findings:
    """Of one spec. It has no `file` if it could not be read."""

    file: File | None
    diagnostics: tuple[Diagnostic, ...]

    @property
    def failed(self) -> bool:
        return any(each.severity == "error" for each in self.diagnostics)


def check(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    op: str | None = None,
    variant: Mapping[str, object] | None = None,
) -> list[Diagnostic]:
    """The errors and warnings of a spec, or of every spec in a folder.

    With no error, its ops build for `target`. `op` and `variant` narrow what has to build.
    """
    found = check_specs(path, expected_target(target, None), op, variant or {})
    return list(dict.fromkeys(each for findings in found for each in findings.diagnostics))


def check_specs(
    path: str | os.PathLike[str], target: Target, op: str | None, variant: Mapping[str, object]
) -> Iterator[Findings]:
    try:
        specs = specs_under(path)
    except Problem as problem:
        yield Findings(None, problem.as_error().diagnostics)
        return
    for spec in specs:
        yield check_spec(partial(load_file, spec), target, op, variant)


def check_spec(
    load: Callable[[Report], File], target: Target, op: str | None, variant: Mapping[str, object]
) -> Findings:
    report, file = Report(), None
    try:
        with report.catching():
            file = load(report)
        report.raise_any()
    except SpecError as error:
        return Findings(file, error.diagnostics)
    assert file
    found: list[Diagnostic] = []
    names: list[str | None] = [op] if op or variant else [*file.ops]
    for name in names:
        try:
            resolve(file.module, name, target.name, variant)
        except SpecError as error:
            found += error.diagnostics
        except VariantError as error:
            blocks = (s for s in file.statements if isinstance(s, syntax.Block) and s.name == name)
            loc = next((block.loc for block in blocks), start_of(file.text.name))
            found.append(error_at(loc, str(error)))
    return Findings(file, tuple(sorted(set(found))))

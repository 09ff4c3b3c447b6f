"""`check`: every diagnostic of a spec. It needs no GPU, and compiles only `extern fn`s."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from opforge.api.spec import Spec
from opforge.api.tuned import Tuned
from opforge.dsl import ir, syntax
from opforge.dsl.checked import specificity
from opforge.dsl.diagnostics import Problem, Report, error_at
from opforge.dsl.loader import File, load_file
from opforge.dsl.probing import choices_to_build
from opforge.dsl.resolve import pick, resolve
from opforge.dsl.scopes import platform_of
from opforge.dsl.source import specs_under, start_of
from opforge.dsl.warnings import warnings_of
from opforge.errors import Diagnostic, SpecError, VariantError
from opforge.inspection.externs import extern_errors
from opforge.lowering.embedding.tuning import tuning_for
from opforge.lowering.gemm.passes import split
from opforge.lowering.gemm.plan import architecture, legal_layouts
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
        findings = check_spec(partial(load_file, spec), target, op, variant)
        if findings.file and not findings.failed:
            found = {*findings.diagnostics, *extern_errors(findings.file, target)}
            findings = Findings(findings.file, tuple(sorted(found)))
        yield findings


def check_spec(
    load: Callable[[Report], File], target: Target, op: str | None, variant: Mapping[str, object]
) -> Findings:
    """All that takes no compiler."""
    report, file = Report(), None
    try:
        with report.catching():
            file = load(report)
        report.raise_any()
    except SpecError as error:
        return Findings(file, error.diagnostics)
    assert file
    found = list(warnings_of(file))
    names: list[str | None] = [op] if op or variant else [*file.ops]
    for name in names:
        found += _refusals(file, name, target, variant)
    return Findings(file, tuple(sorted(set(found))))


def _refusals(
    file: File, name: str | None, target: Target, fixed: Mapping[str, object]
) -> Iterator[Diagnostic]:
    """Those of the variant that a caller gets, or else of the first other variant with any."""
    try:
        definition = pick(file.module, name)
    except VariantError as error:
        yield error_at(start_of(file.text.name), str(error))
        return
    usual: dict[str, str] = {}
    for choices in choices_to_build(definition, fixed):
        op = None
        found: tuple[Diagnostic, ...] = ()
        try:
            op = resolve(file.module, name, target.name, choices)
            if choices == fixed:
                usual = dict(op.variant.values)
                Spec(file.module, target.name, True, Tuned()).op(name, **fixed).source()
            _plan(op, target)
        except SpecError as error:
            found = error.diagnostics
        except VariantError as error:
            if op:
                found = (_located(str(error), file, op, target),)
            elif choices == fixed:  # Any other is a variant that the spec's rules leave out.
                found = (error_at(_blocks(file, definition.name)[0].loc, str(error)),)
        if found:
            case = {
                axis: v for axis, v in choices.items() if axis not in fixed and v != usual[axis]
            }
            yield from (_in_case(each, case, target) for each in found)
            return


def _plan(op: ir.Op, target: Target) -> None:
    """Raises as lowering would, at any sizes. One layout that fits spares listing them all."""
    if isinstance(op, ir.Embedding):
        tuning_for(op, target)
    elif op.products:
        candidates, tiles = architecture(target).candidates, split(op, None).tiles
        for aligned in (True, False):
            fits = all(any(candidates(work, op.schedule, target, aligned)) for work in tiles)
            if not fits or any(work.distances for work in tiles):
                legal_layouts(op, target, aligned)


def _located(refusal: str, file: File, op: ir.Op, target: Target) -> Diagnostic:
    """At the schedule if the op builds without it, and else at the op."""
    own, *schedules = _blocks(file, op.name)
    if isinstance(op, ir.TensorOp) and op.products:
        try:
            legal_layouts(replace(op, schedule=ir.Schedule()), target, aligned=True)
        except VariantError as error:
            return error_at(own.loc, str(error), "check it for another target")
    used = max(
        schedules, key=lambda s: specificity(platform_of(s.platform), target.name), default=own
    )
    return error_at(used.loc, refusal, "allow more values, or weaken a `require`")


def _blocks(file: File, name: str) -> list[syntax.Block]:
    """An op's own, and then its schedules. An optimizer may share the name of its embedding."""
    named = [s for s in file.statements if isinstance(s, syntax.Block) and s.name == name]
    ops = [block for block in named if block.keyword != "schedule"]
    own = min(ops, key=lambda block: block.keyword == "optimizer")
    return [own, *(block for block in named if block.keyword == "schedule")]


def _in_case(found: Diagnostic, case: Mapping[str, object], target: Target) -> Diagnostic:
    if not case:
        return found
    values = ", ".join(f"{axis}={value}" for axis, value in case.items())
    rule = " or ".join(f"{axis} != {value}" for axis, value in case.items())
    fix = f'{found.fix}; or leave the variant out: `on {target.name} require {rule} because "..."`'
    return replace(found, message=f"with {values}: {found.message}", fix=fix.removeprefix("; or "))

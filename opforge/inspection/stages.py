"""`emit` and `diff`: an op at one stage of compiling, as text."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from opforge.api.op import Op
from opforge.api.tuned import spell
from opforge.dsl.printing import format_op
from opforge.errors import ArgumentError
from opforge.inspection.subject import Subject, check_op, subject_of
from opforge.inspection.text import printable
from opforge.lowering.printer import comment
from opforge.lowering.source import Source
from opforge.runtime import clang, nvrtc
from opforge.runtime.assembly import assembly
from opforge.runtime.edits import check_compiles, edits_of
from opforge.runtime.standalone import standalone

STAGES = ("ir", "plan", "source", "ptx", "asm")
# What one more line of a spec, or one more instruction, would change in all that follows it.
_NUMBERING = {
    "source": r"(?<=// )[^:\n]+:\d+: ",
    "asm": r"^  [0-9a-f]{4,}(?=  )|(?<=\.L_x_)\d+| +// .*:\d+$",
}


def emit(
    op: Op[Any],
    stage: str = "source",
    target: str | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    placement: str = "device",
) -> str:
    """The op's `ir`, `plan`, `source`, `ptx` or `asm`.

    With `sizes`, it is what such a call runs, tuning included; without, what `op.source` shows.
    """
    return _staged(op, stage, target, sizes, placement)[1]


def diff(
    old: Op[Any],
    new: Op[Any],
    stage: str = "source",
    *,
    sizes: Mapping[str, int] | None = None,
    placement: str = "device",
) -> str:
    """A unified diff of two ops, each for the target it was loaded with. Empty if they agree."""
    for op in (old, new):
        check_op(op)
        if edits := edits_of(op._described):  # Both are seen as its files were written.
            sizes, placement = edits.completed(sizes, placement)
    sides = (_staged(op, stage, None, sizes, placement, suffix="") for op in (old, new))
    (before, was), (after, now) = sides
    if stage in _NUMBERING:
        was, now = (re.sub(_NUMBERING[stage], "", text, flags=re.MULTILINE) for text in (was, now))
    return "".join(difflib.unified_diff(was.splitlines(True), now.splitlines(True), before, after))


def _staged(
    op: Op[Any],
    stage: str,
    target: str | None,
    sizes: Mapping[str, int] | None,
    placement: str,
    suffix: str | None = None,
) -> tuple[str, str]:
    """A title, and the text. `suffix` is that of the source's symbols."""
    if stage not in STAGES:
        raise ArgumentError(f"stage is {stage!r:.60}; expected one of {', '.join(STAGES)}")
    # The IR exists even where there is no plan.
    if (stage, sizes, placement) == ("ir", None, "device") and isinstance(op, Op):
        name = op._pick(target).name
        spec = op._resolve(name)
        return f"{spec.variant.of(spec.name)} for {name}", printable(format_op(spec))
    subject = subject_of(op, target, sizes, placement, real=sizes is not None)
    sources = subject.account.sources
    if stage == "ir":
        text = printable(format_op(subject.ir))
    elif stage == "source":
        text = standalone(subject.account.programs, suffix)
    elif stage == "plan":
        text = "".join(f"{printable(line)}\n" for line in _plan(subject))
    else:
        check_compiles(sources, (clang if subject.target.cdna else nvrtc).compile_source)
        show = _ptx if stage == "ptx" else _assembly
        text = "\n".join(f"// ---- {source.name} ----\n{show(source)}" for source in sources)
    return subject.title, text


def _plan(subject: Subject) -> Iterator[str]:
    account = subject.account
    yield f"# {subject.title}, at {spell(account.sizes)}"
    yield from account.plan
    yield f"# {account.origin}"
    kernels = {kernel.name: kernel for source in account.sources for _, kernel in source.kernels}
    for name in account.jobs:
        threads, shared = kernels[name].threads, kernels[name].shared_bytes
        yield f"launch {name}: threads={threads} dynamic_shared_bytes={shared}"


def _ptx(source: Source) -> str:
    if source.target.cdna:
        raise ArgumentError(f"PTX is NVIDIA's; for {source.target.name}, use the stage asm")
    return nvrtc.ptx(source)


def _assembly(source: Source) -> str:
    """An instruction that came from the spec cites its line."""
    lines = []
    for text, origin in assembly(source):
        cited = comment(f"{PurePath(origin.file).name}:{origin.line}") if origin else ""
        lines.append(f"{text:<72}  {cited}".rstrip() + "\n")
    return "".join(lines)

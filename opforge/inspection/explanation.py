"""`explain`: an op's variant, kernels, schedule, resources and work."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from opforge.api.op import Op
from opforge.api.tuned import spell
from opforge.dsl import ir
from opforge.errors import CompileError
from opforge.inspection import rules
from opforge.inspection.account import schedule_limits
from opforge.inspection.occupancy import resident_blocks
from opforge.inspection.subject import Subject, subject_of
from opforge.inspection.text import printable, statement_lines
from opforge.lowering.marks import Origin
from opforge.lowering.source import Source
from opforge.runtime import clang, nvrtc
from opforge.runtime.binaries import resources


@dataclass(frozen=True)
class KernelUse:
    """What a kernel takes, from its binary."""

    threads: int
    registers: int
    scalar_registers: int | None
    shared_bytes: int  # Static and dynamic.
    spill_bytes: int | None
    stack_bytes: int
    blocks: int  # On one processor at a time.
    occupancy: float  # Their share of the waves that it can hold.
    limit: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. `kernels` is empty if the target's compiler is missing."""

    target: str
    sizes: Mapping[str, int]
    kernels: Mapping[str, KernelUse]
    work: Mapping[str, int]
    _subject: Subject = field(compare=False)
    _compiler: str  # Its name, or why it failed.

    def html(self) -> str:
        """One self-contained page with the spec, CUDA, HIP and assembly side by side."""
        from opforge.inspection.page import page

        return page(self._subject, str(self))

    def __repr__(self) -> str:
        subject, account = self._subject, self._subject.account
        sizes = spell(self.sizes)
        limits = schedule_limits(subject.ir.schedule)
        sections = {
            "Variant": _table(rules.axes(subject)) or ["it has no axes"],
            "Rules": _table(rules.rules(subject)) or ["none bears on it here"],
            "Kernels": list(_kernels(subject)),
            f"Schedule at {sizes}": [*account.plan, f"origin: {account.origin}", *limits],
            "Resources": [*self._resources(), self._compiler],
            f"Work at {sizes}": [*self._work(), account.assumption],
            "Programs": [line for each in account.programs for line in str(each).splitlines()],
        }
        lines = [f"{type(subject.ir).__name__.lower()} {subject.ir.name}, for {self.target}"]
        for title, body in sections.items():
            lines += ["", title, *(f"  {line}" for line in body)]
        return "\n".join(map(printable, lines))

    def _resources(self) -> list[str]:
        titles = ("kernel", "threads", "registers", "shared", "spills", "stack", "blocks")
        rows = [(*titles, "occupancy", "limited by")] * bool(self.kernels)
        for name, use in self.kernels.items():
            scalars = "" if use.scalar_registers is None else f"v + {use.scalar_registers}s"
            spills = "?" if use.spill_bytes is None else f"{use.spill_bytes:,} B"
            memory = (f"{use.shared_bytes:,} B", spills, f"{use.stack_bytes:,} B")
            held = (str(use.blocks), f"{use.occupancy:.0%}", use.limit)
            rows.append((name, str(use.threads), f"{use.registers}{scalars}", *memory, *held))
        return _table(rows, right=range(1, 8))

    def _work(self) -> list[str]:
        rows = [(name, f"{count:,}", _rough(name, count)) for name, count in self.work.items()]
        return _table(rows, right=[1, 2])


def explain(
    op: Op[Any],
    target: str | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    placement: str = "device",
) -> Explanation:
    """What a call of these sizes runs on `target`: by default the op's, or this machine's GPU."""
    subject = subject_of(op, target, sizes, placement, real=True)
    account, uses = subject.account, dict[str, KernelUse]()
    try:
        compiler = (clang if subject.target.cdna else nvrtc).identity()
        with ThreadPoolExecutor() as pool:
            for found in pool.map(_uses, account.sources):
                uses |= found
        uses = {name: uses[name] for name in account.jobs}
        compiler = f"from the binaries of {compiler}; blocks are those on one processor at a time"
    except CompileError as error:
        uses, compiler = {}, f"unknown: {error}"
    return Explanation(subject.target.name, account.sizes, uses, account.work, subject, compiler)


def _uses(source: Source) -> dict[str, KernelUse]:
    target, uses = source.target, {}
    found = resources((clang if target.cdna else nvrtc).compile_source(source), target)
    for _, kernel in source.kernels:
        own, threads = found[kernel.name], kernel.threads
        shared, scalars = own.shared_bytes + kernel.shared_bytes, own.scalar_registers
        blocks, limit = resident_blocks(target, threads, own.registers, scalars or 0, shared)
        share = blocks * -(-threads // target.wave) / target.resident_waves
        memory = (shared, own.spill_bytes, own.stack_bytes)
        uses[kernel.name] = KernelUse(
            threads, own.registers, scalars, *memory, blocks, share, limit
        )
    return uses


def _kernels(subject: Subject) -> Iterator[str]:
    """Module by module, with the spec's lines that each holds."""
    jobs, sources = subject.account.jobs, subject.account.sources
    specs = subject.specs([origin for source in sources for _, origin in source.origins])
    spans = {file: statement_lines(lines) for file, lines in specs.items()}
    order = {name: at for at, name in enumerate(jobs)}
    for source in sorted(sources, key=lambda s: order[s.kernels[0][1].name]):
        yield source.name + source.target.source_suffix
        names = sorted((kernel.name for _, kernel in source.kernels), key=order.__getitem__)
        yield from (f"  {line}" for line in _table((name, jobs[name]) for name in names))
        cited = {(o.file, spans[o.file].get(o.line)) for o in _working(subject.ir, source)}
        for file, first, end in sorted((f, span.start, span.stop) for f, span in cited if span):
            parts = [line.partition("#")[0].strip() for line in specs[file][first - 1 : end - 1]]
            yield f"  fused: {file}:{first}: {' '.join(parts)}"


def _working(op: ir.Op, source: Source) -> Iterator[Origin]:
    """An embedding whose lookups all weigh 1 still has a line that says so."""
    idle = None
    if isinstance(op, ir.Embedding) and isinstance(coef := op.coef.result, ir.Const):
        idle = (coef.loc.file, coef.loc.line) if coef.value == 1 else None
    return (origin for _, origin in source.origins if origin[:2] != idle)


def _rough(name: str, count: int) -> str:
    for power, prefix in zip(range(15, 0, -3), "PTGMk", strict=True):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {prefix}{'B' if name.endswith('bytes') else ' '}"
    return ""


def _table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    listed = list(rows)
    widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if at in right else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in listed
    ]

"""From variants to a bundle: their programs, and each distinct module compiled once."""

import os
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

from opforge.bundle.usage import Needed, Usage, programs_of
from opforge.errors import BundleError
from opforge.lowering.source import Source
from opforge.runtime.bundle_file import Built, Stored, module_key
from opforge.runtime.compilers import Toolchain, toolchain_for
from opforge.runtime.launches import launches
from opforge.runtime.program_json import Json

MOST_BYTES = 2_000_000
_MOST_THREADS = 4  # That share one NVRTC.


@dataclass(frozen=True)
class Planned:
    source: Source
    toolchain: Toolchain
    variants: list[str] = field(default_factory=list)
    launches: dict[str, list[Json]] = field(default_factory=lambda: defaultdict(list))

    def build(self, elsewhere: Executor | None = None) -> Built:
        """`elsewhere` only fills the kernel cache, so its files need not outlive it."""
        cached = True
        if elsewhere:
            bare = replace(self.source, kernels=())  # Records cannot be pickled.
            cached = elsewhere.submit(self.toolchain.compile, bare).result().cached
        binary = self.toolchain.compile(self.source)
        binary = replace(binary, cached=cached and binary.cached)
        return Built(self.source, self.toolchain, binary, self.variants, self.launches)


@dataclass(frozen=True)
class Contents:
    modules: list[Planned]
    programs: list[tuple[Stored, Json]]


def plan_contents(ops: Iterable[Any], usage: Usage, emulated: bool = False) -> Contents:
    modules: dict[tuple[str, str], Planned] = {}
    programs: dict[tuple[str, str], tuple[Stored, Json]] = {}
    for op in ops:
        target, variant = op._pick(None), op._described.variant.of(op.name)
        toolchain = toolchain_for(target, emulated)
        key_of = cache(partial(module_key, toolchain=toolchain))
        for card, each in programs_of(op, usage, emulated).items():
            for needed in each:
                keys = list(map(key_of, needed.program.modules))
                used = [
                    modules.setdefault((toolchain.platform, key), Planned(source, toolchain))
                    for key, source in zip(keys, needed.program.modules, strict=True)
                ]
                _note_use(used, variant, needed, target.processors)
                stored, body = needed.call.stored(needed.program, toolchain.platform, keys, card)
                same = repr(stored._replace(card="", name=""))
                if ("", same) not in programs:
                    programs.setdefault((card, same), (stored, body))
    return Contents(list(modules.values()), list(programs.values()))


def _note_use(modules: Sequence[Planned], variant: str, needed: Needed, processors: int) -> None:
    """Of launches that differ only in their job, table or pass, the first stands for all."""
    for module in modules:
        if variant not in module.variants:
            module.variants.append(variant)
    for step, launch in launches(needed.program, {**needed.inputs, "processors": processors}):
        known = modules[step.module].launches[step.role]
        if all(other["for"] != needed.sizes for other in known):
            known.append({"for": needed.sizes} | launch)


def needs_processes(modules: Sequence[Planned], jobs: int | None) -> bool:
    """NVRTC holds a lock for a part of each compile, so many jobs cannot share it."""
    return min(job_count(jobs), sum(map(_in_process, modules)) // 2) > _MOST_THREADS


def compiled(
    modules: Sequence[Planned], jobs: int | None = None, spawn: bool = True
) -> Iterator[Built]:
    """In order. Without `spawn`, it starts no interpreter."""
    many, jobs = spawn and needs_processes(modules, jobs), job_count(jobs)
    deaf = (signal.SIGINT, signal.SIG_IGN)  # The parent reports an interrupt.
    processes = (
        ProcessPoolExecutor(jobs, get_context("spawn"), signal.signal, deaf) if many else None
    )
    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(
            Planned.build, modules, [processes if _in_process(m) else None for m in modules]
        )
    finally:
        for pool in filter(None, (threads, processes)):
            pool.shutdown(cancel_futures=True)


def job_count(jobs: int | None) -> int:
    return jobs or len(os.sched_getaffinity(0))


def _in_process(module: Planned) -> bool:
    return module.toolchain.suffixes[1] == ".cubin"


def check_sizes(modules: Iterable[Built], most_bytes: int) -> None:
    over = [
        f"  {m.source.name} for {m.toolchain.platform}, {size:,} bytes: {m.variants[0]}"
        for m in modules
        if (size := m.binary.path.stat().st_size) > most_bytes
    ]
    if over:
        raise BundleError(
            f"{len(over)} module(s) are over the budget of {most_bytes:,} bytes, so nothing was "
            "added; --max-module-bytes sets it\n" + "\n".join(over)
        )

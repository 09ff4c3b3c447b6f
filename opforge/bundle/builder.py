"""From variants to a bundle: each distinct module once, compiled side by side."""

import os
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from typing import Any

from opforge.bundle.rehearsal import Usage, rehearse
from opforge.errors import BundleError
from opforge.lowering.source import Source
from opforge.runtime.bundle_file import Built, Json, code_key
from opforge.runtime.compilers import Toolchain, toolchain_for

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


def plan_modules(ops: Iterable[Any], usage: Usage, emulated: bool = False) -> list[Planned]:
    modules: dict[tuple[str, str], Planned] = {}
    for op in ops:
        toolchain, variant = toolchain_for(op._pick(None), emulated), op._described.variant
        for source, launches in rehearse(op, usage, emulated).items():
            slot = toolchain.platform, code_key(source.text)
            module = modules.setdefault(slot, Planned(source, toolchain))
            if (name := variant.of(op.name)) not in module.variants:
                module.variants.append(name)
            for role, each in launches.items():
                known = {launch["for"] for launch in module.launches[role]}
                module.launches[role] += [launch for launch in each if launch["for"] not in known]
    return list(modules.values())


def compiled(modules: Sequence[Planned], jobs: int | None = None) -> Iterator[Built]:
    """In order. NVRTC holds a lock for a part of each compile, so many jobs need processes."""
    jobs = jobs or len(os.sched_getaffinity(0))
    in_process = [module.toolchain.suffixes[1] == ".cubin" for module in modules]
    many = min(jobs, sum(in_process) // 2) > _MOST_THREADS
    deaf = (signal.SIGINT, signal.SIG_IGN)  # The parent reports an interrupt.
    processes = (
        ProcessPoolExecutor(jobs, get_context("spawn"), signal.signal, deaf) if many else None
    )
    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(
            Planned.build, modules, [processes if x else None for x in in_process]
        )
    finally:
        for pool in filter(None, (threads, processes)):
            pool.shutdown(cancel_futures=True)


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

"""What AMD's machine code shows of a kernel's loop along k. These are counts, and no timings."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.runtime.assembly import assembly

_MFMA_SLOTS = {32: 4, 128: 8}  # By its k: how many issue slots, of 4 cycles, it takes to multiply.
# Where the fours of lanes start that one ds_read_b128 serves together, on CDNA3's 32 banks.
# CDNA4 has 64, and takes two of these at once.
_SERVED = [
    (first + half, second + half)
    for half in (0, 32)
    for first, second in ((0, 20), (12, 24), (4, 16), (8, 28))
]


@dataclass(frozen=True)
class ProductLoop:
    """One turn of one wave."""

    instructions: int
    mfmas: int
    mfma_share: float  # Of the issue slots, if the wave is alone on its SIMD and no wait stalls it.
    barriers: int
    loads: int  # Of operands.
    direct_loads: int  # Those that go straight to LDS.
    memory_waits: int
    in_flight: int  # The fewest loads that such a wait leaves on their way.
    lds_waits: int
    lds_reads: int
    lds_writes: int
    bank_conflicts: int  # In one read.

    def lines(self) -> list[str]:
        route = "straight to LDS" if self.direct_loads else "through registers"
        return [
            f"{self.mfmas} MFMAs in {self.instructions} instructions, busy for "
            f"{self.mfma_share:.0%} of the issue slots of a lone wave that no wait stalls",
            f"{self.loads} loads {route}; {self.memory_waits} wait(s) for memory, "
            f"with at least {self.in_flight} loads left in flight",
            f"LDS: {self.lds_reads} reads, {self.lds_writes} writes, {self.lds_waits} wait(s), "
            f"{self.barriers} barrier(s); {self.bank_conflicts} bank conflicts by the swizzle",
        ]


def product_loops(source: Source) -> dict[str, ProductLoop]:
    """For each kernel that has MFMAs in a loop."""
    if not source.target.mfma_k:
        return {}
    lines = [line.text.strip() for line in assembly(source)]
    starts = sorted(lines.index(f"{kernel.name}:") for _, kernel in source.kernels)
    found = {}
    for start, end in pairwise([*starts, len(lines)]):
        if loops := [loop for loop in _loops(lines[start:end]) if _count("v_mfma", loop)]:
            found[lines[start].rstrip(":")] = _measure(min(loops, key=len), source.target)
    return found


def _loops(lines: Sequence[str]) -> Iterator[list[str]]:
    labels = {}
    for at, line in enumerate(lines):
        if line.endswith(":"):
            labels[line[:-1]] = at
        elif "branch" in line and (start := labels.get(line.split()[-1])) is not None:
            yield [each for each in lines[start : at + 1] if not each.endswith(":")]


def _count(pattern: str, loop: Sequence[str]) -> int:
    return sum(bool(re.match(pattern, line)) for line in loop)


def _measure(loop: Sequence[str], target: Target) -> ProductLoop:
    waits = [int(count) for count in re.findall(r"vmcnt\((\d+)\)", " ".join(loop))]
    return ProductLoop(
        instructions=len(loop),
        mfmas=_count("v_mfma", loop),
        mfma_share=mfma_share(loop, _MFMA_SLOTS[target.mfma_k]),
        barriers=_count("s_barrier", loop),
        loads=_count("buffer_load", loop),
        direct_loads=_count("buffer_load.* lds", loop),
        memory_waits=len(waits),
        in_flight=min(waits, default=0),
        lds_waits=_count("s_waitcnt.*lgkmcnt", loop),
        lds_reads=_count("ds_read", loop),
        lds_writes=_count("ds_write", loop),
        bank_conflicts=bank_conflicts(target, place_of),
    )


def mfma_share(loop: Sequence[str], busy: int) -> float:
    """An instruction takes a slot to issue. An MFMA then works for `busy` slots, beside others."""
    slots = [1 + int(line.split()[1]) if line.startswith("s_nop") else 1 for line in loop] * 2
    starts = [at for at, line in enumerate(loop) if line.startswith("v_mfma")]
    gaps = pairwise([*starts, len(loop) + starts[0]])
    return busy * len(starts) / sum(max(busy, sum(slots[at:end])) for at, end in gaps)


def place_of(row: int, piece: int) -> int:
    """As the kernel has it: where in a stage a row's piece of 16 bytes lies."""
    return row * 128 + (piece ^ row % 8) * 16


def bank_conflicts(target: Target, place: Callable[[int, int], int]) -> int:
    """The extra passes over LDS that reading half a fragment takes."""
    groups: list[tuple[int, ...]] = [*_SERVED]
    if target.cdna >= 4:
        groups = [first + second for first, second in zip(groups[::2], groups[1::2], strict=True)]
    extra = 0
    for starts in groups:
        lanes = [start + i for start in starts for i in range(4)]
        banks = [place(lane % 16, lane // 16) // 16 % len(lanes) for lane in lanes]
        extra += max(map(banks.count, banks)) - 1
    return extra

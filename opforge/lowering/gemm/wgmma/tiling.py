"""Hopper's knobs, and which of their values can be built together."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from opforge.dsl.knobs import KNOBS
from opforge.lowering.gemm.layout import Allowed
from opforge.lowering.gemm.passes import TilePass
from opforge.lowering.gemm.warpgroups import WarpgroupTiling

# That an `adaptive` kernel picks from. Those between them take more scales, or fewer stages.
WIDTHS = (256, 192, 160, 128)


@dataclass(frozen=True)
class WgmmaTiling(WarpgroupTiling):
    cluster_m: int
    cluster_n: int
    split_k: int
    pingpong: int
    stagger: int = 0
    split_last: int = 0
    prefetch: int = 0
    streaming: int = 0
    run_ahead: int = 0
    adaptive: int = 0

    @property
    def tile_warpgroups(self) -> int:
        return 1 if self.pingpong or self.rows == 64 else 2

    @property
    def warpgroups(self) -> int:
        return 2 if self.pingpong else self.tile_warpgroups

    @property
    def cluster_k(self) -> int:
        """How many blocks of a cluster split each tile's k."""
        return 1 if self.split_last else self.split_k

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    @property
    def buildable(self) -> bool:
        paired = self.tile_warpgroups == 2 and not self.swapped
        return (
            super().buildable
            and not (self.cluster_k > 1 and self.cluster > self.cluster_k)
            and not (self.pingpong and (self.split_k > 1 or self.rows == 256))
            and not (self.stagger and (not paired or self.cluster_k > 1))
            and not (self.run_ahead and (not paired or self.split_k > 1 or self.stagger))
            and not (self.split_last and (not paired or self.split_k != 4))
            and not (self.streaming and (self.tile_m > 64 or self.cluster_m > 1 or self.pingpong))
            and not (self.adaptive and (self.tile_m != 128 or self.tile_n not in WIDTHS[:-1]))
            and not (self.adaptive and self.cluster > (self.cluster_n if self.run_ahead else 1))
        )

    def spans(self, work: TilePass) -> bool:
        """Whether its fused block is wider than one tile."""
        return (work.fused_block or 0) > self.tile_n

    def suits(self, work: TilePass) -> bool:
        if (
            (self.stagger and work.promoted)
            or (self.split_last and (work.stacked or work.scales))
            or (self.prefetch and work.group_sizes)
            or (self.run_ahead and (not work.promoted or work.products[1:]))
            or (self.run_ahead and (work.fused_block or work.gathers or work.routed))
            or (self.adaptive and (not work.group_sizes or work.gathers or work.routed))
        ):
            return False
        gathers = any(gather.tensor in work.lefts for gather in work.gathers)
        if gathers and self.cluster_n > 1 and not self.spans(work):  # Only TMA multicasts.
            return False
        if self.spans(work):
            plain = bool(self.streaming) if self.swapped else not (self.stagger or self.split_last)
            return work.fused_block == self.tile_n * self.cluster_n and self.joins_once and plain
        return self.cluster_m * self.cluster_n <= 2 and super().suits(work)


def tilings(work: TilePass, allowed: Allowed) -> Iterator[WgmmaTiling]:
    every = _buildable(tuple(allowed.items()))
    return (each for each in every if each.suits(work) and _worth_trying(each, work, allowed))


@lru_cache(64)
def _buildable(knobs: tuple[tuple[str, tuple[int, ...]], ...]) -> list[WgmmaTiling]:
    """With two stages. Unless the schedule insists, only a short tile prefetches."""
    allowed, found = dict(knobs), []
    names = ("tile_m", "tile_n", "cluster_m", "cluster_n", "split_k", "pingpong", "split_last")
    for values in itertools.product(*(allowed[name] for name in names)):
        plain = WgmmaTiling(stages=2, **dict(zip(names, values, strict=True)))
        if plain.buildable and plain.waves in allowed["waves"]:
            short = plain.tile_m <= 64 and not plain.pingpong  # Others gain too little.
            prefetches = sorted(allowed["prefetch"])[: 1 + short]
            others = {name: allowed[name] for name in ("stagger", "streaming", "run_ahead")}
            others |= {"prefetch": tuple(prefetches), "adaptive": allowed["adaptive"]}
            for more in itertools.product(*others.values()):
                tiling = replace(plain, **dict(zip(others, more, strict=True)))
                if tiling.buildable:
                    found.append(tiling)
    return found


def _worth_trying(tiling: WgmmaTiling, work: TilePass, allowed: Allowed) -> bool:
    """Unless the schedule insists, a streaming tile is narrow, prefetches and shares no loads.

    Nor does the kernel then adapt a width or a count of stages that the schedule has limited.
    """
    if tiling.adaptive and 0 in allowed["adaptive"]:
        return all({*allowed[knob]} == {*KNOBS["gemm"][knob]} for knob in ("tile_n", "stages"))
    if not tiling.streaming or 0 not in allowed["streaming"]:
        return True
    sharing = tiling.cluster_n > 1 and not tiling.spans(work)
    return tiling.tile_n <= 128 and not sharing and bool(tiling.prefetch or work.group_sizes)

"""Where a batch's bags lie in its arrays.

A span is the bags of one feature that are adjacent in the output: all of them, or one rank's.
"""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate, starmap
from operator import mul
from typing import NamedTuple

from opforge.lowering.embedding.plan import GroupPlan

LEAST_UPDATE_TILE = 32
CHECKERS = 128  # Blocks that look for bad offsets.


class RankSizes(tuple[tuple[int, ...], ...]):
    """A batch size for each feature and rank. There may be thousands, so they are read only once.

    Raises `struct.error` unless each has as many as the first, and all fit 32 unsigned bits.
    """

    def __init__(self, _: Iterable[tuple[int, ...]]) -> None:
        self.packed = b"".join(starmap(struct.Struct(f"{len(self[0])}I").pack, self))
        self.by_feature: tuple[int, ...] = tuple(map(sum, self))

    def __hash__(self) -> int:
        return hash(self.packed)


BatchSizes = int | RankSizes  # The first is the same for every feature.


class Part(NamedTuple):
    """Where a batch starts, among those that are held end to end."""

    first_bag: int
    io_offset: int
    ranks_before: int
    ranks: int


class Layout(NamedTuple):
    """What the host needs. The spans are listed on the device, ordered by table."""

    span_count: int
    bag_count: int
    class_spans: tuple[int, ...]  # The first of each class of rows, and one past the last.
    class_blocks: tuple[int, ...]  # The same, of a lookup's blocks if each team took one bag.
    io_size: int  # Elements in a pooled output.
    parts: tuple[Part, ...]


def capacity(id_count: int) -> int:
    """Rounded up by at most a sixteenth, so that batches of about one size share their memory."""
    step = 1 << (id_count >> 5).bit_length()
    return id_count + step - 1 & -step


def lay_out(plan: GroupPlan, batches: Sequence[BatchSizes]) -> Layout:
    parts, first_bag, io_size, ranks = [], 0, 0, 0
    lanes = [0] * len(plan.classes)
    for sizes in batches:
        bags = (sizes,) * len(plan.features) if isinstance(sizes, int) else sizes.by_feature
        parts.append(
            Part(first_bag, io_size, ranks, 1 if isinstance(sizes, int) else len(sizes[0]))
        )
        first_bag, ranks = first_bag + sum(bags) + 1, ranks + parts[-1].ranks
        io_size += sum(map(mul, bags, plan.feature_dims))
        for at, widths in enumerate(plan.feature_lanes):
            lanes[at] += sum(map(mul, bags, widths))
    blocks = (-(-busy // c.lookup_threads) for busy, c in zip(lanes, plan.classes, strict=True))
    spans = tuple([first * ranks for first in plan.class_features])
    return Layout(spans[-1], first_bag - 1, spans, (0, *accumulate(blocks)), io_size, tuple(parts))

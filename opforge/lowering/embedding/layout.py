"""Where a batch's bags lie in its arrays.

A span is the bags of one feature that are adjacent in the output: all of them, or one rank's.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, starmap
from operator import add
from typing import Any, NamedTuple

import numpy as np

from opforge.lowering.embedding.plan import GroupPlan

LEAST_UPDATE_TILE = 32
LEAST_ITEMS = 4  # For each thread, in a tile of the sort.


@dataclass(frozen=True, slots=True)
class RankSizes(Sequence[tuple[int, ...]]):
    """A batch size for each feature and rank. There may be thousands, so they are kept packed."""

    packed: bytes
    ranks: int
    bags: int  # The sum of them all.

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "RankSizes":
        """Raises `struct.error` unless all are equally long, and their sizes fit 32 bits."""
        ranks = len(rows[0])
        packed = b"".join(starmap(struct.Struct(f"{ranks}I").pack, rows))
        return cls(packed, ranks, int(np.frombuffer(packed, np.uint32).sum()))

    def __len__(self) -> int:
        return len(self.packed) // (4 * self.ranks)

    def __getitem__(self, feature: Any) -> Any:
        return [*self][feature]

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return struct.iter_unpack(f"{self.ranks}I", self.packed)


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
        if isinstance(sizes, int):
            own_ranks, totals = 1, plan.bag_shares.sum(1) * sizes
        else:
            own_ranks, flat = sizes.ranks, np.frombuffer(sizes.packed, np.uint32)
            totals = plan.bag_shares.repeat(own_ranks, 1).dot(flat)
        parts.append(Part(first_bag, io_size, ranks, own_ranks))
        bags, elements, *busy = totals.tolist()
        first_bag, io_size, ranks = first_bag + bags + 1, io_size + elements, ranks + own_ranks
        lanes = [*map(add, lanes, busy)]
    blocks = [-(-busy // c.lookup_threads) for busy, c in zip(lanes, plan.classes, strict=True)]
    spans = tuple([first * ranks for first in plan.class_features])
    return Layout(spans[-1], first_bag - 1, spans, (0, *accumulate(blocks)), io_size, tuple(parts))

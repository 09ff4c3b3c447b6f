"""Where a batch's bags lie in its arrays.

A span is the bags of one feature that are adjacent in the output: all of them, or one rank's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opforge.lowering.embedding import records
from opforge.lowering.embedding.plan import GroupPlan

LONG_BAG = 256  # Longer bags are cut into chunks, which spread over the chip.
CHUNK = 512
LEAST_UPDATE_TILE = 32
CHECKERS = 32  # Blocks that look for bad offsets.

# The same number of bags for every feature, or a number for each feature and rank.
BatchSizes = int | tuple[tuple[int, ...], ...]
Array = np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class Layout:
    """Of one batch, or of several that are held end to end."""

    spans: Array = field(repr=False)  # Of `records.SPAN`, ordered by table.
    first_spans: Array = field(repr=False)  # Of each table, and one past the last.
    class_spans: tuple[int, ...]  # The same for each class of rows.
    class_blocks: tuple[int, ...]  # The same, of the blocks of the forward kernels.
    bag_count: int
    io_size: int  # Elements in a pooled output.


def capacity(id_count: int) -> int:
    """Rounded up by at most a sixteenth, so that batches of about one size share their memory."""
    step = 1 << max(id_count.bit_length() - 5, 0)
    return -(-id_count // step) * step


def lay_out(plan: GroupPlan, batches: Sequence[BatchSizes]) -> Layout:
    parts, first_bag, io_size = [], 0, 0
    for sizes in batches:
        part, bag_count, elements = _spans(plan.features["dim"], sizes, first_bag, io_size)
        parts.append(part)
        first_bag, io_size = first_bag + bag_count + 1, io_size + elements
    columns = np.concatenate(parts, axis=1)
    tables = plan.features["slot"][columns[0]]
    order = tables.argsort(kind="stable")
    features, first_bags, bags, io_offsets, io_strides = columns.take(order, axis=1)
    spans = np.zeros(len(order), records.SPAN.dtype)
    spans["feature"], spans["first_bag"], spans["bags"] = features, first_bags, bags
    spans["io_offset"], spans["io_stride"], spans["table"] = io_offsets, io_strides, tables[order]
    spans["trained"] = plan.features["trained"][features]
    first_blocks = _starts(-(-bags // plan.features["lookup_teams"][features]))
    spans["first_block"] = first_blocks[:-1]
    first_spans = _starts(np.bincount(tables, minlength=len(plan.tables)))
    edges = first_spans[list(plan.class_slots)]
    by_class = tuple(edges.tolist()), tuple(first_blocks[edges].tolist())
    return Layout(spans, first_spans.astype(np.int32), *by_class, first_bag - 1, io_size)


def _spans(dims: Array, sizes: BatchSizes, bag: int, io_offset: int) -> tuple[Array, int, int]:
    """Rows of features, first bags, bags, offsets and strides; and the bags and elements in all."""
    count, features = len(dims), np.arange(len(dims))
    if isinstance(sizes, int):
        columns = _starts(dims)
        rows = features, bag + features * sizes, sizes, io_offset + columns[:-1], columns[-1]
        return np.array(np.broadcast_arrays(*rows)), count * sizes, int(columns[-1]) * sizes
    # Offsets go by feature and then rank; the output goes by rank and then feature.
    ranks = len(sizes[0])
    bags = np.asarray(sizes).astype(np.int64).ravel()
    first_bags, found = _starts(bags), np.empty((5, ranks, count), np.int64)
    found[0], found[4] = features, dims
    found[1], found[2] = (bag + first_bags[:-1]).reshape(count, -1).T, bags.reshape(count, -1).T
    offsets = _starts((found[2] * dims).ravel())
    found[3] = (io_offset + offsets[:-1]).reshape(ranks, -1)
    return found.reshape(5, -1), int(first_bags[-1]), int(offsets[-1])


def _starts(counts: Array) -> Array:
    """Of runs of these lengths, and one past the last."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=starts[1:])
    return starts

"""Where a batch's bags lie in its arrays.

A span is the bags of one feature that are adjacent in the output: all of them, or one rank's.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from opforge.lowering.embedding import records
from opforge.lowering.embedding.plan import GroupPlan

LEAST_UPDATE_TILE = 32
CHECKERS = 32  # Blocks that look for bad offsets.

# The same number of bags for every feature, or a number for each feature and rank.
BatchSizes = int | tuple[tuple[int, ...], ...]
Array = np.ndarray[Any, Any]


class Layout(NamedTuple):
    """Of one batch, or of several that are held end to end."""

    spans: Array  # Of `records.SPAN`, ordered by table.
    first_spans: Array  # Of each table, and one past the last.
    class_spans: tuple[int, ...]  # The same for each class of rows.
    class_blocks: tuple[int, ...]  # The same, of a lookup's blocks if each team took one bag.
    bag_count: int
    io_size: int  # Elements in a pooled output.


def capacity(id_count: int) -> int:
    """Rounded up by at most a sixteenth, so that batches of about one size share their memory."""
    step = 1 << max(id_count.bit_length() - 5, 0)
    return -(-id_count // step) * step


def lay_out(plan: GroupPlan, batches: Sequence[BatchSizes]) -> Layout:
    parts = [_of_batch(plan, sizes) for sizes in batches]
    if len(parts) == 1:
        return parts[0]
    first_bag = io_size = 0
    for part in parts:
        part.spans["first_bag"] += first_bag
        part.spans["io_offset"] += io_size
        first_bag, io_size = first_bag + part.bag_count + 1, io_size + part.io_size
    spans = np.concatenate([part.spans.view(np.uint8) for part in parts]).view(records.SPAN.dtype)
    return Layout(
        spans[spans["table"].argsort(kind="stable")],
        np.array([part.first_spans for part in parts]).sum(0, np.int32),
        tuple(map(sum, zip(*(part.class_spans for part in parts), strict=True))),
        tuple(map(sum, zip(*(part.class_blocks for part in parts), strict=True))),
        first_bag - 1,
        io_size,
    )


def _of_batch(plan: GroupPlan, sizes: BatchSizes) -> Layout:
    """Offsets go by feature and then rank; the output goes by rank and then feature."""
    same = isinstance(sizes, int)
    bags = np.full((len(plan.feature_slots), 1), sizes) if same else np.asarray(sizes)
    order = _order_of(plan, bags.shape[1])
    spans, own = order.spans.copy().view(records.SPAN.dtype), bags.take(order.by_feature)
    ends, elements = bags.cumsum(dtype=np.int64), (bags.T * plan.features["dim"]).ravel()
    spans["bags"], spans["first_bag"] = own, ends.take(order.by_feature) - own
    io_ends = elements.cumsum()
    spans["io_offset"] = (io_ends - elements).take(order.by_rank)
    if same:  # A sample's bags lie side by side.
        dims = plan.features["dim"]
        spans["io_offset"], spans["io_stride"] = (dims.cumsum() - dims)[order.by_rank], plan.width
    blocks = np.add.reduceat(own + order.spare_teams >> order.team_bits, order.class_spans[:-1])
    by_class = order.class_spans, (0, *accumulate(blocks.tolist()))
    return Layout(spans, order.first_spans, *by_class, int(ends[-1]), int(io_ends[-1]))


class _Order(NamedTuple):
    """What all batches from so many ranks share. The arrays have an item for each span."""

    spans: Array  # As bytes, which NumPy copies faster.
    by_feature: Array
    by_rank: Array
    team_bits: Array
    spare_teams: Array
    first_spans: Array
    class_spans: tuple[int, ...]


def _order_of(plan: GroupPlan, ranks: int) -> _Order:
    if (found := plan.span_orders.get(ranks)) is None:
        count, known = len(plan.feature_slots), plan.features
        by_rank = np.tile(known["slot"], ranks).argsort(kind="stable")
        rank, features = np.divmod(by_rank, count)
        spans = np.zeros(len(by_rank), records.SPAN.dtype)
        spans["feature"], spans["table"] = features, known["slot"][features]
        spans["trained"], spans["io_stride"] = known["trained"][features], known["dim"][features]
        teams = known["lookup_teams"][features]
        first_spans = np.searchsorted(spans["table"], range(len(plan.tables) + 1)).astype(np.int32)
        found = plan.span_orders[ranks] = _Order(
            spans.view(np.uint8),
            features * ranks + rank,
            by_rank,
            np.log2(teams).astype(np.int64),
            teams - 1,
            first_spans,
            tuple(first_spans[list(plan.class_slots)].tolist()),
        )
    order: _Order = found
    return order

"""Checks the arguments that describe a batch of lookups."""

import struct
from contextlib import suppress
from typing import Any

from opforge.dsl.dtypes import F32, I32, I64
from opforge.errors import ArgumentError
from opforge.lowering.embedding.layout import RankSizes
from opforge.lowering.embedding.plan import GroupPlan
from opforge.runtime.arguments import Arguments, whole_number
from opforge.runtime.embedding.batch import Batch
from opforge.runtime.embedding.workspace import Workspace

MOST_IDS = 2**31 - 2**16  # Positions are 32-bit, and kernels look a little past the last.
NEAR_BYTES = 2**32  # A gradient up to this size passes `check_reach`.
_INDEX_TYPES = (I64, I32)


def checked_batch(
    arguments: Arguments,
    plan: GroupPlan,
    workspace: Workspace,
    ids: Any,
    offsets: Any,
    sample_weights: Any,
    batch_sizes: Any,
    only_ids: bool = False,
) -> Batch:
    id_view = arguments.input("ids", ids, _INDEX_TYPES, (None,))
    offset_view = arguments.input("offsets", offsets, _INDEX_TYPES, (None,))
    if not only_ids and plan.weighted != (sample_weights is not None):
        raise ArgumentError(
            "sample_weights is missing, and this variant's coef reads it"
            if plan.weighted
            else "sample_weights is given, but this variant's coef does not read sample_weight"
        )
    (id_count,), weights = id_view.shape, None
    sizes = sizes_of(plan, id_count, offset_view.shape[0], batch_sizes)
    if sample_weights is not None:
        weights = arguments.input("sample_weights", sample_weights, (F32,), (id_count,))
    return Batch(
        id_view.pointer,
        offset_view.pointer,
        weights.pointer if weights else 0,
        id_count,
        id_view.dtype.itemsize,
        offset_view.dtype.itemsize,
        sizes,
        workspace.shaped(sizes, arguments.stream),
        (id_view, offset_view, weights),
    )


def sizes_of(
    plan: GroupPlan, id_count: int, entries: int, batch_sizes: Any
) -> tuple[int | RankSizes]:
    """Those of a `Batch` with so many ids and offsets."""
    features = len(plan.feature_slots)
    if id_count > MOST_IDS or entries > MOST_IDS:
        raise ArgumentError(f"ids and offsets may have at most {MOST_IDS:,} entries")
    if batch_sizes is None:
        if entries % features != 1 % features or not entries:
            raise ArgumentError(
                f"offsets has {entries} entries; expected {features} features x batch size + 1"
            )
        return ((entries - 1) // features,)
    sizes = checked_sizes(batch_sizes, features)
    if (expected := sizes.bags + 1) != entries:
        raise ArgumentError(f"offsets has {entries} entries; batch_sizes needs {expected}")
    return (sizes,)


def checked_sizes(batch_sizes: Any, features: int) -> RankSizes:
    """A size for each feature and rank, from that or from a size for each feature."""
    if isinstance(batch_sizes, RankSizes) and len(batch_sizes) == features:
        return batch_sizes
    with suppress(TypeError, LookupError, struct.error):  # Lists of ints, as TorchRec gives.
        batch_sizes = list(batch_sizes)
        sizes = RankSizes.of(batch_sizes)
        if len(batch_sizes) == features and sizes.ranks and sizes.bags <= MOST_IDS:
            return sizes
    try:
        rows = [
            list(row) if getattr(row, "ndim", hasattr(row, "__len__")) else [row]
            for row in batch_sizes
        ]
    except TypeError:
        rows = []
    if len(rows) != features or len({len(row) for row in rows}) != 1 or not rows[0]:
        raise ArgumentError(
            f"batch_sizes must hold a size for each of the {features} features, or equally long "
            "lists of sizes by rank"
        )
    return RankSizes.of(
        [
            [whole_number(f"batch_sizes[{feature}]", size, 0, MOST_IDS) for size in row]
            for feature, row in enumerate(rows)
        ]
    )


def io_shape(plan: GroupPlan, batch: Batch) -> tuple[int, ...]:
    """Of the output and its gradient."""
    if not plan.op.pooled:
        return batch.id_count, plan.tables[0].dim
    (sizes,), layout = batch.sizes, batch.shape.layout
    return (sizes, plan.width) if isinstance(sizes, int) else (layout.io_size,)


def check_reach(plan: GroupPlan, ids: int, gradient_bytes: int, io_align: int) -> None:
    """The sort carries a gradient's place in 32 bits, counted in aligned pieces."""
    elements = gradient_bytes // plan.op.output.size
    if ids > MOST_IDS or elements > 2**32 * io_align:
        raise ArgumentError(
            f"one update can take {MOST_IDS:,} ids and, with these dims, a grad of "
            f"{2**32 * io_align:,} elements; this one has {ids:,} and {elements:,}"
        )

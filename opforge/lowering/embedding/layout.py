"""Where a batch's bags lie in its arrays, and how much scratch memory its kernels need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from opforge.lowering.embedding import records
from opforge.lowering.embedding.plan import GroupPlan

LONG_BAG = 256  # Longer bags are cut into chunks, which spread over the chip.
CHUNK = 512
LEAST_UPDATE_TILE = 32
CHECKERS = 32  # Blocks that look for bad offsets.
AGGREGATE_BLOCKS = 512

# The same number of bags for every feature, or a number for each feature and rank.
BatchSizes = int | tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Span:
    """Bags of one feature that are adjacent in the output; the fields of the kernels' Span."""

    table: int
    first_bag: int
    bags: int
    feature: int
    io_offset: int
    io_stride: int


@dataclass(frozen=True)
class Layout:
    """Of one batch, or of several that are held end to end. `spans` are ordered by table."""

    spans: tuple[Span, ...]
    first_spans: tuple[int, ...]  # Of each table, and one past the last.
    first_blocks: tuple[int, ...]  # Of each span in the forward kernels, and one past the last.
    bag_count: int
    io_size: int  # Elements in a pooled output.


@dataclass(frozen=True)
class Sizes:
    """What follows from a layout and a number of ids."""

    chunk_capacity: int
    chunk_stride: int
    tile_capacity: int
    team_share: int
    update_tiles: int
    forward_bytes: tuple[tuple[str, int], ...]
    backward_bytes: tuple[tuple[str, int], ...]
    kept_bytes: tuple[tuple[str, int], ...]  # Of a copy of the batch.


def lay_out(plan: GroupPlan, batches: Sequence[BatchSizes]) -> Layout:
    spans: list[Span] = []
    first_bag = io_size = 0
    for sizes in batches:
        new = list(_spans(plan, sizes, first_bag, io_size))
        spans += new
        first_bag += sum(span.bags for span in new) + 1
        io_size += sum(span.bags * plan.tables[span.table].dim for span in new)
    spans.sort(key=lambda span: span.table)
    per_table = [0] * len(plan.tables)
    for span in spans:
        per_table[span.table] += 1
    blocks = [-(-span.bags // plan.tables[span.table].lookup_teams) for span in spans]
    first_spans, first_blocks = (tuple(accumulate(n, initial=0)) for n in (per_table, blocks))
    return Layout(tuple(spans), first_spans, first_blocks, first_bag - 1, io_size)


def _spans(plan: GroupPlan, sizes: BatchSizes, bag: int, io_offset: int) -> Iterator[Span]:
    slots = plan.feature_slots
    dims = [plan.tables[slot].dim for slot in slots]
    if isinstance(sizes, int):
        width = sum(dims)
        for feature, column in enumerate(accumulate(dims[:-1], initial=io_offset)):
            yield Span(slots[feature], bag + feature * sizes, sizes, feature, column, width)
        return
    # Offsets go by feature and then rank; the output goes by rank and then feature.
    first_bags = list(accumulate((sum(row) for row in sizes), initial=bag))
    for rank in range(len(sizes[0])):
        for feature, dim in enumerate(dims):
            bags = sizes[feature][rank]
            yield Span(slots[feature], first_bags[feature], bags, feature, io_offset, dim)
            first_bags[feature] += bags
            io_offset += bags * dim


def packed_spans(plan: GroupPlan, layout: Layout) -> bytes:
    return b"".join(
        records.SPAN.pack(
            vars(span) | {"first_block": block, "trained": plan.tables[span.table].trained}
        )
        for span, block in zip(layout.spans, layout.first_blocks, strict=False)
    )


def update_tile(teams: int, most_tile: int, team_share: int) -> int:
    """As the sort's survey kernel computes it."""
    return min(max(teams * team_share, LEAST_UPDATE_TILE), most_tile)


def size_up(plan: GroupPlan, layout: Layout, id_count: int) -> Sizes:
    tuning, tables, spans = plan.tuning, len(plan.tables), len(layout.spans)
    kinds = {(table.dim, table.teams, table.most_tile) for table in plan.tables}
    chunk_capacity = id_count // LONG_BAG + 1
    chunk_stride = -(-max(dim for dim, _, _ in kinds) // 4) * 4
    tile_capacity = id_count // (tuning.sort_threads * tuning.sort_items) + spans

    # A kernel ends with some blocks idle for about half a tile, and heavy rows make that longer.
    share = tuning.team_share // (1 if plan.element_bytes <= 2 else 2)
    fewest_teams = min(teams for _, teams, _ in kinds)
    while share > 4 and id_count < tuning.least_tiles * fewest_teams * share:
        share //= 2
    tiles = {dim: update_tile(teams, most, share) for dim, teams, most in kinds}
    update_tiles = id_count // min(tiles.values()) + tables
    partials = max(2 * dim * (id_count // tile + 1) for dim, tile in tiles.items())
    partials += sum(2 * table.dim + 4 for table in plan.tables)

    bags = layout.bag_count
    forward = {
        "lengths": 4 * bags * plan.counts_lengths,
        "chunks": records.CHUNK.size * chunk_capacity,
        "chunk_sums": 4 * chunk_stride * chunk_capacity * plan.op.pooled,
    }
    backward = {
        "bad_offsets": 4 * CHECKERS,
        "extents": records.EXTENT.size * (spans + 1),
        "tiles": records.TILE.size * tile_capacity,
        "segments": records.SEGMENT.size * (tables + 1),
        "counts": 4 * plan.bins * tile_capacity,
        "totals": 4 * plan.bins * tables,
        "pairs": 8 * id_count,
        "spare_pairs": 8 * id_count,
        "scaled": 8 * (bags if plan.scaled_by_bag else id_count) * plan.scaled,
        "partials": max(4 * partials, 8 * AGGREGATE_BLOCKS),
        "crossings": 8 * update_tiles,
    }
    kept = {
        "kept_ids": 8 * max(id_count, 1),
        "kept_offsets": 8 * (bags + 1),
        "kept_weights": 4 * id_count * plan.weighted,
    }
    return Sizes(
        chunk_capacity,
        chunk_stride,
        tile_capacity,
        share,
        update_tiles,
        tuple(forward.items()),
        tuple(backward.items()),
        tuple(kept.items()),
    )

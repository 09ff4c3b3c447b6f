"""The kernels that move rows between host memory and the cache, and their programs."""

from collections.abc import Mapping

from opforge.lowering.embedding import hooks, pools, records
from opforge.lowering.embedding.plan import GroupPlan, RowClass
from opforge.lowering.embedding.pools import MISS_BYTES, MOVE_BYTES
from opforge.lowering.embedding.records import BATCH_FIELDS, record
from opforge.lowering.embedding.sources import (
    BATCH_RECORDS,
    THREADS,
    BatchTypes,
    batch_constants,
    batch_types,
    cache_form,
    render_module,
    tables_of,
)
from opforge.lowering.program import Builder, Expression
from opforge.lowering.source import Kernel, Source

_CACHE_BLOCKS = 8  # For each processor.
_PROBES = 4  # Ids that a thread looks up at a time.
_RUN = 8  # Rows that a wave takes at a time.
_MOST_MOVERS = 32  # Lanes that copy one row to or from the cache.

TALLY = record(
    "Tally",
    "of_u64 lookups",
    "of_u64 misses",
    "of_u64 bypassed: Misses that found no line to take.",
    "of_u64 bytes_filled",
    "of_u64 bytes_written_back",
    "of_u32 epoch: How many batches have been admitted.",
    "of_u32 overrun: The last epoch whose misses did not fit their list.",
)
CACHE = record(
    "CacheArguments",
    *BATCH_FIELDS,
    "const Storage* storage",
    "const of_i64* step",
    "Tally* tally",
    "struct Move* moves: One for each miss.",
    "struct Counts* counts",
    "of_u32* ordered: Twice a move's number, plus 1 for its row that leaves.",
    "of_u64 seed",
    "int starts_epoch",
    "int first_span",
    "int first_table",
    "int table_count",
    "int pool_table",
    "int ahead: Whether this is a prefetch.",
    "int drop: Whether a flush empties the cache.",
)


def cache_source(plan: GroupPlan, row_class: RowClass, types: BatchTypes) -> Source:
    op, early = plan.op, plan.target.has_wgmma
    kernels = {
        role: Kernel(f"cache_{role}", CACHE, THREADS, overlaps=early and role != "flush")
        for role in ("probe", "claim", "order", "exchange", "flush")
    }
    constants = batch_constants(plan, types) | {
        "THREADS": THREADS,
        "BINS": pools.BINS,
        "REACH_BYTES": pools.REACH_BYTES,
        "REACHES": pools.REACHES,
        "MOVE_BYTES": pools.MOVE_BYTES,
        "COUNTS_BYTES": pools.COUNTS_BYTES,
        "PROBES": _PROBES,
        "RUN": _RUN,
        "VEC": row_class.vec,
        "LANES": min(row_class.most_lanes * row_class.pieces, _MOST_MOVERS),
    }
    return render_module(
        "cache",
        "cache",
        plan,
        "moving rows between host memory and the cache",
        kernels,
        batch_types(types),
        constants | {"IO_ALIGN": 1},
        (*BATCH_RECORDS, TALLY, records.storage_record(op, True), CACHE),
        slots=hooks.slots(op),
        cache=cache_form(op, True),
    )


def _cache_modules(plan: GroupPlan, types: BatchTypes) -> dict[int, Source]:
    cached = {at: rows for at, rows in enumerate(plan.classes) if rows.cached}
    return {at: cache_source(plan, rows, types) for at, rows in cached.items()}


def _cache_blocks(items: str, each: int) -> str:
    return f"max(1, min(ceil({items}, {THREADS}), {each} * processors))"


def scratch(build: Builder, plan: GroupPlan) -> None:
    build.scratch("moves", f"{MISS_BYTES * plan.cached} * room")


def admit(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    build.let("room", "capacity(id_count)")
    scratch(build, plan)
    build.let("probing", _cache_blocks(f"ceil(id_count, {_PROBES})", _CACHE_BLOCKS))
    shared: dict[str, Expression] = {
        "counts": "cache_counts",
        "ordered": f"moves + {MOVE_BYTES} * room",
    }
    shared |= dict.fromkeys(("lengths", "claimed", "fault", "pool_table", "drop"), 0)
    for nth, (at, module) in enumerate(_cache_modules(plan, types).items()):
        given = shared | tables_of(at) | {"first_span": f"class_spans[{at}]"}
        given["starts_epoch"] = 0 if nth else "not ahead"
        spans = build.let("own_spans", f"class_spans[{at + 1}] - class_spans[{at}]")
        grids: Mapping[str, list[Expression]] = {
            # One feature may have most of the ids, so each gets more than an even share.
            "probe": [spans, f"ceil(probing, min({spans}, 8))"],
            "claim": [_cache_blocks("id_count", 3)],
            "order": [_cache_blocks("id_count", 2)],
            # Few blocks fill the bus, so a prefetch leaves most of the chip to the step.
            "exchange": ["max(1, min(id_count, processors // (1 + ahead)))"],
        }
        for role, grid in grids.items():
            build.launch(module, role, grid, given)


def flush(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    """One pool, of so many `lines`."""
    read = {"tables", "storage", "step", "tally", "seed", "pool_table", "drop"}
    unused: dict[str, Expression] = {f.name: 0 for f in CACHE.fields if f.name not in read}
    for at, module in _cache_modules(plan, types).items():
        given = unused | tables_of(at) | {"counts": "cache_counts"}
        own = f"class_slots[{at}] <= pool_table < class_slots[{at + 1}]"
        build.launch(module, "flush", [_cache_blocks("lines", _CACHE_BLOCKS)], given, own)

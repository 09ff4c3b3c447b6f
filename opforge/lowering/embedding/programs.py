"""The programs of a table group's calls.

A program serves every group of one `form`, and reads what else it needs from `constants`. One that
takes a batch has the inputs `BATCH`, and then those that `JOBS` lists.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import harmonic_mean
from typing import Any

from opforge.dsl import ir
from opforge.lowering.embedding import bags, cache, hooks, records, sources
from opforge.lowering.embedding.layout import LEAST_ITEMS, LEAST_UPDATE_TILE, Part
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.sources import THREADS, BatchTypes, tables_of
from opforge.lowering.embedding.tuning import SORT_THREADS, Tuning
from opforge.lowering.program import Builder, Expression, Program
from opforge.lowering.source import Source

Arguments = dict[str, Expression]

STATE = ("values", "step", "seed")
BATCH = (
    *("spans", "first_spans", "span_count", "bag_count", "class_spans", "class_blocks"),
    *("claimed", "fault", *STATE),
    *("ids", "offsets", "sample_weights", "id_count"),
)
# All that scratch memory and most grids depend on. Batches of about one size agree in them.
STEADY = ("room", "span_count", "bag_count", "class_spans", "class_blocks")
_RESIDENT_THREADS = 2048  # On a processor, at most.
_IDS_FOR_A_BLOCK = 768  # Of a lookup, at most.
# The update's partial sums get so many floats for each id, or this many in all, unless even its
# largest tiles need more. Wide tables with most of a batch's ids then get larger tiles.
_PARTIALS_FOR_AN_ID, _LEAST_PARTIALS = 8, 2**22
_HUGE = 16  # A batch with so many times the least tiles gets larger ones.
_AGGREGATE_BLOCKS = 512
_CLEARED_TABLES = 8  # A checker of the sort's offsets also clears so many tables' counts.
_KEPT = ("kept_ids", "kept_offsets", "kept_weights")
_MENDING = ("mends", "repairs")
_SAVED = ("saved_arrays", "saved_notes")  # Null, or where a forward leaves what the update needs.
_WEIGHING = ("wanted", "weight_grad", "ignores_length")
_LOOKUPS = {  # The module of each, and the arguments that it lacks.
    "forward": (sources.forward_source, _WEIGHING),
    "weight_grad": (sources.weight_grad_source, (*_KEPT, *_MENDING)),
    "saving": (sources.saving_source, (*_KEPT, *_MENDING, *_WEIGHING)),
}
_COUNTERS: Arguments = {"ticket": "counters"}


@dataclass(frozen=True)
class Job:
    inputs: tuple[str, ...]
    lower: Callable[[Builder, GroupPlan, BatchTypes], None]


def program(plan: GroupPlan, job: str, types: BatchTypes) -> Program:
    build = Builder(f"{job} of {plan.op.variant.of(plan.op.name)}")
    JOBS[job].lower(build, plan, types)
    return replace(build.build(), knobs=(tuple(plan.tuning.knob_values(plan.target).items()),))


def step_programs(plan: GroupPlan) -> tuple[Program, ...]:
    """What a training step may launch, on aligned arrays with int64 ids and offsets."""
    jobs = ["admit"] * plan.cached + ["forward"] + ["weight_grad"] * plan.weighted
    jobs += ["update" if plan.op.optimizer else "gradient"] + ["flush"] * plan.cached
    return tuple(program(plan, job, BatchTypes(plan.io_align)) for job in jobs)


def training_sources(plan: GroupPlan, types: BatchTypes) -> tuple[Source, ...]:
    """What `forward` and `backward` launch; without an optimizer, `forward` and `gradient`."""
    op = plan.op if plan.op.optimizer else hooks.gradient_sink(plan.op)
    return (
        *(sources.update_source(plan, op, rows, types) for rows in plan.classes),
        sources.sort_source(plan, types),
        *(sources.forward_source(plan, rows, types) for rows in plan.classes),
        *(sources.saving_source(plan, rows, types) for rows in plan.classes if op.pooling),
        sources.survey_source(plan, types),
        *(cache.cache_source(plan, rows, types) for rows in plan.classes if rows.cached),
    )


def form(plan: GroupPlan) -> str:
    """What the code depends on, beside the op, its `Tuning` and the types of a batch."""
    classes = [
        f"{c.most_lanes}x{c.pieces}x{c.vec}"
        + " exactly" * bool(c.fixed_lanes)
        + " cached" * c.cached
        for c in plan.classes
    ]
    unused, slots = {p.name for p in plan.op.params if not p.used}, hooks.value_slots(plan.op)
    values = ",".join(str(slot) for name, slot in slots.items() if name not in unused)
    whole = f"rows={','.join(classes)} values={values}"
    return whole + " padded" * plan.padded


def constants(plan: GroupPlan) -> dict[str, Any]:
    """All but the addresses: `tables`, `features`, `storage`, `tally` and `cache_counts`."""
    trained = [any(plan.tables[slot].trained for slot in c.slots) for c in plan.classes]
    return {
        "table_count": len(plan.tables),
        "feature_count": len(plan.features),
        "passes": plan.passes,
        "class_slots": plan.class_slots,
        "trained": tuple(trained),
        "last_trained": max((at for at, some in enumerate(trained) if some), default=-1),
        "partial_rates": {share: _partial_rate(plan, share) for share in _team_shares(plan)},
        "chunk_stride": max(table.dim for table in plan.tables) + 3 & -4,
        "least_chunk": min(table.chunk for table in plan.tables),
        "mean_dim": plan.width // len(plan.features),
        "mean_teams": round(harmonic_mean([plan.tables[s].teams for s in plan.feature_slots])),
        "dims": sum(table.dim for table in plan.tables),
    }


def training_scratch(plan: GroupPlan) -> Program:
    """No steps, but the buffers of a forward and its backward."""
    build = Builder("scratch")
    _lookup_scratch(build, plan, "_forward")
    _sort_scratch(build, plan)
    build.scratch("sort_lengths", "4 * bag_count" if plan.counts_lengths else 0)
    cache.scratch(build, plan)
    return build.build()


def _team_shares(plan: GroupPlan) -> list[int]:
    """The lookups that each team may get in a tile of the update, from the largest batch's."""
    # A kernel ends with some blocks idle for about half a tile, and heavy rows make that longer.
    shares = [plan.tuning.team_share * (2 if plan.element_bytes <= 2 else 1)]
    while len(shares) < 2 or shares[-1] > 4:
        shares.append(shares[-1] // 2)
    return shares


def _partial_rate(plan: GroupPlan, share: int) -> int:
    """The most floats in one partial sum of each tile, for as many ids as the largest tile has."""
    most, kinds = plan.tuning.most_tile, {(table.dim, table.teams) for table in plan.tables}
    return max(dim * -(-most // max(teams * share, LEAST_UPDATE_TILE)) for dim, teams in kinds)


def _lengths(build: Builder, plan: GroupPlan) -> None:
    build.scratch("lengths", "4 * bag_count" if plan.counts_lengths else 0)


def _inspect(build: Builder, plan: GroupPlan, types: BatchTypes, when: str = "") -> None:
    """Reports the batch's faults, and counts its bags' lengths if padding makes that needed."""
    _lengths(build, plan)
    blocks = f"ceil(bag_count, span_count * {THREADS // plan.target.wave})"
    grid = ("span_count", f"max(1, min({blocks}, ceil(8 * processors, span_count)))")
    unused = dict.fromkeys(("held_ids", "held_offsets", "first_id", "first_bag"), 0)
    build.launch(sources.inspect_source(plan, types), "inspect", grid, unused, when)


def _hold(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    """Copies a batch and its gradient to the end of those that are held."""
    build.copy("held_gradient", "gradient", "gradient_bytes")
    if plan.weighted:
        build.copy("held_weights + 4 * first_id", "sample_weights", "4 * id_count")
    _inspect(build, plan, types, "fault")
    grid = [f"processors * {_RESIDENT_THREADS // THREADS}"]
    build.launch(sources.inspect_source(plan, types), "append", grid)


def _lookup_scratch(build: Builder, plan: GroupPlan, suffix: str = "") -> None:
    sums = plan.op.pooled and not plan.op.pooling
    build.let("room", "capacity(id_count)")
    build.let("chunk_capacity", "2 * room // least_chunk")
    _lengths(build, plan)
    build.scratch(f"findings{suffix}", records.FINDINGS.size)
    build.scratch(f"works{suffix}", f"{records.SPAN_WORK.size} * span_count")
    build.scratch(f"chunks{suffix}", f"{records.CHUNK.size} * chunk_capacity")
    build.scratch("chunk_sums", "4 * chunk_stride * chunk_capacity" if sums else 0)


def _lookup(build: Builder, plan: GroupPlan, types: BatchTypes, job: str, when: str = "") -> None:
    """A forward copies the batch to `kept_ids` and the rest, where those are not null.

    If it `mends`, it reads the offsets from their copy.
    """
    _lookup_scratch(build, plan)
    if plan.counts_lengths:
        _inspect(build, plan, types, when)
    forward, (source, unused) = job == "forward", _LOOKUPS[job]
    shared: Arguments = dict.fromkeys(unused, 0)
    if forward:
        build.fill("io", "io_bytes", "not bag_count")
        shared |= {"saved": "saved_arrays", "notes": "saved_notes"}
    elif job == "weight_grad":
        build.fill("weight_grad", "4 * id_count")
    else:
        shared["io"] = 0 if bags.saved_by(plan.op).by_forward else "gradient"
    grid = build.let("surveyors", f"2 + min(bag_count // {sources.OFFSET_THREADS}, 4 * processors)")
    build.launch(sources.survey_source(plan, types), "offsets", [grid], shared, when)
    tuning, least = plan.tuning, f"{plan.tuning.lookup_blocks} * processors"
    read = build.let("row_bytes", f"room * mean_dim * {plan.op.table.dtype.size}")
    build.let("for_ids", f"max(room // {_IDS_FOR_A_BLOCK}, {read} // {tuning.lookup_bytes})")
    wanted = f"max(for_ids, {read} // {tuning.least_lookup_bytes}, {least})"
    build.let("most_blocks", f"min({wanted}, 8 * {least})")
    for at, rows in enumerate(plan.classes):
        first = f"class_blocks[{at}]"
        rounds = build.let("rounds", f"class_blocks[{at + 1}] - {first}")
        spans = build.let("own_spans", f"class_spans[{at + 1}] - class_spans[{at}]")
        given = shared | {"first_span": f"class_spans[{at}]", "span_count": spans}
        if forward:
            given["offsets"] = "kept_offsets if mends else offsets"
            given |= {name: f"0 if {first} else {name}" for name in _KEPT if at}
        grid = build.let("walkers", f"{spans} + min(max({rounds}, for_ids), most_blocks)")
        due = f"{when} and {rounds}" if when else rounds
        build.launch(source(plan, rows, types), "bags", [grid], given, due)


def _tile_size(tuning: Tuning) -> str:
    """Of the sort: the largest of which a batch has enough."""
    size = SORT_THREADS * LEAST_ITEMS
    choices = str(size)
    while (size := 2 * size) <= SORT_THREADS * tuning.sort_items:
        choices = f"{size} if room >= {size * tuning.least_sort_tiles} else {choices}"
    return choices


def _sort_scratch(build: Builder, plan: GroupPlan) -> None:
    """All programs that follow a sort lay it out alike, so that they can share one."""
    tuning, (largest, *shares, smallest) = plan.tuning, _team_shares(plan)
    teams = min(c.update_threads // (c.fixed_lanes or c.most_lanes) for c in plan.classes)
    build.let("room", "capacity(id_count)")
    build.let("tile_size", _tile_size(tuning))
    build.let("tile_capacity", "room // tile_size + span_count")
    each = build.let("ids_for_a_team", f"room // ({tuning.least_tiles} * mean_teams)")
    choices = f"{largest} if {each} >= {_HUGE * largest // 2} else "
    choices += "".join(f"{share} if {each} >= {share} else " for share in shares)
    build.let("team_share", f"{choices}{smallest}")
    # The tiles that the sort lists for the update are no smaller.
    least_tile = f"min(max({teams} * team_share, {LEAST_UPDATE_TILE}), {tuning.most_tile})"
    build.let("update_tiles", f"room // {least_tile} + table_count")
    build.let("fewest_tiles", f"room // {tuning.most_tile} + 1")
    usual = f"max({_PARTIALS_FOR_AN_ID // 2} * room, {_LEAST_PARTIALS // 2})"
    allowed = f"max(chunk_stride * fewest_tiles, {usual})"
    floats = f"min(partial_rates[team_share] * fewest_tiles, {allowed}) + dims + 2 * table_count"
    build.let("partial_capacity", f"2 * max({floats}, {_AGGREGATE_BLOCKS})")
    _lengths(build, plan)
    buffers: Arguments = {
        "extents": f"{records.EXTENT.size} * (span_count + 1)",
        "segments": f"{records.SEGMENT.size} * (table_count + 1)",
        "progress": "4 * table_count",
        "counts": f"{8 * SORT_THREADS} * tile_capacity",
        "listed": f"{records.LISTED.size} * tile_capacity",
        "starts": f"{4 * SORT_THREADS} * table_count * passes",
        "pairs": "8 * room",
        "spare_pairs": "8 * room",
        "scaled": f"8 * {'bag_count' if plan.scaled_by_bag else 'room'}" if plan.scaled else 0,
        "brackets": f"8 * ceil(bag_count, {sources.BRACKET})",
        "partials": "4 * partial_capacity",
        "crossings": "8 * update_tiles",
    }
    for name, nbytes in buffers.items():
        build.scratch(name, nbytes)
    if plan.op.pooling:
        _lookup_scratch(build, plan)
        saved = bags.saved_by(plan.op)
        held = [  # The elements of the output, at most.
            f"(class_blocks[{at + 1}] - class_blocks[{at}]) * {c.lookup_threads * c.vec * c.pieces}"
            for at, c in enumerate(plan.classes)
        ]
        build.scratch("saved", f"{4 * len(saved.arrays)} * ({' + '.join(held)})")
        build.scratch("notes", f"{4 * saved.notes} * room")


def _sort(
    build: Builder, plan: GroupPlan, types: BatchTypes, when: str = "", counters: str = "counters"
) -> None:
    _sort_scratch(build, plan)
    if plan.counts_lengths:
        _inspect(build, plan, types, when)
    each = SORT_THREADS * sources.CHECKED
    wanted = f"max(bag_count // {each}, table_count // {_CLEARED_TABLES})"
    build.let("checkers", f"min({wanted} + 1, 2 * processors)")
    grid = f"min(max(2 * tile_capacity, 1 + checkers), {plan.tuning.sort_blocks} * processors)"
    module = sources.sort_source(plan, types)
    build.launch(module, "sort", [build.let("sorters", grid)], {"counters": counters}, when)


def _apply(
    build: Builder, plan: GroupPlan, op: ir.Embedding, types: BatchTypes, more: Arguments
) -> None:
    """Sorts the batch, unless it is `sorted`, and applies `op`'s optimizer to each of its rows."""
    _sort(build, plan, types, "not sorted")
    shared = _COUNTERS | {"rows": "storage"}
    if op.pooling:
        _lookup(build, plan, types, "saving", "not saved_notes")
        shared |= {"saved": "saved_arrays or saved", "notes": "saved_notes or notes"}
    modules = [sources.update_source(plan, op, rows, types) for rows in plan.classes]
    for role in (role for role, _ in modules[0].kernels if role.startswith("aggregate")):
        grid = [f"min({_AGGREGATE_BLOCKS}, 4 * processors)"]
        build.launch(modules[0], role, grid, shared | {"first_table": 0, "advance": 0})
    for at, (rows, module) in enumerate(zip(plan.classes, modules, strict=True)):
        given = shared | tables_of(at) | {"advance": f"last_trained == {at}"} | more
        resident = f"processors * {_RESIDENT_THREADS // rows.update_threads}"
        blocks = build.let("blocks", f"min({resident}, update_tiles)")
        for role in ("tiles", "crossings"):
            build.launch(module, role, [blocks], given, f"trained[{at}]")


def _gradient(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    """Stores each row's gradient in `targets`: at its row, or if `numbered`, at its number."""
    more: Arguments = {"advance": 0, "storage": "targets"}
    more["pairs"] = "spare_pairs if numbered else pairs"
    _apply(build, plan, hooks.gradient_sink(plan.op), types, more)


def _count_rows(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    """Sorts the batch, unless it is `sorted`, and gives each table's count of distinct rows."""
    _sort(build, plan, types, "not sorted")
    build.fill("counted", "4 * table_count")
    build.launch(sources.unique_source(plan), "count", ["tile_capacity"], {"rows": 0})


def _number_rows(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    _sort_scratch(build, plan)
    build.launch(sources.unique_source(plan), "number", ["tile_capacity"], {"counted": 0})


def _fill(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    module, grid = sources.fill_source(plan), [f"min(ceil(count, {THREADS}), 16 * processors)"]
    build.launch(module, "fill", grid, when="count and not scale")
    build.launch(module, "draw", grid, when="count and scale")


def _lay_out(build: Builder, plan: GroupPlan, types: BatchTypes) -> None:
    build.launch(sources.fill_source(plan), "lay_out", [1])


JOBS = {
    "inspect": Job(BATCH, _inspect),
    "forward": Job(
        (*BATCH, "io", "io_bytes", *_KEPT, *_MENDING, *_SAVED), partial(_lookup, job="forward")
    ),
    "weight_grad": Job(
        (*BATCH, "io", "weight_grad", "wanted", "ignores_length"),
        partial(_lookup, job="weight_grad"),
    ),
    "sort": Job((*BATCH, "side_counters"), partial(_sort, counters="side_counters")),
    "update": Job(
        (*BATCH, "sorted", "gradient", *_SAVED), lambda b, p, t: _apply(b, p, p.op, t, {})
    ),
    "gradient": Job((*BATCH, "sorted", "gradient", "targets", "numbered", *_SAVED), _gradient),
    "count_rows": Job((*BATCH, "sorted", "counted"), _count_rows),
    "number_rows": Job((*BATCH, "rows"), _number_rows),
    "hold": Job(
        (
            *(*BATCH, "gradient", "gradient_bytes", "first_id", "first_bag"),
            *("held_ids", "held_offsets", "held_weights", "held_gradient"),
        ),
        _hold,
    ),
    "admit": Job((*BATCH, "ahead"), cache.admit),
    "flush": Job((*STATE, "pool_table", "lines", "drop"), cache.flush),
    "lay_out": Job(("spans", "first_spans", "sizes", "size", *Part._fields, "all_ranks"), _lay_out),
    "fill": Job(("to", "count", "bits", "size", "table", "scale"), _fill),
}

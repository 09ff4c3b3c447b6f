"""The modules of a table group. Each depends on as little as it can, so groups share them."""

from dataclasses import dataclass
from typing import Any

from opforge.dsl import ir
from opforge.dsl.dtypes import I64, DType
from opforge.dsl.update_inputs import COUNT, NOISE
from opforge.lowering.embedding import bags, hooks, layout, pools, records
from opforge.lowering.embedding.plan import GroupPlan, RowClass
from opforge.lowering.embedding.routines import Routine
from opforge.lowering.embedding.tuning import DIGIT_BITS, SORT_THREADS
from opforge.lowering.printer import C_KINDS, c_type, comment, identifier
from opforge.lowering.records import Record
from opforge.lowering.source import Kernel, Source, render

THREADS = 256  # Of the kernels that are not tuned.
OFFSET_THREADS = 256  # Of a lookup's survey.
CHECKED = 8  # Offsets that a thread of the sort checks at once.
BRACKET = 128  # Bags, of which a tile of the sort reads all or none if an offset is bad.
_LEAST_PACKED = 32  # Ids for each digit, of a table whose pairs the sort packs.
_LONG_BAG = 256  # A whole block takes a longer one.
_STAGED = 4  # Ids that a lane of a lookup reads at once. In a narrow team it reads twice as many.
_BAG_WORK = 4  # A bag takes as long as so many more ids in it.
_NEAR = 8  # A team adds this many partial sums of a run by itself.
_REGISTER_FILE = 65536
_CROSSING_REGISTERS = 80
_DIRECTORY_REGISTERS = 16
_HEAVY_ROW_REGISTERS = 8  # Memory bounds such an update, and serves fewer blocks better.
_STAGE_REGISTERS = 8  # For sample weights, and for a narrow team's further ids.
_BAG_REGISTERS = 8  # For the gradient of a pooling's own equations, beside their arrays.
_IN_STEP_REGISTERS = 48  # More, if a pass over a bag reduces each row.
_BLOCK_REGISTERS = 16  # For an update with blocks of columns.
BATCH_RECORDS = (records.TABLE, records.SPAN, records.FAULT)
_SURVEY_RECORDS = (records.CHUNK, records.SPAN_WORK, records.FINDINGS)


@dataclass(frozen=True)
class BatchTypes:
    """What the kernels must know of a call's arrays. `io_align` is in elements."""

    io_align: int
    ids: DType = I64
    offsets: DType = I64

    def __str__(self) -> str:
        return f"ids={self.ids} offsets={self.offsets} align={self.io_align}"


@dataclass(frozen=True)
class CacheForm:
    """How lines hold `w`. They hold states as the tables do."""

    ways: int
    type: str
    stochastic: bool
    wide: bool  # Whether that differs from the table's type.


@dataclass(frozen=True)
class LookupGradient:
    """How an update gets one, if pooling is no weighted sum. The last four are of the tables."""

    gradient: Routine
    upstream: Routine
    arrays: tuple[str, ...]  # The C type of each that is saved.
    singles: tuple[str, ...]
    reads_row: bool
    storage: Record
    cache: CacheForm | None
    read: Routine
    read_states: tuple[str, ...]


def survey_source(plan: GroupPlan, types: BatchTypes) -> Source:
    """No table's class and no spec matters to it."""
    constants: dict[str, int] = dict.fromkeys(("HAS_PADDING", "COUNTED_LENGTHS", "WEIGHTED"), False)
    constants |= {"THREADS": OFFSET_THREADS, "BAG_WORK": _BAG_WORK, "LONG_BAG": _LONG_BAG}
    return render_module(
        "lookup_survey",
        "lookup_survey",
        plan,
        "what a lookup must know of a batch's offsets",
        {"offsets": Kernel("lookup_survey", records.SURVEY, OFFSET_THREADS)},
        batch_types(types),
        constants,
        (*BATCH_RECORDS, *_SURVEY_RECORDS, records.SURVEY),
    )


def forward_source(plan: GroupPlan, row_class: RowClass, types: BatchTypes) -> Source:
    if plan.op.pooling:
        pooling = bags.forward(plan.op, hooks.value_slots(plan.op))
        gives = ("output", *["saved"] * bags.saved_by(plan.op).by_forward)
        return _lookup("forward", "equations", [], plan, row_class, types, pooling, gives)
    visit = "pool" if plan.op.pooled else "copy"
    return _lookup("forward", visit, [hooks.coef(plan.op)], plan, row_class, types)


def weight_grad_source(plan: GroupPlan, row_class: RowClass, types: BatchTypes) -> Source:
    op, upstream = plan.op, hooks.upstream(plan.op)
    if op.pooling:
        own = bags.weighing(op, hooks.value_slots(op)), ("weight_grad",)
        return _lookup("weight_grad", "equations", [upstream], plan, row_class, types, *own)
    return _lookup("weight_grad", "dot", [hooks.slope(op), upstream], plan, row_class, types)


def saving_source(plan: GroupPlan, row_class: RowClass, types: BatchTypes) -> Source:
    if bags.saved_by(plan.op).by_forward:
        return forward_source(plan, row_class, types)
    own = bags.saving(plan.op, hooks.value_slots(plan.op)), ("saved",)
    return _lookup("saving", "equations", [hooks.upstream(plan.op)], plan, row_class, types, *own)


def _lookup(
    job: str,
    visit: str,
    routines: list[Any],
    plan: GroupPlan,
    row_class: RowClass,
    types: BatchTypes,
    pooling: Routine | None = None,
    gives: tuple[str, ...] = (),
) -> Source:
    op, threads, read = plan.op, row_class.lookup_threads, hooks.read_hook(plan.op)
    name = f"{identifier(op.name)}_{job}"
    held_as = op.cache if row_class.cached else op.table
    row_words = row_class.vec * row_class.pieces * held_as.dtype.size // 4
    registers, narrow = plan.tuning.lookup_registers, 0 < (row_class.fixed_lanes or 0) <= 4
    if row_class.pieces == 1 and not (pooling or read or row_class.cached):
        light = plan.tuning.light_lookup_registers + _STAGE_REGISTERS * (plan.weighted + narrow)
        registers = min(registers, light)
    registers += 2 * _DIRECTORY_REGISTERS * row_class.cached
    constants = batch_constants(plan, types) | _team_constants(plan, row_class, threads)
    constants |= {
        "UNROLL": max(1, min(plan.tuning.lookup_unroll, 32 // max(row_words, 1))),
        "READS_WEIGHTS": plan.weighted and (visit != "dot" or hooks.slope_reads_weight(op)),
        "STAGED": _STAGED * (1 + narrow),
        "LONG_BAG": _LONG_BAG,
    }
    arguments = records.SAVING if "saved" in gives else records.LOOKUP
    if pooling:
        arrays = pooling.arrays + (-1 if "output" in gives else 1)  # A sum has one; dy is one more.
        registers += row_class.vec * row_class.pieces * arrays
        registers += _IN_STEP_REGISTERS * pooling.in_step
        constants |= _saved_constants(op) if "saved" in gives else {}
    return render_module(
        "lookup",
        name,
        plan,
        f"{job.replace('_', ' ')} of {op.variant.of(op.name)}",
        {"bags": Kernel(f"{name}_bags", arguments, threads)},
        batch_types(types) | {"Weight": op.table.dtype, "Output": op.output},
        constants,
        (*BATCH_RECORDS, *_SURVEY_RECORDS, records.storage_record(op, plan.cached), arguments),
        visit=f"embedding/visit_{visit}.j2",
        routines=[*routines, reader := hooks.read(op)],
        read_by_table=reader.by_table,
        read_states=list(hooks.states_read(op, read)),
        pooling=pooling,
        gives=gives,
        read_uses_step=read is not None,
        blocks=_blocks(plan, registers, row_class, threads),
        cache=cache_form(op, row_class.cached),
    )


def sort_source(plan: GroupPlan, types: BatchTypes) -> Source:
    tuning, threads = plan.tuning, SORT_THREADS
    counters = 2 * (threads // plan.target.wave) * 2**DIGIT_BITS  # Each wave's, of 16 bits.
    tile = threads * tuning.sort_items
    shared = max(8 * tile, counters + 4 * tile)
    constants = batch_constants(plan, types) | {
        "USES_LENGTH": plan.uses_length,
        "SCALED": plan.scaled,
        "SCALED_BY_BAG": plan.scaled_by_bag,
        "ITEMS": tuning.sort_items,
        "LEAST_ITEMS": layout.LEAST_ITEMS,
        "DIGIT_BITS": DIGIT_BITS,
        "LEAST_PACKED": _LEAST_PACKED,
        "FAN_BITS": tuning.fan_bits,
        "HOT_ROW": tuning.hot_row,
        "HOT_TILE": tuning.hot_tile,
        "CHECKED": CHECKED,
        "BRACKET": BRACKET,
        "LEAST_UPDATE_TILE": layout.LEAST_UPDATE_TILE,
        "MOST_TILE": tuning.most_tile,
    }
    return render_module(
        "sort",
        "sort",
        plan,
        "the sort that groups a batch's lookups by row",
        {"sort": Kernel("sort_lookups", records.SORT, threads, shared)},
        batch_types(types),
        constants,
        (*BATCH_RECORDS, records.EXTENT, records.LISTED, records.SEGMENT, records.SORT),
        coef=hooks.coef(plan.op),
        blocks=tuning.sort_blocks,
    )


def update_source(
    plan: GroupPlan, op: ir.Embedding, row_class: RowClass, types: BatchTypes
) -> Source:
    """`op` is the plan's, or its gradient sink."""
    assert op.optimizer is not None
    tuning, threads = plan.tuning, row_class.update_threads
    name = f"{identifier(op.optimizer.name)}_update"
    update, slots = hooks.update(op, op.optimizer), hooks.slots(op)
    is_sink = op is not plan.op
    cache = cache_form(op, row_class.cached and not is_sink)
    storage = records.storage_record(op, plan.cached and not is_sink)
    aggregates = hooks.aggregates(op, op.optimizer)
    roles = ("tiles", "crossings", *(aggregate.role for aggregate in aggregates))
    constants = _team_constants(plan, row_class, threads) | {
        "POOLED": op.pooled,
        "SCALED": plan.scaled,
        "IO_ALIGN": types.io_align,
        "UNROLL": tuning.unroll,
        "AHEAD": tuning.rounds_ahead,
        "LEAST_PART": tuning.least_part,
        "TILE_ROUNDS": tuning.most_tile // threads,
        "NEAR": _NEAR,
    }
    given, registers = hooks.given(op.optimizer), _update_registers(plan, op, row_class)
    pooling, arguments = None, records.POOLED_UPDATE if op.pooling else records.UPDATE
    if op.pooling:
        pooling = _lookup_gradient(plan, row_class)
        constants |= _saved_constants(op) | {"UNROLL": min(tuning.unroll, 2)}
    return render_module(
        "update",
        name,
        plan,
        f"backward of {op.variant.of(op.name)}",
        {role: Kernel(f"{name}_{role}", arguments, threads) for role in roles},
        {"Output": op.output},
        constants,
        (records.TABLE, records.SEGMENT, storage, arguments),
        routines=[update] if pooling else [hooks.upstream(op), update],
        pooling=pooling,
        slots=slots,
        compared=_compared(op),
        given=given,
        has_blocks=hooks.has_blocks(op.optimizer),
        counts=any(each.input.name == COUNT for each in given),
        draws=any(each.input.name in NOISE for each in given),
        by_table=update.by_table,
        aggregates=aggregates,
        unscale=None if is_sink else hooks.value_slots(op).get(hooks.UNSCALE),
        crossing_blocks=_blocks(plan, max(registers, _CROSSING_REGISTERS), row_class, threads),
        blocks=_blocks(plan, registers, row_class, threads),
        cache=cache,
        group_cache=cache_form(op, plan.cached and not is_sink),
    )


def _compared(op: ir.Embedding) -> list[hooks.Slot]:
    """The arrays of a row that are stored only where they have changed."""
    arrays = [slot for slot in hooks.slots(op) if slot.per_element and slot.written]
    sparse = op.pooling and bags.saved_by(op).selects
    return (
        arrays
        if sparse and all(s.read and s.block == 1 and s.kind == "float" for s in arrays)
        else []
    )


def _update_registers(plan: GroupPlan, op: ir.Embedding, row_class: RowClass) -> int:
    assert op.optimizer is not None
    held = row_class.vec * row_class.pieces
    arrays = sum(slot.per_element and slot.block == 1 for slot in hooks.slots(op)[1:])
    arrays += any(given.input.per_element for given in hooks.given(op.optimizer))
    registers = plan.tuning.update_registers + _BLOCK_REGISTERS * hooks.has_blocks(op.optimizer)
    registers += _DIRECTORY_REGISTERS * (row_class.cached and op is plan.op)
    if op.pooling:
        saved = bags.saved_by(op)
        registers += _BAG_REGISTERS
        # Positions are mostly single bytes.
        if saved.reads_row or any(each.kind == "real" for each in saved.arrays):
            arrays += 1 + len(saved.arrays) + saved.by_forward + saved.reads_row
    elif held * op.table.dtype.size > 16:
        registers += _HEAVY_ROW_REGISTERS
    return registers + held * arrays


def _saved_constants(op: ir.Embedding) -> dict[str, int]:
    saved = bags.saved_by(op)
    return {"ARRAYS": len(saved.arrays), "NOTES": saved.notes}


def _lookup_gradient(plan: GroupPlan, row_class: RowClass) -> LookupGradient:
    op, saved = plan.op, bags.saved_by(plan.op)
    return LookupGradient(
        bags.lookup_gradient(op, hooks.value_slots(op)),
        hooks.upstream(op),
        tuple(C_KINDS[each.kind] for each in saved.arrays),
        tuple(C_KINDS[each.kind] for each in saved.singles),
        saved.reads_row,
        records.storage_record(op, plan.cached),
        cache_form(op, row_class.cached),
        hooks.read(op),
        tuple(hooks.states_read(op, hooks.read_hook(op))),
    )


def inspect_source(plan: GroupPlan, types: BatchTypes) -> Source:
    return render_module(
        "inspect",
        "inspect",
        plan,
        "checking and holding batches",
        {job: Kernel(f"batch_{job}", records.INSPECT, THREADS) for job in ("inspect", "append")},
        batch_types(types),
        batch_constants(plan, types) | {"THREADS": THREADS},
        (*BATCH_RECORDS, records.INSPECT),
    )


def unique_source(plan: GroupPlan) -> Source:
    return render_module(
        "unique",
        "unique",
        plan,
        "the distinct rows of a sorted batch",
        {job: Kernel(f"unique_{job}", records.UNIQUE, THREADS) for job in ("count", "number")},
        {},
        {"THREADS": THREADS},
        (records.EXTENT, records.SEGMENT, records.UNIQUE),
    )


def fill_source(plan: GroupPlan) -> Source:
    return render_module(
        "fill",
        "fill",
        plan,
        "initial values, and a batch's spans",
        {job: Kernel(f"table_{job}", records.FILL, THREADS) for job in ("fill", "draw")}
        | {"lay_out": Kernel("batch_lay_out", records.LAY_OUT, THREADS)},
        {"Weight": plan.op.table.dtype},
        {"THREADS": THREADS},
        (records.FILL, records.TABLE, records.FEATURE, records.SPAN, records.LAY_OUT),
    )


def tables_of(at: int) -> dict[str, str | int]:
    first = f"class_slots[{at}]"
    return {"first_table": first, "table_count": f"class_slots[{at + 1}] - {first}"}


def cache_form(op: ir.Embedding, cached: bool) -> CacheForm | None:
    line = op.cache
    return (
        CacheForm(pools.WAYS, c_type(line.dtype), line.stochastic, line != op.table)
        if cached
        else None
    )


def _blocks(plan: GroupPlan, registers: int, row_class: RowClass, threads: int) -> int:
    """Blocks on a processor, given the registers that suit a lane that holds 8 elements."""
    if plan.target.cdna:
        return 1  # Unforced, AMD's compiler finds the most that need no spills.
    held = row_class.vec * row_class.pieces
    fitting = _REGISTER_FILE // (registers + 5 * max(held - 8, 0))
    return max(1, min(fitting, plan.target.resident_waves * plan.target.wave) // threads)


def batch_types(types: BatchTypes) -> dict[str, DType]:
    return {"Id": types.ids, "Offset": types.offsets}


def batch_constants(plan: GroupPlan, types: BatchTypes) -> dict[str, int]:
    return {
        "POOLED": plan.op.pooled,
        "WEIGHTED": plan.weighted,
        "HAS_PADDING": plan.padded,
        "COUNTED_LENGTHS": plan.counts_lengths,
        "IO_ALIGN": types.io_align,
    }


def _team_constants(plan: GroupPlan, row_class: RowClass, threads: int) -> dict[str, int]:
    return {
        "THREADS": threads,
        "VEC": row_class.vec,
        "PIECES": row_class.pieces,
        "FIXED_LANE_BITS": (row_class.fixed_lanes or 0).bit_length() - 1,
        "WIDE": row_class.most_lanes > plan.target.wave,
    }


def render_module(
    template: str,
    name: str,
    plan: GroupPlan,
    title: str,
    kernels: dict[str, Kernel],
    types: dict[str, DType],
    constants: dict[str, int],
    structs: tuple[Record, ...],
    **context: Any,
) -> Source:
    return render(
        f"embedding/{template}.j2",
        name,
        plan.target,
        kernels,
        title=comment(f"Generated by opforge for {plan.target.name}: {title}"),
        types={alias: c_type(dtype) for alias, dtype in types.items()},
        constants=constants,
        records=structs,
        **context,
    )

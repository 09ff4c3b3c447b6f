"""The account of a training step on equal tables."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from opforge.api.embedding import EmbeddingOp
from opforge.api.tuned import Tuned
from opforge.dsl import ir
from opforge.dsl.knobs import KNOBS
from opforge.inspection.account import Account, Call, sizes_from
from opforge.lowering.embedding.bags import saved_by
from opforge.lowering.embedding.layout import lay_out
from opforge.lowering.embedding.plan import MOST_DIM, MOST_ROWS, GroupPlan, TableShape, plan_group
from opforge.lowering.embedding.pools import WAYS, plan_cache
from opforge.lowering.embedding.programs import constants, step_programs
from opforge.lowering.program import modules_of
from opforge.lowering.source import Source
from opforge.lowering.tunable import OP
from opforge.runtime.device import Device
from opforge.runtime.edits import edits_of
from opforge.runtime.tuning_file import Entry

_USUAL = {"tables": 32, "rows": 1_000_000, "dim": 128, "batch": 4096, "bag": 20}
_MOST = {"tables": 65536, "rows": MOST_ROWS, "dim": MOST_DIM}
_CACHE_BYTES = 2**33  # Only the grid of a flush depends on it.
_JOBS = {  # By role, in running order.
    "probe": "finds which of the batch's rows the cache holds",
    "claim": "chooses a line of the cache for each missing row",
    "order": "lists the rows to move, by their address",
    "exchange": "copies missing rows into the cache, and displaced rows to host memory",
    "offsets": "weighs each span's work, and lists the chunks of very long bags",
    "bags": "checks the ids, gathers the rows{pools}",
    "sort": "checks the offsets, and sorts each table's lookups by row",
    "aggregate": "reduces over every row for a table-wide value, when that is due",
    "tiles": "sums each row's gradients and {updates}, in one kernel",
    "crossings": "the same for rows whose lookups cross a tile",
    "flush": "writes the cache back to host memory, when asked",
}
_WEIGHT_JOBS = _JOBS | {"bags": "gives the sample weights' gradient, if asked"}
_SAVING_JOBS = _JOBS | {"bags": "reads each bag again, and saves what its lookups' gradients need"}


@dataclass(frozen=True)
class _Noting(Tuned):
    """Notes the entry that is applied."""

    notes: list[str] = field(default_factory=list)

    def apply(self, entry: Entry, op: OP, device: Device) -> OP:
        self.notes.append(self.describe(entry, op, device))
        return super().apply(entry, op, device)

    def _warn(self, entry: Entry, problem: str) -> None:
        pass


def account(op: EmbeddingOp, device: Device, call: Call) -> Account:
    sizes, noting = (
        sizes_from(call.sizes, _USUAL, _MOST),
        _Noting(op._tuned.path, op._tuned.entries),
    )
    op = op._on(device, noting)
    shapes = (TableShape(sizes["rows"], sizes["dim"], placement=call.placement),) * sizes["tables"]
    chosen = op._tuned_for(shapes) if call.real else op._ir
    plan = plan_group(chosen, device.target, shapes, tuple(range(len(shapes))))
    programs = step_programs(plan)
    default = "there is no tuning entry" if call.real else "tuning entries were not looked at"
    origin = (
        noting.notes[0] if noting.notes else f"{default}, so these are the nearest to the defaults"
    )
    return Account(
        sizes,
        _jobs(chosen, modules_of(programs)),
        tuple(_plan(plan)),
        "the edited source was written with it" if edits_of(chosen) else origin,
        _work(plan, sizes),
        "one step with uniform int64 ids, not counting the traffic of the sort"
        + " or the cache" * plan.cached,
        programs,
        batch_inputs(plan, sizes["batch"], sizes["bag"]),
    )


def batch_inputs(plan: GroupPlan, batch: int, bag: int) -> dict[str, Any]:
    """Those of its programs that are not 0. The batch is kept, and its faults are reported."""
    layout, first = lay_out(plan, [batch]), plan.tables[0]
    inputs = constants(plan) | {"kept_ids": 1, "fault": 1}
    inputs |= {"id_count": layout.bag_count * bag, "bag_count": layout.bag_count}
    inputs |= {"class_spans": layout.class_spans, "class_blocks": layout.class_blocks}
    inputs |= {"span_count": layout.span_count, "count": first.rows * first.dim, "scale": 1}
    if plan.cached:
        pool = plan_cache(plan, _CACHE_BYTES).pools[0]
        inputs |= {"pool_table": pool.slots[0], "lines": pool.sets * WAYS}
    return inputs


def _jobs(op: ir.Embedding, sources: tuple[Source, ...]) -> dict[str, str]:
    words = {
        "pools": " and pools each bag" * op.pooled,
        "updates": f"applies {op.optimizer.name}" if op.optimizer else "writes them out",
    }
    order, found = {role: at for at, role in enumerate(_JOBS)}, {}
    for source in sources:
        jobs = _WEIGHT_JOBS if source.name.endswith("_weight_grad") else _JOBS
        jobs = _SAVING_JOBS if source.name.endswith("_saving") else jobs
        kernels = [(role.rstrip("0123456789"), kernel) for role, kernel in source.kernels]
        for role, kernel in sorted(kernels, key=lambda pair: order.get(pair[0], -1)):
            found[kernel.name] = jobs.get(role, role.replace("_", " ")).format(**words)
    return found


def _plan(plan: GroupPlan) -> Iterator[str]:
    yield " ".join(f"{knob}={getattr(plan.tuning, knob)}" for knob in KNOBS["embedding"])
    for rows in plan.classes:
        yield f"a row takes {rows.most_lanes} lanes x {rows.pieces} vectors x {rows.vec} elements"
    yield f"the sort takes {plan.passes} pass(es) of {plan.tables[0].digit_bits} bits"


def _work(plan: GroupPlan, sizes: Mapping[str, int]) -> dict[str, int]:
    op, (tables, rows, dim, batch, bag) = plan.op, (sizes[name] for name in _USUAL)
    states = op.optimizer.states if op.optimizer else ()
    row = dim * op.table.dtype.size
    state = sum(s.dtype.size * s.width(dim) for s in states)
    lookups, bags = tables * batch * bag, tables * batch
    missed = batch * bag * math.log1p(-1 / rows) if rows > 1 else -math.inf
    touched = round(tables * rows * -math.expm1(missed))
    inputs = lookups * (8 + 4 * plan.weighted) + 8 * (bags + 1)
    output = (bags if op.pooled else lookups) * dim * op.output.size
    updated = touched * (2 * (row + state) if op.optimizer else 4 * dim)
    rereads = bool(op.pooling and not saved_by(op).by_forward)
    return {
        "table bytes": tables * rows * row,
        "state bytes": tables * rows * state,
        "lookups": lookups,
        "distinct rows": touched,
        "forward bytes": inputs + lookups * row + output,
        "backward bytes": inputs + output + updated + lookups * row * rereads,
    }

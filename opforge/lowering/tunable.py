"""What a tuned schedule means for an op of either family, at a shape given by named sizes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from opforge.dsl import ir
from opforge.dsl.knobs import KNOBS, OPTIONS
from opforge.errors import VariantError
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.lowering.embedding.programs import training_sources
from opforge.lowering.embedding.sources import BatchTypes
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.plan import aligned_rows, plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.source import Source, code_hash
from opforge.lowering.targets import Target

Tunable = ir.Embedding | ir.TensorOp
OP = TypeVar("OP", bound=Tunable)


def size_names(op: Tunable) -> tuple[str, ...]:
    if isinstance(op, ir.Embedding):
        return "tables", "rows", "dim", "batch", "bag"
    return ("m", "n", "k", "g") if op.batched or op.group_sizes else ("m", "n", "k")


def allowed_knobs(op: Tunable) -> dict[str, tuple[int, ...]]:
    return KNOBS[op.family] | dict(op.schedule.knobs)


def narrowed(op: OP, knobs: Mapping[str, int]) -> OP:
    """The op with only these values left in its schedule. Its rules still hold."""
    allowed = allowed_knobs(op)
    for knob, value in knobs.items():
        if value not in allowed.get(knob, ()):
            raise VariantError(f"the schedule of {op.name} does not allow {knob}={value}")
    allowed |= {knob: (off,) for knob, (off, *_) in OPTIONS.items() if off in allowed.get(knob, ())}
    allowed |= {knob: (value,) for knob, value in knobs.items()}
    return replace(op, schedule=replace(op.schedule, knobs=tuple(allowed.items())))


def sources_at(op: Tunable, target: Target, shape: Mapping[str, int]) -> tuple[Source, ...]:
    """Raises `VariantError` if the schedule allows nothing that fits."""
    if isinstance(op, ir.TensorOp):
        sizes = Sizes(**shape)
        return emit.sources(plan(op, target, sizes, aligned=aligned_rows(op, sizes.n)))
    tables = (TableShape(shape["rows"], shape["dim"]),) * shape["tables"]
    group = plan_group(op, target, tables, tuple(range(len(tables))))
    return training_sources(group, BatchTypes(group.io_align))


def kernel_hash(sources: tuple[Source, ...]) -> str:
    return code_hash(*(source.text for source in sources))

"""What a job does with its ops, and the programs that it will therefore ask for."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opforge.api.embedding import _TYPICAL, EmbeddingOp, Table, checked_tables
from opforge.api.gemm import GemmOp
from opforge.api.gemm_planner import Planner
from opforge.api.quantizer import QuantizerOp
from opforge.api.tuned import spell
from opforge.dsl.dtypes import I32, I64
from opforge.errors import ArgumentError, OpforgeWarning
from opforge.inspection.embedding import batch_inputs
from opforge.inspection.subject import AbsentCard
from opforge.lowering.embedding import programs
from opforge.lowering.embedding.plan import GroupPlan, plan_group
from opforge.lowering.embedding.sources import BatchTypes
from opforge.lowering.embedding.tuning import tuning_for
from opforge.lowering.gemm.sizes import TYPICAL, Sizes, bucket
from opforge.lowering.program import Program
from opforge.lowering.tunable import size_names
from opforge.runtime.calls import Call
from opforge.runtime.embedding.jobs import call_of

CALLS = ("train", "gradient", "accumulate")
_TYPICAL_GROUPS = 8
_MOST_EXACT = 4096
_INDEX_TYPES = {"int32": I32, "int64": I64}

Shape = tuple[range, ...]


@dataclass(frozen=True)
class Usage:
    """As far as programs or their launches depend on it."""

    groups: Sequence[Sequence[Table]] = ()  # Typical sizes stand in for these and for `shapes`.
    id_types: Sequence[tuple[str, str]] = (("int64", "int64"), ("int32", "int32"))
    calls: Sequence[str] = CALLS
    batch: int = 512
    bag: int = 20
    shapes: Sequence[Shape] = ()

    def check_fits(self, ops: Sequence[Any]) -> None:
        """Sizes that no op takes would be passed over, and leave the bundle short."""
        embeds = [isinstance(op, EmbeddingOp) for op in ops]
        if self.groups and not any(embeds):
            raise ArgumentError("--tables is for embeddings, and none is being built")
        forms = {_form(op): op.name for op, other in zip(ops, embeds, strict=True) if not other}
        given = {len(shape) for shape in self.shapes}
        for form, name in forms.items() if given else ():
            if len(form) not in given:
                raise ArgumentError(
                    f"{name} needs a --shape of the form {'x'.join(map(str.upper, form))}"
                )
        if unused := given - set(map(len, forms)):
            raise ArgumentError(f"no op that is being built takes a --shape of {min(unused)} sizes")


class Needed(NamedTuple):
    """`inputs` are those of one call that the program serves, which `sizes` puts in words."""

    call: Call
    program: Program
    sizes: str
    inputs: Mapping[str, Any]


def programs_of(op: Any, usage: Usage, emulated: bool) -> dict[str, list[Needed]]:
    """By card, since each prefers its own tuning entries. The one with no name stands for all."""
    found = {}
    for card in dict.fromkeys(["", *(entry.card for entry in op._tuned.entries)]):
        placed = op._on(AbsentCard(op._pick(None), card))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is stale", OpforgeWarning)
            if isinstance(placed, EmbeddingOp):
                found[card] = list(_embedding(placed, usage))
            else:
                found[card] = list(tensor_programs(placed, usage, emulated))
    return found


def tensor_programs(op: Any, usage: Usage, emulated: bool) -> Iterator[Needed]:
    """For the device that the op is on."""
    return _gemm(op, usage, emulated) if isinstance(op, GemmOp) else _quantizer(op, usage)


def _form(op: GemmOp | QuantizerOp) -> tuple[str, ...]:
    return size_names(op._described) if isinstance(op, GemmOp) else ("m", "n")


def _embedding(op: EmbeddingOp, usage: Usage) -> Iterator[Needed]:
    target = op._device.target
    for tables in usage.groups or [[Table(t.rows, t.dim) for t in _TYPICAL]]:
        _, shapes, features = checked_tables(op._ir, tables, None)
        tuning = tuning_for(op._tuned_for(shapes), target)
        plan = plan_group(op._ir, target, shapes, features, tuning)
        dims = ",".join(dict.fromkeys(str(table.dim) for table in tables))
        sizes = f"tables={len(tables)} dim={dims} batch={usage.batch} bag={usage.bag}"
        inputs = batch_inputs(plan, usage.batch, usage.bag)
        for job, types in dict.fromkeys(_jobs(plan, usage)):
            given = dict.fromkeys(programs.JOBS[job].inputs, 0) | inputs
            yield Needed(
                call_of(plan, job, types), programs.program(plan, job, types), sizes, given
            )


def _jobs(plan: GroupPlan, usage: Usage) -> Iterator[tuple[str, BatchTypes]]:
    """With the types that the engine asks for them by, if arrays are aligned."""
    last = ["update"] if "train" in usage.calls and plan.op.optimizer else []
    if "gradient" in usage.calls or not plan.op.optimizer:
        last += ["count_rows", "number_rows", "gradient"]
    aligned = ["forward", *["weight_grad"] * plan.weighted, *["admit", "flush"] * plan.cached]
    holds = bool(last) and "accumulate" in usage.calls
    yield from (("fill", BatchTypes(1)), ("lay_out", BatchTypes(1)))
    for names in usage.id_types:
        ids, offsets = (_INDEX_TYPES[name] for name in names)
        for job in ["inspect", *["hold"] * holds]:
            yield job, BatchTypes(1, ids, offsets)
        for job in [*aligned, *["sort"] * bool(last), *last]:
            yield job, BatchTypes(plan.io_align, ids, offsets)
    for job in last if holds else ():  # Held ids and offsets are widened.
        yield job, BatchTypes(plan.io_align)


def _gemm(op: GemmOp, usage: Usage, emulated: bool) -> Iterator[Needed]:
    planner, names, call = Planner(op._ir, op._device, emulated, op._tuned), _form(op), Call(op._ir)
    typical = (*TYPICAL[:3], _TYPICAL_GROUPS)[: len(names)]
    for m, *others in _shapes(usage, typical):
        rest = list(map(_one, others))
        for rows in _by_bucket(m, exact=dict(op._ir.schedule.key).get("m") is False):
            sizes = spell(dict(zip(names, (rows, *rest), strict=True)))
            inputs = op._inputs_at(Sizes(rows, *rest))
            yield Needed(call, planner.program(inputs), sizes, inputs)


def _quantizer(op: QuantizerOp, usage: Usage) -> Iterator[Needed]:
    for m, n in _shapes(usage, TYPICAL[:2]):
        inputs = op._inputs_at((m[-1], _one(n)))
        yield Needed(Call(op._ir), op._lower(inputs), spell({"m": m[-1], "n": n[0]}), inputs)


def _shapes(usage: Usage, typical: Sequence[int]) -> list[Shape]:
    if not usage.shapes:
        return [tuple(range(size, size + 1) for size in typical)]
    return [shape for shape in usage.shapes if len(shape) == len(typical)]


def _by_bucket(sizes: range, exact: bool) -> Iterator[int]:
    """The last of each run of sizes that are planned alike."""
    if exact and len(sizes) > _MOST_EXACT:
        raise ArgumentError(
            f"this schedule's key plans each M by itself, so a range may have {_MOST_EXACT} values"
        )
    size = sizes.start
    while size < sizes.stop:
        last = size if exact else min(bucket(size), sizes[-1])
        yield last
        size = last + 1


def _one(sizes: range) -> int:
    if len(sizes) > 1:
        raise ArgumentError(f"only M can be a range, and {sizes[0]}..{sizes[-1]} is not M")
    return sizes[0]

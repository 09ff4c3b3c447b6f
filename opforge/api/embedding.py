"""An embedding op, and the tables that it makes."""

import math
import operator
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from opforge.api.host_rows import HostRows
from opforge.api.op import Op
from opforge.api.parameters import initial_parameters, with_per_table
from opforge.api.reference import Stored, stored_in, training_step
from opforge.api.table_group import TableGroup
from opforge.dsl import ir
from opforge.errors import ArgumentError, OpforgeWarning
from opforge.lowering.embedding.plan import (
    MOST_DIM,
    MOST_ROWS,
    PLACEMENTS,
    GroupPlan,
    TableShape,
    plan_group,
)
from opforge.lowering.embedding.pools import CachePlan, plan_cache
from opforge.lowering.embedding.programs import step_programs
from opforge.lowering.embedding.tuning import tuning_for
from opforge.lowering.program import Program
from opforge.lowering.targets import Target
from opforge.runtime.arguments import whole_number
from opforge.runtime.edits import edits_of
from opforge.runtime.embedding.jobs import bundled_plan
from opforge.runtime.embedding.memory import Adopted
from opforge.runtime.host_copy import numbers_of
from opforge.runtime.tuning_file import Entry

_TYPICAL = (TableShape(1_000_000, 128),) * 32


@dataclass(frozen=True)
class Table:
    """`init` is an array of the initial weights, or a bound: they are drawn from [-init, init).

    `placement` is "device", "host" for pinned host memory, or "cached" for that behind the cache.
    """

    rows: int
    dim: int
    _: KW_ONLY
    init: Any = field(default=0.01, repr=False)
    frozen: bool = False
    padding_id: int | None = None
    placement: str = "device"


class EmbeddingOp(Op[ir.Embedding]):
    def tables(
        self,
        tables: Iterable[Table | tuple[int, int]],
        /,
        *,
        features: Sequence[int] | None = None,
        seed: int = 0,
        strict: bool = False,
        cache_bytes: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        **more_parameters: float | Sequence[float],
    ) -> TableGroup:
        """Allocates tables, each a `Table` or `(rows, dim)`, with their optimizer state.

        `features` gives each feature's table; by default there is one feature for each. Cached
        tables share `cache_bytes` of device memory. The spec's parameters go by keyword, or in
        `parameters` if one is named like an argument here. A list has a value for each table.
        """
        parameters = dict(parameters or {}) | more_parameters
        unset = {param.name for param in self._ir.params} - set(parameters)
        if cache_bytes is not None and "cache_bytes" in unset:  # The spec has this name too.
            parameters, cache_bytes = parameters | {"cache_bytes": cache_bytes}, None
        tables = list(tables)
        checked = initial_parameters(self._ir, parameters, 3, len(tables))
        return self._group(tables, features, seed, strict, checked, cache_bytes)

    def reference(
        self,
        tables: TableGroup | Iterable[Any],
        ids: Any,
        offsets: Any,
        sample_weights: Any = None,
        *,
        grad: Any = None,
        batch_sizes: Any = None,
        features: Sequence[int] | None = None,
        state: Mapping[str, Any] | None = None,
        step: int | None = None,
        trace: bool = False,
        stream: Any = None,
        parameters: Mapping[str, float] | None = None,
        **more_parameters: float,
    ) -> Any:
        """What `forward` means, in float64; with `grad`, the `ReferenceStep` of `backward` too.

        `tables` is a group, which gives its weights, state, next step and parameters and is not
        changed; or arrays, or `Table`s whose `init` is one. With `trace`, it gives a dict of every
        equation's value instead, for each table.
        """
        op, values = self._evaluated._ir, {**(parameters or {}), **more_parameters}
        if isinstance(tables, TableGroup):
            if features is not None:
                raise ArgumentError("features is given, but a group has its own")
            stored, values = stored_in(tables), {**tables.parameters, **values}
        else:
            stored = _stored(op, tables, features, stream)
        number = stored.step if step is None else whole_number("step", step, 1, 2**62)
        stored = replace(stored, state={**stored.state, **(state or {})}, step=number)
        checked = initial_parameters(op, values, 3, len(stored.weights))
        arrays = ids, offsets, sample_weights, grad
        return training_step(op, stored, checked, arrays, batch_sizes, trace, stream)

    def _group(
        self,
        tables: Iterable[Table | tuple[int, int]],
        features: Sequence[int] | None,
        seed: int,
        strict: bool,
        parameters: Mapping[str, float],
        cache_bytes: int | None,
        adopted: Adopted | None = None,
        unscales: bool = False,
    ) -> TableGroup:
        device = self._device
        described, shapes, numbers = checked_tables(self._ir, tables, features)
        op = with_per_table(replace(self._ir, unscales=unscales), parameters)
        entry = self._entry_for(shapes)
        planned = partial(plan_group, op, device.target, shapes, numbers)
        plan = bundled_plan(device, op, planned, entry.schedule if entry else {}) or planned(
            tuning_for(self._tuned_for(shapes), device.target)
        )
        if edits := edits_of(op):
            edits.check_used(step_programs(plan))
        return TableGroup(
            device,
            plan,
            [table.init for table in described],
            whole_number("seed", seed, 0, 2**64 - 1),
            bool(strict),
            parameters,
            _cache(plan, cache_bytes),
            adopted or {},
        )

    def _tuned_for(self, shapes: tuple[TableShape, ...]) -> ir.Embedding:
        entry = self._entry_for(shapes)
        return self._tuned.apply(entry, self._ir, self._device) if entry else self._ir

    def _entry_for(self, shapes: tuple[TableShape, ...]) -> Entry | None:
        """The one for the commonest dim that is nearest in its count of rows."""
        device = self._device
        dim, rows = statistics.mode(s.dim for s in shapes), sum(s.rows for s in shapes)
        return min(
            (e for e in self._tuned.of(self._ir, device) if e.shape["dim"] == dim),
            key=lambda e: (
                e.card != device.name,
                abs(math.log(e.shape["tables"] * e.shape["rows"] / rows)),
            ),
            default=None,
        )

    def _programs(self, op: ir.Embedding, target: Target) -> tuple[Program, ...]:
        return step_programs(plan_group(op, target, _TYPICAL, tuple(range(len(_TYPICAL)))))


def checked_tables(
    op: ir.Embedding, tables: Iterable[Table | tuple[int, int]], features: Sequence[int] | None
) -> tuple[list[Table], tuple[TableShape, ...], tuple[int, ...]]:
    """The tables, their shapes, and each feature's table."""
    described = [_described(number, table) for number, table in enumerate(tables)]
    shapes = tuple(_shape(f"tables[{number}]", table) for number, table in enumerate(described))
    if not shapes:
        raise ArgumentError("tables is empty; a group needs at least one table")
    if not op.pooled and len(dims := {shape.dim for shape in shapes}) > 1:
        raise ArgumentError(
            f"unpooled lookups share one output of [ids, dim], but tables have dims "
            f"{sorted(dims)}; make a group for each dim"
        )
    chosen = range(len(shapes)) if features is None else features
    numbers = tuple(
        whole_number(f"features[{i}]", table, 0, len(shapes) - 1) for i, table in enumerate(chosen)
    )
    if unused := sorted(set(range(len(shapes))) - set(numbers)):
        raise ArgumentError(f"features names no feature for table {unused[0]}")
    return described, shapes, numbers


def _stored(
    op: ir.Embedding, tables: Iterable[Any], features: Sequence[int] | None, stream: Any
) -> Stored:
    """Tables before their first step."""
    described = []
    for number, table in enumerate(tables):
        name, init = f"tables[{number}]", table.init if isinstance(table, Table) else table
        if isinstance(init, HostRows):
            init = np.asarray(init)
        if len(getattr(init, "shape", ())) != 2:
            raise ArgumentError(
                f"{name} has no weights of shape (rows, dim); pass a list of arrays, or a group"
            )
        array = numbers_of(name, init, op.table.dtype, stream)
        table = table if isinstance(table, Table) else Table(*array.shape)
        if array.shape != (shape := (table.rows, table.dim)):
            raise ArgumentError(f"{name}.init has shape {array.shape}; expected {shape}")
        described.append(replace(table, init=array))
    _, shapes, numbers = checked_tables(op, described, features)
    frozen = frozenset(number for number, shape in enumerate(shapes) if not shape.trained)
    paddings = [shape.padding_id for shape in shapes]
    return Stored([table.init for table in described], {}, 1, numbers, paddings, frozen)


def _cache(plan: GroupPlan, cache_bytes: int | None) -> CachePlan | None:
    if not plan.cached:
        if cache_bytes is not None:
            raise ArgumentError('cache_bytes is given, but no table has placement="cached"')
        return None
    if cache_bytes is None:
        raise ArgumentError("a table is cached, so cache_bytes must give the size of the cache")
    op = plan.op
    if op.cache != op.table and op.cache_reasons:
        message = (
            f"the cache holds {op.table.dtype} rows as {op.cache.dtype}, so results differ in "
            f"rounding from those on the device; {'; '.join(op.cache_reasons)}"
        )
        warnings.warn(message, OpforgeWarning, stacklevel=4)
    return plan_cache(plan, whole_number("cache_bytes", cache_bytes, 1, 2**63))


def _described(number: int, table: Any) -> Table:
    if isinstance(table, Table):
        return table
    try:
        rows, dim = map(operator.index, table)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"tables[{number}] is {table!r:.60}; expected (rows, dim) or an opforge.Table"
        ) from None
    return Table(rows, dim)


def _shape(name: str, table: Table) -> TableShape:
    rows = whole_number(f"{name}.rows", table.rows, 1, MOST_ROWS)
    if table.placement not in PLACEMENTS:
        raise ArgumentError(
            f"{name}.placement is {table.placement!r:.60}; expected one of {', '.join(PLACEMENTS)}"
        )
    padding = table.padding_id
    return TableShape(
        rows,
        whole_number(f"{name}.dim", table.dim, 1, MOST_DIM),
        not table.frozen,
        None if padding is None else whole_number(f"{name}.padding_id", padding, 0, rows - 1),
        table.placement,
    )

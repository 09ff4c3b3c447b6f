"""An embedding op, and the tables that it makes."""

import math
import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from opforge.api.op import Op
from opforge.api.table_group import TableGroup
from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.lowering.embedding.plan import MOST_DIM, MOST_ROWS, TableShape, plan_group
from opforge.lowering.embedding.sources import BatchTypes, training_sources
from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.runtime.arguments import whole_number
from opforge.runtime.device import Device
from opforge.runtime.embedding.memory import Adopted

_TYPICAL = (TableShape(1_000_000, 128),) * 32


@dataclass(frozen=True)
class Table:
    """`init` is an array of the initial weights, or a bound: they are drawn from [-init, init)."""

    rows: int
    dim: int
    _: KW_ONLY
    init: Any = field(default=0.01, repr=False)
    frozen: bool = False
    padding_id: int | None = None


class EmbeddingOp(Op[ir.Embedding]):
    def tables(
        self,
        tables: Iterable[Table | tuple[int, int]],
        /,
        *,
        features: Sequence[int] | None = None,
        seed: int = 0,
        strict: bool = False,
        parameters: Mapping[str, float] | None = None,
        **more_parameters: float,
    ) -> TableGroup:
        """Allocates tables, each a `Table` or `(rows, dim)`, with their optimizer state.

        `features` gives each feature's table; by default there is one feature for each. The spec's
        parameters go by keyword, or in `parameters` if one is named like an argument here.
        """
        parameters = {**(parameters or {}), **more_parameters}
        return self._group(tables, features, seed, strict, parameters, None)

    def _group(
        self,
        tables: Iterable[Table | tuple[int, int]],
        features: Sequence[int] | None,
        seed: int,
        strict: bool,
        parameters: Mapping[str, float],
        cache_bytes: int | None,
        device: Device | None = None,
        adopted: Adopted | None = None,
    ) -> TableGroup:
        """On `device`, if not the op's own."""
        device = device or self._device
        described = [_described(number, table) for number, table in enumerate(tables)]
        shapes = tuple(_shape(f"tables[{number}]", table) for number, table in enumerate(described))
        if not shapes:
            raise ArgumentError("tables is empty; a group needs at least one table")
        if not self._ir.pooled and len(dims := {shape.dim for shape in shapes}) > 1:
            raise ArgumentError(
                f"unpooled lookups share one output of [ids, dim], but tables have dims "
                f"{sorted(dims)}; make a group for each dim"
            )
        chosen = range(len(shapes)) if features is None else features
        numbers = tuple(
            whole_number(f"features[{i}]", table, 0, len(shapes) - 1)
            for i, table in enumerate(chosen)
        )
        if unused := sorted(set(range(len(shapes))) - set(numbers)):
            raise ArgumentError(f"features names no feature for table {unused[0]}")
        return TableGroup(
            device,
            plan_group(self._tuned_for(shapes, device), device.target, shapes, numbers),
            [table.init for table in described],
            whole_number("seed", seed, 0, 2**64 - 1),
            bool(strict),
            parameters,
            adopted or {},
        )

    def _tuned_for(self, shapes: tuple[TableShape, ...], device: Device) -> ir.Embedding:
        """By the entry for the commonest dim that is nearest in its count of rows."""
        dim, rows = statistics.mode(s.dim for s in shapes), sum(s.rows for s in shapes)
        entry = min(
            (e for e in self._tuned.of(self._ir, device) if e.shape["dim"] == dim),
            key=lambda e: (
                e.card != device.name,
                abs(math.log(e.shape["tables"] * e.shape["rows"] / rows)),
            ),
            default=None,
        )
        return self._tuned.apply(entry, self._ir, device) if entry else self._ir

    def _sources(self, op: ir.Embedding, target: Target) -> tuple[Source, ...]:
        plan = plan_group(op, target, _TYPICAL, tuple(range(len(_TYPICAL))))
        return training_sources(plan, BatchTypes(plan.io_align))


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
    padding = table.padding_id
    return TableShape(
        rows,
        whole_number(f"{name}.dim", table.dim, 1, MOST_DIM),
        not table.frozen,
        None if padding is None else whole_number(f"{name}.padding_id", padding, 0, rows - 1),
    )

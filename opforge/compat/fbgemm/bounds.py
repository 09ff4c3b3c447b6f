"""FBGEMM's bounds check, on a copy of the batch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opforge.api.batches import sizes_of
from opforge.compat.fbgemm.options import BoundsCheckMode
from opforge.errors import ArgumentError, BatchError, OpforgeWarning
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.runtime.arguments import no_memory
from opforge.runtime.embedding.repair import Repairer
from opforge.runtime.torch_device import current_stream, torch_device
from opforge.runtime.torch_tensors import address_of, plain
from opforge.torch.embedding_ops import define, flat, handle_of, live, nested, traced
from opforge.torch.table_module import resolved
from opforge.torch.tables import INDEX_TYPES, BatchSizes, Tables, check_device

_CONTIGUOUS = torch.contiguous_format


@dataclass(eq=False)
class CheckedTables(Tables):
    mode: BoundsCheckMode = BoundsCheckMode.WARNING
    names: Sequence[str] | None = None  # Of the tables, for messages.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._repairers: dict[torch.device, Repairer] = {}
        self._counts = self.mode is BoundsCheckMode.WARNING
        self._tells = self._counts or self.mode is BoundsCheckMode.FATAL  # A warning comes once.

    def repair(
        self, repairs: Tensor, indices: Tensor, offsets: Tensor, sizes: BatchSizes
    ) -> tuple[Tensor, Tensor]:
        """Gives new indices and offsets."""
        where = repairs.device
        given = address_of(indices, where, INDEX_TYPES), address_of(offsets, where, INDEX_TYPES)
        if 0 in given or indices.dim() != 1 or offsets.dim() != 1:
            indices, offsets = (
                _readable("indices", indices, where),
                _readable("offsets", offsets, where),
            )
            given = indices.data_ptr(), offsets.data_ptr()
        repairer, count, entries = (
            self._repairers.get(where) or self._prepare(where),
            indices.numel(),
            offsets.numel(),
        )
        (bags,) = sizes_of(repairer.plan, count, entries, sizes)
        if repairer.faults.arrived[0]:
            self._report(repairer, "an earlier forward skipped it, and this one did nothing")
        results = new_ids, new_offsets = _results(repairs, indices, offsets)
        repairer.repair(
            current_stream(where),
            (indices.itemsize, offsets.itemsize),
            bags if isinstance(bags, int) else bags.by_feature,
            *(entries - 1, *given, new_ids.data_ptr(), new_offsets.data_ptr()),
            *(repairs.data_ptr() * self._counts, count),
        )
        if repairs.is_cpu:
            self._report(repairer, "no table was changed")
        return results

    def _report(self, repairer: Repairer, if_fatal: str) -> None:
        if self.mode is BoundsCheckMode.FATAL:
            repairer.faults.raise_any(if_fatal)
        elif self._tells:
            try:
                repairer.faults.raise_any("bad ids are skipped, and bad offsets are clamped")
            except BatchError as error:
                self._tells = False
                message = f"{error}. From now on, only bounds_check_warning tells of them"
                warnings.warn(message, OpforgeWarning, stacklevel=2)

    def _prepare(self, where: torch.device) -> Repairer:
        op = self.op_for(False)
        device = torch_device(where, op._target)
        shapes = tuple(TableShape(table.rows, table.dim) for table in self.tables)
        plan = plan_group(resolved(op, where), device.target, shapes, tuple(self.features))
        rows = [self.tables[t].rows if self.places["w"][t] else 0 for t in self.features]
        with device.on():
            made = Repairer(device, plan, rows, self.names)
            device.wait()  # So that the next call may come on any stream.
        return self._repairers.setdefault(where, made)


def _readable(name: str, tensor: Tensor, where: torch.device) -> Tensor:
    tensor = plain(name, tensor).contiguous()
    if tensor.dtype not in INDEX_TYPES or tensor.dim() != 1:
        raise ArgumentError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}; expected one dimension of "
            "int64 or int32"
        )
    check_device(name, tensor, where)
    if not tensor.data_ptr() and tensor.numel():
        raise no_memory(name)
    return tensor


def repaired(
    tables: CheckedTables, repairs: Tensor, indices: Tensor, offsets: Tensor, sizes: BatchSizes
) -> Any:
    if traced() or repairs.is_meta:
        return torch.ops.opforge.embedding_repair(
            handle_of(tables), repairs, indices, offsets, flat(sizes)
        )
    return tables.repair(repairs, indices, offsets, sizes)


def _results(_: Tensor, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    new_ids = torch.empty_like(indices, memory_format=_CONTIGUOUS)
    return new_ids, torch.empty_like(offsets, dtype=indices.dtype, memory_format=_CONTIGUOUS)


def _repair(handle: str, *arguments: Any) -> Any:
    tables = live(handle)._tables
    return tables.repair(*arguments[:-1], nested(arguments[-1], len(tables.features)))


define(
    "embedding_repair(str tables, Tensor(a!) repairs, Tensor indices, Tensor offsets, "
    "SymInt[] batch_sizes) -> (Tensor, Tensor)",
    _repair,
    lambda _, *arguments: _results(*arguments[:-1]),
)

"""The launches that make up a table group's calls."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opforge.dsl.dtypes import I64
from opforge.lowering.embedding import records, sources
from opforge.lowering.embedding.layout import AGGREGATE_BLOCKS, CHECKERS
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.pools import CachePlan
from opforge.runtime.device import Device
from opforge.runtime.embedding.batch import Batch
from opforge.runtime.embedding.cache import Cache
from opforge.runtime.embedding.faults import Faults
from opforge.runtime.embedding.memory import Adopted, GroupMemory
from opforge.runtime.embedding.modules import Modules
from opforge.runtime.embedding.workspace import Workspace
from opforge.runtime.views import View, view_of

_RESIDENT_THREADS = 2048  # On a processor, at most.
_OPTIONAL_POINTERS = dict.fromkeys(("weight_grad", "held_ids", "held_offsets"), 0)


class _EarlySort(NamedTuple):
    batch: Batch
    join: Callable[[], None]


class Engine:
    """Gradients and outputs are passed as pointers, already checked."""

    def __init__(
        self, device: Device, plan: GroupPlan, seed: int, cache: CachePlan | None, adopted: Adopted
    ) -> None:
        self.device, self.plan, self.seed = device, plan, seed
        self.memory, self.faults = GroupMemory(device, plan, cache, adopted), Faults(device, plan)
        self.workspace, self._modules = Workspace(device, plan), Modules(device, plan)
        self.cache = Cache(self.memory, self.workspace, self._modules) if cache else None
        self._counters = device.upload(np.zeros(4, np.int32))  # Kernels leave them at zero.
        self._constant = _OPTIONAL_POINTERS | {
            "tables": self.memory.tables.pointer,
            "storage": self.memory.storage.pointer,
            "values": self.memory.values.pointer,
            "step": self.memory.step.pointer,
            "chunk_count": self._counters.pointer,
            "ticket": self._counters.pointer + 8,
        }
        self._trained_classes = [
            index
            for index, row_class in enumerate(plan.classes)
            if any(plan.tables[slot].trained for slot in row_class.slots)
        ]
        self._early: _EarlySort | None = None
        # A sink's Storage is one pointer. Dense gradients mostly go to the same arrays each time.
        self._sink_storage = lru_cache(4)(lambda to: device.upload(np.array(to, np.uint64)))

    def align_of(self, pointer: int) -> int:
        """In elements, of every row of an output or a gradient that starts at `pointer`."""
        return math.gcd(self.plan.io_align, pointer // self.plan.op.output.size)

    def inspect(self, batch: Batch) -> None:
        """Reports the batch's faults, and counts its bags' lengths if padding makes that needed."""
        self._join()
        values = self._arguments(batch, backward=False)
        spans = len(batch.shape.layout.spans)
        (kernels,) = self._modules.get("inspect", batch, 1)
        blocks = -(
            -batch.shape.layout.bag_count // (spans * sources.THREADS // self.plan.target.wave)
        )
        most = -(-8 * self.device.processors // spans)
        kernels["inspect"]((spans, max(1, min(blocks, most))), records.INSPECT.pack(values))

    def forward(self, batch: Batch, out: View, presort: bool) -> None:
        self._join()
        self._early = None
        trains = ("sort", "update") if self.plan.op.optimizer and self._trained_classes else ()
        if self.cache:
            self._modules.get("cache", batch, self.plan.io_align, "forward", *trains)
            self.cache.admit(batch, self.seed)
        if self.plan.counts_lengths:
            self.inspect(batch)
        if presort:
            quiet = batch._replace(reports=False)
            self._arguments(quiet, backward=True)  # Allocates on the caller's stream.
            join = self.device.fork(lambda: self._sort(quiet, self.plan.io_align))
            self._early = _EarlySort(quiet, join)
        if self.cache:
            self.cache.start_waiting(self.seed)
        if not batch.shape.layout.bag_count:
            self.device.zero(out.pointer, out.nbytes)
        self._lookup("forward", batch, out.pointer, 0, trains)

    def weight_grad(self, batch: Batch, gradient: int, out: View) -> None:
        if self.cache:
            self.cache.join(unless=batch)
        if self.plan.counts_lengths:
            self.inspect(batch)
        self.device.zero(out.pointer, out.nbytes)
        self._lookup("weight_grad", batch, gradient, out.pointer, ())

    def _lookup(
        self, job: str, batch: Batch, io: int, weight_grad: int, soon: Sequence[str]
    ) -> None:
        layout = batch.shape.layout
        modules = self._modules.get(job, batch, self.align_of(io), *soon)
        values = self._arguments(batch, backward=False)
        values["io"], values["weight_grad"] = io, weight_grad
        for row_class, kernels in zip(self.plan.classes, modules, strict=True):
            first, end = (
                layout.first_spans[s] for s in (row_class.slots.start, row_class.slots.stop)
            )
            if blocks := layout.first_blocks[end] - layout.first_blocks[first]:
                values["first_span"], values["span_count"] = first, end - first
                values["first_block"] = layout.first_blocks[first]
                packed = records.LOOKUP.pack(values)
                kernels["bags"]((blocks,), packed)
                resident = self._resident(row_class.lookup_threads) // 2
                kernels["chunks"]((min(resident, values["chunk_capacity"]),), packed)

    def sort(self, batch: Batch, gradient: int, job: str) -> dict[str, Any]:
        """Sorts the batch unless `forward` did, and gives the arguments for what follows."""
        align = self.align_of(gradient)
        self._modules.get(job, batch, align, "sort")
        self._join()
        early, self._early = self._early, None
        if early is None or early.batch.owners is not batch.owners or align != self.plan.io_align:
            if self.plan.counts_lengths:
                self.inspect(batch)
            self._sort(batch, align)
        return self._arguments(batch, backward=True) | {"gradient": gradient}

    def _sort(self, batch: Batch, io_align: int) -> None:
        (kernels,) = self._modules.get("sort", batch, io_align)
        values = self._arguments(batch, backward=True)
        tiles = (values["tile_capacity"],)
        columns = (len(self.plan.tables), self.plan.bins // self.plan.target.wave)
        for number in range(self.plan.passes):
            values["pass"] = number
            packed = records.SORT.pack(values)
            if number == 0:
                kernels["survey"]((1 + CHECKERS,), packed)
            kernels["count" if number else "count_batch"](tiles, packed)
            kernels["scan"](columns, packed)
            kernels["scatter" if number else "scatter_batch"](tiles, packed)

    def update(self, batch: Batch, gradient: int) -> None:
        if not self._trained_classes:
            return self._join()
        values = self.sort(batch, gradient, "update")
        modules = self._modules.get("update", batch, self.align_of(gradient))
        if self.cache:  # A table-wide value reads every row's state.
            self.cache.join(unless=None if "aggregate0" in modules[0] else batch)
        for role, launch in modules[0].items():
            if role.startswith("aggregate"):
                packed = records.UPDATE.pack(values | {"first_table": 0, "advance": False})
                launch((min(AGGREGATE_BLOCKS, 4 * self.device.processors),), packed)
        self._apply(modules, values, advance=True)

    def settle(self, changing: bool) -> None:
        """Waits until the host's rows are up to date, whichever stream the last step is on.

        If they are `changing`, the cache forgets its own.
        """
        self.device.wait_all()
        if self.cache:
            self.cache.flush(self.seed, changing)
        self.device.wait()

    def write_gradient(self, batch: Batch, values: dict[str, Any], targets: Sequence[int]) -> None:
        """Stores each sorted row's gradient at that row of its table's target; both by slot."""
        storage = self._sink_storage(tuple(targets))
        self.workspace.reserve((), storage)
        modules = self._modules.get("gradient", batch, self.align_of(values["gradient"]))
        self._apply(modules, values | {"storage": storage.pointer}, advance=False)

    def number_rows(self, batch: Batch, values: dict[str, Any]) -> list[Any]:
        """Each slot's distinct rows, which the sorted pairs in `values` now index. Waits."""
        (kernels,) = self._modules.get("unique", batch, 1)
        tables, tiles = len(self.plan.tables), (values["tile_capacity"],)
        self.device.zero(values["totals"], 4 * tables)
        kernels["count"](tiles, records.UNIQUE.pack(values | {"rows": 0}))
        totals = self.workspace.view("totals")._replace(shape=(tables,), dtype=np.dtype(np.int32))
        rows = [self.device.empty((int(n),), I64.numpy) for n in self.device.download(totals)]
        pointers = self.device.upload(
            np.array([view_of("rows", r).pointer for r in rows], np.uint64)
        )
        kernels["number"](tiles, records.UNIQUE.pack(values | {"rows": pointers.pointer}))
        values["pairs"] = values["spare_pairs"]
        return rows

    def hold(self, held: Batch | None, batch: Batch, gradient: View) -> tuple[Batch, int]:
        """`batch` copied to the end of `held`, and their gradients likewise."""
        workspace, sizes = self.workspace, (*(held.sizes if held else ()), *batch.sizes)
        shape, item = workspace.shaped(sizes), self.plan.op.output.size
        ids, bags = (held.id_count, held.shape.layout.bag_count + 1) if held else (0, 0)
        id_count = ids + batch.id_count
        pooled_size = held.shape.layout.io_size if held else 0
        kept = item * (pooled_size if self.plan.op.pooled else ids * self.plan.tables[0].dim)
        to_gradient = workspace.extend("held_gradient", kept, kept + gradient.nbytes)
        to_ids = workspace.extend("held_ids", 8 * ids, 8 * id_count)
        to_offsets = workspace.extend("held_offsets", 8 * bags, 8 * (shape.layout.bag_count + 1))
        to_weights = workspace.extend(
            "held_weights", 4 * ids * self.plan.weighted, 4 * id_count * self.plan.weighted
        )
        self.device.copy(to_gradient + kept, gradient)
        if self.plan.weighted:
            self.device.copy(to_weights + 4 * ids, batch.owners[2])
        if batch.reports:
            self.inspect(batch)
        values = self._arguments(batch, backward=False) | {"first_id": ids, "first_bag": bags}
        (kernels,) = self._modules.get("inspect", batch, 1)
        kernels["append"]((self._resident(sources.THREADS),), records.INSPECT.pack(values))
        joined = Batch(to_ids, to_offsets, to_weights, id_count, I64, I64, sizes, shape, [], False)
        return joined, to_gradient

    def _apply(self, modules: list[dict[str, Any]], values: dict[str, Any], advance: bool) -> None:
        for index in self._trained_classes:
            row_class = self.plan.classes[index]
            values["first_table"], values["table_count"] = (
                row_class.slots.start,
                len(row_class.slots),
            )
            values["advance"] = advance and index == self._trained_classes[-1]
            packed = records.UPDATE.pack(values)
            grid = (min(self._resident(row_class.update_threads), values["update_tiles"]),)
            modules[index]["tiles"](grid, packed)
            modules[index]["crossings"](grid, packed)

    def _arguments(self, batch: Batch, backward: bool) -> dict[str, Any]:
        """Reserves the batch's scratch memory, and gives what the kernels' records take."""
        shape = batch.shape
        sizes = self.workspace.sizes(shape, batch.id_count)
        wanted = sizes.forward_bytes + sizes.backward_bytes if backward else sizes.forward_bytes
        self.workspace.reserve(wanted, shape)
        return {
            **self._constant,
            **self.workspace.pointers,
            **vars(sizes),
            **(self.faults.arguments if batch.reports else {"claimed": 0, "fault": 0}),
            "seed": self.seed,
            "ids": batch.ids,
            "offsets": batch.offsets,
            "sample_weights": batch.sample_weights,
            "id_count": batch.id_count,
            "bag_count": shape.layout.bag_count,
            "spans": shape.spans.pointer,
            "first_spans": shape.first_spans.pointer,
            "span_count": len(shape.layout.spans),
            "table_count": len(self.plan.tables),
            "first_id": 0,
            "first_bag": 0,
        }

    def _resident(self, threads: int) -> int:
        return self.device.processors * _RESIDENT_THREADS // threads

    def _join(self) -> None:
        """Orders the current stream after a sort on the side stream."""
        if self._early is not None:
            self._early.join()
            self._early = self._early._replace(join=lambda: None)

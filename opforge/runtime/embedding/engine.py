"""The launches that make up a table group's calls."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opforge.dsl.dtypes import I64
from opforge.lowering.embedding import records, sources
from opforge.lowering.embedding.layout import AGGREGATE_BLOCKS, CHECKERS
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.pools import CachePlan
from opforge.runtime.device import Device
from opforge.runtime.embedding.batch import Batch, Held
from opforge.runtime.embedding.cache import Cache
from opforge.runtime.embedding.faults import Faults
from opforge.runtime.embedding.memory import Adopted, GroupMemory
from opforge.runtime.embedding.modules import Modules
from opforge.runtime.embedding.workspace import Workspace
from opforge.runtime.views import View, view_of

_RESIDENT_THREADS = 2048  # On a processor, at most.
_OPTIONAL_POINTERS = dict.fromkeys(("weight_grad", "held_ids", "held_offsets"), 0)
_NOT_KEPT = dict.fromkeys(("kept_ids", "kept_offsets", "kept_weights"), 0)
_KEPT_BY_A_BLOCK = 8192  # Ids at most, where bags are few.


class _EarlySort(NamedTuple):
    batch: Batch
    join: Callable[[], None]


class Engine:
    """Gradients and outputs are passed as pointers, already checked."""

    def __init__(
        self,
        device: Device,
        plan: GroupPlan,
        seed: int,
        cache: CachePlan | None,
        adopted: Adopted,
        initials: Mapping[str, float],
    ) -> None:
        self.device, self.plan, self.seed = device, plan, seed
        self.memory = GroupMemory(device, plan, cache, adopted, initials)
        self.faults = Faults(device, plan)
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

    def forward(self, batch: Batch, out: View, presort: bool, keep: bool) -> Batch:
        """Gives the batch for backward. With `keep` it is a copy, so the caller's may change."""
        self._join()
        self._early = None
        trains = ("sort", "update") if self.plan.op.optimizer and self._trained_classes else ()
        if self.cache:
            self._modules.get("cache", batch, self.plan.io_align, "forward", *trains)
            self.cache.admit(batch, self.seed)
        if self.plan.counts_lengths:
            self.inspect(batch)
        later = self._room_for(batch) if keep else batch._replace(reports=False)
        if presort:
            if keep:  # The sort cannot wait for the lookup's copy.
                for pointer, view in zip(later[:3], batch.owners, strict=True):
                    if view:
                        self.device.copy(pointer, view)
            self._arguments(later, backward=True)  # Allocates on the caller's stream.
            join = self.device.fork(lambda: self._sort(later, self.plan.io_align))
            self._early = _EarlySort(later, join)
        if self.cache:
            self.cache.start_waiting(self.seed)
        if not batch.shape.layout.bag_count:
            self.device.zero(out.pointer, out.nbytes)
        kept = later if keep and not presort else None
        self._lookup("forward", batch, out.pointer, 0, trains, kept)
        return later

    def _room_for(self, batch: Batch) -> Batch:
        """A batch like this one, in the workspace, that is yet to be filled."""
        sizes = self.workspace.sizes(batch.shape, batch.id_count)
        self.workspace.reserve(sizes.kept_bytes)
        ids, offsets, weights = (self.workspace.pointers[name] for name in _NOT_KEPT)
        return batch._replace(ids=ids, offsets=offsets, sample_weights=weights, reports=False)

    def weight_grad(self, batch: Batch, gradient: int, out: View) -> None:
        if self.cache:
            self.cache.join(unless=batch)
        if self.plan.counts_lengths:
            self.inspect(batch)
        self.device.zero(out.pointer, out.nbytes)
        self._lookup("weight_grad", batch, gradient, out.pointer, (), None)

    def _lookup(
        self,
        job: str,
        batch: Batch,
        io: int,
        weight_grad: int,
        soon: Sequence[str],
        kept: Batch | None,
    ) -> None:
        """The first launch copies `batch` to `kept`."""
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
                if kept:
                    blocks, kept = max(blocks, batch.id_count // _KEPT_BY_A_BLOCK), None
                else:
                    values |= _NOT_KEPT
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

    def hold(self, held: Held, batch: Batch, gradient: View) -> Held:
        """`batch` copied to the end of `held`, and their gradients likewise."""
        workspace, (_, ids, bags, kept) = self.workspace, held
        longer = Held(
            (held.sizes, *batch.sizes),
            ids + batch.id_count,
            bags + batch.shape.layout.bag_count + 1,
            kept + gradient.nbytes,
        )
        weight_size = 4 * self.plan.weighted
        to_gradient = workspace.extend("held_gradient", kept, longer.gradient_bytes)
        workspace.extend("held_ids", 8 * ids, 8 * longer.id_count)
        workspace.extend("held_offsets", 8 * bags, 8 * longer.offset_count)
        to_weights = workspace.extend(
            "held_weights", weight_size * ids, weight_size * longer.id_count
        )
        self.device.copy(to_gradient + kept, gradient)
        if self.plan.weighted:
            weights = batch.owners[2]._replace(pointer=batch.sample_weights)
            self.device.copy(to_weights + 4 * ids, weights)
        if batch.reports:
            self.inspect(batch)
        values = self._arguments(batch, backward=False) | {"first_id": ids, "first_bag": bags}
        (kernels,) = self._modules.get("inspect", batch, 1)
        kernels["append"]((self._resident(sources.THREADS),), records.INSPECT.pack(values))
        return longer

    def joined(self, held: Held) -> tuple[Batch, int]:
        """As one batch, and where its gradient is."""
        names = ("held_ids", "held_offsets", "held_weights", "held_gradient")
        ids, offsets, weights, gradient = (self.workspace.pointers[name] for name in names)
        shape = self.workspace.shaped(sizes := held.each_size())
        return Batch(
            ids, offsets, weights, held.id_count, I64, I64, sizes, shape, [], False
        ), gradient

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

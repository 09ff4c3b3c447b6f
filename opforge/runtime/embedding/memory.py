"""What a table group keeps: tables, optimizer state, cache lines, parameters and the step."""

import math
from array import array
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.dtypes import I64, DType
from opforge.errors import DeviceError
from opforge.lowering.embedding import hooks, records
from opforge.lowering.embedding.plan import GroupPlan, PlacedTable
from opforge.lowering.embedding.pools import CachePlan
from opforge.runtime.arguments import shared_memory
from opforge.runtime.device import Array, Command, Device
from opforge.runtime.embedding.jobs import Jobs
from opforge.runtime.views import View, view_of

# The caller's own arrays, by "w" or a state's name and then by table. They are used as they are.
Adopted = Mapping[str, Sequence[Array | None]]


def upload_bytes(device: Device, data: bytes) -> View:
    return device.upload(np.frombuffer(data, np.uint8))


class GroupMemory:
    def __init__(
        self,
        device: Device,
        plan: GroupPlan,
        cache: CachePlan | None,
        adopted: Adopted,
        initials: Mapping[str, float],
        jobs: Jobs,
    ) -> None:
        self.device, self.plan, self._adopted = device, plan, adopted
        self.slots, self.pools = hooks.value_slots(plan.op), cache.pools if cache else ()
        fields, looked_up = records.storage_fields(plan.op), hooks.looked_up(plan.op)
        by_number = sorted(plan.tables, key=lambda table: table.number)
        self.on_host = tuple(table.placement != "device" for table in by_number)
        own = {
            (storage, t.number): _shape(storage, t, t.trained or field in looked_up)
            for field, storage in fields.items()
            for t in by_number
            if not self.is_adopted(storage.name, t.number)
        }
        self._check_room(own, cache.nbytes if cache else 0)
        self._jobs = jobs
        # By the name in the spec, then by the table's number.
        self.arrays: dict[str, tuple[Array, ...]] = {
            storage.name: tuple(
                self._allocate(own[storage, number], storage.dtype, on_host)
                if (storage, number) in own
                else adopted[storage.name][number]
                for number, on_host in enumerate(self.on_host)
            )
            for storage in fields.values()
        }
        self.dtypes = {storage.name: storage.dtype for storage in fields.values()}
        for (state, number), shape in own.items():
            if state is not plan.op.table:
                pointer = self.view(state.name, number).pointer
                self._fill(pointer, math.prod(shape), state.dtype, initials[state.name])
        self.values = self.zeros(4 * hooks.value_count(plan.op, len(plan.tables)))
        self.step = self.zeros(16)
        self.pointers = self.values.pointer, self.step.pointer  # A module lends its own.
        # A module lends no memory for a table that has no rows, so every id is out of range.
        absent = {"rows": 0} if adopted else {}
        described = (
            vars(t) | ({} if self.is_adopted("w", t.number) else absent) for t in plan.tables
        )
        self.tables = upload_bytes(device, b"".join(map(records.TABLE.pack, described)))
        self.lines: list[dict[str, View]] = []  # The arrays of each pool.
        self._record = records.storage_record(plan.op, plan.cached)
        names = [field.name for field in self._record.fields]
        self._records = [dict.fromkeys(names, 0) for _ in plan.tables]
        if cache:
            self._add_lines(cache, self._records)
        self.storage = upload_bytes(device, self._packed())
        features = b"".join(records.FEATURE.pack(vars(feature)) for feature in plan.features)
        self.features = upload_bytes(device, features)
        jobs.constants |= {n: getattr(self, n).pointer for n in ("tables", "features", "storage")}

    def _packed(self) -> bytes:
        fields = records.storage_fields(self.plan.op).items()
        return b"".join(
            self._record.pack(own | {f: self.view(s.name, table.number).pointer for f, s in fields})
            for own, table in zip(self._records, self.plan.tables, strict=True)
        )

    def follow(self, adopted: Adopted) -> None:
        """To where adopted arrays have moved. Cached rows will be written back there."""
        self.device.wait_all()
        for name, arrays in adopted.items():
            pairs = zip(self.arrays[name], arrays, strict=True)
            self.arrays[name] = tuple(old if new is None else new for old, new in pairs)
        vars(self).pop("_extents", None)
        self.device.copy(
            self.storage.pointer, view_of("storage", np.frombuffer(self._packed(), "B"))
        )
        self.device.wait()

    def _check_room(
        self, own: Mapping[tuple[ir.Storage, int], tuple[int, ...]], cache: int
    ) -> None:
        device, needed = self.device, [cache, 0]
        for (storage, number), shape in own.items():
            needed[self.on_host[number]] += math.prod(shape) * storage.dtype.size
        if (free := device.free_bytes()) is not None and needed[0] > free:
            what = (
                "the tables, their state and the cache" if cache else "the tables and their state"
            )
            raise DeviceError(
                f"{what} need {needed[0]:,} bytes, and {device.name} has {free:,} free"
            )
        host = needed[1] + needed[0] * (device.gpu is None)
        if host and (free := device.free_host_bytes()) is not None and host > free:
            raise DeviceError(
                f"the tables and their state need {host:,} bytes of host memory, and {free:,} "
                "are available"
            )

    def _allocate(self, shape: tuple[int, ...], dtype: DType, on_host: bool) -> Array:
        if on_host:
            memory = self.device.host_memory(math.prod(shape) * dtype.size)
            return memory.view(dtype.numpy).reshape(shape)
        return self.device.empty(shape, dtype.numpy)

    def _add_lines(self, cache: CachePlan, pointers: list[dict[str, int]]) -> None:
        for pool in cache.pools:
            lines = {name: self.zeros(pool.lines * size) for name, size in pool.line_bytes}
            self.lines.append(lines)
            for slot in pool.slots:
                pointers[slot] |= {name: view.pointer for name, view in lines.items()}
                pointers[slot] |= {"sets": pool.sets, "spares": pool.spares}
        for own, tag, bins in zip(pointers, cache.first_tags, cache.bins, strict=True):
            own["first_tag"], (own["first_bin"], own["bin_bits"]) = tag, bins

    @cached_property
    def _extents(self) -> list[tuple[int, int, str]]:
        """The end, start and name of every array, by address."""
        views = {
            f"table {number}" + f"'s {name}" * (name != "w"): self.view(name, number)
            for name, arrays in self.arrays.items()
            for number in range(len(arrays))
        }
        return sorted((v.pointer + v.nbytes, v.pointer, n) for n, v in views.items() if v.nbytes)

    def refuse_overlap(self, name: str, pointer: int, nbytes: int) -> None:
        at = bisect(self._extents, (pointer + 1,))
        for _, start, other in self._extents[at : at + 1]:
            if nbytes and start < pointer + nbytes:
                raise shared_memory(name, other)

    def is_adopted(self, name: str, table: int) -> bool:
        return name in self._adopted and self._adopted[name][table] is not None

    def view(self, name: str, table: int) -> View:
        return view_of(name, self.arrays[name][table])._replace(dtype=self.dtypes[name].numpy)

    def draw(self, table: int, scale: float, seed: int) -> None:
        weights = self.view("w", table)
        if scale:
            given = weights.pointer, math.prod(weights.shape), seed, 0, table, scale
            self.device.submit(self._filling(*given))
        else:
            self._fill(weights.pointer, math.prod(weights.shape), self.dtypes["w"], 0)

    def setting(self, values: Mapping[str, Any]) -> list[Command]:
        with self.device.on() as stream:
            return self.storing(stream, hooks.placed(self.plan.op, self.slots, values))

    def storing(self, stream: int, placed: Iterable[tuple[int, float]]) -> list[Command]:
        """By a kernel, whose arguments a graph can record, unlike a copy from the host."""
        fill, start, commands = self._jobs["fill", 1, 8, 8], self.pointers[0], []
        for slot, value in placed:
            bits = int.from_bytes(array("f", (value,)), "little")
            commands += fill(stream, None, start + 4 * slot, 1, bits, 4, 0, 0)
        return commands

    def read_value(self, name: str) -> float:
        return float(self.device.download(self.values).view(np.float32)[self.slots[name]])

    def set_step(self, step: int) -> None:
        self._fill(self.step.pointer, 1, I64, step)

    def read_step(self) -> int:
        return int(self.device.download(self.step).view(np.int64)[0])

    def zeros(self, nbytes: int) -> View:
        view = self.device.scratch(nbytes)
        self.device.zero(view.pointer, nbytes)
        return view

    def _fill(self, pointer: int, count: int, dtype: DType, value: float) -> None:
        bits = int.from_bytes(dtype.round(value).tobytes(), "little")
        self.device.submit(self._filling(pointer, count, bits, dtype.size))

    def _filling(
        self, to: int, count: int, bits: int, size: int, table: int = 0, scale: float = 0
    ) -> list[Command]:
        with self.device.on() as stream:
            fill = self._jobs["fill", 1, 8, 8]
            commands: list[Command] = fill(stream, None, to, count, bits, size, table, scale)
        return commands


def _shape(storage: ir.Storage, table: PlacedTable, kept: bool) -> tuple[int, ...]:
    return storage.shape(table.rows if kept else 0, table.dim)

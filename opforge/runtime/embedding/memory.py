"""What a table group keeps on the device: tables, optimizer state, parameters and the step."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from opforge.dsl import ir
from opforge.dsl.dtypes import F32, I64, DType
from opforge.errors import DeviceError
from opforge.lowering.embedding import hooks, records, sources
from opforge.lowering.embedding.plan import GroupPlan, PlacedTable
from opforge.runtime.device import Array, Device
from opforge.runtime.views import View, view_of

# The caller's own arrays, by "w" or a state's name and then by table. They are used as they are.
Adopted = Mapping[str, Sequence[Array | None]]


def upload_bytes(device: Device, data: bytes) -> View:
    return device.upload(np.frombuffer(data, np.uint8))


class GroupMemory:
    def __init__(self, device: Device, plan: GroupPlan, adopted: Adopted) -> None:
        self.device, self.plan, self._adopted = device, plan, adopted
        self.slots = hooks.value_slots(plan.op)
        fields = records.storage_fields(plan.op)
        by_number = sorted(plan.tables, key=lambda table: table.number)
        looked_up = {"w", *hooks.states_read(plan.op, hooks.read_hook(plan.op))}
        shapes = {
            field: [_shape(storage, t, t.trained or field in looked_up) for t in by_number]
            for field, storage in fields.items()
        }
        needed = sum(
            math.prod(shape) * storage.dtype.size
            for field, storage in fields.items()
            for number, shape in enumerate(shapes[field])
            if not self.is_adopted(storage.name, number)
        )
        if (free := device.free_bytes()) is not None and needed > free:
            raise DeviceError(
                f"the tables and their state need {needed:,} bytes, and {device.name} has "
                f"{free:,} free"
            )
        (self._kernels,) = device.load(sources.fill_source(plan))
        # By the name in the spec, then by the table's number.
        self.arrays: dict[str, tuple[Array, ...]] = {
            storage.name: tuple(
                adopted[storage.name][number]
                if self.is_adopted(storage.name, number)
                else device.empty(shape, storage.dtype.numpy)
                for number, shape in enumerate(shapes[field])
            )
            for field, storage in fields.items()
        }
        self.dtypes = {storage.name: storage.dtype for storage in fields.values()}
        for state_field, state in list(fields.items())[1:]:
            for number, shape in enumerate(shapes[state_field]):
                if not self.is_adopted(state.name, number):
                    pointer = self.view(state.name, number).pointer
                    self._fill(pointer, math.prod(shape), state.dtype, state.initial)
        self.values, self.step = self._zeros(4 * len(self.slots)), self._zeros(16)
        self.tables = upload_bytes(
            device, b"".join(records.TABLE.pack(vars(t)) for t in plan.tables)
        )
        pointers = [
            {field: self.view(s.name, table.number).pointer for field, s in fields.items()}
            for table in plan.tables
        ]
        self.storage = upload_bytes(
            device, b"".join(map(records.storage_record(plan.op).pack, pointers))
        )

    def is_adopted(self, name: str, table: int) -> bool:
        return name in self._adopted and self._adopted[name][table] is not None

    def view(self, name: str, table: int) -> View:
        return view_of(name, self.arrays[name][table])._replace(dtype=self.dtypes[name].numpy)

    def draw(self, table: int, scale: float, seed: int) -> None:
        weights = self.view("w", table)
        if scale:
            self._launch("draw", weights.pointer, math.prod(weights.shape), seed, 0, table, scale)
        else:
            self.device.zero(weights.pointer, weights.nbytes)

    def set_value(self, name: str, value: float) -> None:
        self._fill(self.values.pointer + 4 * self.slots[name], 1, F32, value)

    def read_value(self, name: str) -> float:
        return float(self.device.download(self.values).view(np.float32)[self.slots[name]])

    def set_step(self, step: int) -> None:
        self._fill(self.step.pointer, 1, I64, step)

    def read_step(self) -> int:
        return int(self.device.download(self.step).view(np.int64)[0])

    def _zeros(self, nbytes: int) -> View:
        view = self.device.scratch(nbytes)
        self.device.zero(view.pointer, nbytes)
        return view

    def _fill(self, pointer: int, count: int, dtype: DType, value: float) -> None:
        """By a kernel, whose arguments a graph can record, unlike a copy from the host."""
        bits = int.from_bytes(dtype.round(value).tobytes(), "little")
        self._launch("fill", pointer, count, bits, dtype.size)

    def _launch(
        self, job: str, to: int, count: int, bits: int, size: int, table: int = 0, scale: float = 0
    ) -> None:
        if count:
            values = dict(to=to, count=count, bits=bits, size=size, table=table, scale=scale)
            blocks = min(-(-count // sources.THREADS), 16 * self.device.processors)
            self._kernels[job]((blocks,), records.FILL.pack(values))


def _shape(storage: ir.Storage, table: PlacedTable, kept: bool) -> tuple[int, ...]:
    rows = table.rows if kept else 0
    return (rows, table.dim) if storage.per_element else (rows,)

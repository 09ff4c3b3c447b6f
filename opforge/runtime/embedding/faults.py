"""Bad ids and offsets. Kernels write the first to host memory, where looking needs no wait."""

from collections.abc import Sequence

import numpy as np

from opforge.errors import BatchError
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.records import FAULT
from opforge.runtime.device import Device


class Faults:
    def __init__(self, device: Device, plan: GroupPlan, names: Sequence[str] | None = None) -> None:
        self.device, self._plan, self._names = device, plan, names or ()
        self._record = device.pinned(FAULT.size)
        self.arrived = self._record[-4:].view(np.int32).data  # Its one item tells.
        self._claimed = device.scratch(4)
        device.zero(self._claimed.pointer, 4)
        self.pointers = self._claimed.pointer, self._record.ctypes.data  # `claimed` and `fault`

    def raise_any(self, outcome: str = "it was skipped") -> None:
        """Raises the fault that has arrived, if any. It stands for all up to now."""
        if not self.arrived[0] or self.device.capturing():
            return
        fault = FAULT.unpack(self._record.tobytes())
        with self.device.on() as stream:
            release = self.device.fill_command(self._claimed.pointer, 4, stream)
            self.device.submit([(self.arrived.__setitem__, 0, 0), release])
        feature, position, value = fault["feature"], fault["position"], fault["value"]
        if fault["is_id"]:
            table = self._plan.tables[self._plan.feature_slots[feature]]
            name = "".join(f" ({name})" for name in self._names[table.number : table.number + 1])
            cause = (
                f"ids[{position}] is {value}, but table {table.number}{name} has {table.rows} rows"
            )
        else:
            cause = f"offsets[{position}] is {value}, but offsets must rise from 0 to len(ids)"
        raise BatchError(f"feature {feature}: {cause}; {outcome}", feature, position, value)

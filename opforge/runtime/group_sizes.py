"""Bad sizes of a grouped GEMM: refused in host memory, and else reported by the kernel."""

from collections.abc import Iterable

import numpy as np

from opforge.errors import ArgumentError, BatchError
from opforge.lowering.gemm.spare_rows import SIZE_FAULT
from opforge.runtime.device import Device


def refuse_bad_sizes(name: str, sizes: Iterable[int], rows: int, shared: bool = True) -> None:
    """The groups have `rows` between them, or if those are not `shared`, each."""
    room = rows
    for group, size in enumerate(sizes):
        if not 0 <= size <= room:
            left = f", since the sizes before it take {rows - room} of {rows} rows" * (room < rows)
            raise ArgumentError(f"{name}[{group}] is {size}; expected 0 to {room}{left}")
        room -= size * shared


class SizeFaults:
    """Kernels write the first bad size to host memory, where looking needs no wait."""

    def __init__(self, device: Device) -> None:
        self._record = device.pinned(SIZE_FAULT.size)
        self._ready = self._record[-8:].view(np.int64).data
        self.pointer: int = self._record.ctypes.data

    def raise_any(self, device: Device) -> None:
        """Raises the fault that has arrived, if any. It stands for all up to now."""
        if not self._ready[0] or device.capturing():
            return
        fault = SIZE_FAULT.unpack(self._record.tobytes())
        self._ready[0] = 0
        group, size, room = fault["group"], fault["size"], fault["room"]
        raise BatchError(
            f"a grouped GEMM that has run was given sizes[{group}] = {size}, where 0 to {room} "
            f"rows fit; it took {min(max(size, 0), room)}",
            position=group,
            value=size,
        )


_FAULTS: dict[int | None, SizeFaults] = {}


def size_faults(device: Device) -> SizeFaults:
    """One for each GPU, and never freed: a kernel may still run when its op is dropped."""
    return _FAULTS.get(device.gpu) or _FAULTS.setdefault(device.gpu, SizeFaults(device))

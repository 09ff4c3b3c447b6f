"""Bad groups and subscripts: refused in host memory, and else reported by the kernel."""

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


def refuse_bad_offsets(name: str, offsets: Iterable[int], rows: int) -> None:
    least = 0
    for at, offset in enumerate(offsets):
        if not least <= offset <= (rows if at else 0):
            expected = (
                f"{least} to {rows}: offsets do not fall, or pass the last row" if at else "0"
            )
            raise ArgumentError(f"{name}[{at}] is {offset}; expected {expected}")
        least = offset


def _size(group: int, size: int, room: int) -> str:
    return (
        f"a grouped GEMM that has run was given sizes[{group}] = {size}, where 0 to {room} "
        f"rows fit; it took {min(max(size, 0), room)}"
    )


def _offset(at: int, offset: int, taken: int) -> str:
    return (
        f"a grouped GEMM that has run was given offsets[{at}] = {offset}, but offsets start at 0, "
        f"and do not fall or pass the last row; it took {taken}"
    )


def _subscript(at: int, value: int, size: int) -> str:
    return (
        f"an op that has run met the subscript {value} at position {at}, for an index of size "
        f"{size}; it read zeros there, or left that row out of a sum"
    )


_MESSAGES = {"sizes": _size, "offsets": _offset, "subscripts": _subscript}


class Faults:
    """Kernels write the first bad value to host memory, where looking needs no wait."""

    def __init__(self, device: Device, kind: str) -> None:
        self._record, self._message = device.pinned(SIZE_FAULT.size), _MESSAGES[kind]
        self._ready = self._record[-8:].view(np.int64).data
        self.pointer: int = self._record.ctypes.data

    def raise_any(self, device: Device) -> None:
        """Raises the fault that has arrived, if any. It stands for all up to now."""
        if not self._ready[0] or device.capturing():
            return
        fault = SIZE_FAULT.unpack(self._record.tobytes())
        self._ready[0] = 0
        at, value = fault["group"], fault["size"]
        raise BatchError(self._message(at, value, fault["room"]), position=at, value=value)


_FAULTS: dict[tuple[int | None, str], Faults] = {}


def faults_of(device: Device, kind: str) -> Faults:
    """One for each GPU and kind, never freed: a kernel may still run when its op is dropped."""
    key = device.gpu, kind
    return _FAULTS.get(key) or _FAULTS.setdefault(key, Faults(device, kind))

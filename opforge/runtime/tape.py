"""The launches of a call, packed once, to be queued again with other arrays."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from opforge.lowering.source import Kernel
from opforge.runtime.device import Device, Grid, Launcher, Queued


class Launch(NamedTuple):
    launcher: Launcher
    kernel: Kernel
    grid: Grid
    arguments: bytes


class Tape:
    """`varying` names the fields that `play` sets. `used` is kept alive, since kernels read it."""

    def __init__(
        self,
        device: Device,
        stream: int,
        launches: Sequence[Launch],
        varying: Sequence[str],
        used: object,
    ) -> None:
        starts, data = {}, bytearray()
        patches: dict[int, list[tuple[int, int]]] = {4: [], 8: []}
        for _, kernel, _, arguments in launches:
            if (record := kernel.arguments, arguments) in starts:
                continue
            start = starts[record, arguments] = len(data)
            data += arguments + bytes(-len(arguments) % 8)
            for field, (offset, size) in zip(record.fields, record.places, strict=True):
                if field.name in varying:
                    patches[size].append(((start + offset) // size, varying.index(field.name)))
        self._wide, self._narrow = memoryview(data).cast("Q"), memoryview(data).cast("I")
        self._wide_patches, self._narrow_patches, self._used = patches[8], patches[4], used
        queued = [
            Queued(
                launcher,
                kernel,
                grid,
                (ctypes.c_char * len(arguments)).from_buffer(
                    data, starts[kernel.arguments, arguments]
                ),
            )
            for launcher, kernel, grid, arguments in launches
        ]
        self._queue = device.prepared(queued, stream)

    def play(self, *values: int) -> None:
        wide, narrow = self._wide, self._narrow
        for at, which in self._wide_patches:
            wide[at] = values[which]
        for at, which in self._narrow_patches:
            narrow[at] = values[which]
        self._queue()

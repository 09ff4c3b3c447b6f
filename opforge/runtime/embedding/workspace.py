"""What a table group keeps for its batches: their layouts, and the copies that outlast a call."""

import threading
from typing import Any, NamedTuple

import numpy as np

from opforge.lowering.embedding.layout import BatchSizes, Layout, capacity, lay_out
from opforge.lowering.embedding.plan import GroupPlan
from opforge.runtime.device import Device
from opforge.runtime.order import Uploaded
from opforge.runtime.scratch import Scratch
from opforge.runtime.views import View

_KEPT = 32  # Batch shapes whose layouts stay on the device.


class Shaped(NamedTuple):
    """A layout on the device. `inputs` are those of a program."""

    layout: Layout
    uploaded: Uploaded
    inputs: tuple[Any, ...]


class Workspace:
    def __init__(self, device: Device, plan: GroupPlan) -> None:
        self._device, self._plan = device, plan
        self._shapes: dict[tuple[BatchSizes, ...], Shaped] = {}  # The last used comes last.
        self._held: dict[str, View] = {}
        self._threads = threading.local()
        self.recorded: dict[int, object] = {}  # What graphs use.

    def shaped(self, batches: tuple[BatchSizes, ...], stream: int) -> Shaped:
        if (shape := self._shapes.pop(batches, None)) is None:
            layout = lay_out(self._plan, batches)
            data = layout.spans.view(np.uint8).tobytes()
            uploaded = Uploaded(self._device, data + layout.first_spans.tobytes(), stream)
            pointers = uploaded.pointer, uploaded.pointer + layout.spans.nbytes
            counts = len(layout.spans), layout.bag_count, layout.class_spans, layout.class_blocks
            shape = Shaped(layout, uploaded, pointers + counts)
            if len(self._shapes) == _KEPT:
                del self._shapes[next(iter(self._shapes))]
        elif stream or shape.uploaded.stream != 0:
            shape.uploaded.wait(stream)
        self._shapes[batches] = shape
        return shape

    def kept_bytes(self, id_count: int, bag_count: int) -> tuple[int, int, int]:
        """For a copy of a batch's ids, offsets and weights."""
        ids = capacity(id_count) + 3 & -4
        return 8 * max(ids, 4), 8 * (bag_count + 4 & -4), 4 * ids * self._plan.weighted

    def kept(self, id_count: int, bag_count: int, stream: int) -> tuple[View, tuple[int, int, int]]:
        """Memory for this thread's copy, and where each part is."""
        if not hasattr(self._threads, "scratch"):
            self._threads.scratch = Scratch(self._device)
        ids, offsets, weights = self.kept_bytes(id_count, bag_count)
        memory = self._threads.scratch.take(ids + offsets + weights, stream)
        return memory, (memory.pointer, memory.pointer + ids, memory.pointer + ids + offsets)

    def extend(self, name: str, kept: int, nbytes: int, stream: int) -> View:
        """A buffer of at least `nbytes` whose first `kept` bytes are as they were."""
        old = self._held.get(name)
        if old is None or old.nbytes < nbytes:
            with self._device.allocation_allowed():
                new = self._device.scratch(capacity(nbytes))
            if old is not None:
                self._device.submit(
                    [self._device.copy_command(new.pointer, old.pointer, kept, stream)]
                )
            self._held[name] = new
        return self._held[name]

    def note_use(self, stream: int, *used: object) -> None:
        """A graph will use them for as long as it is replayed."""
        if stream and self._device.recording(stream):
            self.recorded |= {id(item): item for item in (*used, *self._held.values())}

"""What a table group keeps for its batches: their layouts, and the copies that outlast a call."""

import threading
from typing import Any, NamedTuple

from opforge.errors import DeviceError
from opforge.lowering.embedding.layout import BatchSizes, Layout, capacity, lay_out
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.records import SPAN
from opforge.runtime.device import Device
from opforge.runtime.embedding.jobs import Jobs
from opforge.runtime.order import Ready
from opforge.runtime.scratch import Scratch
from opforge.runtime.views import View

_KEPT = 32  # Batch shapes whose layouts stay on the device.


class Shaped(NamedTuple):
    """A layout, and its spans in `memory`. `inputs` are those of a program."""

    layout: Layout
    memory: View
    ready: Ready
    inputs: tuple[Any, ...]


class Workspace:
    def __init__(self, device: Device, plan: GroupPlan, jobs: Jobs) -> None:
        self._device, self._plan, self._jobs = device, plan, jobs
        self._shapes: dict[tuple[BatchSizes, ...], Shaped] = {}  # The last used comes last.
        self._held: dict[str, View] = {}
        self._threads = threading.local()
        self.recorded: dict[int, object] = {}  # What graphs use.

    def shaped(self, batches: tuple[BatchSizes, ...], stream: int) -> Shaped:
        """`stream` is current."""
        if (shape := self._shapes.pop(batches, None)) is None:
            shape = self._laid_out(batches, stream)
            if len(self._shapes) == _KEPT:
                del self._shapes[next(iter(self._shapes))]
        elif stream or shape.ready.stream != 0:
            shape.ready.wait(stream)
        self._shapes[batches] = shape
        return shape

    def _laid_out(self, batches: tuple[BatchSizes, ...], stream: int) -> Shaped:
        device, layout = self._device, lay_out(self._plan, batches)
        if stream and device.recording(stream):
            raise DeviceError(
                "a CUDA graph cannot record a batch size that is new: make the same call once "
                "before capturing"
            )
        count, ranks = layout.span_count, layout.span_count // len(self._plan.features)
        memory = device.scratch((SPAN.size + 4) * count + 4 * len(self._plan.tables) + 4)
        spans, all_sizes = memory.pointer, memory.pointer + SPAN.size * count
        first_spans, launch = all_sizes + 4 * count, self._jobs["lay_out", 1, 8, 8]
        commands = []
        for sizes, part in zip(batches, layout.parts, strict=True):
            if isinstance(sizes, int):
                given = 0, sizes
            else:
                given = all_sizes + 4 * len(sizes) * part.ranks_before, 0
                commands += device.upload_commands(given[0], sizes.packed, stream)
            commands += launch(stream, None, spans, first_spans, *given, *part, ranks)
        inputs = spans, first_spans, *layout[:4]
        return Shaped(layout, memory, Ready(device, commands, stream), inputs)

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

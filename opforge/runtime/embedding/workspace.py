"""Scratch memory and batch layouts, kept so that a warm call allocates nothing."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from opforge.lowering.embedding.layout import (
    BatchSizes,
    Layout,
    Sizes,
    lay_out,
    packed_spans,
    size_up,
)
from opforge.lowering.embedding.plan import GroupPlan
from opforge.runtime.device import Device
from opforge.runtime.embedding.memory import upload_bytes
from opforge.runtime.views import View

_KEPT = 32  # Batch shapes whose layouts stay on the device.


@dataclass(frozen=True, eq=False)
class Shaped:
    """A layout on the device."""

    layout: Layout
    spans: View
    first_spans: View


def capacity(id_count: int) -> int:
    """Rounded up by at most a sixteenth, so that batches of about one size share their memory."""
    step = 1 << max(id_count.bit_length() - 5, 0)
    return -(-id_count // step) * step


class Workspace:
    def __init__(self, device: Device, plan: GroupPlan) -> None:
        self._device = device
        self._buffers: dict[str, View] = {}
        self.recorded: dict[int, object] = {}  # What graphs use.
        self.pointers: dict[str, int] = {}

        @lru_cache(_KEPT)
        def shaped(batches: tuple[BatchSizes, ...]) -> Shaped:
            layout = lay_out(plan, batches)
            first_spans = device.upload(np.array(layout.first_spans, np.int32))
            return Shaped(layout, upload_bytes(device, packed_spans(plan, layout)), first_spans)

        @lru_cache(8 * _KEPT)
        def sizes(shape: Shaped, id_capacity: int) -> Sizes:
            return size_up(plan, shape.layout, id_capacity)

        self.shaped, self._sizes = shaped, sizes

    def sizes(self, shape: Shaped, id_count: int) -> Sizes:
        return self._sizes(shape, capacity(id_count))

    def reserve(self, wanted: tuple[tuple[str, int], ...], *used: object) -> None:
        """Makes `pointers` hold buffers of the `wanted` sizes. Buffers only ever grow."""
        for name, nbytes in wanted:
            if name not in self._buffers or self._buffers[name].shape[0] < nbytes:
                self._buffers[name] = self._device.scratch(nbytes)
                self.pointers[name] = self._buffers[name].pointer
        if self._device.capturing():
            # The graph will use this memory for as long as it is replayed.
            self.recorded |= {id(item): item for item in (*self._buffers.values(), *used)}

    def extend(self, name: str, kept: int, nbytes: int) -> int:
        """A buffer of at least `nbytes` whose first `kept` bytes are as they were."""
        old = self._buffers.get(name)
        self.reserve(((name, capacity(nbytes)),))
        if old is not None and old is not self._buffers[name]:
            self._device.copy(self.pointers[name], old._replace(shape=(kept,)))
        return self.pointers[name]

    def view(self, name: str) -> View:
        return self._buffers[name]

"""The memory that an op's kernels hand to each other."""

import threading

from opforge.runtime.device import Device
from opforge.runtime.views import View


class Scratch:
    """Hold `in_use` while launching, so that two threads on one stream do not interleave."""

    def __init__(self, device: Device) -> None:
        self.in_use = threading.Lock()
        self._device = device
        self._buffers: dict[tuple[int, int | None], View] = {}  # By stream and graph.
        self._outgrown: list[View] = []

    def take(self, nbytes: int, stream: int) -> View:
        """A graph can be replayed on any stream at any time, so it shares scratch with nothing."""
        if not self._device.capturing():
            if (held := self._buffers.get((stream, None))) is None or held.nbytes < nbytes:
                held = self._buffers[stream, None] = self._device.scratch(nbytes)
            return held
        from opforge.runtime import driver

        key = (stream, driver.capture_id(stream))
        if (held := self._buffers.get(key)) is None or held.nbytes < nbytes:
            self._outgrown += [held] if held else []
            with driver.allocation_allowed():
                held = self._buffers[key] = self._device.scratch(nbytes)
        return held


class Borrowed(Scratch):
    """New memory for each call, for a device whose allocator knows streams and graphs."""

    def take(self, nbytes: int, stream: int) -> View:
        return self._device.scratch(nbytes)

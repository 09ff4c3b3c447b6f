"""A checked batch on the device."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from opforge.lowering.embedding.layout import BatchSizes
from opforge.runtime.embedding.workspace import Shaped


class Batch(NamedTuple):
    """Arrays are pointers here; `sizes` has an entry for each micro-batch."""

    ids: int
    offsets: int
    sample_weights: int
    id_count: int
    id_size: int
    offset_size: int
    sizes: tuple[BatchSizes, ...]
    shape: Shaped
    owners: Any  # Keep the arrays alive.
    reports: bool = True  # False once kernels have had the chance to report its faults.
    copy: Any = None  # The memory of its arrays, if they are a copy of `owners`.


# Like `Batch._make`, which runs Python of its own at each call.
new_batch: Callable[[tuple[Any, ...]], Batch] = partial(tuple.__new__, Batch)


class Held(NamedTuple):
    """Micro-batches that lie end to end in the workspace, with their gradients."""

    sizes: tuple[Any, ...] = ()  # A chain: that of the earlier ones, and the last one's sizes.
    id_count: int = 0
    offset_count: int = 0
    gradient_bytes: int = 0
    buffers: tuple[int, ...] = ()  # Where the ids, offsets, weights and gradients are.

    def each_size(self) -> tuple[BatchSizes, ...]:
        chain, found = self.sizes, []
        while chain:
            chain, last = chain
            found.append(last)
        return tuple(reversed(found))


class Forwards:
    """The batches that wait for their gradients. Each is in a list, which its use empties."""

    def __init__(self) -> None:
        self._threads, self._latest = threading.local(), list[Batch]()

    def begin(self) -> list[Batch]:
        """The list for a new forward. If that is refused, no gradient is for an earlier batch."""
        self._threads.own = self._latest = []
        return self._latest

    def waiting(self) -> list[Batch]:
        """This thread's, or else the latest of any."""
        return getattr(self._threads, "own", None) or self._latest

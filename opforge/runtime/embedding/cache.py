"""The device cache of a group's host tables: when rows move, and on which stream."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from opforge.errors import ArgumentError
from opforge.lowering.embedding import records, sources
from opforge.lowering.embedding.pools import COUNTS_BYTES, MISS_BYTES, MOVE_BYTES, WAYS
from opforge.runtime.device import Launcher
from opforge.runtime.embedding.batch import Batch
from opforge.runtime.embedding.memory import GroupMemory
from opforge.runtime.embedding.modules import Modules
from opforge.runtime.embedding.workspace import Workspace, capacity

_MOST_WAITING = 16
_BLOCKS = 8  # For each processor.
_COUNTED = ("lookups", "misses", "bypassed", "bytes_filled", "bytes_written_back")


class CacheStats(NamedTuple):
    """Of lookups in cached tables. A hit found its row there, perhaps through a prefetch."""

    lookups: int = 0
    hits: int = 0
    bypassed: int = 0  # Misses whose set was full, so that the row stayed in host memory.
    bytes_filled: int = 0
    bytes_written_back: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.lookups, 1)


class Cache:
    """Kernels find each row through the directory, so any order of calls is right.

    Only the batch of the last forward may be used while a prefetch runs; see cache.j2.
    """

    _join: Callable[[], None] | None = None  # Of the prefetch that is under way.

    def __init__(self, memory: GroupMemory, workspace: Workspace, modules: Modules) -> None:
        self._memory, self._workspace, self._modules = memory, workspace, modules
        self._device, self._plan = memory.device, memory.plan
        self._tally = memory.zeros(records.TALLY.size)
        self._counts = memory.zeros(COUNTS_BYTES)
        self._classes = [(i, c) for i, c in enumerate(self._plan.classes) if c.cached]
        self._kernels: list[dict[str, Launcher]] = []  # Empty while nothing has been admitted.
        self._current: Batch | None = None
        self._ahead: Batch | None = None  # Prefetched since then.
        self._waiting: deque[Batch] = deque(maxlen=_MOST_WAITING)

    def __del__(self) -> None:
        """The allocator knows nothing of the side stream, and would hand out what that writes."""
        if self._join and not sys.is_finalizing():
            with self._device.on():
                self._device.wait_all()

    def admit(self, batch: Batch, seed: int) -> None:
        """Starts an epoch, in which the batch's rows stay where this leaves them."""
        self.join()
        self._current, self._ahead = batch, None
        self._admission(batch, seed, ahead=False)()
        while any(waiting.ids == batch.ids for waiting in self._waiting):
            self._waiting.popleft()  # Its turn has passed.

    def prefetch(self, batch: Batch, seed: int) -> None:
        """An epoch has one prefetch. Others wait for the forwards that follow, in turn."""
        if self._device.capturing() or self._workspace.recorded:
            raise ArgumentError(
                "a prefetch would race with this group's CUDA graphs; their forward fills the cache"
            )
        self._waiting.append(batch)
        self.start_waiting(seed)

    def start_waiting(self, seed: int) -> None:
        if self._waiting and self._ahead is None and not self._workspace.recorded:
            self._ahead = self._waiting.popleft()
            self._join = self._device.fork(self._admission(self._ahead, seed, ahead=True))

    def join(self, unless: Batch | None = None) -> None:
        """Orders the stream after the prefetch, unless the given batch is safe from it."""
        if self._join is None or (
            unless and self._current and unless.owners is self._current.owners
        ):
            return
        if self._device.capturing():
            raise ArgumentError("a graph cannot wait for an earlier prefetch; call flush() first")
        self._join()
        self._join = None

    def flush(self, seed: int, drop: bool) -> None:
        """Brings the host's rows up to date. With `drop`, they may then be changed."""
        self.join()
        if drop:
            self._current = self._ahead = None
            self._waiting.clear()
        for (index, row_class), kernels in zip(self._classes, self._kernels, strict=False):
            for pool in self._memory.pools:
                if pool.slots[0] in row_class.slots:
                    values = self._arguments(seed, index) | {
                        "pool_table": pool.slots[0],
                        "drop": drop,
                    }
                    blocks = self._blocks(pool.sets * WAYS, _BLOCKS)
                    kernels["flush"]((blocks,), records.CACHE.pack(values))

    def stats(self, reset: bool) -> CacheStats:
        self.join()
        tally = records.TALLY.unpack(self._device.download(self._tally).tobytes())
        if reset:
            self._device.zero(self._tally.pointer, 8 * len(_COUNTED))
        lookups, misses, *others = (tally[name] for name in _COUNTED)
        return CacheStats(lookups, lookups - misses, *others)

    def _admission(self, batch: Batch, seed: int, ahead: bool) -> Callable[[], None]:
        """Compiles and allocates now, and gives the launches."""
        self._kernels = modules = self._modules.get("cache", batch, self._plan.io_align)
        room, first_spans = capacity(batch.id_count), batch.shape.layout.first_spans
        self._workspace.reserve((("misses", MISS_BYTES * room),), batch.shape)
        given = {
            "ids": batch.ids,
            "offsets": batch.offsets,
            "id_count": batch.id_count,
            "spans": batch.shape.spans.pointer,
            "moves": self._workspace.pointers["misses"],
            "ordered": self._workspace.pointers["misses"] + MOVE_BYTES * room,
            "ahead": ahead,
        }
        many, few = (self._blocks(batch.id_count, each) for each in (_BLOCKS, 1))
        # Few blocks fill the bus, so a prefetch leaves most of the chip to the step.
        movers = max(1, min(batch.id_count, self._device.processors // (1 + ahead)))

        def launch() -> None:
            for (index, row_class), kernels in zip(self._classes, modules, strict=True):
                first, end = first_spans[row_class.slots.start], first_spans[row_class.slots.stop]
                starts = not ahead and index == self._classes[0][0]
                own = {"first_span": first, "starts_epoch": starts}
                packed = records.CACHE.pack(self._arguments(seed, index) | given | own)
                kernels["begin"]((1,), packed)
                # One feature may have most of the ids, so each gets more than an even share.
                kernels["probe"]((end - first, -(-many // min(end - first, 8))), packed)
                kernels["claim"]((many,), packed)
                kernels["order"]((few, 2), packed)
                kernels["evict"]((many,), packed)
                kernels["exchange"]((movers,), packed)

        return launch

    def _blocks(self, items: int, each: int) -> int:
        return max(1, min(-(-items // sources.THREADS), each * self._device.processors))

    def _arguments(self, seed: int, index: int) -> dict[str, Any]:
        memory, slots = self._memory, self._plan.classes[index].slots
        return _UNUSED | {
            "tables": memory.tables.pointer,
            "storage": memory.storage.pointer,
            "step": memory.step.pointer,
            "tally": self._tally.pointer,
            "counts": self._counts.pointer,
            "seed": seed,
            "first_table": slots.start,
            "table_count": len(slots),
        }


_UNUSED = dict.fromkeys((field.name for field in records.CACHE.fields), 0)

"""The device cache of a group's host tables: when rows move, and on which stream."""

import sys
from functools import partial
from typing import Any, NamedTuple

from opforge.errors import ArgumentError
from opforge.lowering.embedding.cache import TALLY
from opforge.lowering.embedding.pools import COUNTS_BYTES, WAYS
from opforge.runtime.device import Command
from opforge.runtime.embedding.batch import Batch
from opforge.runtime.embedding.jobs import Jobs, Types
from opforge.runtime.embedding.memory import GroupMemory
from opforge.runtime.embedding.workspace import Workspace
from opforge.runtime.scratch import Scratch, Shared

_MOST_WAITING = 16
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

    Only the batch of the last forward may be used while a prefetch runs; see cache.j2. As in the
    engine, a method gives commands, and changes nothing until they are submitted.
    """

    _event: Any = None  # Of the prefetch that is under way.

    def __init__(self, memory: GroupMemory, workspace: Workspace, jobs: Jobs) -> None:
        self._memory, self._workspace, self._jobs = memory, workspace, jobs
        self._device, self.misses = memory.device, Scratch(memory.device)
        self._tally, self._counts = memory.zeros(TALLY.size), memory.zeros(COUNTS_BYTES)
        jobs.constants |= {"tally": self._tally.pointer, "cache_counts": self._counts.pointer}
        self._types: Types | None = None  # Of the last batch that was admitted.
        self._current: Batch | None = None
        self._ahead: Batch | None = None  # Prefetched since then.
        self._waiting: tuple[Batch, ...] = ()

    def __del__(self) -> None:
        """The allocator knows nothing of the side stream, and would hand out what that writes."""
        if self._event and not sys.is_finalizing():
            with self._device.on():
                self._device.wait_all()

    def admit(
        self, stream: int, batch: Batch, later: Batch, seed: int
    ) -> tuple[list[Command], list[Command]]:
        """Starts an epoch, in which the batch's rows stay where this leaves them.

        Backward will know it as `later`. The second list starts the prefetch whose turn has come.
        """
        passed = [at + 1 for at, other in enumerate(self._waiting) if other.ids == batch.ids]
        waiting = self._waiting[max(passed, default=0) :]
        commands = self.join(stream) + self._admission(self.misses, batch, seed, False, stream)
        commands.append(self._change(_current=later, _ahead=None, _waiting=waiting))
        return commands, self._started(stream, waiting, seed)

    def prefetch(self, stream: int, batch: Batch, seed: int) -> list[Command]:
        """An epoch has one prefetch. Others wait for the forwards that follow, in turn."""
        if self._device.capturing() or self._workspace.recorded:
            raise ArgumentError(
                "a prefetch would race with this group's CUDA graphs; their forward fills the cache"
            )
        waiting = (*self._waiting, batch)[-_MOST_WAITING:]
        if self._ahead:
            return [self._change(_waiting=waiting)]
        return self._started(stream, waiting, seed)

    def join(self, stream: int, unless: Batch | None = None) -> list[Command]:
        """Orders the stream after the prefetch, unless the given batch is safe from it."""
        current = self._current
        if self._event is None or (unless and current and unless.owners is current.owners):
            return []
        if self._device.capturing():
            raise ArgumentError("a graph cannot wait for an earlier prefetch; call flush() first")
        return [self._device.wait_command(self._event, stream), self._change(_event=None)]

    def flush(self, stream: int, seed: int, drop: bool) -> list[Command]:
        """Brings the host's rows up to date. With `drop`, they may then be changed."""
        commands, state = self.join(stream), (*self._memory.pointers, seed)
        if self._types:
            flush = self._jobs["flush", *self._types]
            for pool in self._memory.pools:
                commands += flush(stream, None, *state, pool.slots[0], pool.sets * WAYS, drop)
        return commands + [self._change(_current=None, _ahead=None, _waiting=())] * drop

    def stats(self, stream: int, reset: bool) -> CacheStats:
        """Waits."""
        self._device.submit(self.join(stream))
        tally = TALLY.unpack(self._device.download(self._tally).tobytes())
        if reset:
            self._device.zero(self._tally.pointer, 8 * len(_COUNTED))
        lookups, misses, *others = (tally[name] for name in _COUNTED)
        return CacheStats(lookups, lookups - misses, *others)

    def _started(self, stream: int, waiting: tuple[Batch, ...], seed: int) -> list[Command]:
        if not waiting or self._workspace.recorded:
            return []
        work = partial(self._admission, Shared(self.misses, stream), waiting[0], seed, True)
        commands, event = self._device.forked(stream, work)
        return [*commands, self._change(_ahead=waiting[0], _waiting=waiting[1:], _event=event)]

    def _admission(
        self, scratch: Scratch | Shared, batch: Batch, seed: int, ahead: bool, stream: int
    ) -> list[Command]:
        types = (self._memory.plan.io_align, batch.id_size, batch.offset_size)
        given = (*batch.shape.inputs, 0, 0, *self._memory.pointers, seed, *batch[:4], ahead)
        commands = self._jobs["admit", *types](stream, scratch.take, *given)
        return [*commands, self._change(_types=types)]

    def _change(self, **attributes: Any) -> Command:
        return vars(self).update, attributes

"""Mends a copy of a batch by FBGEMM's rules, and counts its forward."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np

from opforge.dsl.dtypes import I32, I64
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.repair import REPAIR, TILE, repair_source
from opforge.runtime.device import Device, Launcher
from opforge.runtime.embedding.faults import Faults
from opforge.runtime.views import View

_TYPES = {4: I32, 8: I64}
_BLOCKS = 8  # On a processor.
_KEPT = 32  # Batch shapes whose descriptions stay on the device.


class Repairer:
    """`rows` are those of each feature's table. A bad id becomes `substitute`."""

    def __init__(self, device: Device, plan: GroupPlan, rows: Sequence[int], substitute: int):
        self.device, self.faults = device, Faults(device, plan)
        self._counters = device.upload(np.zeros(4, np.int32))
        self._recorded: dict[int, View] = {}  # What graphs use.
        self._constant = self.faults.arguments | {
            "counters": self._counters.pointer,
            "feature_count": len(rows),
            "substitute": substitute,
        }

        @lru_cache(_KEPT)
        def features(bags: int | tuple[int, ...]) -> View:
            firsts = accumulate([bags] * len(rows) if isinstance(bags, int) else bags, initial=0)
            return device.upload(np.array([*zip(firsts, (*rows, 0), strict=True)], np.uint32))

        @cache
        def launcher(id_size: int, offset_size: int) -> Launcher:
            source = repair_source(device.target, _TYPES[id_size], _TYPES[offset_size])
            return device.load(source)[0]["repair"]

        self._features, self._launcher = features, launcher

    def repair(self, ids: View, offsets: View, bags: int | tuple[int, ...], **to: int) -> None:
        """`bags` are each feature's. `to` has the pointers that the kernel's record writes to."""
        features, (id_count,), (entries,) = self._features(bags), ids.shape, offsets.shape
        if self.device.capturing():
            self._recorded[features.pointer] = features
        values = {
            **self._constant,
            **to,
            "ids": ids.pointer,
            "offsets": offsets.pointer,
            "features": features.pointer,
            "id_count": id_count,
            "bag_count": entries - 1,
        }
        blocks = min(-(-max(id_count, entries) // TILE), _BLOCKS * self.device.processors)
        self._launcher(ids.dtype.itemsize, offsets.dtype.itemsize)((blocks,), REPAIR.pack(values))

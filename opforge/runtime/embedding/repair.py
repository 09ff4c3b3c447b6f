"""Mends a copy of a batch by FBGEMM's rules."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np

from opforge.dsl.dtypes import I32, I64
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.repair import REPAIR, TILE, repair_source
from opforge.lowering.source import Kernel
from opforge.runtime.device import Device, Launcher
from opforge.runtime.embedding.faults import Faults
from opforge.runtime.tape import Launch, Tape
from opforge.runtime.views import View

VARYING = ("ids", "offsets", "new_ids", "new_offsets", "repairs", "id_count")
_TYPES = {4: I32, 8: I64}
_BLOCKS = 8  # On a processor.
_KEPT = 32  # Batch shapes whose descriptions stay on the device.


class Repairer:
    """`rows` are those of each feature's table."""

    def __init__(
        self, device: Device, plan: GroupPlan, rows: Sequence[int], names: Sequence[str] | None
    ) -> None:
        self.device, self.faults = device, Faults(device, plan, names)
        self._counters = device.upload(np.zeros(4, np.int32))
        self._recorded: dict[int, View] = {}  # What graphs use.
        self._constant = self.faults.arguments | {
            "counters": self._counters.pointer,
            "feature_count": len(rows),
        }

        @lru_cache(_KEPT)
        def features(bags: int | tuple[int, ...]) -> View:
            firsts = accumulate([bags] * len(rows) if isinstance(bags, int) else bags, initial=0)
            return device.upload(np.array([*zip(firsts, (*rows, 0), strict=True)], np.uint32))

        @cache
        def launcher(id_size: int, offset_size: int) -> tuple[Launcher, Kernel]:
            source = repair_source(device.target, _TYPES[id_size], _TYPES[offset_size])
            return device.load(source)[0]["repair"], dict(source.kernels)["repair"]

        self._features, self._launcher = features, launcher

    def repair(
        self, id_size: int, offset_size: int, bags: int | tuple[int, ...], given: Sequence[int]
    ) -> Callable[[int], Tape]:
        """`bags` are by feature; `given` has `VARYING`. Gives what tapes it for a stream."""
        features, values = self._features(bags), dict(zip(VARYING, given, strict=True))
        if self.device.capturing():
            self._recorded[features.pointer] = features
        bag_count = bags * self._constant["feature_count"] if isinstance(bags, int) else sum(bags)
        values |= self._constant | {"features": features.pointer, "bag_count": bag_count}
        tiles = max(values["id_count"], bag_count) // TILE + 1
        grid = (min(tiles, _BLOCKS * self.device.processors),)
        launch = Launch(*self._launcher(id_size, offset_size), grid, REPAIR.pack(values))
        launch.launcher(grid, launch.arguments)
        return lambda stream: Tape(self.device, stream, [launch], VARYING, features)

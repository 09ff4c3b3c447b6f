"""Mends a copy of a batch by FBGEMM's rules."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

import numpy as np

from opforge.dsl.dtypes import I32, I64
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.repair import repair_program
from opforge.runtime.bound import Bound, bind
from opforge.runtime.calls import Call
from opforge.runtime.device import Device
from opforge.runtime.embedding.faults import Faults
from opforge.runtime.order import Uploaded
from opforge.runtime.programs import program_for

_INPUTS = (
    "features",
    "bag_count",
    "ids",
    "offsets",
    "new_ids",
    "new_offsets",
    "repairs",
    "id_count",
)
_TYPES = {4: I32, 8: I64}
_KEPT = 32  # Batch shapes whose descriptions stay on the device.


class Repairer:
    """`rows` are those of each feature's table."""

    def __init__(
        self, device: Device, plan: GroupPlan, rows: Sequence[int], names: Sequence[str] | None
    ) -> None:
        self.device, self.plan, self.faults = device, plan, Faults(device, plan, names)
        self._recorded: set[Uploaded] = set()  # What graphs use.
        constants = dict(zip(("claimed", "fault"), self.faults.pointers, strict=True))
        constants["feature_count"] = len(rows)
        blank = np.array([(0, count) for count in (*rows, 0)], np.uint32)

        @lru_cache(_KEPT)
        def features(bags: int | tuple[int, ...]) -> Uploaded:
            table = blank.copy()
            table[1:, 0] = bags
            table[:, 0] = table[:, 0].cumsum()
            with device.on() as stream:
                return Uploaded(device, table, stream)

        @cache
        def bound(id_size: int, offset_size: int) -> Bound:
            ids, offsets = _TYPES[id_size], _TYPES[offset_size]
            call = Call(None, f"repair ids={ids} offsets={offsets}")
            program = program_for(
                device, call, partial(repair_program, device.target, ids, offsets)
            )
            return bind(device, program, _INPUTS, constants)

        self._features, self._bound = features, bound

    def repair(
        self, stream: int, sizes: tuple[int, int], bags: int | tuple[int, ...], *given: int
    ) -> None:
        """`sizes` are an id's and an offset's, `bags` by feature, and `given` the other inputs."""
        features = self._features(bags)
        if stream and self.device.recording(stream):
            self._recorded.add(features)
        commands = self._bound(*sizes)(stream, None, features.pointer, *given)
        self.device.submit(features.ready(stream) + commands)

"""A table group's programs, each bound when it is first needed."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from opforge.dsl.dtypes import I32, I64
from opforge.lowering.embedding import programs
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.sources import BatchTypes
from opforge.runtime.bound import Bound, bind
from opforge.runtime.device import Device
from opforge.runtime.programs import Call, expect, program_for

Types = tuple[int, int, int]  # The alignment of a gradient, and the bytes of an id and an offset.
_INDEX_TYPES = {4: I32, 8: I64}


class Jobs:
    """The group adds its addresses to `constants` before a program that reads them is bound."""

    def __init__(self, device: Device, plan: GroupPlan) -> None:
        self._device, self._plan = device, plan
        self.constants: dict[str, Any] = programs.constants(plan)
        self._lower = cache(partial(programs.program, plan))
        self._bound: dict[tuple[str, Types], Bound] = {}

    def get(self, job: str, types: Types, soon: Sequence[str] = ()) -> Bound:
        """If its modules must be compiled, those of `soon` are compiled beside them."""
        if (bound := self._bound.get((job, types))) is None:
            device, plan = self._device, self._plan
            named = BatchTypes(types[0], _INDEX_TYPES[types[1]], _INDEX_TYPES[types[2]])
            if soon:
                expect(device, [partial(self._lower, each, named) for each in (job, *soon)])
            call = Call(plan.op, f"{job} {named} {programs.form(plan)}")
            program = program_for(device, call, partial(self._lower, job, named))
            bound = bind(device, program, programs.JOBS[job].inputs, self.constants)
            self._bound[job, types] = bound
        return bound

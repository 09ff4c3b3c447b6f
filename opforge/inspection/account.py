"""What each family of ops tells about a call of given sizes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opforge.api.tuned import spell
from opforge.dsl import ir
from opforge.dsl.printing import format_expr
from opforge.dsl.shapes import LARGEST_SIZE
from opforge.errors import ArgumentError
from opforge.lowering.program import Program, modules_of
from opforge.lowering.source import Source
from opforge.runtime.arguments import whole_number


@dataclass(frozen=True)
class Call:
    """What is asked about. If `real`, it is planned as it would run, with tuning entries."""

    sizes: Mapping[str, int]
    placement: str
    real: bool
    portable: bool  # Whether it is planned for the emulator.


@dataclass(frozen=True)
class Candidate:
    """A schedule for one kernel, with the cost model's time for it."""

    kernel: str
    schedule: Mapping[str, int]
    ms: float
    chosen: bool


@dataclass(frozen=True)
class Account:
    sizes: Mapping[str, int]
    jobs: Mapping[str, str]  # What each kernel does, by its name, in running order.
    plan: tuple[str, ...]
    origin: str  # Of the schedule.
    work: Mapping[str, int]  # Bytes and operations.
    assumption: str  # Under which `work` holds.
    programs: tuple[Program, ...]
    inputs: Mapping[str, Any]  # Of the programs, but for addresses.
    candidates: tuple[Candidate, ...] = ()

    @property
    def sources(self) -> tuple[Source, ...]:
        return modules_of(self.programs)


def sizes_from(
    given: Mapping[str, int], usual: Mapping[str, int], most: Mapping[str, int]
) -> dict[str, int]:
    """`usual` names the sizes, and gives those that are left out."""
    if not isinstance(given, Mapping):
        raise ArgumentError(f"sizes is {given!r:.60}; expected a mapping like {dict(usual)}")
    for name in given:
        if name not in usual:
            raise ArgumentError(f"this op has no size {name!r}; its sizes are {', '.join(usual)}")
    return {
        name: whole_number(name, given.get(name, size), 1, most.get(name, LARGEST_SIZE))
        for name, size in usual.items()
    }


def schedule_limits(schedule: ir.Schedule, pins: Mapping[str, int]) -> Iterable[str]:
    """What the caller and the spec's own `schedule` ask for."""
    if pins:
        yield f"pinned: {spell(pins)}"
    for knob, values in (pair for pair in schedule.knobs if pair[0] not in pins):
        yield f"the spec allows {knob} in {{{', '.join(map(str, values))}}}"
    for rule in schedule.constraints:
        because = f": {rule.reason}" if rule.reason else ""
        yield f"the spec requires {format_expr(rule.condition)}{because}"

"""Knobs of a schedule that the caller has fixed, in place of the cost model or the tuner."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opforge.api.tuned import Tuned, spell
from opforge.dsl import ir
from opforge.dsl.diagnostics import closest
from opforge.dsl.knobs import KNOBS, OPTIONS
from opforge.errors import VariantError
from opforge.lowering.embedding.tuning import tuning_for
from opforge.lowering.gemm.plan import legal_layouts
from opforge.lowering.targets import Target
from opforge.lowering.tunable import OP, Tunable, allowed_knobs


@dataclass(frozen=True, eq=False)
class Pinned:
    """An op's IR by the name of a target. `resolve` and `tuned` are those without pins."""

    resolve: Callable[[str], Any]
    tuned: Tuned
    knobs: Mapping[str, int]

    def __call__(self, arch: str) -> Any:
        return _pinned(self.resolve(arch), self.knobs)

    def more(self, knobs: Mapping[str, object], target: Target) -> "Pinned":
        """Raises `VariantError` unless all the pins can be built together for `target`."""
        op = self.resolve(target.name)
        given = {knob: _value(op, knob, value) for knob, value in knobs.items()}
        if not _fits(op, pins := {**self.knobs, **given}, target):
            raise VariantError(_conflict(op, pins, target))
        return replace(self, knobs=pins)

    def agreeing(self) -> Tuned:
        """The tuning entries that have the pinned values. The others are not for this op."""
        unset, pins = {knob: off for knob, (off, *_) in OPTIONS.items()}, self.knobs.items()
        kept = (e for e in self.tuned.entries if pins <= (unset | dict(e.schedule)).items())
        return replace(self.tuned, entries=tuple(kept))


def knobs_of(op: ir.Op) -> Mapping[str, tuple[int, ...]]:
    return KNOBS.get(op.family, {})


def _value(op: ir.Op, knob: str, value: object) -> int:
    if not (known := knobs_of(op)):
        raise VariantError(f"{op.name} is a quantizer, which has no knobs")
    if knob not in known:
        hint = f" (did you mean {near}?)" if (near := closest(knob, known)) else ""
        raise VariantError(f"{op.name} has no knob {knob}{hint}. Its knobs: {', '.join(known)}")
    if not isinstance(value, numbers.Integral) or int(value) not in known[knob]:
        raise VariantError(f"{knob} cannot be {value!r:.60}; use {_listed(known[knob])}")
    return int(value)


def _pinned(op: OP, knobs: Mapping[str, int]) -> OP:
    allowed = allowed_knobs(op)
    for knob, value in knobs.items():
        if value not in allowed[knob]:
            raise VariantError(
                f"the schedule of {op.name} does not allow {knob}={value}; its `tune` lists "
                f"{_listed(allowed[knob])}"
            )
    lists = dict(op.schedule.knobs) | {knob: (knobs[knob],) for knob in sorted(knobs)}
    return replace(op, schedule=replace(op.schedule, knobs=tuple(lists.items())))


def _fits(op: Tunable, knobs: Mapping[str, int], target: Target) -> bool:
    pinned = _pinned(op, knobs)
    try:
        if isinstance(pinned, ir.TensorOp):
            legal_layouts(pinned, target, aligned=True)
        else:
            tuning_for(pinned, target)
    except VariantError:
        if not knobs:  # No pin is to blame.
            raise
        return False
    return True


def _conflict(op: Tunable, knobs: Mapping[str, int], target: Target) -> str:
    """Names the first pin that cannot join those before it, and only the ones that it meets."""
    _fits(op, {}, target)
    before: dict[str, int] = {}
    for last, value in knobs.items():
        if not _fits(op, before | {last: value}, target):
            break
        before[last] = value
    for knob in list(before):
        fewer = {other: x for other, x in before.items() if other != knob}
        before = before if _fits(op, fewer | {last: value}, target) else fewer
    pins, free = before | {last: value}, replace(op, schedule=replace(op.schedule, constraints=()))
    text = f"{op.name} cannot be built for {target.name} with {spell(pins)}"
    if _fits(free, pins, target):
        reasons = "; ".join(rule.reason for rule in op.schedule.constraints)
        text += f", which a `require` of its schedule refuses: {reasons}"
    if others := [x for x in allowed_knobs(op)[last] if _fits(op, before | {last: x}, target)]:
        text += f". {f'With {spell(before)}, ' * bool(before)}{last} can be {_listed(others)}"
    return text


def _listed(values: Any) -> str:
    return ", ".join(map(str, values))

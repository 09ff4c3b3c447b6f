"""The variants that a build asks for, counted before anything is compiled."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from opforge.api.pinned import knobs_of
from opforge.api.spec import Spec
from opforge.errors import ArgumentError, SpecError, VariantError

MOST_VARIANTS = 5000


@dataclass(frozen=True)
class Family:
    """An op of a spec that was loaded for one target, and the values to combine."""

    spec: Spec
    name: str | None
    axes: dict[str, Sequence[str]]

    @property
    def combinations(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def choices(self) -> Iterator[dict[str, str]]:
        return (dict(zip(self.axes, v, strict=True)) for v in product(*self.axes.values()))


@dataclass(frozen=True)
class Selection:
    ops: list[Any]  # One for each variant and target.
    refused: int  # Combinations that the specs' rules leave out.


def families(
    specs: Sequence[Spec],
    op: str | None,
    values: Mapping[str, Sequence[str] | None],
    everything: bool,
) -> list[Family]:
    """`values` has None for an axis that takes all of its own. `everything` does so for the rest.

    Without `op`, every op of each spec is taken. An axis applies to the ops that have it.
    """
    named = [(spec, name) for spec in specs for name in spec.ops if op in (None, name)]
    if not named:
        specs[0].op(op)  # Says what is wrong.
    known = [spec.ops[name] for spec, name in named]
    for axis, wanted in values.items():
        for value in wanted or [""]:
            if not any(axis in axes and (not wanted or value in axes[axis]) for axes in known):
                spec, name = next((x for x in named if axis in x[0].ops[x[1]]), named[0])
                spec.op(name, **{axis: value})  # Likewise.
    return [
        Family(
            spec,
            name,
            {a: values.get(a) or own for a, own in axes.items() if everything or a in values},
        )
        for (spec, name), axes in zip(named, known, strict=True)
    ]


def select(wanted: Sequence[Family], most: int = MOST_VARIANTS) -> Selection:
    """`most` is held against all combinations, since trying an absurd number takes too long."""
    if (total := sum(family.combinations for family in wanted)) > most:
        raise ArgumentError(
            f"that is up to {total:,} variants, and the limit is {most:,}; fix some axes with "
            "--set, or raise --max-variants"
        )
    ops: list[Any] = []
    for family in wanted:
        before, refusals = len(ops), []
        for choice in family.choices():
            try:
                ops.append(family.spec.op(family.name, **choice))
            except (SpecError, VariantError) as refusal:
                refusals.append(refusal)
        if len(ops) == before:
            raise refusals[0]
    return Selection(ops, total - len(ops))


def pinned(chosen: Selection, knobs: Mapping[str, int]) -> Selection:
    """A knob applies to the ops that have it."""
    known = [knobs_of(op._described) for op in chosen.ops]
    for knob in knobs:
        if not any(knob in own for own in known):
            chosen.ops[known.index(max(known, key=len))].with_schedule(**{knob: 0})  # Says why.
    ops = [
        op.with_schedule(**{knob: value for knob, value in knobs.items() if knob in own})
        for op, own in zip(chosen.ops, known, strict=True)
    ]
    return Selection(ops, chosen.refused)

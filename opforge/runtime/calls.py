"""What a program is asked for by, and whether a stored one may answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opforge._version import __version__
from opforge.dsl import ir
from opforge.dsl.canonical import canonical, canonical_key, canonical_schedule
from opforge.dsl.knobs import OPTIONS
from opforge.dsl.reference import evaluate
from opforge.lowering import revisions
from opforge.lowering.program import Program
from opforge.runtime.bundle_file import Stored, body_of, digest
from opforge.runtime.program_json import Json


@dataclass(frozen=True)
class Call:
    """`op` is as its spec has it, before any tuning. `form` is what else the code depends on.

    With no op, the form's first word is its family. A table group's programs must all have the
    `tuning` that the group was planned with.
    """

    op: ir.Op | None
    form: str = ""
    tuning: Mapping[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        variant = self.op.variant.of(self.op.name) if self.op else ""
        return f"{variant} ({self.form})" if variant and self.form else variant or self.form

    @cached_property
    def meaning(self) -> str:
        return digest(canonical(self.op)) if self.op else ""

    @property
    def schedule(self) -> ir.Schedule:
        return self.op.schedule if self.op else ir.Schedule()

    def stored(
        self,
        program: Program,
        platform: str,
        modules: Sequence[str],
        card: str,
        recorded: bool = False,
    ) -> tuple[Stored, Json]:
        """What a bundle keeps of this call's program, whose modules have these keys."""
        family = self.op.family if self.op else self.form.split()[0]
        name, body = body_of(program)
        stored = Stored(
            platform=platform,
            op=self.meaning,
            form=self.form,
            family=family,
            revision=revisions.REVISIONS[family],
            layout=revisions.LAYOUTS[family],
            schedule=canonical_schedule(self.schedule),
            size_key=canonical_key(self.schedule),
            knobs=[dict(knobs) for knobs in program.knobs],
            tuning=dict(self.tuning),
            card=card,
            recorded=recorded,
            opforge=__version__,
            name=program.name,
            note=program.note,
            body=name,
            modules=list(modules),
        )
        return stored, body

    def objection(self, stored: Stored) -> str:
        """Why a program of the same meaning and form cannot serve, if it cannot."""
        return outdated(stored) or (
            "" if self._allows(stored) else "it was built with a schedule that this op forbids"
        )

    def rank(self, stored: Stored, card: str) -> tuple[bool, ...]:
        """The least is the best."""
        return not self._planned_alike(stored), stored.card != card, bool(stored.card)

    def _planned_alike(self, stored: Stored) -> bool:
        return stored.schedule == canonical_schedule(self.schedule)

    def _allows(self, stored: Stored) -> bool:
        """An option that came after the program has its first value there."""
        schedule, unset = self.schedule, {knob: values[0] for knob, values in OPTIONS.items()}
        if stored.size_key != canonical_key(schedule):
            return False
        return self._planned_alike(stored) or all(
            all(knobs.get(knob) in values for knob, values in schedule.knobs)
            and all(
                knobs.keys() >= set(rule.names) and evaluate(rule.condition, knobs)
                for rule in schedule.constraints
            )
            for knobs in (unset | dict(own) for own in stored.knobs)
        )


def outdated(stored: Stored) -> str:
    """Why this release runs it for no call, if that is so."""
    built = f"opforge {stored.opforge} built it"
    if reason := revisions.WITHDRAWN.get((stored.family, stored.revision)):
        return f"{built}, and that revision was withdrawn: {reason}"
    if stored.revision > revisions.REVISIONS.get(stored.family, 0):
        return f"{built}, in a revision that is later than opforge {__version__} knows"
    if stored.layout != revisions.LAYOUTS.get(stored.family):
        return f"{built} for another layout of the records that it shares with the host"
    return ""

"""Finds an op's entries in a tuning file, and tells whether they are stale."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opforge.errors import OpforgeWarning, VariantError
from opforge.lowering.tunable import OP, Tunable, kernel_hash, narrowed, size_names, sources_at
from opforge.runtime.device import Device
from opforge.runtime.setting import setting_of
from opforge.runtime.tuning_file import Entry, read_entries

VARIABLE = "OPFORGE_TUNING"


@dataclass(frozen=True)
class Tuned:
    path: Path | None = None
    entries: tuple[Entry, ...] = field(default=(), compare=False, repr=False)

    def of(self, op: Tunable, device: Device) -> list[Entry]:
        """This card's first. An entry older than one of the op's axes holds for all its values."""
        values = dict(op.variant.values)
        found = [
            entry
            for entry in self.entries
            if (entry.op, entry.target) == (op.name, device.target.name)
            and entry.variant.items() <= values.items()
            and set(entry.shape) == set(size_names(op))
        ]
        return sorted(found, key=lambda entry: (entry.card != device.name, -len(entry.variant)))

    def apply(self, entry: Entry, op: OP, device: Device) -> OP:
        """The op with the entry's schedule if that is still legal. Warns if it is stale."""
        try:
            if changed := staleness(entry, op, device):
                self._warn(entry, f"is stale but still used: {changed}")
            return narrowed(op, entry.schedule)
        except VariantError as refusal:
            self._warn(entry, f"is no longer legal and is ignored: {refusal}")
            return op

    def _warn(self, entry: Entry, problem: str) -> None:
        warnings.warn(
            f"{self.path}: the entry for {entry.op} at {spell(entry.shape)} {problem}. "
            "`opforge tune --retune` measures it again",
            OpforgeWarning,
            stacklevel=1,
        )


def read_tuned(path: str | os.PathLike[str] | None) -> Tuned:
    """With no path, the file that the environment names, which need not exist yet."""
    if path is None:
        if not (path := os.environ.get(VARIABLE)):
            return Tuned()
        if not Path(path).exists():
            warnings.warn(f"{VARIABLE} is {path}, which does not exist", OpforgeWarning, 3)
            return Tuned()
    return Tuned(Path(path), read_entries(Path(path)))


def staleness(entry: Entry, op: Tunable, device: Device) -> str:
    """What has changed since it was measured. Raises `VariantError` if it is illegal."""
    kernel = kernel_hash(sources_at(narrowed(op, entry.schedule), device.target, entry.shape))
    return "; ".join(
        f"the {name} was {getattr(entry, name)} and is {now}"
        for name, now in (setting_of(device) | {"kernel": kernel}).items()
        if getattr(entry, name) != now
    )


def spell(values: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())

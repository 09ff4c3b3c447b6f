"""Finds an op's entries in the user's and the shipped tuning files, and tells which are stale."""

import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from opforge.dsl import ir
from opforge.dsl.canonical import canonical, canonical_key, canonical_schedule
from opforge.dsl.loader import load_module
from opforge.dsl.resolve import resolve
from opforge.errors import CompileError, OpforgeWarning, SpecError, VariantError
from opforge.lowering.source import Source
from opforge.lowering.tunable import OP, Tunable, kernel_hash, narrowed, size_names, sources_at
from opforge.paths import local_path
from opforge.runtime import bundles, clang, nvrtc
from opforge.runtime.binaries import Elf
from opforge.runtime.device import Device
from opforge.runtime.setting import setting_of
from opforge.runtime.tuning_file import Entry, read_entries

VARIABLE = "OPFORGE_TUNING"
SHIPPED = Path(__file__).parents[1] / "specs" / "tuning"  # A file for each target.


@dataclass(frozen=True)
class Tuned:
    """The user's file, if there is one, over the shipped ones."""

    path: Path | None = None
    entries: tuple[Entry, ...] = field(default=(), compare=False, repr=False)

    @cached_property
    def _own(self) -> frozenset[Entry]:
        return frozenset(self.entries)

    def __contains__(self, entry: Entry) -> bool:
        """Whether it is the user's."""
        return entry in self._own

    def of(self, op: Tunable, device: Device) -> list[Entry]:
        """The user's entries, then the shipped ones."""
        target, values = device.target.name, dict(op.variant.values)
        own = _matching(self.entries, op, device)
        own = [entry for entry in own if entry.variant.items() <= values.items()]
        shipped = _matching(_shipped(SHIPPED / f"{target}.json"), op, device)
        if isinstance(op, ir.Embedding):  # Any entry for a dim applies to it.
            shipped = [e for e in shipped if all(e.shape["dim"] != o.shape["dim"] for o in own)]
        is_standard = cache(partial(_is_standard, op, target))
        return own + [entry for entry in shipped if is_standard(tuple(entry.variant.items()))]

    def apply(self, entry: Entry, op: OP, device: Device) -> OP:
        """The op with the entry's schedule if that is still legal. Warns if the user's is stale."""
        try:
            # Only a warning needs the machine code, which may take compiling.
            changed = staleness(
                entry if entry in self else replace(entry, machine_code=""), op, device
            )
        except VariantError as refusal:
            self._warn(entry, f"is no longer legal and is ignored: {refusal}")
            return op
        if changed:
            self._warn(entry, f"is stale but still used: {changed}")
        return narrowed(op, entry.schedule)

    def describe(self, entry: Entry, op: Tunable, device: Device) -> str:
        """Where an entry comes from, and how far it can be trusted."""
        name = f"the entry in {self.path}" if entry in self else "the shipped entry"
        name += f" for {spell(entry.shape)}"
        try:
            changed = staleness(entry, op, device)
        except VariantError as refusal:
            return f"{name} is no longer legal and is ignored: {refusal}"
        if entry.unmeasured:
            return f"{name} was not measured: {entry.unmeasured}"
        took = f"took {entry.ms} ms" + f" on {entry.card}" * (not device.name)
        return f"{name} is stale: {changed}" if changed else f"{name} {took}"

    def _warn(self, entry: Entry, problem: str) -> None:
        """Shipped entries are stale on most machines, through no fault of the user's."""
        if entry in self:
            warnings.warn(
                f"{self.path}: the entry for {entry.op} at {spell(entry.shape)} {problem}. "
                "`opforge tune --retune` measures it again",
                OpforgeWarning,
                stacklevel=1,
            )


def _matching(entries: Iterable[Entry], op: Tunable, device: Device) -> list[Entry]:
    """This card's first. An entry that leaves out one of the op's axes holds for all its values."""
    found = [
        entry
        for entry in entries
        if entry.op == op.name
        and entry.target in device.target.names
        and set(entry.shape) == set(size_names(op))
    ]
    own = device.target.name
    return sorted(found, key=lambda e: (e.card != device.name, e.target != own, -len(e.variant)))


@cache
def _shipped(path: Path) -> tuple[Entry, ...]:
    return read_entries(path) if path.exists() else ()


def _is_standard(op: Tunable, target: str, variant: tuple[tuple[str, str], ...]) -> bool:
    """Whether it means what this variant of the standard op of its name does."""
    try:
        module = load_module(f"std.{op.name}")
        known = dict(resolve(module, op.name, target, dict(variant)).variant.values)
        values = {axis: value for axis, value in op.variant.values if axis in known}
        standard = resolve(module, op.name, target, values | dict(variant))
    except (SpecError, VariantError):
        return False
    return isinstance(standard, Tunable) and _meaning(standard) == _meaning(op)


def _meaning(op: Tunable) -> tuple[str, str, str]:
    return canonical(op), canonical_schedule(op.schedule), canonical_key(op.schedule)


def read_tuned(path: str | os.PathLike[str] | None) -> Tuned:
    """With no path, the file that the environment names, which need not exist yet."""
    if path is None:
        if not (path := os.environ.get(VARIABLE)):
            return Tuned()
        if not local_path(path).exists():
            warnings.warn(f"{VARIABLE} is {path}, which does not exist", OpforgeWarning, 3)
            return Tuned()
    file = local_path(path)
    return Tuned(file, read_entries(file))


def staleness(entry: Entry, op: Tunable, device: Device) -> str:
    """What has changed since it was measured. Raises `VariantError` if it is illegal."""
    sources = sources_at(narrowed(op, entry.schedule), device.target, entry.shape)
    if entry.unmeasured:
        return ""
    kernel = kernel_hash(sources)
    reworded = kernel != entry.kernel and entry.machine_code
    if reworded and machine_code_hash(sources, entry.compiler) == entry.machine_code:
        kernel = entry.kernel
    return "; ".join(
        f"the {name} was {getattr(entry, name)} and is {now}"
        for name, now in (setting_of(device) | {"kernel": kernel}).items()
        if now and getattr(entry, name) != now
    )


def machine_code_hash(sources: Sequence[Source], compiler: str) -> str:
    """Of their instructions. Empty unless that compiler is the one here, and may be run."""
    own, digest = clang if sources[0].target.cdna else nvrtc, hashlib.sha256()
    try:
        if own.identity() != compiler or not bundles.in_use().may_compile:
            return ""
    except CompileError:
        return ""
    for source in sources:
        elf = Elf(own.compile_source(source).path.read_bytes())
        for name in sorted(name for name in elf.sections if name.startswith(".text")):
            digest.update(elf.read(name))
    return digest.hexdigest()[:16]


def spell(values: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())

"""Tunes an op at several shapes, within a budget, saving each result as it comes."""

import contextlib
import math
import numbers
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from opforge.api.embedding import EmbeddingOp
from opforge.api.gemm import GemmOp
from opforge.api.tuned import Tuned, machine_code_hash, spell, staleness
from opforge.bench.timing import recorded, shuffled_ms
from opforge.errors import ArgumentError, DeviceError, OpforgeError, VariantError
from opforge.lowering.gemm.sizes import Sizes, size_class
from opforge.lowering.tunable import kernel_hash, narrowed, size_names, sources_at
from opforge.runtime.edits import edits_of
from opforge.runtime.setting import setting_of
from opforge.runtime.tuning_file import Entry, add_entries, read_entries
from opforge.tune.embedding import EmbeddingTrials
from opforge.tune.gemm import gemm_trials
from opforge.tune.search import Clock, search
from opforge.tune.shapes import shapes_from
from opforge.tune.trials import Knobs, Shape, Trial, Trials


@dataclass(frozen=True)
class TuningResult:
    """What became of one shape. `old` is its entry's schedule, or else the untuned one.

    Both times come from one race, and are None if the shape was `known` or `skipped`.
    """

    shape: Shape
    status: Literal["tuned", "replaced", "kept", "known", "skipped"]
    schedule: Knobs | None = None
    ms: float | None = None
    old_schedule: Knobs | None = None
    old_ms: float | None = None
    notes: tuple[str, ...] = ()


def _race(trials: Sequence[Trial], rounds: int) -> list[list[float]]:
    samples = shuffled_ms([recorded(trial.work) for trial in trials], rounds, warm=2)
    return [[ms / t.calls for ms in times] for t, times in zip(trials, samples, strict=True)]


class Session:
    """`clock` stands in for the GPU's."""

    def __init__(self, op: Any, shapes: Any, path: Path, clock: Clock | None = None) -> None:
        if not isinstance(op, GemmOp | EmbeddingOp):
            raise ArgumentError(f"{op!r:.60} has no schedule to tune; give a GEMM or an embedding")
        if edits_of(op._described):
            raise ArgumentError(
                f"{op.name} runs edited source, which has one schedule; tune the plain op"
            )
        self._op, self._path = op, path
        given = shapes_from(shapes, size_names(op._described))
        self.shapes = [dict(items) for items in dict.fromkeys(tuple(s.items()) for s in given)]
        if clock is None and op._device.gpu is None:
            raise DeviceError("tuning needs a GPU, and this op runs on the emulator")
        self._clock = clock or Clock(time.monotonic, _race)
        self._trials: Callable[[Shape], Trials] = (
            gemm_trials(op) if isinstance(op, GemmOp) else partial(EmbeddingTrials, op)
        )

    def run(self, budget: float, retune: bool) -> Iterator[TuningResult]:
        """Each shape gets an equal share of the seconds that are left."""
        if not isinstance(budget, numbers.Real) or not 0 < float(budget) < math.inf:
            raise ArgumentError(f"budget is {budget!r:.60}; expected a positive number of seconds")
        end = self._clock.now() + float(budget)
        add_entries(self._path, ())  # A file that cannot be read or written fails now.
        tuned, entries = self._read()
        waiting = {
            at
            for at, shape in enumerate(self.shapes)
            if retune or not self._is_own(entries.get(self._class(shape)))
        }
        done = set()
        for at, shape in enumerate(self.shapes):
            entry, notes = entries.get(self._class(shape)), list[str]()
            if entry:
                op, device = self._op._ir, self._op._device
                try:
                    doubtful, legal = bool(staleness(entry, op, device) or entry.unmeasured), True
                except VariantError:
                    doubtful, legal = True, False
                if doubtful or entry not in tuned:
                    notes.append(tuned.describe(entry, op, device))
                pinned_out = self._op._pins and not legal and entry in tuned
                if pinned_out and self._is_own(entry) and not retune:
                    notes = ["its entry does not fit the pinned knobs; --retune replaces it"]
                elif not legal:
                    entry = None
            waiting.discard(at)
            now = self._clock.now()
            if entry and self._is_own(entry) and (not retune or self._class(shape) in done):
                notes += [f"it shares the entry of {spell(entry.shape)}"] * (entry.shape != shape)
                yield TuningResult(shape, "known", entry.schedule, notes=tuple(notes))
            elif now >= end:
                yield TuningResult(shape, "skipped", notes=(*notes, "the budget is spent"))
            else:
                yield self._tune(shape, entry, now + (end - now) / (len(waiting) + 1), notes)
                done.add(self._class(shape))
                tuned, entries = self._read()  # With what other tuners have added meanwhile.

    def _class(self, shape: Shape) -> Hashable:
        """Shapes of one class share an entry."""
        if isinstance(self._op, GemmOp):
            return size_class(self._op._ir.schedule, Sizes(**shape))
        return shape["tables"] * shape["rows"], shape["dim"]

    def _is_own(self, entry: Entry | None) -> bool:
        """Whether it was measured on this kind of card."""
        return entry is not None and entry.card == self._op._device.name

    def _read(self) -> tuple[Tuned, dict[Hashable, Entry]]:
        """The file, and the entry that applies to each class."""
        tuned = Tuned(self._path, read_entries(self._path))
        entries = reversed(tuned.of(self._op._ir, self._op._device))
        return tuned, {self._class(entry.shape): entry for entry in entries}

    def _tune(
        self, shape: Shape, entry: Entry | None, deadline: float, notes: list[str]
    ) -> TuningResult:
        op, device, trials = self._op._ir, self._op._device, self._trials(shape)
        candidates = trials.candidates()
        if entry:
            candidates = [entry.schedule, *(c for c in candidates if c != entry.schedule)]
        found = search(trials, candidates, partial(self._build, shape), self._clock, deadline)
        sources = sources_at(narrowed(op, found.best), device.target, shape)
        setting = setting_of(device)
        new = Entry(
            op=op.name,
            variant=dict(op.variant.values),
            target=device.target.name,
            shape=shape,
            schedule=found.best,
            ms=float(f"{found.best_ms:.3g}"),
            kernel=kernel_hash(sources),
            machine_code=machine_code_hash(sources, setting["compiler"]),
            **setting,
        )
        add_entries(self._path, [new], self._slot)
        notes += [f"dropped {spell(knobs)}: {reason}" for knobs, reason in found.dropped]
        notes.append(f"timed {found.timed} of {len(candidates)} schedules")
        return TuningResult(
            shape,
            "tuned" if not entry else "kept" if found.best == entry.schedule else "replaced",
            found.best,
            found.best_ms,
            found.first,
            found.first_ms,
            tuple(notes),
        )

    def _slot(self, entry: Entry) -> Hashable:
        """A new entry supersedes those of its op, variant, card and class."""
        fits = set(entry.shape) == set(size_names(self._op._ir))
        return (*entry.key[:-1], self._class(entry.shape)) if fits else entry.key

    def _build(self, shape: Shape, batch: Sequence[Knobs]) -> None:
        """Fills the cache. A candidate that fails here is dropped when it fails to run."""
        device = self._op._device

        def build(knobs: Knobs) -> None:
            with contextlib.suppress(OpforgeError):
                for source in sources_at(narrowed(self._op._ir, knobs), device.target, shape):
                    device.compile(source)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(build, batch))

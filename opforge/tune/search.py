"""Finds the fastest right candidate for one shape. It touches no device itself."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opforge.errors import OpforgeError
from opforge.tune.trials import Knobs, Trial, Trials

_BATCH = 12  # Compiled side by side.
_HEAT_ROUNDS, _FINAL_ROUNDS = 7, 21
_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Clock:
    """`race` gives each trial's milliseconds for one call, in each of so many rounds."""

    now: Callable[[], float]  # In seconds.
    race: Callable[[Sequence[Trial], int], list[list[float]]]


@dataclass(frozen=True)
class Found:
    """`first` is the first candidate that worked, and wins unless another is clearly faster."""

    first: Knobs
    first_ms: float
    best: Knobs
    best_ms: float
    timed: int
    dropped: tuple[tuple[Knobs, str], ...]


def search(
    trials: Trials,
    candidates: Sequence[Knobs],
    build: Callable[[Sequence[Knobs]], None],
    clock: Clock,
    deadline: float,
) -> Found:
    """Races each heat against the leader. The first heat runs whatever the deadline."""
    dropped: list[tuple[Knobs, str]] = []
    first: Knobs | None = None
    heat: list[Trial] = []  # The leader, and those that have yet to meet it.
    timed = 0
    for at, knobs in enumerate(candidates):
        if len(heat) == 1 < timed and clock.now() >= deadline:
            break
        if at % _BATCH == 0:
            build(candidates[at : at + _BATCH])
        try:
            heat.append(trials.prepare(knobs))
        except (OpforgeError, RuntimeError) as error:  # CuPy's errors are RuntimeErrors.
            dropped.append((knobs, str(error).partition("\n")[0]))
            continue
        first, timed = first or knobs, timed + 1
        if len(heat) > trials.at_once or (at + 1) % _BATCH == 0:
            heat = _leader(heat, clock)
    if first is None:
        raise OpforgeError(f"no schedule works; the first fails because {dropped[0][1]}")
    heat = _leader(heat, clock)
    # The winner of many noisy heats was probably lucky, so it is measured anew.
    final = heat if heat[0].knobs == first else [trials.prepare(first), *heat]
    samples = clock.race(final, _FINAL_ROUNDS)
    old, new = statistics.median(samples[0]), statistics.median(samples[-1])
    if old - new <= max(_LEAST_GAIN * old, _noise(samples[0]) + _noise(samples[-1])):
        return Found(first, old, first, old, timed, tuple(dropped))
    return Found(first, old, heat[0].knobs, new, timed, tuple(dropped))


def _leader(heat: list[Trial], clock: Clock) -> list[Trial]:
    if len(heat) == 1:
        return heat
    times = [statistics.median(samples) for samples in clock.race(heat, _HEAT_ROUNDS)]
    return [heat[times.index(min(times))]]


def _noise(samples: list[float]) -> float:
    """Half the width of the notch of a box plot: about 95% for a difference of two medians."""
    low, _, high = statistics.quantiles(samples)
    return float(1.57 * (high - low) / len(samples) ** 0.5)

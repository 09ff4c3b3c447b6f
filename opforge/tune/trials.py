"""What the search needs from an op family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.errors import OpforgeError

Knobs = dict[str, int]
Shape = dict[str, int]
Array = np.ndarray[Any, Any]

_MOST_DIFFERENCE = 0.05  # In norm. The order of a sum may move an FP8 value by a whole step.


class WrongResult(OpforgeError):
    """A candidate ran, and its output is not the op's."""


@dataclass(frozen=True)
class Trial:
    """A candidate that is warm and right. `work` makes `calls` calls, and can be recorded."""

    knobs: Knobs
    work: Callable[[], object]
    calls: int


class Trials(ABC):
    """One op at one shape, on scratch data."""

    at_once: int  # How many new candidates there is memory for.
    _first: list[Array] | None = None

    @abstractmethod
    def candidates(self) -> list[Knobs]:
        """The most promising first, starting with what the op would use untuned."""

    @abstractmethod
    def prepare(self, knobs: Knobs) -> Trial:
        """Runs and checks a candidate."""

    def _agree(self, samples: list[Array]) -> None:
        """Holds parts of a candidate's results against those of the first that got this far."""
        samples = [np.nan_to_num(s.astype(np.float64), posinf=0, neginf=0) for s in samples]
        self._first = self._first or samples
        for got, want in zip(samples, self._first, strict=True):
            if np.linalg.norm(got - want) > _MOST_DIFFERENCE * np.linalg.norm(want):
                raise WrongResult("at full size, its results differ from the first schedule's")

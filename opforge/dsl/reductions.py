"""Reductions: the NumPy meaning and the C spelling of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.dsl import ir


@dataclass(frozen=True)
class Reducer:
    numpy: Callable[[Any, int], Any]  # Along an axis, which it keeps.
    start: str
    join: str  # A functor of the prelude.
    in_doubles: tuple[str, str] = ("", "")  # The start, and the join of x and y, for a `global`.
    averages: bool = False  # Whether the total is divided by the count of its terms.
    # Whether it gives the position of a term, as an int. A total is then a pair, `of_ranked`.
    ranks: bool = False


def _sum(values: Any, axis: int) -> Any:
    return values.sum(axis, keepdims=True)


def _argmax(values: Any, axis: int) -> Any:
    if not values.shape[axis]:
        return _sum(values, axis).astype(np.int64) - 1
    return values.argmax(axis, keepdims=True)


REDUCTIONS: dict[ir.Reduction, Reducer] = {
    "sum": Reducer(_sum, "0.0f", "of_plus", ("0", "x + y")),
    "mean": Reducer(
        lambda values, axis: _sum(values, axis) / values.shape[axis],
        "0.0f",
        "of_plus",
        ("0", "x + y"),
        averages=True,
    ),
    "max": Reducer(
        lambda values, axis: values.max(axis, keepdims=True, initial=-np.inf),
        "-of_infinity()",
        "of_greatest",
        ("-of_infinity()", "x > y || x != x ? x : y"),
    ),
    "min": Reducer(
        lambda values, axis: values.min(axis, keepdims=True, initial=np.inf),
        "of_infinity()",
        "of_least",
        ("of_infinity()", "x < y || x != x ? x : y"),
    ),
    "argmax": Reducer(_argmax, "0", "of_outranking", ranks=True),
}

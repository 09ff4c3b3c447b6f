"""One array of a kernel against the reference's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from opforge.dsl.dtypes import DType
from opforge.dsl.reference.blame import not_finite, spelled, too_large
from opforge.dsl.reference.evaluator import Array, Sheet


@dataclass(frozen=True)
class Comparison:
    name: str
    size: int
    wrong: int
    error: float  # The largest absolute difference.
    not_finite: int = 0  # The values that are so in the kernel, or in the reference once stored.
    stray: str = ""  # Tells of one that is not finite only in the kernel.

    @property
    def ok(self) -> bool:
        return not self.wrong


@dataclass(frozen=True)
class Trial:
    """A call, or a training step. `trace` gives each equation's values in it."""

    name: str
    comparisons: Sequence[Comparison]
    fault: str
    trace: Callable[[], Mapping[str, Any]]


def right(got: ArrayLike, want: ArrayLike, dtype: DType, allowed: ArrayLike) -> Array:
    """Where rounding something as close as `allowed` to `want` could give `got`."""
    values, exact = np.asarray(got).astype(np.float64), np.asarray(want, np.float64)
    with np.errstate(invalid="ignore"):
        slack = np.where(np.isfinite(exact), allowed, 0)
        low, high = (dtype.round(exact + side * slack).astype(np.float64) for side in (-1, 1))
        return np.asarray(
            ((low <= values) & (values <= high)) | (np.isnan(values) & np.isnan(exact))
        )


def compare(
    name: str, got: ArrayLike, want: ArrayLike, dtype: DType, allowed: ArrayLike
) -> Comparison:
    """`want` is unrounded, and `allowed` is the absolute error of arithmetic."""
    values, exact = np.asarray(got).astype(np.float64), np.asarray(want, np.float64)
    if values.shape != exact.shape:
        return Comparison(name, exact.size, max(exact.size, 1), np.inf)
    wrong, lost, stray = ~right(values, exact, dtype, allowed), ~np.isfinite(values), ""
    with np.errstate(invalid="ignore"):
        difference = np.abs(values - exact)
    error = np.max(difference, where=wrong | np.isfinite(difference), initial=0.0)
    if len(strays := np.argwhere(lost & np.isfinite(exact))):
        at = tuple(strays[0].tolist())
        wanted = spelled(exact[at]) if dtype.fits(exact[at]) else too_large(exact[at], dtype)
        stray = f"{name} is {spelled(values[at])} at {list(at)}, where the reference is {wanted}"
    if not np.isfinite(exact).all():
        lost |= np.isnan(exact) | (np.isinf(exact) & (not dtype.is_fp8))
    return Comparison(name, exact.size, int(wrong.sum()), float(error), int(lost.sum()), stray)


def fault(comparisons: Sequence[Comparison], sheets: Iterable[Sheet]) -> str:
    """Why a result is not finite, unless an input or the spec's own `inf` makes it so."""
    if not any(comparison.not_finite for comparison in comparisons):
        return ""
    return not_finite(sheets) or next((f"error: {c.stray}" for c in comparisons if c.stray), "")

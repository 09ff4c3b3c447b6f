"""One array of a kernel against the reference's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from opforge.dsl.dtypes import DType


@dataclass(frozen=True)
class Comparison:
    name: str
    size: int
    wrong: int
    error: float  # The largest absolute difference.

    @property
    def ok(self) -> bool:
        return not self.wrong


def compare(
    name: str, got: ArrayLike, want: ArrayLike, dtype: DType, allowed: ArrayLike
) -> Comparison:
    """`want` is unrounded, and `allowed` is the absolute error of arithmetic.

    A value is right if rounding something that close to `want` could give it.
    """
    values, exact = np.asarray(got).astype(np.float64), np.asarray(want, np.float64)
    if values.shape != exact.shape:
        return Comparison(name, exact.size, max(exact.size, 1), np.inf)
    with np.errstate(invalid="ignore"):
        slack = np.where(np.isfinite(exact), allowed, 0)
        low, high = (dtype.round(exact + side * slack).astype(np.float64) for side in (-1, 1))
        right = ((low <= values) & (values <= high)) | (np.isnan(values) & np.isnan(exact))
        difference = np.abs(values - exact)
    error = np.max(difference, where=~right | np.isfinite(difference), initial=0.0)
    return Comparison(name, exact.size, int(np.count_nonzero(~right)), float(error))

"""How FP8 codes map between the OCP and FNUZ formats."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from opforge.dsl.dtypes import FNUZ_OF, DType


@dataclass(frozen=True)
class Recoding:
    """The old code `c` becomes `codes[c]`, whose value times `factor` is the old value."""

    codes: bytes
    factor: float


@cache
def recoding(old: DType, new: DType) -> Recoding:
    """FNUZ's bias is greater by one, so it holds exactly half of every finite OCP value.

    The way back does not double them: OCP spends the largest codes on NaN and infinity, and a
    quantizer puts the largest value of every block there. Rounding the smallest costs far less.
    """
    factor = 2.0 if FNUZ_OF.get(old) == new else 1.0
    with np.errstate(invalid="ignore"):
        values = np.arange(256, dtype=np.uint8).view(old.numpy).astype(np.float32)
        return Recoding((values / factor).astype(new.numpy).tobytes(), factor)

"""Storage formats: their names in a spec, their NumPy dtypes and their ranges."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, repr=False)
class DType:
    name: str
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def size(self) -> int:
        """The bytes of an element in an array."""
        return self.numpy.itemsize

    @cached_property
    def is_integer(self) -> bool:
        return self.numpy.kind == "i"

    @cached_property
    def is_fp8(self) -> bool:
        return self.bits == 8 and not self.is_integer

    @cached_property
    def largest(self) -> float:
        if self.is_integer:
            return int(np.iinfo(self.numpy).max)
        return float(ml_dtypes.finfo(self.numpy).max)

    def fits(self, value: float) -> bool:
        """Whether storing it would neither overflow nor saturate."""
        return -self.largest - self.is_integer <= value <= self.largest * (1 + 2**-25)

    def stores(self, value: float) -> bool:
        """Whether it fits, or is an infinity that stays one."""
        return self.fits(value) or bool(np.isinf(value) and np.isinf(self.round(value)))

    def holds(self, other: "DType") -> bool:
        """Whether it has every value of another float format."""
        own, theirs = ml_dtypes.finfo(self.numpy), ml_dtypes.finfo(other.numpy)
        finest = float(own.smallest_subnormal) <= float(theirs.smallest_subnormal)
        return bool(own.nmant >= theirs.nmant and self.largest >= other.largest and finest)

    def round(self, values: ArrayLike) -> NDArray[Any]:
        """What a store gives: the nearest value, ties to even. FP8 and integers saturate."""
        array = np.asarray(values)
        if self.is_integer:
            return np.asarray(np.clip(array, -self.largest - 1, self.largest), self.numpy)
        if self.is_fp8:
            array = np.clip(array.astype(np.float64), -self.largest, self.largest)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(array).astype(self.numpy)

    def spacing(self, values: ArrayLike) -> NDArray[np.float64]:
        """The distance between neighbouring values of this format around each of `values`."""
        if self.is_integer:
            return np.zeros(np.shape(values))
        info = ml_dtypes.finfo(self.numpy)
        magnitude = np.maximum(np.abs(np.asarray(values, np.float64)), float(info.smallest_normal))
        return np.asarray(np.exp2(np.floor(np.log2(magnitude)) - info.nmant))


F32 = DType("f32", 32, np.dtype(np.float32))
F16 = DType("f16", 16, np.dtype(np.float16))
BF16 = DType("bf16", 16, np.dtype(ml_dtypes.bfloat16))
E4M3 = DType("e4m3", 8, np.dtype(ml_dtypes.float8_e4m3fn))
E5M2 = DType("e5m2", 8, np.dtype(ml_dtypes.float8_e5m2))
E4M3FNUZ = DType("e4m3fnuz", 8, np.dtype(ml_dtypes.float8_e4m3fnuz))
E5M2FNUZ = DType("e5m2fnuz", 8, np.dtype(ml_dtypes.float8_e5m2fnuz))
I8 = DType("i8", 8, np.dtype(np.int8))
I16 = DType("i16", 16, np.dtype(np.int16))
I32 = DType("i32", 32, np.dtype(np.int32))
I64 = DType("i64", 64, np.dtype(np.int64))

DTYPES = {t.name: t for t in (F32, F16, BF16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, I8, I16, I32, I64)}
FNUZ_OF = {E4M3: E4M3FNUZ, E5M2: E5M2FNUZ}  # From each OCP format.
OCP_OF = {fnuz: ocp for ocp, fnuz in FNUZ_OF.items()}

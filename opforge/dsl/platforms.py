"""The names that `on` takes, and the FP8 formats of each architecture."""

from opforge.dsl.dtypes import FNUZ_OF, DType

VENDOR_OF = {
    "sm_80": "cuda",
    "sm_89": "cuda",
    "sm_90": "cuda",
    "sm_100": "cuda",
    "sm_120": "cuda",
    "gfx90a": "hip",
    "gfx942": "hip",
    "gfx950": "hip",
}
FNUZ_ARCH = "gfx942"


def native(dtype: DType, arch: str) -> DType:
    """What a spec's `dtype` means on `arch`: an OCP format gives way to FNUZ where that is used."""
    return FNUZ_OF.get(dtype, dtype) if arch == FNUZ_ARCH else dtype

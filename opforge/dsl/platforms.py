"""The names that `on` takes, and the FP8 formats of each architecture."""

from opforge.dsl.dtypes import FNUZ_OF, DType

# Each of these follows what a spec says `on` its kin, unless the spec names it too. So a spec that
# lists the other architectures covers these as well, and any that is added has to be here.
KIN = {
    "sm_75": "sm_80",
    "sm_86": "sm_80",
    "sm_103": "sm_100",
    "sm_110": "sm_100",
    "sm_121": "sm_120",
}
VENDOR_OF = {
    **dict.fromkeys(("sm_80", "sm_89", "sm_90", "sm_100", "sm_120"), "cuda"),
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950"), "hip"),
    **dict.fromkeys(KIN, "cuda"),
}
FNUZ_ARCH = "gfx942"


def native(dtype: DType, arch: str) -> DType:
    """What a spec's `dtype` means on `arch`: an OCP format gives way to FNUZ where that is used."""
    return FNUZ_OF.get(dtype, dtype) if arch == FNUZ_ARCH else dtype

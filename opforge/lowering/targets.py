"""Target records: all that planners and templates may know about a chip."""

from dataclasses import dataclass

from opforge.errors import VariantError


@dataclass(frozen=True)
class Target:
    name: str
    compiler_arch: str
    processors: int  # Of the usual card. It shapes schedules; launches use the real count.
    smem_limit: int
    has_fp8: bool = True
    has_wgmma: bool = False
    wave: int = 32
    prelude: str = "prelude/cuda.j2"
    source_suffix: str = ".cu"
    binary_suffix: str = ".cubin"


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "sm_80", 108, 101376, has_fp8=False),
        Target("sm_89", "sm_89", 142, 101376),
        Target("sm_90", "sm_90a", 132, 232448, has_wgmma=True),
        Target("sm_100", "sm_100", 148, 232448),
        Target("sm_120", "sm_120", 170, 101376),
    )
}
DEFAULT_TARGET = TARGETS["sm_90"]


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise VariantError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]

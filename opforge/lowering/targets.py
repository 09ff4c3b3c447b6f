"""Target records: all that planners and templates may know about a chip."""

from dataclasses import dataclass, replace

from opforge.dsl.dtypes import E4M3, E5M2, DType
from opforge.dsl.platforms import VENDOR_OF, native
from opforge.errors import DeviceError, VariantError


@dataclass(frozen=True)
class Target:
    name: str
    compiler_arch: str
    processors: int  # Of the usual card. It shapes schedules; launches use the real count.
    smem_limit: int  # Bytes of shared memory (LDS) that one block can have.
    processor_smem: int  # The same, that a processor has for all its blocks.
    resident_waves: int  # The most on a processor at a time.
    resident_blocks: int
    has_fp8: bool = True  # Instructions for it. Without them, conversions are done in software.
    has_fp8_mma: bool = False  # Without it, ptxas turns mma.sync on FP8 into conversions and f16's.
    has_wgmma: bool = False
    has_ampere: bool = True  # What sm_80 brought: cp.async, bf16, paired conversions and max.NaN.
    older: str = ""  # A target whose binaries also run on it.
    successor: str = ""  # The card's own architecture, if it loads no binary of this record's.
    proven: bool = False  # Whether opforge's tests have passed on such a card.
    wave: int = 32
    xcds: int = 1  # Dies with an L2 cache each. Blocks are dealt to them in turn.
    cdna: int = 0  # The generation of AMD's instruction set; 0 for others.
    mfma_k: int = 0  # The k of the FP8 matrix instruction for 16 x 16 tiles; 0 if there is none.
    has_direct_loads: bool = False  # Of 16 bytes for each lane, from memory straight to LDS.
    prelude: str = "prelude/cuda.j2"
    source_suffix: str = ".cu"
    binary_suffix: str = ".cubin"

    @property
    def vendor(self) -> str:
        """As `on` names it: `cuda` or `hip`."""
        return VENDOR_OF[self.name]

    @property
    def names(self) -> tuple[str, ...]:
        """The targets that an op or a tuning entry may have named, its own first."""
        return (self.name, self.older) if self.older else (self.name,)

    @property
    def platforms(self) -> tuple[str, ...]:
        """What a binary that it loads was built for, its own first."""
        return (self.successor,) if self.successor else self.names

    @property
    def gemm_obstacle(self) -> str:
        """Why it runs no FP8 GEMM, if it does not."""
        if self.cdna and not self.has_fp8:
            return "its matrix cores have no FP8 instructions, which came with gfx942"
        return "" if self.has_ampere else "the kernel needs cp.async, which came with sm_80"

    @property
    def fp8(self) -> tuple[DType, DType]:
        """Its two FP8 formats: with four bits of exponent, and with five."""
        return native(E4M3, self.name), native(E5M2, self.name)


def _amd(name: str, cdna: int, units: int, xcds: int, lds: int, mfma_k: int) -> Target:
    return Target(
        name,
        name,
        units,
        lds,
        processor_smem=lds,
        resident_waves=32,
        resident_blocks=16,
        has_fp8=mfma_k > 0,
        has_fp8_mma=mfma_k > 0,
        wave=64,
        xcds=xcds,
        cdna=cdna,
        mfma_k=mfma_k,
        has_direct_loads=cdna >= 4,
        prelude="prelude/hip.j2",
        source_suffix=".hip",
        binary_suffix=".hsaco",
    )


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", "sm_75", 40, 65536, 65536, 32, 16, has_fp8=False, has_ampere=False),
        # Its blocks keep to the shared memory of sm_86, where its binaries run too.
        Target("sm_80", "sm_80", 108, 101376, 167936, 64, 32, has_fp8=False),
        Target("sm_86", "sm_86", 72, 101376, 102400, 48, 16, has_fp8=False, older="sm_80"),
        Target("sm_89", "sm_89", 142, 101376, 102400, 48, 24, has_fp8_mma=True),
        Target("sm_90", "sm_90a", 132, 232448, 233472, 64, 32, has_wgmma=True, proven=True),
        Target("sm_100", "sm_100", 148, 232448, 233472, 64, 32),
        Target("sm_103", "sm_103", 148, 232448, 233472, 64, 32, older="sm_100"),
        Target("sm_110", "sm_110", 20, 232448, 233472, 48, 24),
        Target("sm_120", "sm_120", 170, 101376, 102400, 48, 24, has_fp8_mma=True),
        Target("sm_121", "sm_121", 48, 101376, 102400, 48, 24, has_fp8_mma=True, older="sm_120"),
        _amd("gfx90a", cdna=2, units=110, xcds=1, lds=65536, mfma_k=0),  # One die of an MI250X.
        _amd("gfx942", cdna=3, units=304, xcds=8, lds=65536, mfma_k=32),
        _amd("gfx950", cdna=4, units=256, xcds=8, lds=163840, mfma_k=128),
    )
}
DEFAULT_TARGET = TARGETS["sm_90"]


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise VariantError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]


def nvidia_target(card: str, major: int, minor: int) -> Target:
    """The record of this compute capability, or else the nearest earlier one that is portable."""
    if (name := f"sm_{major}{minor}") in TARGETS:
        return TARGETS[name]
    portable = {int(t.name[3:]): t for t in TARGETS.values() if not (t.cdna or t.has_wgmma)}
    nearest = max((number for number in portable if number < 10 * major + minor), default=None)
    if nearest is None:
        raise DeviceError(f"{card} is {name}; opforge needs sm_{min(portable)} or later")
    # A cubin also runs on the later minor versions of its architecture.
    return replace(portable[nearest], successor="" if nearest // 10 == major else name)

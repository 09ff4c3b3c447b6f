"""What clang makes of a HIP source: `machine_code(source)[role]`."""

import re
from collections import Counter
from dataclasses import dataclass, field

from opforge.runtime import clang
from tests.needs import need_installed


@dataclass(frozen=True)
class MachineCode:
    name: str
    vgprs: int
    agprs: int
    sgprs: int
    scratch: int  # Bytes for each lane.
    vgpr_spills: int
    sgpr_spills: int
    lds: int  # Static bytes. The occupancy does not know of the dynamic ones.
    occupancy: int  # Waves on each SIMD.
    assembly: str = field(repr=False)

    @property
    def instructions(self):
        """How often each one appears, without suffixes for its encoding."""
        names = re.findall(r"^\t([a-z]\w+)", self.assembly, re.MULTILINE)
        return Counter(re.sub(r"_e(32|64)$", "", name) for name in names)

    def count(self, pattern):
        """Of the instructions that start with a match of this regular expression."""
        return len(re.findall(rf"^\t(?:{pattern})", self.assembly, re.MULTILINE))


def need_clang():
    need_installed("ziglang")


def machine_code(source):
    need_clang()
    text = clang.compile_source(source).log
    return {role: _kernel(text, kernel.name) for role, kernel in source.kernels}


def _kernel(text, name):
    body, _, comments = text.partition(f"\n{name}:")[2].partition("\n.Lfunc_end")
    entries = text.partition("amdhsa.kernels:")[2].split("\n  - ")
    (notes,) = (entry for entry in entries if re.search(rf"\.symbol: +{name}\.kd", entry))

    def number(label, within):
        return int(re.search(rf"{label}: +(\d+)", within)[1])

    return MachineCode(
        name,
        vgprs=number("; NumVgprs", comments),
        agprs=number("; NumAgprs", comments),
        sgprs=number(".sgpr_count", notes),
        scratch=number(".private_segment_fixed_size", notes),
        vgpr_spills=number(".vgpr_spill_count", notes),
        sgpr_spills=number(".sgpr_spill_count", notes),
        lds=number(".group_segment_fixed_size", notes),
        occupancy=number("; Occupancy", comments),
        assembly=body,
    )

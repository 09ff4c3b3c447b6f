"""The kernel that maps each byte of an array through a table."""

from opforge.lowering.program import Program, one_launch
from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, render
from opforge.lowering.targets import Target

_BLOCKS = 8  # For each processor.
_KERNEL = Kernel(
    "recode",
    Record(
        "Arguments",
        (Field("const of_u8*", "from"), Field("of_u8*", "to"), Field("of_i64", "count")),
    ),
    threads=256,
)


def program(codes: bytes, target: Target) -> Program:
    source = render("recode.j2", "recode", target, {"recode": _KERNEL}, codes=codes)
    blocks = f"min(ceil(count, {16 * _KERNEL.threads}), {_BLOCKS} * processors)"
    return one_launch(source, "recode", [blocks], "count", **{"from": "given"})

"""The kernel that maps each byte of an array through a table."""

from functools import cache

from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, Source, render
from opforge.lowering.targets import Target

KERNEL = Kernel(
    "recode",
    Record(
        "Arguments",
        (Field("const of_u8*", "from"), Field("of_u8*", "to"), Field("of_i64", "count")),
    ),
    threads=256,
)


@cache
def source(codes: bytes, target: Target) -> Source:
    return render("recode.j2", "recode", target, {"recode": KERNEL}, codes=codes)

"""The kernel that empties NVIDIA's L2 before a timing."""

from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, Source, render
from opforge.lowering.targets import Target

_THREADS, _PER_THREAD = 512, 16
BLOCK_BYTES = _THREADS * _PER_THREAD


def evict_source(target: Target) -> Source:
    kernel = Kernel("evict", Record("Arguments", (Field("const of_u8*", "bytes"),)), _THREADS)
    return render("evict.j2", "evict", target, {"evict": kernel}, per_thread=_PER_THREAD)

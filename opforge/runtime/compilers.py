"""Which compiler builds a source. None of them needs a GPU."""

from opforge.lowering.source import Source
from opforge.runtime import clang, nvrtc
from opforge.runtime.cache import Binary

_BY_VENDOR = {"cuda": nvrtc.compile_source, "hip": clang.compile_source}


def compile_source(source: Source) -> Binary:
    return _BY_VENDOR[source.target.vendor](source)

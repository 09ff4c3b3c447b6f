"""Which compiler builds a source. None of them needs a GPU."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.runtime import clang, nvrtc
from opforge.runtime.cache import Binary
from opforge.runtime.emulator import compiler as host

_BY_VENDOR = {"cuda": nvrtc, "hip": clang}


@dataclass(frozen=True)
class Toolchain:
    """For a bundle. Only `identity` and `compile` need the compiler to be installed."""

    platform: str  # What its binaries run on.
    suffixes: tuple[str, str]  # Of a source and of a binary.
    identity: Callable[[], str]
    compile: Callable[[Source], Binary]
    command: tuple[str, ...]  # With a file's name, it compiles without opforge.
    text: Callable[[Source], str] = str  # All that the compiler reads.


def toolchain_for(target: Target, emulated: bool = False) -> Toolchain:
    if emulated:
        return Toolchain(
            f"{target.name}-emulated-{platform.machine()}",
            (".cpp", ".so"),
            host.identity,
            host.compile_source,
            (),
            host.whole_text,
        )
    arch, compiler = target.compiler_arch, _BY_VENDOR[target.vendor]
    commands = {
        "cuda": ("nvcc", "-std=c++17", f"-arch={arch}", "-cubin"),
        "hip": ("clang", *clang._OPTIONS, f"--offload-arch={arch}"),
    }
    return Toolchain(
        target.name,
        (target.source_suffix, target.binary_suffix),
        compiler.identity,
        # A line table holds the builder's paths, and the lines of just one of a module's variants.
        partial(compiler.compile_source, lines=False),
        commands[target.vendor],
    )


def compile_source(source: Source) -> Binary:
    """For use elsewhere, so with no line table."""
    return toolchain_for(source.target).compile(source)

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

_BY_VENDOR = {
    "cuda": (nvrtc.identity, nvrtc.loadable),
    "hip": (clang.identity, clang.compile_source),
}


@dataclass(frozen=True)
class Toolchain:
    """For a bundle. Only `identity` and `compile` need the compiler to be installed."""

    platforms: tuple[str, ...]  # What its binaries are for, then those whose binaries run there.
    suffixes: tuple[str, str]  # Of a source and of a binary.
    identity: Callable[[], str]
    compile: Callable[[Source], Binary]
    command: tuple[str, ...]  # With a file's name, it compiles without opforge.
    text: Callable[[Source], str] = str  # All that the compiler reads.

    @property
    def platform(self) -> str:
        return self.platforms[0]


def toolchain_for(target: Target, emulated: bool = False, lines: bool = False) -> Toolchain:
    """A line table holds the builder's paths, and the lines of just one of a module's variants.

    So only binaries that stay on this machine have `lines`.
    """
    if emulated:
        return Toolchain(
            tuple(f"{name}-emulated-{platform.machine()}" for name in target.names),
            (".cpp", ".so"),
            host.identity,
            host.compile_source,
            (),
            host.whole_text,
        )
    arch = target.successor or target.compiler_arch
    identity, build = _BY_VENDOR[target.vendor]
    commands = {
        "cuda": ("nvcc", "-std=c++17", f"-arch={arch}", "-cubin"),
        "hip": ("clang", *clang._OPTIONS, f"--offload-arch={arch}"),
    }
    return Toolchain(
        target.platforms,
        (target.source_suffix, ".bin" if target.successor else target.binary_suffix),
        identity,
        partial(build, lines=lines),
        commands[target.vendor],
    )


def compile_source(source: Source) -> Binary:
    """For use elsewhere, so with no line table."""
    return toolchain_for(source.target).compile(source)

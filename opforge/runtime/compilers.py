"""Which compiler builds a source. None of them needs a GPU."""

import platform
from collections.abc import Callable
from dataclasses import dataclass

from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.runtime import clang, nvrtc
from opforge.runtime.cache import Binary
from opforge.runtime.emulator import compiler as host


@dataclass(frozen=True)
class Toolchain:
    """Only `identity` and `compile` need the compiler to be installed."""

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
    arch = target.compiler_arch
    compiler, command = {
        "cuda": (nvrtc, ("nvcc", "-std=c++17", f"-arch={arch}", "-cubin")),
        "hip": (clang, ("clang", *clang._OPTIONS, f"--offload-arch={arch}")),
    }[target.vendor]
    suffixes = target.source_suffix, target.binary_suffix
    return Toolchain(target.name, suffixes, compiler.identity, compiler.compile_source, command)


def compile_source(source: Source) -> Binary:
    return toolchain_for(source.target).compile(source)

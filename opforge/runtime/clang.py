"""HIP source to a code object, with the clang in the ziglang package. It needs no ROCm."""

import signal
import subprocess
import tempfile
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from opforge.errors import CompileError
from opforge.lowering.source import Source
from opforge.runtime.cache import Binary, Key, fetch
from opforge.runtime.extern_errors import refusal
from opforge.runtime.line_info import Located

_OPTIONS = (
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc"),
    *("-std=c++17", "-O3", "-mcode-object-version=5", "-cuid=opforge"),
)
# For the clang inside hipRTC. CuPy ends these with an option that flushes subnormals, which
# stochastic rounding needs. What follows -Xclang skips the compiler's driver, and so outranks it.
HIPRTC_OPTIONS = ("--std=c++17", "-O3", "-Xclang", "-fdenormal-fp-math-f32=ieee")
# In this order, since -gdwarf-4 asks for all debug information, which changes the machine code.
LINE_OPTIONS = ("-fdebug-compilation-dir=.", "-gdwarf-4", "-gline-tables-only")


@cache
def _zig() -> tuple[Path, str]:
    package = find_spec("ziglang")
    if package is None or package.origin is None:
        raise CompileError("building for AMD needs clang; install opforge with its hip extra")
    return Path(package.origin).with_name("zig"), f"clang of ziglang {metadata.version('ziglang')}"


def identity() -> str:
    return _zig()[1]


def compile_source(source: Source, lines: bool = True) -> Binary:
    """The binary's log is its assembly. `lines` adds a line table."""
    located = Located(source)
    options = (*_OPTIONS, *LINE_OPTIONS * lines, f"--offload-arch={source.target.compiler_arch}")
    key = Key(located.text() if lines else source.text, options, identity(), source.target.name)
    return fetch(
        key,
        source.target.binary_suffix,
        lambda: _compile(source, located.saved() if lines else source.text, options),
    )


def _compile(source: Source, text: str, options: tuple[str, ...]) -> tuple[bytes, str]:
    name, arch = source.name + source.target.source_suffix, source.target.compiler_arch
    steps = (  # This clang cannot call its own linker.
        ("clang", *options, "-S", f"./{name}", "-o", "k.s"),
        ("clang", "-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", "-c", "k.s", "-o", "k.o"),
        ("ld.lld", "-shared", "k.o", "-o", "k.hsaco"),
    )
    with tempfile.TemporaryDirectory(prefix="opforge-") as folder:
        Path(folder, name).write_text(text)
        for step in steps:
            command = [str(_zig()[0]), *step]
            try:
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            except OSError as error:
                raise CompileError(f"{identity()} cannot start: {error}; reinstall it") from None
            if done.returncode == -signal.SIGKILL:
                raise CompileError(f"{identity()} was killed on {name}, perhaps for lack of memory")
            if done.returncode:
                said = (
                    f"{identity()} refused {name}. This is a bug in opforge; please report it "
                    "with the spec."
                )
                raise refusal(source, said, done.stderr, partial(compile_source, lines=False))
        return Path(folder, "k.hsaco").read_bytes(), Path(folder, "k.s").read_text()

"""Generated source, unchanged, to a shared library for the host."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from opforge.errors import CompileError
from opforge.lowering.source import Source
from opforge.runtime.cache import Binary, Key, fetch

STACK_BYTES = 128 * 1024
_HEADERS = {
    "cuda": ("lanes.h", "dialect.h", "formats.h", "cuda.h", "mma.h"),
    "hip": ("lanes.h", "dialect.h", "formats.h", "amdgcn.h", "mfma.h"),
}
_OPTIONS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w")
_SEMANTICS = ("-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-fno-exceptions")
_SANITIZE = ("-g", "-fsanitize=address,alignment", "-fno-sanitize-recover=all")


@cache
def _compiler() -> tuple[tuple[str, ...], str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    known = [["c++"], ["g++"], ["clang++"]]
    if find_spec("ziglang"):
        known.append([sys.executable, "-m", "ziglang", "cc"])
    for command in [chosen] if chosen else known:
        if shutil.which(command[0]):
            version = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
            return tuple(command), f"{version.partition(chr(10))[0]} on {platform.machine()}"
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found"
    raise CompileError(
        f"running without a GPU needs a C++17 compiler, and {missing}; install g++, clang++ "
        "or opforge's hip extra"
    )


@cache
def _simulator(vendor: str) -> str:
    folder = Path(__file__).parent
    return "".join(f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in _HEADERS[vendor])


def compile_source(source: Source) -> Binary:
    entries = [f"OF_EMU_ENTRY({k.name}, {k.arguments.name})\n" for _, k in source.kernels]
    name = source.name + source.target.source_suffix
    simulator = _simulator(source.target.vendor)
    text = f'{simulator}#line 1 "{name}"\n{source.text}\n{"".join(entries)}'
    options = (
        *_OPTIONS,
        *_SEMANTICS,
        *(_SANITIZE if os.environ.get("OPFORGE_SANITIZE") == "1" else ()),
        "-DOPFORGE_EMULATE",
        f"-DOPFORGE_WAVE={source.target.wave}",
        f"-DOPFORGE_CDNA={source.target.cdna}",
        f"-DOPFORGE_STACK_BYTES={STACK_BYTES}",
    )
    key = Key(text, options, _compiler()[1], source.target.name)
    return fetch(key, ".so", lambda: _compile(name, text, options))


def _compile(name: str, text: str, options: tuple[str, ...]) -> tuple[bytes, str]:
    command, version = _compiler()
    # A preloaded sanitizer is meant for the kernels, and would only slow the compiler.
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory(prefix="opforge-") as folder:
        Path(folder, "kernel.cpp").write_text(text)
        done = subprocess.run(
            [*command, *options, "kernel.cpp", "-o", "kernel.so"],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise CompileError(
                f"{version} refused {name}. This is a bug in opforge; please report it with the "
                f"spec.\n{done.stderr}"
            )
        return Path(folder, "kernel.so").read_bytes(), done.stderr

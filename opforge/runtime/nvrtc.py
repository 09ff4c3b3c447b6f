"""CUDA source to a cubin. NVRTC needs no driver and no GPU.

CuPy's own `RawModule(code=)` is not used, because it forces flush-to-zero and its own architecture.
"""

import os
import warnings
from dataclasses import replace
from functools import cache, partial
from typing import Any

from opforge.errors import CompileError, OpforgeWarning
from opforge.lowering.source import Source
from opforge.runtime import line_table
from opforge.runtime.cache import Binary, Key, directory, fetch
from opforge.runtime.extern_errors import refusal
from opforge.runtime.line_info import Located

# 177 and 550 are about unused names, which a skeleton leaves wherever a spec needs less than all.
_OPTIONS = ("--std=c++17", "--ptxas-options=-v", "--diag-suppress=177,550")


@cache
def _library() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise CompileError(
            f"building for CUDA needs NVRTC ({str(error).splitlines()[0]}); install opforge with "
            "its cuda13 extra, or cuda12 for a driver older than 580"
        ) from None
    # NVRTC does not tell its patch level, so the library's size stands for it.
    return nvrtc, f"NVRTC {major}.{minor} ({os.path.getsize(path) if path else 0} bytes)"


def identity() -> str:
    return _library()[1]


def compile_source(source: Source, lines: bool = True) -> Binary:
    """`lines` adds a line table, which leaves the machine code as it is."""
    located, options = Located(source), _options(source) + ("-lineinfo",) * lines
    key = Key(located.text() if lines else source.text, options, identity(), source.target.name)

    def build() -> tuple[bytes, str]:
        if lines:
            cubin, log = _compile(source, located.saved(line_table.STRIDE), options, "CUBIN")
            try:
                return line_table.mended(cubin, located.files(directory())), log
            except (ValueError, LookupError) as error:
                problem = f"opforge cannot read the line table of {identity()} ({error})"
                warnings.warn(f"{problem}, so profilers will show no lines", OpforgeWarning, 1)
        return _compile(source, source.text, _options(source), "CUBIN")

    return fetch(key, source.target.binary_suffix, build)


def loadable(source: Source, lines: bool = True) -> Binary:
    """What the card loads. For one that is later than NVRTC, that is PTX for its driver."""
    if not (later := source.target.successor):
        return compile_source(source, lines)
    if int(later.removeprefix("sm_")) not in _library()[0].nvrtcGetSupportedArchs()[1]:
        return _ptx(source)
    own = replace(source.target, compiler_arch=later)
    return compile_source(replace(source, target=own), lines)


def ptx(source: Source) -> str:
    return _ptx(source).path.read_text().rstrip("\0")


def _ptx(source: Source) -> Binary:
    options = _options(source)
    key = Key(source.text, (*options, "PTX"), identity(), source.target.name)
    return fetch(key, ".ptx", lambda: _compile(source, source.text, options, "PTX"))


def _options(source: Source) -> tuple[str, ...]:
    return (f"--gpu-architecture={source.target.compiler_arch}", *_OPTIONS)


def _compile(source: Source, text: str, options: tuple[str, ...], form: str) -> tuple[bytes, str]:
    nvrtc, name = _library()[0], source.name + source.target.source_suffix
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            said = (
                f"{identity()} refused {name}. Unless it is too old for {source.target.name}, "
                "this is a bug in opforge; please report it with the spec."
            )
            raise refusal(source, said, log, partial(compile_source, lines=False))
        result = bytearray(getattr(nvrtc, f"nvrtcGet{form}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{form}")(program, result)
        return bytes(result), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)

"""A module's machine code as text, with the spec's line of each instruction from its line table."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from opforge.errors import CompileError
from opforge.lowering.marks import Origin
from opforge.lowering.source import Source
from opforge.runtime import clang, nvrtc
from opforge.runtime.line_info import Located


class Line(NamedTuple):
    text: str
    origin: Origin | None = None


@cache
def nvdisasm() -> str:
    wheels = find_spec("nvidia")
    roots = [*(wheels.submodule_search_locations or () if wheels else ())]
    folders = [str(folder) for root in roots for folder in sorted(Path(root).glob("*/bin"))]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    path = os.pathsep.join([*folders, *os.get_exec_path(), str(toolkit)])
    if found := shutil.which("nvdisasm", path=path):
        return found
    raise CompileError("NVIDIA's assembly needs nvdisasm: pip install nvidia-cuda-nvdisasm")


def assembly(source: Source) -> list[Line]:
    """Labels and instructions. One that was inlined belongs to the spec's line that called it."""
    origins = {(origin.file, origin.line): origin for _, origin in source.origins}
    files = {path: file for file, path in Located(source).paths.items()}
    cited = re.compile(rf'({"|".join(map(re.escape, files)) or "(?!)"})(?:", line |:)(\d+)')
    lines = []
    for text, where in (_amd if source.target.cdna else _nvidia)(source):
        found = cited.search(where)
        lines.append(Line(text, origins.get((files[found[1]], int(found[2]))) if found else None))
    return lines


def _nvidia(source: Source) -> Iterator[tuple[str, str]]:
    """Each line, with what the line table says of it."""
    command = [nvdisasm(), "--print-code", "-gi", str(nvrtc.compile_source(source).path)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileError(
            f"{command[0]} cannot read {source.name} ({done.stderr.strip()}); if it is older "
            "than NVRTC: pip install --upgrade nvidia-cuda-nvdisasm"
        )
    where, used = "", False
    for line in map(str.strip, done.stdout.splitlines()):
        if line.startswith("//## File"):
            where, used = line if used else where + line, False
        elif found := re.fullmatch(r"/\*(\w+)\*/\s+(.*?) ?;", line):
            used = True
            yield f"  {found[1]}  {found[2]}", where
        elif line.startswith(".text."):
            where = ""
        elif re.fullmatch(r"\S+:", line):
            if line.startswith("$"):  # A routine of CUDA's own, which many lines may call.
                where = ""
            yield line, ""


def _amd(source: Source) -> Iterator[tuple[str, str]]:
    """The assembly that the code object is made of, less its directives and data."""
    where, inside = "", False
    for line in clang.compile_source(source).log.splitlines():
        code = " ".join(line.partition(";")[0].split())
        if "; -- Begin function" in line or code.startswith(".Lfunc_end"):
            where, inside = "", not code.startswith(".Lfunc_end")
        elif code.startswith(".loc "):
            where = line
        elif inside and re.fullmatch(r"(\w+|\.LBB\w+):", code):
            yield code, ""
        elif inside and code[:1].isalpha():
            yield f"  {code}", where

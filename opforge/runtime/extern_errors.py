"""Tells an error in the body of a user's `extern fn` from one in generated code."""

import re
from collections.abc import Callable
from dataclasses import replace

from opforge.errors import CompileError
from opforge.lowering.functions import bodies
from opforge.lowering.source import Source

_CALLER = 'extern "C" __global__ void probe(float* x) {{ *x = {}; }}\n'


def refusal(
    source: Source, said: str, log: str, compile_text: Callable[[Source], object]
) -> CompileError:
    """The error for a source that a compiler refused. `said` blames opforge.

    A stray brace or a wrong `asm` is reported far from its line, so each body is compiled alone.
    """
    origins = dict(source.origins)

    def complaint(end: int, caller: str) -> str:
        lines = source.text[:end].split("\n")
        for number, origin in origins.items():
            if number < len(lines):
                file = re.sub(r'[^ -~]|["\\]', "_", origin.file)
                lines[number - 1] = f'#line {origin.line} "{file}"\n{lines[number - 1]}'
        try:
            compile_text(replace(source, text="\n".join(lines) + caller, origins=()))
        except CompileError as error:
            return str(error).partition("\n")[2].strip() or str(error)
        return ""

    found = [body for body in bodies(source.text) if body.line in origins]
    if found and not complaint(source.text.index("#else  // extern fn "), "#endif\n"):
        for body in found:
            if words := complaint(body.end, _CALLER.format(body.call)):
                file, line, _ = origins[body.line]
                cause = f"the body of `{body.name}` does not compile for {source.target.name}"
                return CompileError(f"{file}:{line}: error: {cause}\n{words}")
    return CompileError(f"{said}\n{log}")

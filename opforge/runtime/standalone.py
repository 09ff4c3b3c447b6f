"""Source for use without opforge: how to compile it and launch it, and modules as one file."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from opforge.errors import ArgumentError
from opforge.lowering.printer import comment
from opforge.lowering.program import Copy, Fill, Launch, Program, modules_of
from opforge.lowering.source import Edited, Source, code_hash, prelude
from opforge.lowering.targets import Target
from opforge.runtime.compilers import toolchain_for

_WIDTH = 112
_UNBROKEN = "\xa0"  # A space where no line is wrapped. `comment` makes it a plain one.
_STATIC_SHARED = 48 * 1024  # The most that a CUDA kernel gets unless it asks.
_FUNCTION = re.compile(r"^(?:template <.*> )?OF_DEVICE [^(=]*?\b(\w+)\(", re.MULTILINE)
_LEGEND = {
    "ceil": "ceil(a, b) is a / b, rounded up.",
    "capacity": "capacity(n) is n, rounded up to a multiple of 2^max(0, n.bit_length() - 5).",
    "counters": "counters is 64 bytes of zeros, which the kernels leave as they found them.",
    "last_wave": "last_wave(tiles, clusters, steps, most_parts) shares out the tiles that do not "
    "fill a wave; (tiles, 0, 0, 0, steps) is a valid result, which splits none.",
    "tensor_map": "tensor_map(address, element_bytes, rows, columns, pitch_bytes, box_rows, "
    "box_columns, l2_promotion_bytes) is a tiled CUtensorMap, swizzled over the box's width.",
}

Symbols = Mapping[tuple[Source, str], tuple[str, str]]  # By role: the kernel's, and its struct's.


def standalone(programs: Sequence[Program], suffix: str | None = None) -> str:
    """Their modules as one file. Its names end in `suffix`: by default, a hash of the code.

    So the files of any ops, for one target, can be linked together or included side by side.
    """
    modules = modules_of(programs)
    target, shared = modules[0].target, prelude(modules[0].target)
    if suffix is None:
        suffix = "_" + code_hash(programs[0].name, *(module.text for module in modules))[:8]
    symbols, titles, bodies = {}, [], []
    for at, module in enumerate(modules):
        twins = sum(earlier.name == module.name for earlier in modules[:at])
        number = f"_{twins + 1}" * bool(twins)
        title, own = _around(module, shared)
        space, body = f"opforge{suffix}::{module.name}{number}", _unhidden(own, shared)
        titles.append(title.strip() + "\n")
        for role, kernel in module.kernels:
            symbol = f"{kernel.name}{number}{suffix}"
            symbols[module, role] = symbol, f"{space}::{kernel.arguments.name}"
            body = re.sub(rf"\b{kernel.name}(?=\(const )", symbol, body)
        bodies.append(f"namespace {space} {{\n\n{body}\n\n}}  // namespace {space}\n")
    guard, file = f"OPFORGE_PRELUDE_{target.name.upper()}", f"op{target.source_suffix}"
    head = "".join(titles) + header(programs, target, file, symbols)
    return "\n".join([head, f"#ifndef {guard}\n#define {guard}\n\n{shared}\n#endif\n", *bodies])


def compile_command(target: Target, file: str) -> list[str]:
    """It gives an object file for CUDA, and a code object for HIP."""
    if target.cdna:  # With a fixed `cuid`, every file would define the same symbol.
        options = [word for word in toolchain_for(target).command if not word.startswith("-cuid")]
        return [*options, "-c", file]
    # For sm_90a, `-arch` would also build PTX for plain sm_90, which has no wgmma.
    code = f"arch={target.compiler_arch.replace('sm', 'compute')},code={target.compiler_arch}"
    return ["nvcc", "-std=c++17", "-gencode", code, "-diag-suppress=177,550", "-c", file]


def header(programs: Sequence[Program], target: Target, file: str, symbols: Symbols) -> str:
    """Comment lines, with the launches of the kernels that have `symbols`."""
    launches = [line for program in programs for line in _launches(program, symbols)]
    words = set(re.findall(r"\w+", " ".join(launches)))
    notes = [
        "",
        "The spec's statements are quoted above their code, under headings that start with "
        '"---- The spec". A name x of the spec is x_ here, and x\' is x_next_.',
        "",
        "Each kernel takes one struct by value. The launches below are in running order, as Python "
        "expressions of the call's sizes, addresses and parameters. `processors` counts the "
        "chip's SMs or compute units. Scratch buffers are aligned to 256 bytes.",
        *(f"  {text}" for name, text in _LEGEND.items() if name in words),
        *launches,
    ]
    command = ["", "Compile it with:", f"  {' '.join(compile_command(target, file))}"]
    lines = [*command, *(part for note in notes for part in _wrapped(note))]
    return "".join(f"{comment(line)}\n" for line in lines)


def _wrapped(line: str) -> list[str]:
    indent = len(line) - len(line.lstrip())
    hanging = " " * (indent and indent + 4)
    return textwrap.wrap(line, _WIDTH, subsequent_indent=hanging, break_on_hyphens=False) or [""]


def _around(module: Source, shared: str) -> tuple[str, str]:
    """What comes before the prelude, and what after."""
    generated = module.generated if isinstance(module, Edited) else module
    if isinstance(module, Edited) and shared not in module.text:
        raise ArgumentError(
            f"{module.path} changes the prelude, so it cannot share a file with other modules; "
            "compile it by itself, with the command at its top"
        )
    return generated.text.partition(shared)[0], module.text.partition(shared)[2]


def _unhidden(own: str, shared: str) -> str:
    """In a namespace, an overload of one of the prelude's functions would hide the others."""
    hidden = sorted(set(_FUNCTION.findall(own)) & set(_FUNCTION.findall(shared)))
    return ("".join(f"using ::{name};\n" for name in hidden) + "\n" + own.strip()).lstrip()


def _launches(program: Program, symbols: Symbols) -> Iterator[str]:
    steps = [
        step
        for step in program.steps
        if not isinstance(step, Launch) or (program.modules[step.module], step.role) in symbols
    ]
    if not any(isinstance(step, Launch) for step in steps):
        return
    yield from ("", program.name)
    yield from (f"  requires {guard}" for guard in program.guards)
    yield from (f"  {name} = {value}" for name, value in program.values)
    yield from (
        f"  {name} = scratch of {size} bytes" for name, size in program.scratch if size != "0"
    )
    before: tuple[str, dict[str, str]] = "", {}
    described = set()
    for step in steps:
        when = f", if {step.when}" * bool(step.when)
        if isinstance(step, Fill):
            yield f"  zero {step.nbytes} bytes of {step.to}{when}"
        elif isinstance(step, Copy):
            yield f"  copy {step.nbytes} bytes from {step.source} to {step.to}{when}"
        else:
            module, kernel = program.modules[step.module], program.kernel(step)
            symbol, struct = symbols[module, step.role]
            given = dict(
                zip((f.name for f in kernel.arguments.fields), step.arguments, strict=True)
            )
            asks = kernel.shared_bytes > _STATIC_SHARED and not module.target.cdna
            arguments, before = _arguments(struct, given, before), (struct, given)
            if (symbol, step.grid) in described:
                yield f"  launch {symbol} again{when}; arguments: {arguments}"
                continue
            described.add((symbol, step.grid))
            yield f"  launch {symbol}{when}"
            yield f"    grid: ({', '.join((*step.grid, '1', '1')[:3])})"
            yield f"    block: {kernel.threads} threads"
            yield f"    dynamic shared memory: {kernel.shared_bytes} bytes" + asks * (
                ", once cudaFuncAttributeMaxDynamicSharedMemorySize allows that"
            )
            yield f"    arguments: {arguments}"


def _arguments(struct: str, given: dict[str, str], before: tuple[str, dict[str, str]]) -> str:
    if struct != before[0]:
        fields = (name if name == text else f"{name}={text}" for name, text in given.items())
        return f"{struct} {{{', '.join(each.replace(' ', _UNBROKEN) for each in fields)}}}"
    changed = [f"{name}={text}" for name, text in given.items() if text != before[1][name]]
    return "as above" + f", but {', '.join(changed)}" * bool(changed)

"""Picks an op of a module and a variant of it, and gives its IR for one architecture."""

from collections.abc import Mapping
from dataclasses import replace

from opforge.dsl import checked, ir
from opforge.dsl.diagnostics import Problem, Report, closest
from opforge.dsl.dtypes import OCP_OF
from opforge.dsl.folding import Folder
from opforge.dsl.loader import Module
from opforge.dsl.platforms import FNUZ_ARCH, VENDOR_OF
from opforge.dsl.specialize import specialize
from opforge.dsl.variants import choose
from opforge.errors import VariantError


def resolve(module: Module, op: str | None, arch: str, choices: Mapping[str, object]) -> ir.Op:
    """Raises `VariantError` for a wrong request, and `SpecError` for a dtype that `arch` lacks."""
    definition = pick(module, op)
    if arch not in VENDOR_OF:
        raise VariantError(f"unknown architecture {arch!r}. Known: {', '.join(VENDOR_OF)}")
    try:
        variant = choose(definition.name, definition.interface, arch, choices)
        folder = Folder(dict(variant.values), arch)
        result = specialize(definition, variant, folder)
    except Problem as problem:
        raise problem.as_error() from None
    _check_dtypes(folder, arch)
    aliases = dict.fromkeys(line for _, meaning in folder.types_used for line in meaning.reasons)
    reasons = (*variant.reasons, *aliases, *dict.fromkeys(folder.notes))
    return replace(result, variant=replace(variant, reasons=reasons))


def pick(module: Module, name: str | None) -> checked.Op:
    ops = module.ops
    if not ops:
        raise VariantError(f"{module.name} defines no embedding, optimizer, gemm or quantizer")
    if name is None and len(ops) > 1:
        raise VariantError(f"{module.name} has several ops; choose one of {', '.join(ops)}")
    if name is not None and name not in ops:
        hint = f" (did you mean `{match}`?)" if (match := closest(str(name), ops)) else ""
        raise VariantError(f"{module.name} has no op `{name}`{hint}. Its ops: {', '.join(ops)}")
    return ops[name or next(iter(ops))].definition


def _check_dtypes(folder: Folder, arch: str) -> None:
    report = Report()
    for use, meaning in folder.types_used:
        if meaning.dtype in OCP_OF and arch != FNUZ_ARCH:
            fix = f"write `{OCP_OF[meaning.dtype]}`, which is {meaning.dtype} on {FNUZ_ARCH}"
            report.add(use.loc, f"{arch} has no {meaning.dtype}", fix)
    report.raise_any()

"""Whether a checkpoint was trained by an op's equations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from opforge.dsl import ir
from opforge.dsl.loader import load_module, standard_specs
from opforge.dsl.reference.signature import fingerprint, same_fingerprint, signature
from opforge.dsl.resolve import resolve

_CORRECTED = Path(__file__).with_name("corrected.op")


def trained_by(
    op: ir.Embedding,
    spec: str,
    parameters: Mapping[str, float],
    saved_signature: Sequence[float],
    saved_fingerprint: float | None,
) -> bool:
    """The other arguments are the file's. The earliest files have no fingerprint."""

    def signs(candidate: ir.Embedding) -> bool:
        known = {param.name: param.default for param in candidate.params if param.used}
        values = {name: parameters.get(name, default) for name, default in known.items()}
        if None in values.values():
            return False
        here = signature(candidate, {name: x for name, x in values.items() if x is not None})
        return len(here) == len(saved_signature) and np.allclose(
            here, saved_signature, rtol=1e-6, atol=1e-9, equal_nan=True
        )

    def alike(candidate: ir.Embedding) -> bool:
        return same_fingerprint(fingerprint(candidate, parameters), fingerprint(op, parameters))

    if saved_fingerprint is not None:
        return same_fingerprint(saved_fingerprint, fingerprint(op, parameters)) and signs(op)
    # Small parameters hide equations from a signature, but a standard spec is known by its name.
    name, *words = spec.split()
    variant = {axis: value for axis, _, value in (word.partition("=") for word in words)}
    named = _op(f"std.{name}", name, variant) if f"std.{name}" in standard_specs() else None
    is_standard = named and named.variant.of(name) == spec != op.variant.of(op.name)
    if named and is_standard and signs(named) and not alike(named):
        return False
    if signs(op):
        return True
    name = op.optimizer.name if op.optimizer else ""
    before = _op(_CORRECTED, name, dict(op.variant.values))
    now = before and _op(f"std.{name}", name, dict(op.variant.values))
    return bool(before and now and alike(_updated_by(op, now)) and signs(_updated_by(op, before)))


def _op(file: str | Path, name: str, variant: Mapping[str, str]) -> ir.Embedding | None:
    """With as much of `variant` as it has."""
    module = load_module(file)
    if name not in module.ops:
        return None
    axes = module.ops[name].axes
    op = resolve(module, name, "sm_90", {a: x for a, x in variant.items() if x in axes.get(a, ())})
    return op if isinstance(op, ir.Embedding) else None


def _updated_by(op: ir.Embedding, other: ir.Embedding) -> ir.Embedding:
    params = {p.name: p for p in op.params} | {p.name: p for p in other.params if p.used}
    return replace(op, params=tuple(params.values()), optimizer=other.optimizer)

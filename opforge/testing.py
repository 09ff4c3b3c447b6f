"""Holds an op's kernels against your own version of it, in one line of a test."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opforge.api.embedding import EmbeddingOp
from opforge.api.op import Op
from opforge.api.parameters import broken_rules, placeholders
from opforge.errors import ArgumentError
from opforge.runtime.arguments import real_number, whole_number
from opforge.verify import against_embedding, against_tensors
from opforge.verify.function import Function, Terms

__all__ = ["check"]


def check(
    op: Op[Any],
    function: Callable[..., Any],
    /,
    *,
    parameters: Mapping[str, float] | None = None,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    seed: int = 0,
    **more_parameters: float,
) -> None:
    """Raises `AssertionError` unless the kernels give what `function` does, on awkward inputs.

    `function` is written in NumPy or PyTorch. For a GEMM or a quantizer it takes the inputs in
    order, and gives the outputs. For an optimizer it takes rows and their gradients, `(w, g)`, and
    gives the new rows and states. For a lookup it takes `(w, ids, offsets)`. It gets the parameters
    and states that it names.

    The tolerance is what f32 and the op's dtypes allow, and `rtol` and `atol` add to it. `sizes`
    and `inputs` take the place of those that would be drawn.
    """
    __tracebackhide__ = True
    if not isinstance(op, Op):
        hint = "; `.op()` gives one" * hasattr(op, "ops")
        raise ArgumentError(f"op is {op!r:.60}; expected an op of a spec{hint}")
    for name, value in (("sizes", sizes), ("inputs", inputs), ("parameters", parameters)):
        if not isinstance(value, Mapping | None):
            raise ArgumentError(f"{name} is a {type(value).__name__}; expected a dict, by name")
    if min(real_number("rtol", rtol), real_number("atol", atol)) < 0:
        raise ArgumentError("rtol and atol cannot be negative")
    rng = np.random.default_rng(whole_number("seed", seed, 0, 2**63))
    own, given = Function(function), {**(parameters or {}), **more_parameters}
    family: Any = against_embedding if isinstance(op, EmbeddingOp) else against_tensors
    for turn, values in enumerate(_settings(op, own, given)):
        terms = Terms(values, sizes or {}, inputs or {}, rtol, atol, rng, usual=not turn)
        if difference := family.difference(op, own, terms):
            raise AssertionError(difference)


def _settings(
    op: Op[Any], function: Function, given: Mapping[str, float]
) -> Iterator[dict[str, float]]:
    """The usual values, and then others for those that are open: a default of 0 hides its term."""
    spec = op._ir
    if unknown := given.keys() - (known := [param.name for param in spec.params]):
        has = ", ".join(known) or "none"
        raise ArgumentError(f"{spec.name} has no parameter {min(unknown)}; it has {has}")
    fixed = {name: real_number(name, value) for name, value in given.items()}
    usual = {p.name: p.default for p in spec.params if p.default is not None}
    yield (usual := usual | placeholders(spec, fixed) | fixed)
    others = dict(usual)
    for name in (p.name for p in spec.params if p.used and p.name not in fixed):
        tried = (2.0,) if abs(usual[name]) > 1e30 else (0.75 * usual[name] or 0.125, 1.0)
        legal = (x for x in tried if not broken_rules(spec, others, {name: x}))
        others[name] = next(legal, usual[name]) if function.names(name) else usual[name]
    if others != usual:
        yield others

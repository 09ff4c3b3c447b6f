"""Checks the values that a caller gives to an embedding's parameters."""

import difflib
import warnings
from collections.abc import Mapping
from typing import Any

from opforge.dsl import ir
from opforge.errors import ArgumentError, OpforgeWarning
from opforge.runtime.arguments import real_number


def checked_parameters(
    op: ir.Embedding, parameters: Mapping[str, Any], stacklevel: int
) -> dict[str, float]:
    """Those that this variant reads. `stacklevel` counts from here."""
    known, checked = {param.name: param for param in op.params}, {}
    for name, value in parameters.items():
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {near[0]}?" if near else f"it has {', '.join(known) or 'none'}"
            raise ArgumentError(f"{op.name} has no parameter {name}; {hint}")
        number = real_number(name, value)
        if known[name].used:
            checked[name] = number
        elif number != known[name].default:
            message = f"{name} has no effect in this variant of {op.name}"
            warnings.warn(message, OpforgeWarning, stacklevel=stacklevel)
    return checked


def initial_parameters(
    op: ir.Embedding, parameters: Mapping[str, Any], stacklevel: int
) -> dict[str, float]:
    """The same, with the defaults of the others."""
    defaults = {p.name: p.default for p in op.params if p.used}
    given = defaults | checked_parameters(op, parameters, stacklevel + 1)
    if missing := [name for name, value in given.items() if value is None]:
        raise ArgumentError(f"{op.name} has no default for {missing[0]}; pass {missing[0]}=")
    return {name: value for name, value in given.items() if value is not None}

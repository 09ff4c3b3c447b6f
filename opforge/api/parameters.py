"""Checks the values that a caller gives to an op's parameters."""

import difflib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.embedding import initial_values
from opforge.dsl.reference.scalars import failing
from opforge.errors import ArgumentError, OpforgeWarning
from opforge.runtime.arguments import real_number

_PLACEHOLDERS = (0.1, 0.01, 0.5, 1.0, 1e-4, -0.1)


def check_ranges(
    op: ir.Op, changed: Mapping[str, float], others: Mapping[str, float] | None = None
) -> None:
    """Refuses `changed` if, beside the `others`, it breaks a `require` of the spec."""
    if broken := broken_rules(op, others or {}, changed):
        raise ArgumentError(f"{op.name} refuses {broken[0]}")


def checked_parameters(
    op: ir.Embedding, parameters: Mapping[str, Any], current: Mapping[str, float], stacklevel: int
) -> dict[str, Any]:
    """Those that this variant reads. `stacklevel` counts from here."""
    checked = _read(op, parameters, stacklevel + 1)
    if op.per_table or tuple in map(type, checked.values()):
        checked = as_held(checked, current)
        check_each_table(op, checked, current)
    else:
        check_ranges(op, checked, current)
    return checked


def as_held(given: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """With a tuple just where `current` has one. A single number is then every table's."""
    found = dict(given)
    for name, value in given.items():
        if type(now := current.get(name)) is tuple:
            found[name] = value if type(value) is tuple else (value,) * len(now)
            _check_length(name, found[name], len(now))
        elif type(value) is tuple:
            raise ArgumentError(
                f"{name} has a value for each table, but these tables share one; give {name} as a "
                "list when they are made"
            )
    return found


def of_table(values: Mapping[str, Any], table: int) -> dict[str, float]:
    return {name: x[table] if type(x) is tuple else x for name, x in values.items()}


def check_each_table(
    op: ir.Embedding, changed: Mapping[str, Any], others: Mapping[str, Any]
) -> None:
    lists = [x for x in (*changed.values(), *others.values()) if type(x) is tuple]
    for table in range(len(lists[0]) if lists else 1):
        if broken := broken_rules(op, of_table(others, table), of_table(changed, table)):
            place = f"for table {table}, " * bool(lists)
            raise ArgumentError(f"{place}{op.name} refuses {broken[0]}")


def _check_length(name: str, values: tuple[float, ...], tables: int) -> None:
    if len(values) != tables:
        raise ArgumentError(
            f"{name} has {len(values)} values; expected one, or {tables}: each table's"
        )


def with_per_table(op: ir.Embedding, values: Mapping[str, Any]) -> ir.Embedding:
    """The op whose kernels take these values."""
    return replace(
        op, per_table=tuple(p.name for p in op.params if type(values.get(p.name)) is tuple)
    )


def _check_per_table(op: ir.Embedding, name: str, values: tuple[float, ...], tables: int) -> None:
    if not tables:
        raise ArgumentError(f"{name} is a list; expected a real number")
    _check_length(name, values, tables)
    optimizer = op.optimizer
    shared = {"pooling": [op.coef, op.pooling], "`dy'`": [op.upstream]}
    for state in optimizer.states if optimizer else ():
        shared[f"the first value of {state.name}"] = [state.initial]
    for aggregate in optimizer.aggregates if optimizer else ():
        shared[f"the global {aggregate.name}"] = [aggregate.body, aggregate.period]
    for what, formulas in shared.items():
        if any(formula and name in ir.inputs_of(formula) for formula in formulas):
            raise ArgumentError(
                f"{name} cannot differ between tables, since {what} reads it; make a group for each"
            )


def initial_parameters(
    op: ir.Embedding, parameters: Mapping[str, Any], stacklevel: int, tables: int = 0
) -> dict[str, Any]:
    """The same, with the defaults of the others. Given `tables`, each may have its own value."""
    defaults = {p.name: p.default for p in op.params if p.used}
    given = defaults | _read(op, parameters, stacklevel + 1)
    if missing := [name for name, value in given.items() if value is None]:
        raise ArgumentError(f"{op.name} has no default for {missing[0]}; pass {missing[0]}=")
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        if isinstance(value, tuple):
            _check_per_table(op, name, value, tables)
    check_each_table(op, values, {})
    initials = initial_values(op, values)
    for state in op.optimizer.states if op.optimizer else ():
        written = state.initial and isinstance(state.initial.result, ir.Const)  # Such as `inf`.
        if not (state.dtype.fits(first := initials[state.name]) or written):
            raise ArgumentError(f"{state.name} would start at {first}, which {state.dtype} lacks")
    return values


def placeholders(op: ir.Op, given: Mapping[str, float] | None = None) -> dict[str, float]:
    """Values for the parameters that are not `given` and have no default. They are for trials.

    Each is the first that suits the spec's rules, among some usual ones and those near the rules'
    own numbers.
    """
    fixed = dict(given or {})
    unset = [p.name for p in op.params if p.used and p.default is None and p.name not in fixed]
    parts = (node for rule in op.constraints for node in ir.walk(rule.condition))
    edges = sorted({float(node.value) for node in parts if isinstance(node, ir.Const)})
    between = [(low + high) / 2 for low, high in pairwise(edges)]
    tried = (*_PLACEHOLDERS, *between, *(edge * factor for factor in (1, 2, 0.5) for edge in edges))
    values = dict.fromkeys(unset, tried[0])
    for name in unset:
        values[name] = min(tried, key=lambda x: len(broken_rules(op, fixed | values, {name: x})))
    return values


def _read(op: ir.Embedding, parameters: Mapping[str, Any], stacklevel: int) -> dict[str, Any]:
    known, checked = {param.name: param for param in op.params}, dict[str, Any]()
    for name, value in parameters.items():
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {near[0]}?" if near else f"it has {', '.join(known) or 'none'}"
            raise ArgumentError(f"{op.name} has no parameter {name}; {hint}")
        number = real_number(name, value) if type(value) is float else _numbers(name, value)
        if known[name].used:
            checked[name] = number
        elif number != known[name].default:
            message = f"{name} has no effect in this variant of {op.name}"
            warnings.warn(message, OpforgeWarning, stacklevel=stacklevel)
    return checked


def _numbers(name: str, value: Any) -> float | tuple[float, ...]:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return tuple(real_number(f"{name}[{table}]", x) for table, x in enumerate(value))
    return real_number(name, value)


def broken_rules(op: ir.Op, values: Mapping[str, float], changed: Mapping[str, float]) -> list[str]:
    """The values that each broken rule reads, and its reason."""
    if not (numbers := failing(op, values, changed)):
        return []
    known = {param.name: param.default for param in op.params if param.default is not None}
    known |= {**values, **changed}
    return [
        f"{', '.join(f'{name}={known[name]!r}' for name in rule.names)}: {rule.reason}"
        for rule in map(op.constraints.__getitem__, numbers)
        if known.keys() >= {*rule.names}
    ]

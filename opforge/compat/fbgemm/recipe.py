"""From FBGEMM's arguments to a spec, its variant and its parameters."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any

from opforge.api.embedding import EmbeddingOp
from opforge.api.spec import Spec, load, loads
from opforge.compat.fbgemm import options
from opforge.compat.fbgemm.options import OptimType, SparseType, WeightDecayMode, member
from opforge.errors import ArgumentError
from opforge.lowering.marks import spec_path
from opforge.runtime.arguments import real_number

_STANDARD = {
    "EXACT_SGD": "sgd",
    "EXACT_ADAGRAD": "adagrad",
    "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad",
    "ADAM": "adam",
    "PARTIAL_ROWWISE_ADAM": "partial_rowwise_adam",
    "LAMB": "lamb",
    "PARTIAL_ROWWISE_LAMB": "partial_rowwise_lamb",
    "LARS_SGD": "lars",
    "NONE": "tables",
}
# Our name for each of FBGEMM's numbers.
PARAMETERS = {
    "learning_rate": "lr",
    "eps": "eps",
    "weight_decay": "wd",
    "beta1": "b1",
    "beta2": "b2",
    "momentum": "momentum",
    "eta": "eta",
    "max_norm": "max_norm",
    "max_gradient": "max_gradient",
}
_FLOATS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16"}
_DECAYS = {
    "NONE": "none",
    "L2": "l2",
    "DECOUPLE": "decoupled",
    "DECOUPLE_GLOBAL": "global",
    "ADAGRADW": "adagradw",
}
_LR_MODES = {
    "EQUAL": "equal",
    "TAIL_ID_LR_INCREASE": "tail_increase",
    "TAIL_ID_LR_DECREASE": "tail_decrease",
    "COUNTER_SGD": "counter_sgd",
}
_NEEDS = {
    WeightDecayMode.COUNTER: "counter_based_regularization",
    WeightDecayMode.COWCLIP: "cowclip_regularization",
    WeightDecayMode.DECOUPLE_GLOBAL: "global_weight_decay",
}
# Changes to the standard specs. Where FBGEMM's formula does not train, they refuse it.
_EDITS = {
    "rowwise_adagrad_counter": {
        "max(row: count)": "max(row: count + 1)",  # So that it is the buffer `max_counter`.
        "1 + max_count": "max_count",
        "  state": "  require not decay in {l2, decoupled} or halflife >= 0 or wd == 0 because "
        '"with a negative counter_halflife, FBGEMM\'s weight decay grows weights"\n  state',
    },
    "rowwise_adagrad_cowclip": {
        "  state": "  require max(norm_coef, lower_bound) > 0 because "
        '"FBGEMM would clip every step to 0; set weight_norm_coefficient or lower_bound"\n  state',
    },
}


class Default(float):
    """One of FBGEMM's defaults. It does not override that of a user's spec."""


@dataclass(frozen=True)
class Recipe:
    """`spec` is a user's, or the text of a standard one."""

    spec: Spec | str
    variant: Mapping[str, object]
    parameters: Mapping[str, float]
    prefixes: Mapping[str, str] = field(default_factory=dict)  # FBGEMM's name for each state.

    def op(self, weighted: bool) -> EmbeddingOp:
        spec = _loaded(self.spec) if isinstance(self.spec, str) else self.spec
        more = {"weighted": weighted} if "weighted" in _axes(spec) else {}
        op: EmbeddingOp = spec.op(**self.variant, **more)
        return op


def refuse(name: str, value: Any, reason: str) -> ArgumentError:
    shown = f"{type(value).__name__}.{value.name}" if isinstance(value, Enum) else f"{value!r:.60}"
    return ArgumentError(f"{name}={shown} is not supported: {reason}")


def recipe(given: Mapping[str, Any], cached: bool) -> Recipe:
    """`given` has the constructor's arguments."""
    mode = member("weight_decay_mode", given["weight_decay_mode"], WeightDecayMode)
    for other, name in _NEEDS.items():
        if mode is other and given[name] is None:
            raise ArgumentError(f"weight_decay_mode={mode.name} needs {name}")
        if mode is not other and given[name] is not None:
            raise ArgumentError(f"{name} needs weight_decay_mode={other.name}")
    extra = given["extra_optimizer_config"] or options.UserEnabledConfigDefinition()
    if extra.use_writeback_bwd_prehook:
        raise refuse("use_writeback_bwd_prehook", True, "write to split_embedding_weights()")
    numbers = {ours: given[theirs] for theirs, ours in PARAMETERS.items()}
    for theirs in PARAMETERS:
        real_number(theirs, given[theirs])
    choices, optimizer = _table_choices(given, cached), given["optimizer"]
    if isinstance(optimizer, Spec | str | os.PathLike):
        spec = optimizer if isinstance(optimizer, Spec) else load(optimizer)
        for name, value in (
            ("weight_decay_mode", mode or None),
            ("optimizer_state_dtypes", given["optimizer_state_dtypes"]),
            ("use_rowwise_bias_correction", extra.use_rowwise_bias_correction or None),
        ):
            if value is not None:
                raise refuse(name, value, "choose a spec's variant in optimizer_options")
        return _of_spec(spec, choices, numbers, dict(given["optimizer_options"] or {}))
    if given["optimizer_options"]:
        raise ArgumentError("optimizer_options needs a spec as the optimizer")
    kind = member("optimizer", optimizer, OptimType)
    if kind.name not in _STANDARD:
        raise refuse("optimizer", kind, f"use {', '.join(_STANDARD)} or a spec")
    name, variant = _STANDARD[kind.name], {axis: value for axis, value, _ in choices.values()}
    if kind is OptimType.EXACT_ROWWISE_ADAGRAD:
        name = _rowwise_adagrad(given, mode, variant, numbers)
    elif mode in _NEEDS:
        raise ArgumentError(f"weight_decay_mode={mode.name} needs EXACT_ROWWISE_ADAGRAD")
    if extra.use_rowwise_bias_correction:
        if kind is not OptimType.ADAM:
            raise ArgumentError("use_rowwise_bias_correction needs optimizer=ADAM")
        variant["bias_correction"] = "rowwise"
    two = "adam" in name or "lamb" in name
    prefixes = {"m": "momentum1", "v": "momentum2" if two else "momentum1"}
    prefixes |= {"last": "prev_iter", "count": "row_counter"}
    text = _with_state_dtypes(name, kind, prefixes, given["optimizer_state_dtypes"])
    for old, new in _EDITS.get(name, {}).items():
        text = text.replace(old, new, 1)
    if not given["stochastic_rounding"]:
        text = text.replace("round stochastic", "round nearest")
    used = Recipe(text, variant, {}).op(False).parameters
    return Recipe(text, variant, {p: float(numbers[p]) for p in used if p in numbers}, prefixes)


def _table_choices(given: Mapping[str, Any], cached: bool) -> dict[str, tuple[str, object, Any]]:
    """For each of these arguments: an axis of std.tables, its value, and the argument's own."""

    def chosen(name: str, values: Mapping[str, str]) -> str:
        found = member(name, given[name], SparseType)
        if found.name not in values:
            raise refuse(name, found, f"use {', '.join(values)}")
        return values[found.name]

    table = chosen("weights_precision", _FLOATS | {"NFP8": "fp8"})
    pooling = member("pooling_mode", given["pooling_mode"], options.PoolingMode)
    choices: dict[str, tuple[str, object]] = {
        "weights_precision": ("wt", table),
        "output_dtype": ("output_type", chosen("output_dtype", _FLOATS)),
        "pooling_mode": ("pooling", pooling.name.lower()),
        "gradient_clipping": ("clip", bool(given["gradient_clipping"])),
    }
    stochastic = given["stochastic_rounding"]
    choices["stochastic_rounding"] = ("rounding", "stochastic" if stochastic else "nearest")
    if cached:
        cache = table
        if given["cache_precision"] is not None:
            cache = chosen("cache_precision", _FLOATS | {"NFP8": "fp8"})
        if cache != table and (cache, table) != ("f16", "fp8") and cache != "f32":
            raise refuse("cache_precision", given["cache_precision"], "it cannot hold the weights")
        cache = "f16" if cache == "fp8" else "like_table" if cache == table else cache
        choices["cache_precision"] = ("cache", cache)
    return {name: (*choice, given[name]) for name, choice in choices.items()}


def _rowwise_adagrad(
    given: Mapping[str, Any],
    mode: WeightDecayMode,
    variant: dict[str, object],
    numbers: dict[str, float],
) -> str:
    """Adds to `variant` and `numbers`, and gives the spec's name."""
    rules = given.get(_NEEDS.get(mode, ""))
    if mode not in (WeightDecayMode.COUNTER, WeightDecayMode.COWCLIP):
        variant |= {"decay": _DECAYS[mode.name], "cap_norm": numbers["max_norm"] > 0}
        if rules:
            numbers |= {"start_step": rules.start_iter, "lower_bound": rules.lower_bound}
        return "rowwise_adagrad"
    assert rules is not None
    decay = member(
        "counter_weight_decay_mode", rules.counter_weight_decay_mode, options.CounterWeightDecayMode
    )
    variant["decay"], numbers["halflife"] = _DECAYS[decay.name], rules.counter_halflife
    if mode is WeightDecayMode.COWCLIP:
        if decay is options.CounterWeightDecayMode.ADAGRADW:
            raise refuse("counter_weight_decay_mode", decay, "it needs weight_decay_mode=COUNTER")
        numbers |= {"norm_coef": rules.weight_norm_coefficient, "lower_bound": rules.lower_bound}
        return "rowwise_adagrad_cowclip"
    lr_mode = member("learning_rate_mode", rules.learning_rate_mode, options.LearningRateMode)
    tail = rules.tail_id_threshold
    variant |= {"lr_mode": _LR_MODES[lr_mode.name], "tail": "ratio" if tail.is_ratio else "count"}
    numbers |= {
        "adjustment_step": rules.adjustment_iter,
        "adjustment_ub": rules.adjustment_ub,
        "tail_threshold": tail.val,
        "max_count_period": rules.max_counter_update_freq,
    }
    return "rowwise_adagrad_counter"


def _with_state_dtypes(
    name: str, kind: OptimType, prefixes: Mapping[str, str], dtypes: Mapping[str, Any] | None
) -> str:
    """The text of a standard spec, with its states stored as FBGEMM stores them."""
    text = spec_path(f"std.{name}").read_text()
    text = re.sub(r"(state \w+): i64", r"\1: f32", text)
    if dtypes and kind is not OptimType.PARTIAL_ROWWISE_ADAM:
        raise refuse("optimizer_state_dtypes", dtypes, "it needs optimizer=PARTIAL_ROWWISE_ADAM")
    states = {prefixes[state]: state for state in "mv"}
    for prefix, dtype in (dtypes or {}).items():
        found = member("optimizer_state_dtypes", dtype, SparseType).name
        if prefix not in states or found not in ("FP32", "BF16"):
            raise refuse("optimizer_state_dtypes", dtypes, "a momentum can be FP32 or BF16")
        stored = f"{_FLOATS[found]} round stochastic"
        text = re.sub(rf"(state {states[prefix]}\b.*): .* =", rf"\1: {stored} =", text)
    return text


def _of_spec(
    spec: Spec,
    choices: Mapping[str, tuple[str, object, Any]],
    numbers: Mapping[str, float],
    own: dict[str, Any],
) -> Recipe:
    axes = _axes(spec)
    taken = {axis: name for name, (axis, _, _) in choices.items()} | {"weighted": "forward"}
    if both := sorted(set(own) & set(taken) & axes):
        raise ArgumentError(f"optimizer_options has {both[0]}, which follows from {taken[both[0]]}")
    variant = {axis: value for axis, value, _ in choices.values() if axis in axes}
    variant |= {axis: own.pop(axis) for axis in axes & set(own)}
    op = Recipe(spec, variant, {}).op(False)
    if not isinstance(op, EmbeddingOp):
        raise ArgumentError(f"optimizer is {op!r}; expected an optimizer or an embedding")
    checked = op._expected
    # A spec with its own `embedding` block may have settled these.
    table, pooling = checked.table, "sum" if checked.pooled else "none"
    fixed = {
        "wt": "fp8" if table.dtype.is_fp8 else table.dtype.name,
        "output_type": checked.output.name,
        "pooling": pooling,
        "clip": False,
        "rounding": "stochastic" if table.stochastic else "nearest",
        "cache": "like_table" if checked.cache.dtype == table.dtype else checked.cache.dtype.name,
    }
    for name, (axis, value, argument) in choices.items():
        exact = axis == "rounding" and fixed["wt"] == "f32"
        if axis not in axes and value != fixed[axis] and not exact:
            raise refuse(name, argument, f"{op.name} has no variant {axis}, and is {fixed[axis]}")
    parameters = {}
    for theirs, ours in PARAMETERS.items():
        if not isinstance(numbers[ours], Default):
            if ours not in op.parameters:
                raise refuse(theirs, numbers[ours], f"{op.name} reads no parameter {ours}")
            parameters[ours] = float(numbers[ours])
        elif op.parameters.get(ours, 0) is None:
            parameters[ours] = float(numbers[ours])
    return Recipe(spec, variant, parameters | own)


def _axes(spec: Spec) -> set[str]:
    return {axis for axes in spec.ops.values() for axis in axes}


_loaded = cache(loads)

"""Twenty three-step training runs recorded from FBGEMM 1.6.0, each as a standard spec's variant."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.loader import load_module
from opforge.dsl.reference import Batch
from opforge.dsl.resolve import resolve

with np.load(Path(__file__).parent / "data" / "fbgemm-runs.npz") as _file:
    _ARRAYS = dict(_file)
_RECORDED = json.loads(str(_ARRAYS["cases"]))
NAMES = tuple(_RECORDED)

# Our spec, and our name for each state in FBGEMM's order.
_OPTIMIZERS = {
    "EXACT_SGD": ("sgd", ()),
    "EXACT_ADAGRAD": ("adagrad", ("v",)),
    "EXACT_ROWWISE_ADAGRAD": ("rowwise_adagrad", ("v",)),
    "COUNTER": ("rowwise_adagrad_counter", ("v", "last", "count")),
    "COWCLIP": ("rowwise_adagrad_cowclip", ("v", "last", "count")),
    "ADAM": ("adam", ("m", "v")),
    "PARTIAL_ROWWISE_ADAM": ("partial_rowwise_adam", ("m", "v")),
    "LAMB": ("lamb", ("m", "v")),
    "PARTIAL_ROWWISE_LAMB": ("partial_rowwise_lamb", ("m", "v")),
    "LARS_SGD": ("lars", ("m",)),
}
_PARAMS = {
    "learning_rate": "lr",
    "eps": "eps",
    "weight_decay": "wd",
    "eta": "eta",
    "max_norm": "max_norm",
    "max_gradient": "max_gradient",
    "counter_halflife": "halflife",
    "adjustment_iter": "adjustment_step",
    "adjustment_ub": "adjustment_ub",
    "max_counter_update_freq": "max_count_period",
    "weight_norm_coefficient": "norm_coef",
    "lower_bound": "lower_bound",
}
_CHOICES = {
    ("weight_decay_mode", "L2"): ("decay", "l2"),
    ("weight_decay_mode", "DECOUPLE"): ("decay", "decoupled"),
    ("counter_weight_decay_mode", "L2"): ("decay", "l2"),
    ("counter_weight_decay_mode", "DECOUPLE"): ("decay", "decoupled"),
    ("learning_rate_mode", 1): ("lr_mode", "tail_decrease"),
    ("pooling_mode", "MEAN"): ("pooling", "mean"),
    ("pooling_mode", "NONE"): ("pooling", "none"),
    ("gradient_clipping", True): ("clip", "true"),
    ("stochastic_rounding", False): ("rounding", "nearest"),
    ("weights_precision", "FP16"): ("wt", "f16"),
    ("output_dtype", "FP16"): ("output_type", "f16"),
}


@dataclass(frozen=True)
class Step:
    """`output` and `grad_output` are [B, sum of D], or [ids, D] when unpooled.

    FBGEMM's `grad_sample_weights` leaves out the 1/L of mean pooling.
    """

    ids: np.ndarray
    offsets: np.ndarray
    sample_weights: np.ndarray | None
    output: np.ndarray
    grad_output: np.ndarray
    grad_sample_weights: np.ndarray | None


@dataclass(frozen=True)
class Case:
    name: str
    spec: str
    choices: dict[str, str]
    params: dict[str, float]
    tables: tuple[tuple[int, int], ...]  # (rows, dim)
    feature_tables: tuple[int, ...]
    state_names: tuple[str, ...]
    initial: tuple[np.ndarray, ...]
    steps: tuple[Step, ...]
    final: tuple[np.ndarray, ...]
    final_states: dict[str, tuple[np.ndarray, ...]]  # By our name, then by table.

    @property
    def tolerance(self) -> float:
        return 3e-3 if self.choices.get("wt") == "f16" else 1e-5

    def op(self, arch: str = "sm_90") -> ir.Embedding:
        return resolve(load_module(self.spec), None, arch, self.choices)

    def batch(self, step: Step) -> Batch:
        features = len(self.feature_tables)
        sizes = [(len(step.offsets) - 1) // features] * features
        return Batch(step.ids, step.offsets, self.feature_tables, sizes, step.sample_weights)

    def per_feature(self, step: Step, array: np.ndarray) -> list[np.ndarray]:
        """Splits `step.output` or `step.grad_output`."""
        if self.choices.get("pooling") == "none":
            bags = self.batch(step).batch_sizes[0]
            return np.split(array, step.offsets[bags:-1:bags])
        dims = [self.tables[table][1] for table in self.feature_tables]
        return np.split(array, np.cumsum(dims)[:-1], axis=1)


@cache
def case(name: str) -> Case:
    recorded = _RECORDED[name]
    arguments = _flatten(recorded["arguments"])
    feature_tables = tuple(arguments.pop("feature_table_map", range(len(recorded["tables"]))))
    mode = arguments.get("weight_decay_mode")
    spec, state_names = _OPTIMIZERS[mode if mode in _OPTIMIZERS else arguments["optimizer"]]
    choices = dict(_CHOICES[item] for item in arguments.items() if item in _CHOICES)
    if recorded["per_sample_weights"]:
        choices["weighted"] = "true"
    if "max_norm" in arguments:
        choices["cap_norm"] = "true"
    known = {p.name for p in resolve(load_module(f"std.{spec}"), None, "sm_90", choices).params}

    def per_table(key: str) -> tuple[np.ndarray, ...]:
        return tuple(_ARRAYS[f"{name}/{key.format(t)}"] for t in range(len(recorded["tables"])))

    return Case(
        name=name,
        spec=f"std.{spec}",
        choices=choices,
        params={_PARAMS[k]: v for k, v in arguments.items() if _PARAMS.get(k) in known},
        tables=tuple(map(tuple, recorded["tables"])),
        feature_tables=feature_tables,
        state_names=state_names,
        initial=per_table("initial/table{}"),
        steps=tuple(_step(f"{name}/step{number}/") for number in range(3)),
        final=per_table("final/table{}"),
        final_states={s: per_table(f"final/table{{}}_state{i}") for i, s in enumerate(state_names)},
    )


def _flatten(arguments: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in arguments.items():
        flat |= value if isinstance(value, dict) else {key: value}
    return flat


def _step(prefix: str) -> Step:
    return Step(
        ids=_ARRAYS[prefix + "indices"],
        offsets=_ARRAYS[prefix + "offsets"],
        sample_weights=_ARRAYS.get(prefix + "per_sample_weights"),
        output=_ARRAYS[prefix + "output"],
        grad_output=_ARRAYS[prefix + "grad_output"],
        grad_sample_weights=_ARRAYS.get(prefix + "grad_per_sample_weights"),
    )

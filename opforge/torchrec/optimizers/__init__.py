"""What a class given to `apply_optimizer_in_backward` means, as arguments of the drop-in."""

import inspect
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torchrec
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from opforge.api.spec import Spec, load
from opforge.errors import ArgumentError

_SPECS = {
    torch.optim.SGD: "sgd",
    torch.optim.Adagrad: "adagrad",
    torchrec.optim.RowWiseAdagrad: "adagrad",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adam",
    torch.optim.SparseAdam: "adam",
}
# TorchRec's classes that only name FBGEMM's optimizers, where those lack some of torch's arguments.
_PLACEHOLDERS = {torchrec.optim.SGD: torch.optim.SGD, torchrec.optim.Adagrad: torch.optim.Adagrad}
_MODES = {
    *("weight_decay_mode", "max_norm", "global_weight_decay"),
    *("counter_based_regularization", "cowclip_regularization"),
}
# The drop-in's arguments whose meaning depends on its optimizer.
_AMBIGUOUS = {"weight_decay", "momentum", "eta", "optimizer_state_dtypes", *_MODES}
_COMMON = {"optimizer", "learning_rate", "eps", "beta1", "beta2", "extra_optimizer_config"}


def options_of(
    kind: type, arguments: Mapping[str, Any], shared: Mapping[str, Any]
) -> dict[str, Any]:
    """`arguments` are the class's, and `shared` the sharder's."""
    given, name = {**shared, **arguments}, f"{kind.__module__}.{kind.__name__}"
    if kind in _PLACEHOLDERS:
        dropped = _defaults(_PLACEHOLDERS[kind]).keys() - {"lr", "eps"}
        kind = _PLACEHOLDERS[kind] if any(map(arguments.get, dropped)) else kind
    if kind in _SPECS and not (
        kind is torchrec.optim.RowWiseAdagrad and any(map(given.get, _MODES))
    ):
        return _with_spec(kind, arguments, shared)
    try:
        return given | {"optimizer": optimizer_type_to_emb_opt_type(kind)}
    except ValueError:
        known = ", ".join(each.__name__ for each in _SPECS)
        raise ArgumentError(
            f"{name} cannot be fused into backward; use {known}, a class of torchrec.optim, or a "
            'spec as the argument "optimizer"'
        ) from None


def _with_spec(
    kind: type, arguments: Mapping[str, Any], shared: Mapping[str, Any]
) -> dict[str, Any]:
    if "optimizer" not in shared and (unclear := sorted(filter(shared.get, _AMBIGUOUS))):
        raise ArgumentError(
            f"fused_params has {unclear[0]}, which means something else to {kind.__name__} than to "
            "FBGEMM. Give it to apply_optimizer_in_backward, or name its optimizer in fused_params"
        )
    chosen = _defaults(kind)
    others = {k: v for k, v in {**shared, **arguments}.items() if k not in chosen}
    for source in (shared, arguments):
        chosen |= {"lr": source.get("learning_rate", chosen["lr"])}
        if "betas" in chosen:
            pairs = zip(("beta1", "beta2"), chosen["betas"], strict=True)
            chosen["betas"] = [source.get(name, default) for name, default in pairs]
        taken = chosen.keys() if source is arguments else {"eps"} & chosen.keys()
        chosen |= {name: source[name] for name in taken if name in source}
    own = {"maximize": bool(chosen["maximize"])} | _TRANSLATIONS[_SPECS[kind]](kind, chosen)
    return {k: v for k, v in others.items() if k not in _AMBIGUOUS | _COMMON} | {
        "optimizer": _spec(_SPECS[kind]),
        "learning_rate": float(chosen["lr"]),
        "optimizer_options": own,
    }


def _sgd(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {"kind": "plain", "wd": given["weight_decay"]}
    if given["momentum"]:
        own |= {"kind": "heavy_ball", "momentum": given["momentum"]}
        if given["nesterov"]:
            own["kind"] = "nesterov"
        elif given["dampening"]:
            own |= {"kind": "dampened", "dampening": given["dampening"]}
    return own


def _adagrad(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: given[name] for name in ("eps", "initial_accumulator_value")}
    own |= {"rowwise": kind is torchrec.optim.RowWiseAdagrad, "wd": given["weight_decay"]}
    return own | ({"decaying": True, "lr_decay": given["lr_decay"]} if given["lr_decay"] else {})


def _adam(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    own = {"eps": given["eps"], "b1": float(given["betas"][0]), "b2": float(given["betas"][1])}
    if kind is torch.optim.SparseAdam:
        return own | {"kind": "sparse"}
    decay = "decoupled" if given.get("decoupled_weight_decay", True) else "l2"
    return own | {"kind": decay, "wd": given["weight_decay"], "amsgrad": bool(given["amsgrad"])}


_TRANSLATIONS = {"sgd": _sgd, "adagrad": _adagrad, "adam": _adam}


def _defaults(kind: type) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


@cache
def _spec(name: str) -> Spec:
    return load(Path(__file__).with_name(f"{name}.op"))

"""Which layers a checkpoint has in FP8, from the headers of its files."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming

from opforge.errors import ArgumentError
from opforge.torch.fp8_buffers import OCP, blocks_of
from opforge.torch.huggingface.layers import is_experts
from opforge.torch.huggingface.saving import EXPERT_NAMES
from opforge.torch.huggingface.schemes import Scheme

_SCALES, _INPUT_SCALES = ("weight_scale", "weight_scale_inv"), ("input_scale", "activation_scale")
_SCALE_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_SCALE_DTYPES |= {"F8_E8M0": torch.float8_e8m0fnu}
_DTYPES = _SCALE_DTYPES | {"F8_E4M3": OCP}
_PARTS = {name: part for names in EXPERT_NAMES for part, name in enumerate(names)}


class Stored(NamedTuple):
    """A tensor. `renamed` is its `key` after the model's renamings."""

    key: str
    renamed: str
    shape: tuple[int, ...]
    format: str

    def blank(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=_DTYPES[self.format], device="meta")


class Matrix(NamedTuple):
    weight: Stored
    scale: Stored
    input_scale: Stored | None


@dataclass(frozen=True)
class Contents:
    """A linear layer has one matrix. Experts have all gates', all ups' and then all downs'."""

    scheme: Scheme
    layers: dict[str, list[Matrix]]


def read_contents(
    model: PreTrainedModel, files: Sequence[str], transforms: Sequence[Any], scheme: Scheme
) -> Contents:
    """It refuses a tensor that is missing or misshapen. The scheme gets the names that are used."""
    transforms = copy.deepcopy(transforms)  # Some remember what they have seen.
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    groups = _grouped(files, [t for t in transforms if isinstance(t, WeightRenaming)])
    suffixes = {suffix: tensor for group in groups.values() for suffix, tensor in group.items()}
    scheme = _as_named(scheme, suffixes)
    modules = dict(model.named_modules())
    found: dict[str, dict[tuple[int, int], Matrix]] = defaultdict(dict)
    for prefix, group in groups.items():
        for suffix, tensor in group.items():
            if tensor.format.startswith("F8") and suffix not in ("weight", *_SCALES):
                _refuse_place(tensor)
        weight = group.get("weight")
        if not (group.keys() & {*_SCALES} or (weight and weight.format.startswith("F8"))):
            continue
        if weight is None:
            raise ArgumentError(f"the checkpoint has scales for {_stem(group)}, but no weight")
        name, place, shape = _place(model, modules, converters, prefix, weight)
        if name is not None:
            found[name][place] = _matrix(group, shape, scheme)
            if getattr(modules[name], "bias", None) is not None and "bias" not in group:
                raise ArgumentError(f"the checkpoint lacks {_stem(group)}.bias")
    if not found:
        raise ArgumentError(f"the checkpoint says {scheme.method}, but has no layer in FP8")
    return Contents(scheme, {name: _whole(name, modules[name], found[name]) for name in found})


def _grouped(files: Iterable[str], renamings: Sequence[Any]) -> dict[str, dict[str, Stored]]:
    """By module and then by suffix. A scale goes where its weight does."""
    groups: dict[str, dict[str, Stored]] = defaultdict(dict)

    def renamed(key: str) -> str:
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        return key

    for file in files:
        try:
            with safe_open(file, framework="pt") as opened:
                slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                heads = {key: (tuple(s.get_shape()), s.get_dtype()) for key, s in slices.items()}
        except SafetensorError as error:
            raise ArgumentError(f"cannot read {file} as safetensors: {error}") from None
        for key, head in sorted(heads.items()):
            stem, _, suffix = key.rpartition(".")
            module = renamed(f"{stem}.weight").rpartition(".")[0]
            groups[module][suffix] = Stored(key, renamed(key), *head)
    return groups


def _as_named(scheme: Scheme, suffixes: dict[str, Stored]) -> Scheme:
    """Older checkpoints of the method `fp8` have the other names, and say nothing of blocks."""
    for field, names in (("scale_name", _SCALES), ("input_name", _INPUT_SCALES)):
        used: Any = next((n for n in (getattr(scheme, field), *names) if n in suffixes), None)
        scheme = replace(scheme, **{field: used}) if used else scheme
    if scale := suffixes.get(scheme.scale_name):
        scheme = replace(scheme, scale_dtype=_SCALE_DTYPES.get(scale.format, torch.float32))
    is_older = scheme.method == "fp8" and scheme.scale_name == "weight_scale"
    if is_older and "weight_block_size" not in scheme.settings:
        return replace(scheme, weights="tensor")
    return scheme


def _stem(group: dict[str, Stored]) -> str:
    return next(iter(group.values())).key.rpartition(".")[0]


def _refuse_place(tensor: Stored) -> NoReturn:
    raise ArgumentError(
        f"{tensor.key} is in FP8, which opforge takes only for the weight of one untied linear "
        "layer, or of one expert's"
    )


def _place(
    model: PreTrainedModel,
    modules: dict[str, nn.Module],
    converters: Sequence[Any],
    prefix: str,
    weight: Stored,
) -> tuple[str | None, tuple[int, int], tuple[int, ...]]:
    """The module, if the model has it; the part and the expert; and the shape that is expected."""
    renamings = (converter.rename_source_key(weight.renamed) for converter in converters)
    merged = next((target.rpartition(".")[0] for target, matched in renamings if matched), None)
    path, base = merged or prefix, f"{model.base_model_prefix}."
    name = next((n for n in (path, base + path, path.removeprefix(base)) if n in modules), None)
    if name is None:
        return None, (0, 0), ()
    module, expert = modules[name], re.search(r"\.(\d+)\.(\w+)$", prefix)
    if merged and is_experts(module) and expert and expert[2] in _PARTS:
        _, width, inner = module.down_proj.shape
        part = _PARTS[expert[2]]
        return name, (part, int(expert[1])), (width, inner) if part == 2 else (inner, width)
    tied = model.all_tied_weights_keys
    if merged or not isinstance(module, nn.Linear) or f"{name}.weight" in {*tied, *tied.values()}:
        _refuse_place(weight)
    return name, (0, 0), tuple(module.weight.shape)


def _matrix(group: dict[str, Stored], shape: tuple[int, ...], scheme: Scheme) -> Matrix:
    def checked(suffix: str, formats: Iterable[str], *shapes: tuple[int, ...]) -> Stored:
        if (tensor := group.get(suffix)) is None:
            raise ArgumentError(f"the checkpoint lacks {_stem(group)}.{suffix}")
        if tensor.format not in formats:
            raise ArgumentError(f"{tensor.key} is {tensor.format}; expected {' or '.join(formats)}")
        if tensor.shape not in shapes:
            raise ArgumentError(
                f"{tensor.key} has shape {tensor.shape}; expected {shapes[0]}, for weights of "
                f"{shape} with a scale for each {scheme.weights}"
            )
        return tensor

    single = [scheme.single_shape, (), (1,)]
    shapes = {"tensor": single, "channel": [(shape[0], 1), shape[:1]], "block": [blocks_of(shape)]}
    return Matrix(
        checked("weight", ["F8_E4M3"], shape),
        checked(scheme.scale_name, _SCALE_DTYPES, *shapes[scheme.weights]),
        checked(scheme.input_name, _SCALE_DTYPES, *single) if scheme.static else None,
    )


def _whole(name: str, module: nn.Module, found: dict[tuple[int, int], Matrix]) -> list[Matrix]:
    if not is_experts(module):
        return [found[0, 0]]
    places = [(part, expert) for part in range(3) for expert in range(len(module.down_proj))]
    for part, expert in sorted(found.keys() ^ set(places)):
        problem = "has no place for" if (part, expert) in found else "lacks, in FP8,"
        raise ArgumentError(f"{name} {problem} the {EXPERT_NAMES[0][part]} of expert {expert}")
    return [found[place] for place in places]

"""Compiles a model's kernels before it serves."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from opforge.bundle import ahead, builder
from opforge.bundle.usage import Shape, Usage
from opforge.errors import ArgumentError
from opforge.lowering.targets import target_named
from opforge.runtime import bundle_file
from opforge.runtime.arguments import whole_number
from opforge.runtime.torch_device import torch_device
from opforge.torch.conversion import fp8_layers
from opforge.torch.experts import FP8Experts
from opforge.torch.linear import FP8Linear
from opforge.torch.products import Use, noting_uses

_MOST_TOKENS = 2**24


def build(
    model: nn.Module,
    tokens: int | range,
    *,
    bundle: str | os.PathLike[str] | None = None,
    target: str | None = None,
    dtype: torch.dtype | None = None,
    jobs: int | None = None,
) -> int:
    """Compiles every kernel that calls with up to so many `tokens`, or a range of them, need.

    A call's tokens are its batch size times its length. The kernels are for the devices that the
    layers are on, and go to the kernel cache or else to a `bundle`, which may be for another
    `target`. `dtype` is that of the activations; by default, the model's. It gives the number of
    modules of kernels.
    """
    span = _span(tokens)
    jobs = None if jobs is None else whole_number("jobs", jobs, 1, 1024)
    if target and bundle is None:
        raise ArgumentError("a target needs a bundle; the cache is filled for the model's own GPU")
    target = target and target_named(target).name
    if not any(fp8_layers(model)):
        raise ArgumentError(f"this {type(model).__name__} has no FP8 layer; convert it first")
    wanted: dict[tuple[Any, ...], tuple[Any, set[Shape]]] = {}
    for where, use, factor in _uses(model, dtype or _dtype_of(model)):
        rows = range(span[0] * factor, span[-1] * factor + 1)
        sizes = use.sizes if use.op._described.group_sizes else use.sizes[:3]
        shape = (rows, *(range(size, size + 1) for size in sizes[1:]))
        wanted.setdefault((where, id(use.op)), (use.op, set()))[1].add(shape)
    contents = []
    for (where, _), (op, shapes) in ahead.tracked(wanted.items(), "planning", len(wanted)):
        usage = Usage(shapes=sorted(shapes, key=repr))
        if bundle is None:
            contents.append(ahead.plan_for_device(op._on(torch_device(where)), usage))
        else:
            placed = replace(op, _target=target or torch_device(where).target.name, _emulate=True)
            emulated = not target and where.type == "cpu"
            contents.append(builder.plan_contents([placed], usage, emulated))
    joined = ahead.joined(contents)
    if bundle is not None:
        bundle_file.prepare(Path(bundle))
    built = ahead.compiled(joined.modules, jobs)
    if bundle is not None:
        bundle_file.add(Path(bundle), built, joined.programs)
    return len(built)


def _span(tokens: int | range) -> range:
    if not isinstance(tokens, range):
        return range(1, whole_number("tokens", tokens, 1, _MOST_TOKENS) + 1)
    if not tokens:
        raise ArgumentError(f"tokens is {tokens}, which is empty")
    low, high = sorted(whole_number("tokens", tokens[at], 0, _MOST_TOKENS) for at in (0, -1))
    return range(max(low, 1), max(high, 1) + 1)


def _dtype_of(model: nn.Module) -> torch.dtype:
    biases = (layer.bias for _, layer in fp8_layers(model) if isinstance(layer, FP8Linear))
    for tensor in (*model.parameters(), *biases):
        if tensor is not None and tensor.is_floating_point():
            return tensor.dtype
    raise ArgumentError("the model has no tensor that tells its activations' dtype; give `dtype`")


def _uses(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[torch.device, Use, int]]:
    """Each with its rows for one token. Layers run on fake tensors, and call no hooks."""
    fused: set[nn.Module] = set()
    for name, module in model.named_modules():
        rehearse = getattr(module, "_rehearse", None)
        if module in fused or not (rehearse or isinstance(module, FP8Linear | FP8Experts)):
            continue
        where = next(module.buffers(), torch.empty(0)).device
        for tokens in (1, 2):  # A rotary embedding of one position has its own kernel.
            with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), noting_uses() as uses:
                if rehearse:
                    fused |= rehearse(tokens)
                else:
                    _rehearse(name, module, tokens, dtype, where)
            yield from ((where, use, use.sizes[0] // tokens) for use in uses)


def _rehearse(
    name: str, layer: nn.Module, tokens: int, dtype: torch.dtype, where: torch.device
) -> None:
    def blank(width: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(tokens, width, dtype=dtype, device=where)

    if isinstance(layer, FP8Linear):
        FP8Linear.forward(layer, blank(layer.in_features))
    elif layer.top_k is None:
        raise ArgumentError(f"the kernels of {name or 'these experts'} depend on `top_k`; set it")
    else:
        routing = blank(layer.top_k, torch.int64), blank(layer.top_k)
        FP8Experts.forward(layer, blank(layer.gate.weight.shape[-1]), *routing)

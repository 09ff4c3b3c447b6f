"""Finds the ops that a model's FP8 layers call, by running them on fake tensors."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from opforge.api.tensor_op import TensorOp
from opforge.errors import ArgumentError
from opforge.runtime.device import Device
from opforge.runtime.torch_device import torch_device
from opforge.torch import decoder_ops
from opforge.torch.experts import FP8Experts
from opforge.torch.linear import FP8Linear
from opforge.torch.products import noting_uses
from opforge.torch.surgery import fp8_layers


class Need(NamedTuple):
    """An op's calls on a device, with any of these `rows`, and the other `sizes`."""

    op: TensorOp
    device: Device
    rows: range
    sizes: tuple[int, ...]


def needs_of(model: nn.Module, dtype: torch.dtype | None, span: range) -> Iterator[Need]:
    """For calls with so many tokens. No hook is called."""
    if not isinstance(model, nn.Module) or not any(fp8_layers(model)):
        raise ArgumentError(
            f"this {type(model).__name__} has no FP8 layer that is frozen; convert it first. "
            "Layers that train compile their kernels in the first step"
        )
    dtype, fused = dtype or _dtype_of(model), set[nn.Module]()
    # A rotary embedding of one position has its own kernel, and so has an MLP of many tokens.
    many = range(max(span.start, decoder_ops.MANY_TOKENS), span.stop)
    cases = [(1, span), (2, span), *[(many.start, many)] * bool(many)]
    for name, module in model.named_modules():
        trace = getattr(module, "_trace_uses", None)
        if module in fused or not (trace or isinstance(module, FP8Linear | FP8Experts)):
            continue
        where = next(module.buffers(), torch.empty(0)).device
        device = torch_device(torch.device("cpu") if where.type == "meta" else where)
        for tokens, served in cases:
            with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), noting_uses() as uses:
                if trace:
                    fused |= trace(tokens)
                else:
                    _trace_uses(name, module, tokens, dtype, where)
            for op, (rows, *rest) in uses:
                each = rows // tokens
                yield Need(op, device, range(served[0] * each, served[-1] * each + 1), tuple(rest))


def _dtype_of(model: nn.Module) -> torch.dtype:
    biases = (layer.bias for _, layer in fp8_layers(model) if isinstance(layer, FP8Linear))
    for tensor in (*model.parameters(), *biases):
        if tensor is not None and tensor.is_floating_point():
            return tensor.dtype
    raise ArgumentError("the model has no tensor that tells its activations' dtype; give `dtype`")


def _trace_uses(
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

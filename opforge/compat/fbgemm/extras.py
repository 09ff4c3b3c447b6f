"""The rarer options of FBGEMM's forward, in PyTorch's own ops."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from opforge.errors import ArgumentError
from opforge.torch.tables import BatchSizes


def with_scaled_gradient(
    weights: Tensor,
    offsets: Tensor,
    sizes: BatchSizes,
    features: int,
    mean: bool,
    wanted: Tensor | None,
) -> Tensor:
    """FBGEMM's gradient of a weight lacks the 1 / length of a mean, and can be turned off."""
    count, bounds = len(offsets) - 1, offsets
    factors = offsets.diff().float() if mean else None
    if wanted is not None:
        if wanted.shape != (features,):
            raise ArgumentError(f"feature_requires_grad must have the shape ({features},)")
        on = wanted.to(offsets.device) != 0
        if sizes is None:
            bags = count // features
            firsts = torch.arange(features + 1, device=offsets.device) * bags
        else:
            firsts = torch.tensor([0, *accumulate(map(sum, sizes))]).to(
                offsets.device, non_blocking=True
            )
        if factors is None:  # One for each feature will do.
            factors, bounds = on, offsets[firsts]
        else:
            factors = factors * on.repeat_interleave(firsts.diff(), output_size=count)
    return _ScaledGradient.apply(weights, bounds, factors)


class _ScaledGradient(torch.autograd.Function):
    """The weights from each bound to the next get one factor, and those outside them 0."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, bounds: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(bounds, factors)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        bounds, factors = ctx.saved_tensors
        positions = torch.arange(len(grad), dtype=bounds.dtype, device=bounds.device)
        owners = torch.searchsorted(bounds, positions, right=True, out_int32=True)
        return grad * nn.functional.pad(factors, (1, 1)).index_select(0, owners), None, None


def check_buffer(buffer: Any, starts: Any, sizes: BatchSizes, dtype: torch.dtype) -> None:
    if sizes is None or buffer is None or starts is None:
        raise ArgumentError(
            "vbe_output and vbe_output_offsets need each other, pooling, and "
            "batch_size_per_feature_per_rank"
        )
    if buffer.dim() != 1 or buffer.dtype != dtype:
        raise ArgumentError(f"vbe_output must have one dimension of {dtype}")
    if starts.shape != (len(sizes[0]), len(sizes)):
        raise ArgumentError("vbe_output_offsets must have the shape (ranks, features)")


def redirect(output: Tensor, sizes: Any, dims: Sequence[int], buffer: Any, starts: Any) -> Tensor:
    """Copies each block of `output` to its start in `buffer`."""
    ranks = range(len(sizes[0]))
    lengths = [row[r] * dim for r in ranks for row, dim in zip(sizes, dims, strict=True)]
    counts = torch.tensor(lengths, device=output.device)
    shifts = starts.flatten().to(output.device) - (counts.cumsum(0) - counts)
    places = shifts.repeat_interleave(counts, output_size=len(output))
    return buffer.index_copy_(0, places + torch.arange(len(output), device=output.device), output)

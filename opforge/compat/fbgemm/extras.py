"""The rarer options of FBGEMM's forward, in PyTorch's own ops."""

from collections.abc import Sequence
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
    factors = offsets.diff().float() if mean else weights.new_ones(len(offsets) - 1)
    if wanted is not None:
        if wanted.shape != (features,):
            raise ArgumentError(f"feature_requires_grad must have the shape ({features},)")
        bags = [len(factors) // features] * features if sizes is None else [*map(sum, sizes)]
        each = zip(factors.split(bags), wanted.to(factors.device) != 0, strict=True)
        factors = torch.cat([some * counts for some, counts in each])
    positions = torch.arange(len(weights), dtype=offsets.dtype, device=offsets.device)
    owners = torch.searchsorted(offsets, positions, right=True)
    fixed = weights.detach()
    return fixed + (weights - fixed) * nn.functional.pad(factors, (1, 1))[owners]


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

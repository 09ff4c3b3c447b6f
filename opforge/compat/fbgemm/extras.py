"""The rarer options of FBGEMM's forward, in PyTorch's own ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.errors import ArgumentError
from opforge.runtime.torch_tensors import address_of
from opforge.torch.embedding_ops import traced
from opforge.torch.lookups import BatchSizes


def wanted_features(wanted: Tensor, features: int, where: torch.device) -> Tensor:
    """`feature_requires_grad`, as the kernels read it."""
    if wanted.shape != (features,):
        raise ArgumentError(f"feature_requires_grad must have the shape ({features},)")
    if not traced() and address_of(wanted, where, [torch.int32]):
        return wanted
    return (wanted != 0).to(where, torch.int32)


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

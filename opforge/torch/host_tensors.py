"""A module's tensors in host memory, which kernels write while the host runs on."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.runtime.torch_device import torch_device


class SettlingBuffers(dict[str, Tensor]):
    """A module's `_buffers`, which its parents' `buffers()` read directly."""

    def __init__(
        self, buffers: Mapping[str, Tensor], settle: Callable[[torch.device], None]
    ) -> None:
        super().__init__(buffers)
        self._settle = settle

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def items(self) -> Any:
        self._settle(self["_values"].device)
        return super().items()


def reachable(tensor: Tensor, where: torch.device) -> bool:
    """Whether kernels on `where` can use `tensor` as host memory."""
    if where.type == "meta":
        return bool(tensor.is_meta)
    return bool(tensor.is_cpu and (where.type == "cpu" or not tensor.numel() or tensor.is_pinned()))


def host_tensor(shape: Sequence[int], dtype: torch.dtype, where: torch.device) -> Tensor:
    """PyTorch's own pinned memory comes in powers of two, which would waste up to half."""
    nbytes = math.prod(shape) * dtype.itemsize
    if where.type != "cuda" or not nbytes:
        return torch.empty(shape, dtype=dtype, device="meta" if where.type == "meta" else "cpu")
    device = torch_device(where)
    with device.on():
        return torch.from_numpy(device.host_memory(nbytes)).view(dtype).view(shape)

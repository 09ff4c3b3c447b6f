"""Tables in host memory, as TorchRec expects them: its shards must be tensors of the rank's GPU."""

from typing import Any

import torch
from torch import Tensor

from opforge.errors import DeviceError


class _Pinned:
    """The bytes of a tensor in page-locked memory, which a GPU reaches at the same address."""

    def __init__(self, tensor: Tensor) -> None:
        self.owner = tensor
        self.__cuda_array_interface__ = {
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "data": (tensor.data_ptr(), False),
            "version": 2,
        }


def on_device(tensor: Tensor, where: torch.device) -> Tensor:
    """Not a copy."""
    if tensor.device == where or not tensor.numel():
        return tensor.to(where)
    alias = torch.as_tensor(_Pinned(tensor), device=where)
    if alias.data_ptr() != tensor.data_ptr():
        raise DeviceError(f"{where} cannot reach a table that was made for another GPU")
    return alias.view(tensor.dtype).view(tensor.shape)


class OnDevice(torch.nn.Module):
    """The drop-in module, with its host tables shown as tensors of its device."""

    def __init__(self, tables: Any) -> None:
        super().__init__()
        self.tables = tables

    def __getattr__(self, name: str) -> Any:
        tables = super().__getattr__("tables")
        found = tables if name == "tables" else getattr(tables, name)
        return on_device(found, tables.current_device) if name == "weights_uvm" else found

    def forward(self, **batch: Any) -> Any:
        return self.tables(**batch)

    def split_embedding_weights(self) -> list[Tensor]:
        where = self.tables.current_device
        return [on_device(weights, where) for weights in self.tables.split_embedding_weights()]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """TorchRec makes shards of these whenever it lists a kernel's parameters."""
        where, by_table = self.tables.current_device, self.tables.get_optimizer_state()
        return [{name: on_device(t, where) for name, t in some.items()} for some in by_table]

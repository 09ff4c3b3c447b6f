"""Tables in host memory, as TorchRec expects them: its shards must be tensors of the rank's GPU."""

from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer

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


class OnDevice(torch.nn.Module):
    """The drop-in module, with its host tensors shown, not copied, as tensors of its device."""

    def __init__(self, tables: Any) -> None:
        super().__init__()
        self._tables = tables

    def __getattr__(self, name: str) -> Any:
        tables = super().__getattr__("_tables")
        found = tables if name == "_tables" else getattr(tables, name)
        return self._shown(found) if name == "weights_uvm" else found

    def forward(self, **batch: Any) -> Any:
        return self._tables(**batch)

    def split_embedding_weights(self) -> list[Tensor]:
        return [*map(self._shown, self._tables.split_embedding_weights())]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        by_table = self._tables.get_optimizer_state()
        return [{name: self._shown(state) for name, state in some.items()} for some in by_table]

    def _shown(self, tensor: Tensor) -> Tensor:
        where = self._tables.current_device
        if tensor.device == where or not tensor.numel():
            return tensor.to(where)
        alias = torch.as_tensor(_Pinned(tensor), device=where)
        if alias.data_ptr() != tensor.data_ptr():
            raise DeviceError(f"{where} cannot reach a table that was made for another GPU")
        return alias.view(tensor.dtype).view(tensor.shape)


class FlushingOptimizer(EmbeddingFusedOptimizer):
    """Our cache, unlike FBGEMM's, holds optimizer state too, so it is written back before use."""

    @property
    def state(self) -> Any:
        self._emb_module.flush()
        return self.__dict__["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self.__dict__["state"] = state

"""TorchRec's lookups: a rank's kernels for one type of sharding."""

from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.embedding_lookup import (
    GroupedEmbeddingsLookup,
    GroupedPooledEmbeddingsLookup,
)

from opforge.errors import ArgumentError
from opforge.torch.callers import caller
from opforge.torch.loop import Loop
from opforge.torchrec.kernels import Bags, Rows


class Lookup(torch.nn.Module):
    """What both lookups change in TorchRec's."""

    def __init__(self, loop: Loop, *arguments: Any, **options: Any) -> None:
        self._loop = loop
        super().__init__(*arguments, **options)

    def forward(self, sparse_features: Any) -> Tensor:
        """A rank with no tables must refuse with the others, and learn of their overflows."""
        output = super().forward(sparse_features)
        if output.requires_grad and torch.is_grad_enabled():
            self._loop.check_scaling(output)
            if self._loop.scales:
                output = output.view_as(output)
                output.register_hook(self._join)
        return output

    def named_children(self) -> Any:
        if caller("_group_sharded_modules"):
            raise ArgumentError(
                "EmbeddingQuantizationUtils is not supported: it converts only FBGEMM's tables. "
                "Load the state_dict into a model whose tables have the data_type that you want"
            )
        return super().named_children()

    def _join(self, grad: Tensor) -> None:
        self._loop.join()


class BagLookup(Lookup, GroupedPooledEmbeddingsLookup):
    def _create_embedding_kernel(
        self, config: Any, device: torch.device | None, pg: Any, sharding_type: Any, env: Any
    ) -> Bags:
        return Bags(config, pg, device, sharding_type, self._loop)

    def _forward_with_vbe_merging(self, features_by_group: list[Any], device: Any) -> Tensor:
        """Each kernel gives an output of its own. They are joined by rank, and then by kernel."""
        splits = zip(self._vbe_splits(features_by_group), self._feature_splits, strict=True)
        by_kernel = [
            output.split([sum(sizes[at : at + count]) for at in range(0, len(sizes), count)])
            for output, (sizes, count) in zip(self._forward(features_by_group), splits, strict=True)
        ]
        return torch.cat([part for rank in zip(*by_kernel, strict=True) for part in rank])


class RowLookup(Lookup, GroupedEmbeddingsLookup):
    def _create_embedding_kernel(
        self, config: Any, pg: Any, device: torch.device | None, env: Any = None
    ) -> Rows:
        return Rows(config, pg, device, self._loop)

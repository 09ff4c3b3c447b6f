"""TorchRec's fused kernels and their lookups, around opforge's tables.

To TorchRec they remain `fused` kernels, so its plans, state_dicts and optimizers serve unchanged.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed import batched_embedding_kernel as stock
from torchrec.distributed.embedding_lookup import (
    GroupedEmbeddingsLookup,
    GroupedPooledEmbeddingsLookup,
)
from torchrec.modules.embedding_configs import data_type_to_sparse_type

from opforge.api.spec import Spec
from opforge.compat.fbgemm import (
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from opforge.torchrec.host_tables import FlushingOptimizer, OnDevice

LOCATIONS = {
    "fused": EmbeddingLocation.DEVICE,
    "fused_uvm": EmbeddingLocation.MANAGED,
    "fused_uvm_caching": EmbeddingLocation.MANAGED_CACHING,
}


@dataclass(frozen=True, eq=False)
class Sealed:
    """A spec or a dict among the fused_params, which TorchRec copies and then hashes."""

    value: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sealed":
        return self


def has_spec(options: Mapping[str, Any]) -> bool:
    return isinstance(options.get("optimizer"), Spec | str | os.PathLike)


class _Kernel:
    """What both kernels change in TorchRec's, whose constructors make FBGEMM's tables."""

    def purge(self: Any) -> None:
        """Called before a load, which may leave some tables and the optimizer's state alone."""
        self._emb_module.flush()

    def _make_tables(self: Any, pooling: Any, device: torch.device | None) -> None:
        config, shards = self.config, self.config.embedding_tables
        locations = [LOCATIONS[shard.compute_kernel.value] for shard in shards]
        on_host, compute = set(locations) != {EmbeddingLocation.DEVICE}, ComputeDevice.CUDA
        if not on_host and (device is None or device.type != "cuda"):
            locations, compute = [EmbeddingLocation.HOST] * len(shards), ComputeDevice.CPU
        options = {
            name: value.value if isinstance(value, Sealed) else value
            for name, value in (config.fused_params or {}).items()
        }
        tables = SplitTableBatchedEmbeddingBagsCodegen(
            [
                (s.local_rows, s.local_cols, at, compute)
                for s, at in zip(shards, locations, strict=True)
            ],
            feature_table_map=self._feature_table_map,
            pooling_mode=pooling,
            weights_precision=data_type_to_sparse_type(config.data_type),
            device=device or "cpu",
            table_names=[shard.name for shard in shards],
            **options,
        )
        self._emb_module = OnDevice(tables) if on_host else tables
        self._optim = FlushingOptimizer(config, self._emb_module, self._pg)
        if has_spec(options):
            # Any spec may read the step. FBGEMM's optimizers keep the stock keys, which lack it.
            for key, weight in self._optim.params.items():
                self._optim.state[weight][key.removesuffix("weight") + "iter"] = tables.iter
        self.init_parameters()


class _Bags(_Kernel, stock.BatchedFusedEmbeddingBag):
    def __init__(self, config: Any, group: Any, device: torch.device | None, sharding: Any) -> None:
        stock.BaseBatchedEmbeddingBag.__init__(self, config, group, device, sharding)
        self._make_tables(self._pooling, device)

    def forward(self, features: Any) -> Tensor:
        """The stock method passes variable batch sizes only to FBGEMM's own class."""
        weights = features.weights_or_none()  # Integers here are not weights, but ids of some kind.
        return self._emb_module(
            indices=features.values().to(self._embedding_table_index_type),
            offsets=features.offsets().to(self._embedding_table_offset_type),
            per_sample_weights=weights
            if weights is not None and weights.is_floating_point()
            else None,
            batch_size_per_feature_per_rank=(
                features.stride_per_key_per_rank() if features.variable_stride_per_key() else None
            ),
        )


class _Rows(_Kernel, stock.BatchedFusedEmbedding):
    def __init__(self, config: Any, group: Any, device: torch.device | None) -> None:
        stock.BaseBatchedEmbedding.__init__(self, config, group, device)
        self._make_tables(PoolingMode.NONE, device)


class BagLookup(GroupedPooledEmbeddingsLookup):
    def _create_embedding_kernel(
        self, config: Any, device: torch.device | None, pg: Any, sharding_type: Any, env: Any
    ) -> _Bags:
        return _Bags(config, pg, device, sharding_type)

    def _forward_with_vbe_merging(self, features_by_group: list[Any], device: Any) -> Tensor:
        """Each kernel gives an output of its own, and does not write into a shared one."""
        splits = self._vbe_splits(features_by_group)
        return self._merge_variable_batch_embeddings(self._forward(features_by_group), splits)


class RowLookup(GroupedEmbeddingsLookup):
    def _create_embedding_kernel(
        self, config: Any, pg: Any, device: torch.device | None, env: Any = None
    ) -> _Rows:
        return _Rows(config, pg, device)

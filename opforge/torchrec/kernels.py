"""TorchRec's fused kernels, around opforge's tables.

To TorchRec they remain `fused` kernels, so its plans, state_dicts and optimizers serve unchanged.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed import batched_embedding_kernel as stock
from torchrec.distributed.types import ShardingType
from torchrec.modules.embedding_configs import data_type_to_sparse_type

from opforge.compat.fbgemm import (
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from opforge.errors import ArgumentError
from opforge.torch.loop import Loop
from opforge.torchrec.fused_optimizer import FusedOptimizer
from opforge.torchrec.host_tables import OnDevice, on_device
from opforge.torchrec.options import unsealed
from opforge.torchrec.settling import settle, settling_op

REPLICATED = ShardingType.DATA_PARALLEL.value
_LOCATIONS = {
    "fused": EmbeddingLocation.DEVICE,
    "fused_uvm": EmbeddingLocation.MANAGED,
    "fused_uvm_caching": EmbeddingLocation.MANAGED_CACHING,
}


def kernels_for(sharding_type: str) -> list[str]:
    return ["dense"] if sharding_type == REPLICATED else [*_LOCATIONS]


def check_plan(plan: Mapping[str, Any]) -> None:
    """Every rank has the whole plan, so all refuse it together."""
    for table, sharding in plan.items():
        if sharding.compute_kernel not in (known := kernels_for(sharding.sharding_type)):
            raise ArgumentError(
                f"table {table} is {sharding.sharding_type} with compute_kernel "
                f"{sharding.compute_kernel!r}; expected {' or '.join(known)}"
            )


class _Kernel:
    """What both kernels change in TorchRec's, whose constructors make FBGEMM's tables."""

    _emb_module: Any
    _settles: bool  # Whether its spec has a `read`.
    _settled: int | None  # The anchor's version, which counts updates, when it was last settled.
    _loaded: set[str]  # Since then.

    @property
    def tables(self) -> Any:
        """The drop-in module."""
        module = self._emb_module
        return module.tables if isinstance(module, OnDevice) else module

    def shown(self, tensor: Tensor) -> Tensor:
        return on_device(tensor, self.tables.current_device)

    def flush(self) -> None:
        """Called before weights or state are handed out."""
        tables = self.tables
        tables.flush()
        if self._settles and (
            self._settled != tables._anchor()._version or tables._tables.recorded
        ):
            settle(tables)
            self._settled, self._loaded = tables._anchor()._version, set()

    def purge(self) -> None:
        """Called before a load, which may leave some tables and the optimizer's state alone."""
        self.flush()
        self.tables._loop.accumulated = []
        self.note_load("weights")

    def note_load(self, part: str) -> None:
        """What is loaded may need settling, but only once weights and state belong together."""
        self._loaded.add(part)
        if len(self._loaded) == 2:
            self._settled = None

    def _make_tables(self: Any, pooling: Any, device: torch.device | None, loop: Loop) -> None:
        config, shards = self.config, self.config.embedding_tables
        locations = [_LOCATIONS[shard.compute_kernel.value] for shard in shards]
        on_host, compute = set(locations) != {EmbeddingLocation.DEVICE}, ComputeDevice.CUDA
        if not on_host and (device is None or device.type != "cuda"):
            locations, compute = [EmbeddingLocation.HOST] * len(shards), ComputeDevice.CPU
        tables: Any = SplitTableBatchedEmbeddingBagsCodegen(
            [
                (s.local_rows, s.local_cols, at, compute)
                for s, at in zip(shards, locations, strict=True)
            ],
            feature_table_map=self._feature_table_map,
            pooling_mode=pooling,
            weights_precision=data_type_to_sparse_type(config.data_type),
            device=device or "cpu",
            table_names=[shard.name for shard in shards],
            scaler=loop.told,
            **unsealed(config.fused_params or {}),
        )
        tables._need_optimizer("a sharder")
        tables._loop = loop
        tables.reset_embedding_weight_momentum = partial(_reset_rows, tables)
        # FBGEMM's own decay acts only in training, so its stored weights are those to serve.
        self._settles = bool(not tables._standard and tables._op.optimizer.read)
        if self._settles:
            settling_op(tables._op, tables._numbers)
        self._settled, self._loaded = tables._anchor()._version, set()
        self._emb_module = OnDevice(tables) if on_host else tables
        self._optim = FusedOptimizer(self)
        self.init_parameters()


def _reset_rows(tables: Any, *, logical_table_ids: Tensor, **rows: Tensor) -> None:
    """TorchRec numbers tables here, and FBGEMM features."""
    features = [tables.feature_table_map.index(table) for table in logical_table_ids.tolist()]
    reset = type(tables).reset_embedding_weight_momentum
    reset(tables, logical_table_ids=torch.tensor(features), **rows)


class Bags(_Kernel, stock.BatchedFusedEmbeddingBag):
    def __init__(
        self, config: Any, group: Any, device: torch.device | None, sharding: Any, loop: Loop
    ) -> None:
        stock.BaseBatchedEmbeddingBag.__init__(self, config, group, device, sharding)
        self._make_tables(self._pooling, device, loop)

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


class Rows(_Kernel, stock.BatchedFusedEmbedding):
    def __init__(self, config: Any, group: Any, device: torch.device | None, loop: Loop) -> None:
        stock.BaseBatchedEmbedding.__init__(self, config, group, device)
        self._make_tables(PoolingMode.NONE, device, loop)

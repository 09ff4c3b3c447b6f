"""The sharders, and the sharded modules that they make."""

from collections.abc import Mapping
from typing import Any

import torch
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.sharding.dp_sharding import BaseDpEmbeddingSharding
from torchrec.distributed.sharding.grid_sharding import BaseGridEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import BaseRwEmbeddingSharding
from torchrec.distributed.sharding.twrw_sharding import BaseTwRwEmbeddingSharding
from torchrec.distributed.types import ShardingEnv2D, ShardingType

from opforge.api.spec import Spec
from opforge.errors import ArgumentError
from opforge.torchrec.kernels import LOCATIONS, BagLookup, RowLookup, Sealed, has_spec

_REPLICATED = ShardingType.DATA_PARALLEL.value
_CUTTING_ROWS = (BaseRwEmbeddingSharding, BaseTwRwEmbeddingSharding, BaseGridEmbeddingSharding)


def _lookup(sharding: Any, kind: type, **more: Any) -> Any:
    """`sharding.create_lookup` would allocate FBGEMM's tables. Replicated ones are left to it."""
    if isinstance(sharding, BaseDpEmbeddingSharding):
        return sharding.create_lookup()
    configs = sharding._grouped_embedding_configs_per_rank[sharding._rank]
    return kind(configs, pg=sharding._pg, device=sharding._device, env=sharding._env, **more)


class _ShardedBags(embeddingbag.ShardedEmbeddingBagCollection):
    def _create_lookups(self) -> None:
        for sharding in self._embedding_shardings:
            # Where a bag spans ranks, each sums its part, and TorchRec divides for the mean.
            cut = ShardingType.ROW_WISE if isinstance(sharding, _CUTTING_ROWS) else None
            self._lookups.append(_lookup(sharding, BagLookup, sharding_type=cut))


class _ShardedRows(embedding.ShardedEmbeddingCollection):
    def _create_lookups(self) -> None:
        if self.enable_embedding_update:
            raise ArgumentError("enable_embedding_update is not supported by opforge's sharder")
        self._lookups += [_lookup(s, RowLookup) for s in self._sharding_type_to_sharding.values()]


class _Sharder:
    """What both sharders change in TorchRec's."""

    fused_params: dict[str, Any] | None

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """The planner may not replicate a table that a spec is to train."""
        stock: list[str] = super().sharding_types(compute_device_type)  # type: ignore[misc]
        return [s for s in stock if s != _REPLICATED or not has_spec(self.fused_params or {})]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """Those that the planner may choose."""
        stock = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        return [kernel for kernel in stock if kernel in _kernels_for(sharding_type)]

    def _checked_options(self, plan: Mapping[str, Any], env: Any) -> dict[str, Any]:
        """Every rank has the whole plan, so all refuse it together."""
        if isinstance(env, ShardingEnv2D):
            raise ArgumentError(
                "DMPCollection (2D sharding) is not supported: it synchronizes only FBGEMM's "
                "tables. Use DistributedModelParallel"
            )
        for table, sharding in plan.items():
            if sharding.compute_kernel not in (known := _kernels_for(sharding.sharding_type)):
                raise ArgumentError(
                    f"table {table} is {sharding.sharding_type} with compute_kernel "
                    f"{sharding.compute_kernel!r}; expected {' or '.join(known)}"
                )
        return {
            name: Sealed(value) if isinstance(value, Spec | Mapping) else value
            for name, value in (self.fused_params or {}).items()
        }


def _kernels_for(sharding_type: str) -> list[str]:
    return ["dense"] if sharding_type == _REPLICATED else [*LOCATIONS]


class EmbeddingBagCollectionSharder(_Sharder, embeddingbag.EmbeddingBagCollectionSharder):
    """Takes the arguments of TorchRec's class. `fused_params` go to opforge's FBGEMM drop-in."""

    def shard(
        self,
        module: Any,
        params: dict[str, Any],
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        return _ShardedBags(
            module,
            params,
            env,
            self._checked_options(params, env),
            device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
            sharded_module_order_overwrite=self._sharded_module_order_overwrite,
        )


class EmbeddingCollectionSharder(_Sharder, embedding.EmbeddingCollectionSharder):
    """Takes the arguments of TorchRec's class. `fused_params` go to opforge's FBGEMM drop-in."""

    def shard(
        self,
        module: Any,
        params: dict[str, Any],
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        return _ShardedRows(
            module,
            params,
            env,
            self._checked_options(params, env),
            device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            use_index_dedup=self._use_index_dedup,
            module_fqn=module_fqn,
        )

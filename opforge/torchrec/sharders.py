"""The sharders."""

from collections.abc import Mapping
from typing import Any

import torch
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.types import ShardingEnv2D

from opforge.errors import ArgumentError
from opforge.torch.loop import Loop
from opforge.torchrec.kernels import REPLICATED, check_plan, kernels_for
from opforge.torchrec.modules import ShardedBags, ShardedRows
from opforge.torchrec.options import has_spec, own_options, sealed, tables_own, unfit_shardings


class _Sharder:
    """What both sharders change in TorchRec's."""

    fused_params: dict[str, Any] | None
    qcomm_codecs_registry: Any
    _unfit: frozenset[str] = frozenset()  # For some table of the module that is being planned.

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """The planner may not replicate a table that a spec trains, nor split what it pools."""
        stock: list[str] = super().sharding_types(compute_device_type)  # type: ignore[misc]
        shared = self.fused_params or {}
        unfit = {*unfit_shardings(shared), *self._unfit, *[REPLICATED] * has_spec(shared)}
        return [kind for kind in stock if kind not in unfit]

    def shardable_parameters(self, module: Any) -> dict[str, Any]:
        """The planner asks this of a module, and then for the sharding types of its tables."""
        found: dict[str, Any] = super().shardable_parameters(module)  # type: ignore[misc]
        each = [own_options(weight, self.fused_params or {}) for weight in found.values()]
        replicas = [REPLICATED] * any(map(has_spec, each))
        self._unfit = frozenset(replicas).union(*map(unfit_shardings, each))
        return found

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """Those that the planner may choose."""
        stock = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        return [kernel for kernel in stock if kernel in kernels_for(sharding_type)]

    def _shard(
        self,
        kind: type,
        module: Any,
        tables: Mapping[str, Any],
        plan: Mapping[str, Any],
        env: Any,
        device: torch.device | None,
        **more: Any,
    ) -> Any:
        if isinstance(env, ShardingEnv2D):
            raise ArgumentError(
                "DMPCollection (2D sharding) is not supported: it synchronizes only FBGEMM's "
                "tables. Use DistributedModelParallel"
            )
        check_plan(plan)
        shared = dict(self.fused_params or {})
        for name, table in tables.items():
            kind_of_table = plan[name].sharding_type
            if why := unfit_shardings(own_options(table.weight, shared)).get(kind_of_table):
                raise ArgumentError(f"table {name} is {kind_of_table}, but {why}; use table_wise")
        loop = Loop(env.process_group if env.world_size > 1 else None, device)
        loop.tell(shared.pop("scaler", None))
        more["qcomm_codecs_registry"] = self.qcomm_codecs_registry
        with tables_own(tables, plan, shared):
            return kind(loop, module, plan, env, sealed(shared), device, **more)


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
        return self._shard(
            *(ShardedBags, module, module.embedding_bags, params, env, device),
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
        return self._shard(
            *(ShardedRows, module, module.embeddings, params, env, device),
            module_fqn=module_fqn,
            use_index_dedup=self._use_index_dedup,
        )

"""The sharded modules. They make opforge's lookups, whose tables share one training loop."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.sharding.dp_sharding import BaseDpEmbeddingSharding
from torchrec.distributed.sharding.grid_sharding import BaseGridEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import BaseRwEmbeddingSharding
from torchrec.distributed.sharding.twrw_sharding import BaseTwRwEmbeddingSharding
from torchrec.distributed.types import ShardingType

from opforge.errors import ArgumentError
from opforge.torch.loop import Loop
from opforge.torchrec.kernels import check_plan
from opforge.torchrec.lookups import BagLookup, Lookup, RowLookup
from opforge.torchrec.resharding import reshard

_CUTTING_ROWS = (BaseRwEmbeddingSharding, BaseTwRwEmbeddingSharding, BaseGridEmbeddingSharding)


class Sharded:
    """What both modules change in TorchRec's."""

    _lookups: list[Any]
    module_sharding_plan: Mapping[str, Any]

    def __init__(self, loop: Loop, *arguments: Any, **options: Any) -> None:
        self.loop = loop
        super().__init__(*arguments, **options)

    def kernels(self) -> Iterator[Any]:
        """This rank's."""
        for lookup in self._lookups:
            yield from lookup._emb_modules if isinstance(lookup, Lookup) else ()

    def register_post_lookup_tracker_fn(self, record_fn: Any) -> NoReturn:
        raise ArgumentError(
            "TorchRec's model trackers are not supported: they read only FBGEMM's tables. Leave "
            "model_tracker_configs out, or give the tracked tables TorchRec's sharder"
        )

    def _lookup(self, sharding: Any, kind: type, **more: Any) -> Any:
        """`sharding.create_lookup` would allocate FBGEMM's tables. It makes the replicated ones."""
        if isinstance(sharding, BaseDpEmbeddingSharding):
            return sharding.create_lookup()
        configs = sharding._grouped_embedding_configs_per_rank[sharding._rank]
        where = {"pg": sharding._pg, "device": sharding._device, "env": sharding._env}
        return kind(self.loop, configs, **where, **more)


class ShardedBags(Sharded, embeddingbag.ShardedEmbeddingBagCollection):
    def update_shards(self, changed_sharding_params: Any, env: Any, device: Any) -> None:
        check_plan(changed_sharding_params)
        if env.output_dtensor:
            raise ArgumentError("TorchRec cannot reshard with output_dtensor")
        reshard(self, changed_sharding_params, env, super().update_shards)

    def _create_lookups(self) -> None:
        for sharding in self._embedding_shardings:
            # Where a bag spans ranks, each sums its part, and TorchRec divides for the mean.
            cut = ShardingType.ROW_WISE if isinstance(sharding, _CUTTING_ROWS) else None
            self._lookups.append(self._lookup(sharding, BagLookup, sharding_type=cut))


class ShardedRows(Sharded, embedding.ShardedEmbeddingCollection):
    def _create_lookups(self) -> None:
        if self.enable_embedding_update:
            raise ArgumentError("enable_embedding_update is not supported by opforge's sharder")
        shardings = self._sharding_type_to_sharding.values()
        self._lookups += [self._lookup(sharding, RowLookup) for sharding in shardings]

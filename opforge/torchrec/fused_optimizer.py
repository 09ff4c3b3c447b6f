"""A kernel's optimizer state, under the keys of TorchRec's checkpoints.

What the stock kernels also save has their keys, such as `TABLE.momentum1`. The rest is in a dict at
the key `TABLE`. `torch.distributed.checkpoint` joins keys with dots, so both read alike there.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.optim.keyed import KeyedOptimizer

from opforge.dsl import ir
from opforge.errors import CheckpointError, OpforgeWarning
from opforge.torch.callers import caller
from opforge.torch.tables import storages

# The specs whose state is that of one of FBGEMM's optimizers.
_LIKE_STOCK = {
    *("sgd", "adagrad", "adam", "lamb", "lars", "partial_rowwise_adam", "partial_rowwise_lamb"),
    *("rowwise_adagrad", "rowwise_adagrad_counter", "rowwise_adagrad_cowclip"),
}
_OF_TORCH = {"torch_sgd", "torch_adagrad", "torch_adam"}
_STOCK_NAMES = {"v": "exp_avg_sq", "last": "prev_iter", "count": "row_counter"}
_SPEC_NAMES = {stock: name for name, stock in _STOCK_NAMES.items()}
# Those that torch's optimizers have and FBGEMM's lack, by the spec.
_TORCH_ONLY = {"torch_sgd": "momentum1", "torch_adam": "max_exp_avg_sq"}


class FusedOptimizer(EmbeddingFusedOptimizer):
    def __init__(self, kernel: Any) -> None:
        self._kernel, module = kernel, kernel.tables
        self._state: dict[Any, Any] = {}
        self._tables: dict[Any, _TableState] = {}  # By weight.
        stateless: list[Any] = [{}] * len(kernel.config.embedding_tables)
        super().__init__(
            kernel.config, kernel.emb_module, kernel._pg, all_optimizer_states=stateless
        )
        op, states = module._op, self._sharded_states()
        own = not module._standard and op.optimizer.name not in _LIKE_STOCK | _OF_TORCH
        stock_step = module._standard and module._decay in ("global", "adagradw")
        counts = _reads_step(op) or any(s.stochastic and s.dtype.size < 4 for s in storages(op))
        shards: dict[str, list[Any]] = {}
        for shard in kernel.config.embedding_tables:
            shards.setdefault(shard.name, []).append(shard)
        for key, weight in self.params.items():
            name = key.removesuffix(".weight")
            table = self._tables[weight] = _TableState(kernel, name)
            for number, (state, tensors) in enumerate(states.items()):
                stock = state if own else _STOCK_NAMES.get(state, state)
                known = stock if number else "momentum1"
                table.tensors[known] = tensors[name]
                if known == _TORCH_ONLY.get(op.optimizer.name):
                    table.optional.add(known)
                elif own or module._standard or op.optimizer.name in _OF_TORCH or not number:
                    table.flat.append(known)
            table.values = {"iter": module.iter} | {g: getattr(module, g) for g in module._globals}
            table.optional |= table.values.keys()
            for value in module._globals.keys() | ({"iter"} if stock_step else set()):
                table.tensors[value] = _for_each_shard(table.values[value], shards[name], self._pg)
            # A kernel with no rows makes no updates, so its step would not be the table's.
            if not stock_step and (own or counts) and module.total_hash_size:
                table.tensors["iter"] = module.iter
            if (own or stock_step) and "iter" in table.tensors:
                table.flat.append("iter")
            self._state[weight] = table.shown()

    @property
    def state(self) -> Any:
        """TorchRec loads only a state_dict with just these keys, so a load is shown its own."""
        self._kernel.flush()
        if not (loading := caller("KeyedOptimizer.load_state_dict")) or not self._tables:
            return self._state
        keys = {weight: key for key, weight in loading["self"].params.items()}
        given = loading["state_dict"]["state"]
        return {
            weight: table.shaped_as(given[keys[weight]]) if keys[weight] in given else {}
            for weight, table in self._tables.items()
        }

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state

    def post_load_state_dict(self) -> None:
        """The stock kernels save no step."""
        self._kernel.note_load("state")
        module, counted = self._kernel.tables, any(t.counted for t in self._tables.values())
        if counted or not module.total_hash_size or not _reads_step(module._op):
            return
        if "last" in module._flats:
            module.set_optimizer_step(max(int(t.max()) for t in module._views("last") if len(t)))
        elif not module.iter.item():
            message = (
                f"the optimizer's state has no step, which {module._op.optimizer.name} reads. Give "
                "the number of updates so far to fused_optimizer.set_optimizer_step"
            )
            warnings.warn(message, OpforgeWarning, stacklevel=2)

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """TorchRec gives each kernel all of them, and FBGEMM's take those that they do not use."""
        module = self._kernel.tables
        if module._op.optimizer.name in _OF_TORCH:
            names = {"eps": "eps", "beta1": "b1", "beta2": "b2", "weight_decay": "wd"}
            idle = {theirs for theirs, ours in names.items() if ours not in module._numbers}
            params_dict = {k: v for k, v in params_dict.items() if k not in {*idle, "lower_bound"}}
        module.update_hyper_parameters(params_dict)

    def _sharded_states(self) -> dict[str, dict[str, Any]]:
        """By state and table. Each is made alone: a second state of one row passes for a step."""
        kernel, found = self._kernel, {}
        for name in kernel.tables._state_names():
            views = [{name: kernel.shown(view)} for view in kernel.tables._views(name)]
            made = EmbeddingFusedOptimizer(
                kernel.config, kernel.emb_module, self._pg, all_optimizer_states=views
            )
            found[name] = {
                key.removesuffix(".momentum1"): tensor
                for state in made.state.values()
                for key, tensor in state.items()
            }
        return found


class _TableState:
    """To TorchRec, the object at the key `TABLE`."""

    def __init__(self, kernel: Any, name: str) -> None:
        self.tensors: dict[str, Any] = {}  # All that is saved.
        self.flat: list[str] = []  # Those that have keys of their own.
        self.optional: set[str] = set()  # Those that a checkpoint may lack.
        self.values: dict[str, Tensor] = {}  # The kernel's step and globals.
        self.counted = True  # Whether the last load had a step.
        self.name, self._kernel = name, kernel

    def shown(self) -> dict[str, Any]:
        flat = {f"{self.name}.{name}": self.tensors[name] for name in self.flat}
        return flat | ({self.name: self} if len(flat) < len(self.tensors) else {})

    def shaped_as(self, given: Mapping[str, Any]) -> dict[str, Any]:
        flat = {key: key.removeprefix(f"{self.name}.") for key in given if key != self.name}
        names = {self._known(name) for name in (*flat.values(), *given.get(self.name, ()))}
        if missing := self.tensors.keys() - self.optional - names:
            raise CheckpointError(f"the optimizer's state has no {self.name}.{min(missing)}")
        self.counted = "iter" in names
        shape = {key: self._target(name) for key, name in flat.items()}
        return shape | ({self.name: self} if self.name in given else {})

    def state_dict(self) -> "_Further":
        self._kernel.flush()
        found = _Further({k: v for k, v in self.tensors.items() if k not in self.flat})
        found.table = self
        return found

    def load_state_dict(self, given: Mapping[str, Any]) -> None:
        targets = {name: self._target(name) for name in given}
        KeyedOptimizer._update_param_state_dict_object(targets, given, [self.name])

    def _known(self, name: str) -> str:
        for known in (name, _STOCK_NAMES.get(name)):
            if known and (known in self.tensors or known in self.values):
                return known
        raise CheckpointError(
            f"the optimizer's state has {self.name}.{name}, and this table's optimizer has not"
        )

    def _target(self, name: str) -> Any:
        known = self._known(name)
        return _Value(self.values[known]) if known in self.values else self.tensors[known]


class _Value:
    """Loads one number from a tensor that may have one for each shard."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def load_state_dict(self, given: Any) -> None:
        local = given.to_local() if hasattr(given, "to_local") else given
        for shard in local.local_shards() if hasattr(local, "local_shards") else [local]:
            self._value.copy_(getattr(shard, "tensor", shard).flatten()[:1])


class _Further(dict[str, Any]):
    """`torch.distributed.checkpoint` demands each key, so a load is shown those that were saved."""

    table: _TableState

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def items(self) -> Any:
        loading = caller("DefaultLoadPlanner.set_up_planner")
        if loading and loading["metadata"] and hasattr(self, "table"):
            table, saved = self.table, _saved_states(loading["metadata"]).get(self.table.name, {})
            for name in [name for name in self if name in table.tensors]:
                if name in table.values and name in saved:
                    if saved[name].size != self[name].size():
                        self[name] = table.values[name].expand(saved[name].size)
                elif name not in saved and _SPEC_NAMES.get(name) in saved:
                    self[_SPEC_NAMES[name]] = self.pop(name)
                elif name not in saved and name in table.optional:
                    del self[name]
        return super().items()

    def values(self) -> Any:
        """A load would take a dict with no tensor left for a value, and demand that."""
        emptied = not self and caller("DefaultLoadPlanner.create_local_plan")
        return [torch.empty(0)] if emptied else super().values()


def _saved_states(metadata: Any) -> dict[str, dict[str, Any]]:
    """What a checkpoint has, by table and state. It is worked out once for all tables."""
    if not hasattr(metadata, "_opforge_states"):
        metadata._opforge_states = {}
        for key, stored in metadata.state_dict_metadata.items():
            match key.split(".")[-4:]:
                case [table, "weight", again, state] if again == table:
                    metadata._opforge_states.setdefault(table, {})[state] = stored
    return metadata._opforge_states  # type: ignore[no-any-return]


def _for_each_shard(value: Tensor, shards: list[Any], group: Any) -> ShardedTensor:
    every = shards[0].global_metadata.shards_metadata
    places = {old: ShardMetadata([at], [1], old.placement) for at, old in enumerate(every)}
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [Shard(value, places[shard.local_metadata]) for shard in shards],
        ShardedTensorMetadata(
            list(places.values()), torch.Size([len(every)]), TensorProperties(value.dtype)
        ),
        process_group=group,
    )


def _reads_step(op: ir.Embedding) -> bool:
    assert op.optimizer
    names = ir.names_in(*(equation.expr for equation in op.optimizer.equations))
    names |= ir.inputs_of(op.optimizer.read) if op.optimizer.read else set()
    return "step" in names or bool(op.optimizer.aggregates)

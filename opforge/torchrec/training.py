"""What a training loop can tell a model's sharded tables. Every rank makes the same calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from opforge.errors import ArgumentError
from opforge.torchrec.kernels import REPLICATED
from opforge.torchrec.modules import Sharded


@contextmanager
def accumulate(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """A backward inside it only keeps its gradient. The next one outside makes one update."""
    with ExitStack() as stack:
        for module in _sharded(model):
            stack.enter_context(module.loop.accumulate(enabled))
        yield


def freeze(model: nn.Module, table: str) -> None:
    """From now on the tables of this name, and their state, are read but not updated."""
    _set_frozen(model, table, True)


def thaw(model: nn.Module, table: str) -> None:
    _set_frozen(model, table, False)


def _set_frozen(model: nn.Module, table: str, frozen: bool) -> None:
    modules = [module for module in _sharded(model) if table in module.module_sharding_plan]
    if not modules:
        raise ArgumentError(f"opforge's sharders have no table {table!r:.60} in this model")
    if any(module.module_sharding_plan[table].sharding_type == REPLICATED for module in modules):
        raise ArgumentError(f"table {table} is data_parallel, so your dense optimizer trains it")
    for kernel in (kernel for module in modules for kernel in module.kernels()):
        for index, shard in enumerate(kernel.config.embedding_tables):
            if shard.name == table:
                kernel.tables._set_frozen(index, frozen)


def _sharded(model: nn.Module) -> list[Sharded]:
    if not (found := [module for module in model.modules() if isinstance(module, Sharded)]):
        raise ArgumentError("this model has no tables from opforge's sharders")
    return found

"""Finds the wrappers that replicate a module. They average gradients, which fused tables lack."""

import weakref
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from opforge.errors import ArgumentError
from opforge.torch.callers import caller


class Wrappers:
    """Those that have been seen around one module."""

    def __init__(self) -> None:
        self._harmless: weakref.WeakSet[Any] = weakref.WeakSet()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Wrappers, ()

    def note_caller(self) -> None:
        """A DistributedDataParallel tells a module nothing, but walks it while it is being made."""
        distributed = dist.is_available() and dist.is_initialized()
        if distributed and (making := caller("DistributedDataParallel.__init__")):
            self._seen.add(making["self"])

    def refuse_replicas(self, module: nn.Module) -> None:
        active = DistributedDataParallel._active_ddp_module
        if active is not None and active not in self._harmless:
            self._seen.add(active)
        for wrapper in list(self._seen) if self._seen else ():
            if _replicates(wrapper, module):
                raise _refusal("DistributedDataParallel")
            self._seen.discard(wrapper)
            self._harmless.add(wrapper)
        marks = vars(module)
        if "_is_fsdp_managed_module" in marks and dist.get_world_size() > 1:
            raise _refusal("FSDP")
        if "_is_replica" in marks:
            raise _refusal("DataParallel")


def _replicates(wrapper: Any, module: nn.Module) -> bool:
    """TorchRec has it ignore the tables that are sharded, and so may a user."""
    own = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    synced = chain(wrapper.module.named_parameters(), wrapper.module.named_buffers())
    shared = {name for name, tensor in synced if id(tensor) in own} - wrapper.parameters_to_ignore
    return bool(shared) and wrapper.process_group.size() > 1


def _refusal(wrapper: str) -> ArgumentError:
    return ArgumentError(
        f"{wrapper} cannot train these tables: backward updates each rank's copy with that rank's "
        "batch alone. Shard them with TorchRec and opforge.torchrec's sharders, or use a spec with "
        "no optimizer, such as std.tables, whose gradients are averaged"
    )

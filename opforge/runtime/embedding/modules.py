"""A table group's compiled kernels, each module loaded when it is first needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opforge.lowering.embedding import hooks, sources
from opforge.lowering.embedding.plan import GroupPlan
from opforge.lowering.embedding.sources import BatchTypes
from opforge.lowering.source import Kernel, Source
from opforge.runtime.device import Device, Grid, Launcher
from opforge.runtime.embedding.batch import Batch
from opforge.runtime.tape import Launch

_Sources = Callable[[GroupPlan, BatchTypes], list[Source]]
# A job has one module, or one for each class of rows.
_JOBS: dict[str, _Sources] = {
    "forward": lambda p, types: [sources.forward_source(p, c, types) for c in p.classes],
    "weight_grad": lambda p, types: [sources.weight_grad_source(p, c, types) for c in p.classes],
    "sort": lambda p, types: [sources.sort_source(p, types)],
    "update": lambda p, types: [sources.update_source(p, p.op, c, types) for c in p.classes],
    "gradient": lambda p, types: [
        sources.update_source(p, hooks.gradient_sink(p.op), c, types) for c in p.classes
    ],
    "cache": lambda p, types: [sources.cache_source(p, c, types) for c in p.classes if c.cached],
    "inspect": lambda p, types: [sources.inspect_source(p, types)],
    "unique": lambda p, types: [sources.unique_source(p)],
}


class Modules:
    def __init__(self, device: Device, plan: GroupPlan) -> None:
        self._device, self._plan = device, plan
        self._loaded: dict[tuple[Any, ...], list[dict[str, Launcher]]] = {}
        self._sources: dict[tuple[Any, ...], list[Source]] = {}
        self.noted: list[Launch] | None = None  # If a list, it gets each launch.

    def get(self, job: str, batch: Batch, io_align: int, *soon: str) -> list[dict[str, Launcher]]:
        """The job's modules. If they must be compiled, those of `soon` are compiled beside them."""
        key = (batch.id_type.size, batch.offset_type.size, io_align)
        if (job, key) not in self._loaded:
            types = BatchTypes(io_align, batch.id_type, batch.offset_type)
            wanted = {name: _JOBS[name](self._plan, types) for name in (job, *soon)}
            self._device.load(*(source for some in wanted.values() for source in some))
            self._loaded |= {(name, key): self._device.load(*s) for name, s in wanted.items()}
            self._sources |= {(name, key): some for name, some in wanted.items()}
        if self.noted is None:
            return self._loaded[job, key]
        return [
            {role: partial(self._note, module[role], kernel) for role, kernel in source.kernels}
            for module, source in zip(self._loaded[job, key], self._sources[job, key], strict=True)
        ]

    def _note(self, launcher: Launcher, kernel: Kernel, grid: Grid, arguments: bytes) -> None:
        launcher(grid, arguments)
        if self.noted is not None:
            self.noted.append(Launch(launcher, kernel, grid, arguments))

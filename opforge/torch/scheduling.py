"""A spec's parameters in the form that PyTorch's learning-rate schedulers change."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opforge.api.parameters import of_table
from opforge.runtime.device import Command, uninterrupted


class _Group(dict[str, Any]):
    """Passes on each change at once, since a graph's replay runs no Python that could look."""

    def __init__(self, entries: Mapping[str, Any], tables: Any, number: int) -> None:
        super().__init__()
        self._tables, self._number = tables, number
        self.update(entries)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._tables.hyperparameters:
            number = value.item() if isinstance(value, torch.Tensor) else value
            if name in self._tables._op.per_table:
                self._tables._set_of_table(self._number, name, number)
            elif not self._number or number != self._tables._numbers[name]:
                self._tables.set({name: number})
        super().__setitem__(name, value)

    def update(self, *entries: Any, **more: Any) -> None:
        for name, value in dict(*entries, **more).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class TableOptimizer(torch.optim.Optimizer):
    """Of an `EmbeddingTables`. Backward has updated them, so `step` has nothing left to do.

    It has one group; or if a parameter differs between tables, one for each table.
    """

    _step_supports_amp_scaling = True  # So a GradScaler does not insist on gradients.

    def __init__(self, tables: Any) -> None:
        numbers, count = tables.hyperparameters, len(tables._inits) if tables._op.per_table else 1
        groups = [
            {"params": [tables.anchor] * (t == 0), **of_table(numbers, t)} for t in range(count)
        ]
        super().__init__(groups, of_table(numbers, 0))
        self._tables = tables
        self._connect()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.show(self._tables.hyperparameters)
        with torch.enable_grad():
            return closure() if closure else None

    def show(self, parameters: Mapping[str, Any]) -> None:
        uninterrupted(self.showing(parameters))

    def showing(self, parameters: Mapping[str, Any]) -> list[Command]:
        if not self._tables._op.per_table:
            return [(dict.update, self.param_groups[0], parameters)]
        groups = self.param_groups[: len(self._tables._inits)]
        return [(dict.update, group, of_table(parameters, t)) for t, group in enumerate(groups)]

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), _tables=self._tables)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        super().__setstate__(state)
        self._connect()

    def _connect(self) -> None:
        count = len(self._tables._inits) if self._tables._op.per_table else 1
        saved = [dict(group) for group in self.param_groups[:count]]
        self.param_groups[:count] = [_Group(each, self._tables, t) for t, each in enumerate(saved)]
        OPTIMIZERS.setdefault(self._tables, weakref.WeakSet()).add(self)


OPTIMIZERS: weakref.WeakKeyDictionary[Any, weakref.WeakSet[TableOptimizer]] = (
    weakref.WeakKeyDictionary()
)

"""A spec's parameters in the form that PyTorch's learning-rate schedulers change."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch


class _Group(dict[str, Any]):
    """Passes on each change at once, since a graph's replay runs no Python that could look."""

    def __init__(self, entries: Mapping[str, Any], tables: Any) -> None:
        super().__init__()
        self._tables = tables
        self.update(entries)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._tables.hyperparameters:
            self._tables.set({name: value.item() if isinstance(value, torch.Tensor) else value})
        super().__setitem__(name, value)

    def update(self, *entries: Any, **more: Any) -> None:
        for name, value in dict(*entries, **more).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class TableOptimizer(torch.optim.Optimizer):
    """Of an `EmbeddingTables`. Backward has updated them, so `step` has nothing left to do."""

    _step_supports_amp_scaling = True  # So a GradScaler does not insist on gradients.

    def __init__(self, tables: Any) -> None:
        super().__init__([tables.anchor], dict(tables.hyperparameters))
        self._tables = tables
        self._connect()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.show(self._tables.hyperparameters)
        with torch.enable_grad():
            return closure() if closure else None

    def show(self, parameters: Mapping[str, float]) -> None:
        dict.update(self.param_groups[0], parameters)

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), _tables=self._tables)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        super().__setstate__(state)
        self._connect()

    def _connect(self) -> None:
        self.param_groups[0] = _Group(dict(self.param_groups[0]), self._tables)
        OPTIMIZERS.setdefault(self._tables, weakref.WeakSet()).add(self)


OPTIMIZERS: weakref.WeakKeyDictionary[Any, weakref.WeakSet[TableOptimizer]] = (
    weakref.WeakKeyDictionary()
)

"""A spec's parameters in the form that PyTorch's learning-rate schedulers change."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

Setter = Callable[[Mapping[str, float]], None]


class _Group(dict[str, Any]):
    """Passes on each change at once, since a graph's replay runs no Python that could look."""

    def __init__(self, entries: Mapping[str, Any], known: Mapping[str, float], change: Setter):
        super().__init__(entries)
        self._known, self._change = known, change

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._known:
            self._change({name: value.item() if isinstance(value, torch.Tensor) else value})
        super().__setitem__(name, value)

    def update(self, *entries: Any, **more: Any) -> None:
        for name, value in dict(*entries, **more).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class TableOptimizer(torch.optim.Optimizer):
    """Backward has already updated the tables, so `step` has nothing left to do."""

    def __init__(self, anchor: torch.Tensor, parameters: Mapping[str, float], change: Setter):
        self._change = change
        super().__init__([_Group({"params": [anchor]}, parameters, change)], dict(parameters))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            return closure() if closure else None

    def show(self, parameters: Mapping[str, float]) -> None:
        dict.update(self.param_groups[0], parameters)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        group = self.param_groups[0]
        super().load_state_dict(state_dict)
        loaded, self.param_groups[0] = self.param_groups[0], group
        group.update(loaded)

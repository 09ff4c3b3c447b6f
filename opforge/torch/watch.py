"""Notices PyTorch's writes to tensors, by their version counters."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor

from opforge.runtime.device import Command

_VERSION = attrgetter("_version")


class Watch:
    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._tensors = [t for t in tensors if not (t.is_inference() or t.is_meta)]
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ()

    def reset(self) -> None:
        self._versions = [*map(_VERSION, self._tensors)]

    def changed(self) -> bool:
        return self._versions != [] and [*map(_VERSION, self._tensors)] != self._versions

    def has_changed(self, tensor: Tensor) -> bool:
        pairs = zip(self._tensors, self._versions, strict=True)
        return any(own is tensor and own._version != version for own, version in pairs)

    def has(self, tensor: Tensor | None) -> bool:
        return any(own is tensor for own in self._tensors)

    def excusing(self, written: Iterable[Tensor]) -> Command:
        """For when an update advances the versions of `written`."""
        own, pairs = {*map(id, written)}, zip(self._tensors, self._versions, strict=True)
        return setattr, self, "_versions", [version + (id(t) in own) for t, version in pairs]

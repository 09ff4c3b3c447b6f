"""Calls that are like an earlier one skip the checks and the planning, and replay its launches.

An eager step on a GPU is bound by Python, above all in autograd's thread. Calls are alike if their
tensors differ only in their addresses and, by up to a sixteenth, in the number of ids.
"""

from collections.abc import Callable, Hashable
from typing import Any

_MOST = 256


class Replays(dict[Hashable, Any]):
    """A key that has been seen once has None. Only its second call is recorded."""

    def note(self, key: Hashable, record: Callable[[], Any]) -> None:
        if len(self) >= _MOST:
            self.clear()
        self[key] = record() if key in self else None

"""One row of a benchmark."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Result:
    name: str
    ms: float
    floor_ms: float
    peers: dict[str, float]  # The time of each peer that is installed.
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def peer(self) -> str | None:
        """The fastest."""
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def peer_ms(self) -> float | None:
        return min(self.peers.values(), default=None)

    def as_json(self) -> dict[str, Any]:
        head = {"name": self.name, "ms": self.ms, "peer": self.peer, "peer_ms": self.peer_ms}
        return head | {"floor_ms": self.floor_ms, "peers": self.peers} | self.extra

"""Shares out the k of the tiles that do not fill a last wave."""

from functools import lru_cache
from typing import NamedTuple

# In blocks of k: what it costs a helper to leave one piece's sums, and the owner to add them.
_LEAVING, _ADDING = 5, 2


class LastWave(NamedTuple):
    """Fields of the kernel's arguments. Each of the `shared` tiles has one cluster as its owner."""

    whole: int  # Tiles before those.
    shared: int
    pieces: int  # Of each shared tile, which the other clusters take.
    piece_steps: int
    owner_steps: int

    @property
    def steps(self) -> int:
        """How long it takes, in blocks of k."""
        return self.owner_steps + _ADDING * self.pieces if self.shared else 0


@lru_cache(1024)
def last_wave(tiles: int, clusters: int, steps: int, split_k: int) -> LastWave:
    """The helpers end no later than the owners. With too little k to gain by, no tile is split."""
    shared = tiles % clusters
    helpers = clusters - shared
    options = [LastWave(tiles - shared, shared, 0, 0, steps)]
    for pieces in range(1, split_k):
        each = -(-shared * pieces // helpers)
        length = (steps - each * _LEAVING) // (each + pieces)
        if shared and length > 0 and (pieces == 1 or each == 1):
            own = steps - pieces * length
            options.append(LastWave(tiles - shared, shared, pieces, length, own))
    return min(options, key=lambda option: option.steps)

"""How a quantizer's regions map onto threads."""

import math
from dataclasses import dataclass

from opforge.dsl import ir
from opforge.lowering.targets import Target

TYPICAL_COLUMNS = 4096
VECTOR = 8  # Elements: 16 bytes of a 16-bit format.
_BLOCK, _LARGEST_TEAM = 256, 512
_SMALLEST_TEAM = 8  # Its loads cover a line of the cache.
_RAGGED_TEAM = 32  # The next size after that, for rows that are not whole vectors.
_USUAL_BYTES, _MOST_BYTES = 64, 128  # That a thread holds in registers.


@dataclass(frozen=True)
class Plan:
    """A team of threads takes a region, and each thread `pieces` vectors of `vec` elements.

    A region that no team can hold is `streamed`: it is read in chunks, once for each reduction and
    once more for the outputs.
    """

    op: ir.Quantizer
    target: Target
    vec: int
    team: int
    pieces: int
    streamed: bool

    @property
    def threads(self) -> int:
        return self.team if self.team > self.target.wave else _BLOCK

    def __str__(self) -> str:
        held = f"{self.team} threads x {self.pieces} vectors x {self.vec} elements"
        if self.streamed:
            return f"a kernel for each reduction and one for the outputs, in chunks of {held}"
        return f"one kernel, which holds a region in {held}"


def extents(op: ir.Quantizer) -> tuple[int | None, int | None]:
    """The rows and columns of a region; None for all."""
    blocks = {index.name: index.block for index in op.region}
    return blocks.get("m"), blocks.get("n")


def plan(
    op: ir.Quantizer, target: Target, columns: int = TYPICAL_COLUMNS, aligned: bool = True
) -> Plan:
    """`aligned` tells whether every tensor that runs along n starts at a multiple of 16 bytes."""
    indices = [*op.region, *(index for tensor in op.inputs for index in tensor.indices)]
    blocks = [index.block for index in indices if index.name == "n" and index.block > 1]
    vec = math.gcd(VECTOR if aligned else 1, columns, *blocks)
    piece = sum(max(4, vec * t.dtype.size) for t in op.inputs if t.indices == (ir.M, ir.N))
    usual, most = (max(1, limit // piece) for limit in (_USUAL_BYTES, _MOST_BYTES))
    high, wide = extents(op)
    if high is None or (vectors := high * (wide or columns or vec) // vec) > _LARGEST_TEAM * most:
        return Plan(op, target, vec, _BLOCK, usual, streamed=True)
    team = max(_power_of_two(vectors / usual), min(_SMALLEST_TEAM, _power_of_two(vectors)))
    team = min(team, _BLOCK if vectors <= _BLOCK * most else _LARGEST_TEAM)
    pieces = -(-vectors // team)
    if wide is None:  # Rows come in any length, and few kernels should serve them all.
        team = max(
            team, _SMALLEST_TEAM if vec == VECTOR or team <= _SMALLEST_TEAM else _RAGGED_TEAM
        )
        pieces = usual if pieces <= usual else pieces if vec == VECTOR else most
    return Plan(op, target, vec, team, pieces, streamed=False)


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()

"""How a quantizer's regions map onto threads."""

import math
from dataclasses import dataclass
from itertools import accumulate

from opforge.dsl import ir
from opforge.dsl.regions import extents_of, held_region, inner_blocks
from opforge.lowering.quantizer.runs import VECTOR, in_runs
from opforge.lowering.targets import Target

TYPICAL_COLUMNS = 4096
_BLOCK, _MOST_THREADS = 256, 512
_FEWEST_THREADS = 8  # Of a region. Their loads cover a line of the cache.
_RAGGED_THREADS = 32  # The next size after that, for rows that are not whole vectors.
_USUAL_BYTES, _MOST_BYTES = 64, 128  # That a thread holds in registers.


@dataclass(frozen=True)
class Plan:
    """`region_threads` threads take a region, and each `pieces` vectors of `vec` elements.

    A region that no block can hold is `streamed`: it is read in chunks, once for each reduction and
    once more for the outputs.
    """

    op: ir.TensorOp
    target: Target
    vec: int
    region_threads: int
    pieces: int
    streamed: bool

    @property
    def threads(self) -> int:
        return self.region_threads if self.region_threads > self.target.wave else _BLOCK

    @property
    def vectors(self) -> tuple[ir.Tensor, ...]:
        """The inputs along n that are loaded with a region, while they take no more than it does.

        A thread would else wait for each of their pieces in turn, which is most of a small call.
        """
        room = sum(t.dtype.size for t in self.op.inputs if t.indices == (ir.M, ir.N))
        along = [t for t in self.op.inputs if t.indices == (ir.N,) and not self.streamed]
        taken = accumulate(tensor.dtype.size for tensor in along)
        return tuple(tensor for tensor, size in zip(along, taken, strict=True) if size <= room)

    def __str__(self) -> str:
        held = f"{self.region_threads} threads x {self.pieces} vectors x {self.vec} elements"
        if self.streamed:
            return f"a kernel for each reduction and one for the outputs, in chunks of {held}"
        return f"one kernel, which holds a region in {held}"


def extents(op: ir.TensorOp) -> tuple[int | None, int | None]:
    """The rows and columns of a region; None for all."""
    return extents_of(held_region(op.equations))


def plan(
    op: ir.TensorOp, target: Target, columns: int = TYPICAL_COLUMNS, aligned: bool = True
) -> Plan:
    """`aligned` tells whether every tensor that runs along n starts at a multiple of 16 bytes."""
    indices = [
        *held_region(op.equations),
        *(index for tensor in op.inputs for index in tensor.indices),
    ]
    blocks = [index.block for index in indices if index.name == "n" and index.block > 1]
    inner = inner_blocks(op.equations)
    vec, widest = (
        math.gcd(VECTOR if aligned else 1, columns, *blocks, *inner, *in_runs(op).values()),
        max(inner, default=1),
    )
    columns += -columns % widest  # No block shares its threads with another row.
    piece = sum(max(4, vec * t.dtype.size) for t in op.inputs if t.indices == (ir.M, ir.N))
    holds, piece = bool(piece), piece or max(4, 2 * vec)  # Gathered rows are not held.
    usual, most = (max(1, limit // piece) for limit in (_USUAL_BYTES, _MOST_BYTES))
    high, wide = extents(op)
    if high is None or (vectors := high * (wide or columns or vec) // vec) > _MOST_THREADS * most:
        return Plan(op, target, vec, _BLOCK, usual if holds else 1, streamed=True)
    lanes = max(_power_of_two(vectors / usual), min(_FEWEST_THREADS, _power_of_two(vectors)))
    lanes = min(lanes, _BLOCK if vectors <= _BLOCK * most else _MOST_THREADS)
    lanes = max(lanes, widest // vec)
    pieces = -(-vectors // lanes)
    if wide is None:  # Rows come in any length, and few kernels should serve them all.
        lanes = max(
            lanes, _FEWEST_THREADS if vec == VECTOR or lanes <= _FEWEST_THREADS else _RAGGED_THREADS
        )
        pieces = usual if pieces <= usual else pieces if vec == VECTOR else most
    return Plan(op, target, vec, lanes, pieces, streamed=False)


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()

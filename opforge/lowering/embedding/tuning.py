"""The embedding kernels' schedule: good values, moved where a spec's `schedule` asks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product

from opforge.dsl import ir
from opforge.dsl.knobs import KNOBS
from opforge.dsl.reference import evaluate
from opforge.errors import VariantError
from opforge.lowering.targets import Target

MOST_LANES = 256  # That share a row.
DIGIT_BITS = 9  # At most. With more, a pass's writes are too scattered.
SORT_THREADS = 1 << DIGIT_BITS


@dataclass(frozen=True)
class Tuning:
    # A spec's schedule can set these three.
    threads: int = 256  # In a block of the update; a wide row may need more.
    per_lane: int = 8  # Elements of a row that a lane holds; a wide row may need more.
    unroll: int = 4  # Gradients that a lane of the update has in flight.

    vector_bytes: int = 16
    narrow_row: int = 128  # Up to so many bytes, a team reads a row in one instruction.
    update_registers: int = 64
    rounds_ahead: int = 1  # How far the update prefetches rows.
    least_part: int = 16  # Lookups, of a run that is cut for several teams.
    team_share: int = 32  # Lookups for each team in a tile of the update, in a large batch.
    least_tiles: int = 1536  # A small batch gets smaller tiles, to have about this many.
    most_tile: int = 1024
    hot_row: int = 64  # A table with so many lookups for each row has few to update,
    hot_tile: int = 4  # and its tiles are so many times as large.
    lookup_threads: int = 128
    lookup_unroll: int = 4
    lookup_registers: int = 64
    light_lookup_registers: int = 40  # If a lane reads one vector of each row, and only adds it.
    lookup_blocks: int = 32  # For each processor, or up to eight times as many in a large batch.
    # Of rows, for a block. Each block costs a little, but with larger ones more tables share L2.
    least_lookup_bytes: int = 40 * 1024
    lookup_bytes: int = 96 * 1024  # A round with more gets several blocks, for its long bags.
    sort_items: int = 16  # For each thread, at most.
    sort_blocks: int = 2
    least_sort_tiles: int = 128
    fan_bits: int = 3  # log2 of the tiles whose counts the sort adds up for later ones.

    @property
    def update_shared_bytes(self) -> int:
        """An upper bound for a block: a partial sum for each team, and the tile's lists."""
        return 4 * self.per_lane * self.threads + 24 * self.most_tile + 1024

    def knob_values(self, target: Target) -> dict[str, int]:
        """All that a schedule's rules can read."""
        knobs = {knob: getattr(self, knob) for knob in KNOBS["embedding"]}
        return knobs | {"smem": self.update_shared_bytes, "smem_limit": target.smem_limit}


def _default(target: Target) -> Tuning:
    tuning = Tuning()
    staged = 8 * SORT_THREADS * tuning.sort_items * tuning.sort_blocks
    if target.cdna or staged >= target.processor_smem:
        tuning = replace(tuning, sort_items=8)
    if target.name != "sm_90":  # With fewer, their walk over bags would spill.
        tuning = replace(tuning, light_lookup_registers=56)
    if target.cdna:  # A block keeps its four waves, and there is no instruction to prefetch with.
        tuning = replace(tuning, lookup_threads=256, rounds_ahead=0)
        tuning = replace(tuning, most_tile=512)  # Listing more lookups would cost a SIMD a wave.
    return tuning


def _moved(default: Tuning, knobs: dict[str, int]) -> Tuning:
    """A smaller block takes smaller tiles, and more of them."""
    fewer = default.threads // knobs["threads"]
    most_tile = max(default.most_tile // fewer, MOST_LANES)
    return replace(default, **knobs, most_tile=most_tile, least_tiles=default.least_tiles * fewer)


def tuning_for(op: ir.Embedding, target: Target) -> Tuning:
    """The legal point of the spec's schedule that is nearest to the default.

    A knob that it does not tune moves only if no point is legal otherwise.
    """
    default, tuned = _default(target), dict(op.schedule.knobs)
    if not (tuned or op.schedule.constraints):
        return default
    knobs = {**KNOBS["embedding"], **tuned}

    def distance(tuning: Tuning, names: Iterable[str]) -> float:
        ratios = [getattr(tuning, knob) / getattr(default, knob) for knob in names]
        return float(sum(max(ratio, 1 / ratio) for ratio in ratios))

    def broken(tuning: Tuning) -> list[str]:
        values = tuning.knob_values(target)
        return [c.reason for c in op.schedule.constraints if not evaluate(c.condition, values)]

    def rank(tuning: Tuning) -> tuple[int, float, float]:
        return len(broken(tuning)), distance(tuning, knobs.keys() - tuned), distance(tuning, tuned)

    points = (dict(zip(knobs, values, strict=True)) for values in product(*knobs.values()))
    best = min((_moved(default, point) for point in points), key=rank)
    if reasons := broken(best):
        raise VariantError(f"no point of {op.name}'s schedule is legal: {'; '.join(reasons)}")
    return best

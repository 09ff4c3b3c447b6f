"""How a group of tables maps onto lanes, blocks and passes of the sort."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from opforge.dsl import ir
from opforge.lowering.embedding.tuning import DIGIT_BITS, MOST_LANES, Tuning, tuning_for
from opforge.lowering.targets import Target

MOST_DIM = 4096
MOST_ROWS = 2**32 - 1
NO_ROW = 2**32 - 1
PLACEMENTS = ("device", "host", "cached")
_LEAST_CHUNK = 512  # A longer bag may be cut into chunks, which spread over the chip.


@dataclass(frozen=True)
class TableShape:
    rows: int
    dim: int
    trained: bool = True
    padding_id: int | None = None
    placement: str = "device"


@dataclass(frozen=True)
class RowClass:
    """Tables that share kernels: a lane holds `pieces` vectors of `vec` elements of a row."""

    vec: int
    pieces: int
    fixed_lanes: int | None  # Set if every row fills exactly this many lanes.
    most_lanes: int
    update_threads: int
    lookup_threads: int
    slots: range
    cached: bool  # Whether any of them is. Placement changes nothing else, and so no result.


@dataclass(frozen=True)
class PlacedTable:
    """It has the fields of the kernels' Table."""

    number: int
    rows: int
    dim: int
    trained: bool
    padding: int
    lane_bits: int
    teams: int
    passes: int
    digit_bits: int
    chunk: int
    placement: str


@dataclass(frozen=True)
class Feature:
    """It has the fields of the kernels' Feature."""

    table: int
    before: int
    peers: int
    nth: int


@dataclass(frozen=True)
class GroupPlan:
    """`tables` are ordered by class; a table's place in that order is its slot."""

    op: ir.Embedding
    target: Target
    tuning: Tuning
    tables: tuple[PlacedTable, ...]
    classes: tuple[RowClass, ...]
    feature_slots: tuple[int, ...]

    @cached_property
    def weighted(self) -> bool:
        return self.op.weighted

    @cached_property
    def uses_length(self) -> bool:
        return "bag_len" in ir.inputs_of(self.op.pooling or self.op.coef)

    @cached_property
    def scaled(self) -> bool:
        """Whether a lookup's gradient is anything but its bag's."""
        result = self.op.coef.result
        return bool(self.op.pooling) or not (isinstance(result, ir.Const) and result.value == 1)

    @cached_property
    def scaled_by_bag(self) -> bool:
        return self.op.pooled and not (self.weighted or self.op.pooling)

    @cached_property
    def element_bytes(self) -> int:
        """Of one element of a row, with its state."""
        states = self.op.optimizer.states if self.op.optimizer else ()
        return sum(s.dtype.size for s in (self.op.table, *states) if s.indices == (ir.D,))

    @cached_property
    def cached(self) -> bool:
        return any(row_class.cached for row_class in self.classes)

    @cached_property
    def padded(self) -> bool:
        return any(table.padding != NO_ROW for table in self.tables)

    @cached_property
    def counts_lengths(self) -> bool:
        """Whether a bag's length takes a pass over its ids."""
        return self.padded and self.uses_length

    @cached_property
    def passes(self) -> int:
        return max(table.passes for table in self.tables)

    @cached_property
    def class_slots(self) -> tuple[int, ...]:
        """The first of each class, and one past the last."""
        return (*(row_class.slots.start for row_class in self.classes), len(self.tables))

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        peers, seen = Counter(self.feature_slots), Counter[int]()
        before = [0, *accumulate(peers[slot] for slot in range(len(self.tables)))]
        found = []
        for slot in self.feature_slots:
            found.append(Feature(slot, before[slot], peers[slot], seen[slot]))
            seen[slot] += 1
        return tuple(found)

    @cached_property
    def class_features(self) -> tuple[int, ...]:
        """How many features the classes before each one have, and then all classes."""
        slots = sorted(self.feature_slots)
        return tuple(bisect_left(slots, first) for first in self.class_slots)

    @cached_property
    def bag_shares(self) -> NDArray[np.int64]:
        """What a bag of each feature adds to the bags, the output, and each class's busy lanes."""
        slots = self.feature_slots
        lanes = ([(s in c.slots) << self.tables[s].lane_bits for s in slots] for c in self.classes)
        return np.array([[1] * len(slots), [self.tables[s].dim for s in slots], *lanes], np.int64)

    @cached_property
    def width(self) -> int:
        """Of a pooled output."""
        return sum(self.tables[slot].dim for slot in self.feature_slots)

    @cached_property
    def io_align(self) -> int:
        """In elements, of every row of the output and its gradient."""
        return math.gcd(16 // self.op.output.size, *(table.dim for table in self.tables))


def plan_group(
    op: ir.Embedding,
    target: Target,
    shapes: tuple[TableShape, ...],
    feature_tables: tuple[int, ...],
    tuning: Tuning | None = None,
) -> GroupPlan:
    tuning = tuning or tuning_for(op, target)
    widest_vec = min(tuning.vector_bytes // op.table.dtype.size, tuning.per_lane)
    block = min(tuning.threads, tuning.lookup_threads)

    def lane_shape(number: int) -> tuple[int, int, bool]:
        dim = shapes[number].dim
        held = max(tuning.per_lane, _power_of_two(dim / MOST_LANES))
        return math.gcd(dim, widest_vec), held, dim > held * block

    tables: list[PlacedTable] = []
    classes = []
    for (vec, held, _), members in groupby(sorted(range(len(shapes)), key=lane_shape), lane_shape):
        numbers = list(members)
        dims = {shapes[number].dim for number in numbers}
        held = min(held, _power_of_two(max(dims)))
        if max(dims) * op.table.dtype.size <= tuning.narrow_row and vec == widest_vec:
            held = vec
        lanes = _power_of_two(max(dims) / held)
        row_class = RowClass(
            vec,
            held // vec,
            fixed_lanes=lanes if dims == {lanes * held} else None,
            most_lanes=lanes,
            update_threads=max(tuning.threads, lanes),
            lookup_threads=max(tuning.lookup_threads, lanes),
            slots=range(len(tables), len(tables) + len(numbers)),
            cached=any(shapes[number].placement == "cached" for number in numbers),
        )
        classes.append(row_class)
        tables += [_place(number, shapes[number], row_class) for number in numbers]
    slots = {table.number: slot for slot, table in enumerate(tables)}
    feature_slots = tuple(slots[number] for number in feature_tables)
    return GroupPlan(op, target, tuning, tuple(tables), tuple(classes), feature_slots)


def _place(number: int, shape: TableShape, row_class: RowClass) -> PlacedTable:
    lanes = _power_of_two(shape.dim / (row_class.vec * row_class.pieces))
    key_bits = max((shape.rows - 1).bit_length(), 1) if shape.trained else 1
    passes = -(-key_bits // DIGIT_BITS)
    return PlacedTable(
        number,
        shape.rows,
        shape.dim,
        shape.trained,
        padding=NO_ROW if shape.padding_id is None else shape.padding_id,
        lane_bits=lanes.bit_length() - 1,
        teams=row_class.update_threads // lanes,
        passes=passes,
        digit_bits=-(-key_bits // passes),
        chunk=_LEAST_CHUNK * min(row_class.lookup_threads // lanes, 4),
        placement=shape.placement,
    )


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()

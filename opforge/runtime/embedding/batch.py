"""A checked batch on the device."""

from typing import Any, NamedTuple

from opforge.dsl.dtypes import DType
from opforge.lowering.embedding.layout import BatchSizes
from opforge.runtime.embedding.workspace import Shaped


class Batch(NamedTuple):
    """Arrays are pointers here; `sizes` has an entry for each micro-batch."""

    ids: int
    offsets: int
    sample_weights: int
    id_count: int
    id_type: DType
    offset_type: DType
    sizes: tuple[BatchSizes, ...]
    shape: Shaped
    owners: Any  # Keep the arrays alive.
    reports: bool = True  # False once kernels have had the chance to report its faults.


class Held(NamedTuple):
    """Micro-batches that lie end to end in the workspace, with their gradients."""

    sizes: tuple[Any, ...] = ()  # A chain: that of the earlier ones, and the last one's sizes.
    id_count: int = 0
    offset_count: int = 0
    gradient_bytes: int = 0

    def each_size(self) -> tuple[BatchSizes, ...]:
        chain, found = self.sizes, []
        while chain:
            chain, last = chain
            found.append(last)
        return tuple(reversed(found))

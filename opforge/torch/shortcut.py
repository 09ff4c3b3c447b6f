"""The usual step of a training loop, which has nearly all its arguments in common with the last."""

from collections.abc import Sequence

from torch import Size, Tensor

from opforge.api.batches import MOST_IDS, NEAR_BYTES, io_shape, sizes_of
from opforge.api.table_group import TableGroup
from opforge.runtime.device import Command
from opforge.runtime.embedding.batch import Batch, new_batch
from opforge.runtime.embedding.engine import Job, Mending
from opforge.runtime.torch_device import TORCH_DTYPES, current_stream, empty
from opforge.runtime.torch_tensors import address_of
from opforge.torch.lookups import WEIGHT_TYPES, Lookups, has_arrays_of

_address = Tensor.data_ptr


class Shortcut:
    """For the default stream, the same `stored`, and pooled batches of the same types.

    `group` has its tables on the device, and has just taken `lookups`. Whoever changes its seed,
    or gives it other tensors, drops this. Calls need the tables' lock.
    """

    @staticmethod
    def serves(group: TableGroup, lookups: Lookups) -> bool:
        """Whether one can be made from this forward."""
        plain = group._plan.op.pooled and group._order.default_only and not group._strict
        return plain and lookups.batch_sizes is None

    def __init__(
        self, group: TableGroup, stored: Sequence[Tensor], lookups: Lookups, mending: Mending | None
    ) -> None:
        engine, plan, where = group._engine, group._plan, stored[0].device
        self.group, self._engine, self._where = group, engine, where
        self._order, self._arrived = group._order, engine.faults.arrived
        self._submit = group._device.submit
        self._emulated, self._addresses = group._device.gpu is None, [*map(_address, stored)]
        self._id_types, self._offset_types = [lookups.ids.dtype], [lookups.offsets.dtype]
        self._weighted, self._io_types = plan.weighted, [TORCH_DTYPES[plan.op.output]]
        self._faults = mending and mending[1]
        self._offsets: Size | None = None  # Their shape, for which `_resize` has set the rest.
        self._waiting: list[Batch] = []

    def batch_of(self, stored: Sequence[Tensor], lookups: Lookups) -> Batch | None:
        """None unless `forward` can take it."""
        (ids, offsets, weights, sizes), where, third = lookups, self._where, 0
        if weights is not None and weights.shape == ids.shape:
            third = address_of(weights, where, WEIGHT_TYPES)
        if (
            sizes is None
            and (third if self._weighted else weights is None)
            and self._is_open(stored)
            and (first := address_of(ids, where, self._id_types))
            and (second := address_of(offsets, where, self._offset_types))
            and ids.ndim == 1
            and (count := ids.numel()) <= MOST_IDS
            and (offsets.shape == self._offsets or self._resize(ids, offsets))
        ):
            return new_batch((first, second, third, count, *self._form, lookups[:3], False, None))
        return None

    def _resize(self, ids: Tensor, offsets: Tensor) -> bool:
        """Whether it now takes batches with so many offsets. If interrupted, it takes none."""
        self._offsets, self._waiting = None, []
        if offsets.ndim != 1:
            return False
        engine, plan = self._engine, self._engine.plan
        sizes = sizes_of(plan, 0, offsets.numel(), None)
        shape = engine.workspace.shaped(sizes, 0)
        self._io_bytes = shape.layout.io_size * plan.op.output.size
        if self._io_bytes > NEAR_BYTES:
            return False
        self._form = ids.itemsize, offsets.itemsize, sizes, shape
        blank = new_batch((0, 0, 0, 0, *self._form, None, True, None))
        self._io_shape = io_shape(plan, blank)
        self._forward = engine.job("forward", 0, engine.lookups, blank, plan.io_align, self._faults)
        self._update: Job | None = None  # A bundle for inference lacks it.
        self._offsets = offsets.shape
        return True

    def forward(self, batch: Batch, later: Batch, mending: Mending | None, saves: bool) -> Tensor:
        self._waiting = waiting = self.group._forwards.begin()
        out = empty(self._where, self._io_shape, self._io_types[0])
        output, copies = (out.data_ptr(), self._io_bytes), later is not batch
        commands = self._engine.looking_up(
            self._forward, 0, batch, later, output, mending, saves, copies
        )
        commands.append((waiting.append, later))
        self._submit(commands)
        if self._emulated:
            self._engine.faults.raise_any()
        return out

    def gradient_address(self, stored: Sequence[Tensor], lookups: Lookups, grad: Tensor) -> int:
        """0 unless `update` can take it, as that of the batch that `forward` last took."""
        fits = (
            self._waiting
            and lookups.batch_sizes is None
            and has_arrays_of(self._waiting[0], lookups)
            and self._engine.trains
            and self._is_open(stored)
            and grad.shape == self._io_shape
        )
        address = address_of(grad, self._where, self._io_types) if fits else 0
        return 0 if address % 16 else address

    def update(self, gradient: int, then: Sequence[Command]) -> None:
        engine, batch = self._engine, self._waiting[0]
        engine.memory.refuse_overlap("grad", gradient, self._io_bytes)
        if self._update is None:
            self._update = engine.job("update", 0, engine.updates, batch, engine.plan.io_align)
        commands = engine.updating(self._update, 0, batch, gradient, False)
        self._submit([*commands, *then, (self._waiting.clear,)])

    def _is_open(self, stored: Sequence[Tensor]) -> bool:
        """Whether a call has no fault to raise, and no other stream to wait for."""
        busy = self._arrived[0] or current_stream(self._where) or not self._order.default_only
        return not busy and [*map(_address, stored)] == self._addresses

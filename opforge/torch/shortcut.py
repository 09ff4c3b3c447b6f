"""The usual step of a training loop, which has nearly all its arguments in common with the last."""

from collections.abc import Sequence

from torch import Tensor

from opforge.api.batches import MOST_IDS, NEAR_BYTES, io_shape
from opforge.api.table_group import TableGroup
from opforge.runtime.device import Command
from opforge.runtime.embedding.batch import Batch, new_batch
from opforge.runtime.embedding.engine import Job, Mending
from opforge.runtime.torch_device import TORCH_DTYPES, empty, stream_reader
from opforge.runtime.torch_tensors import address_of
from opforge.torch.lookups import WEIGHT_TYPES, Lookups, has_arrays_of

_address = Tensor.data_ptr


class Shortcut:
    """For the default stream, the same `stored`, and pooled batches of the same size and types.

    `group` has its tables on the device, and has just looked `batch` up. Whoever changes its seed,
    or gives it other tensors, drops this. Calls need the tables' lock.
    """

    @staticmethod
    def serves(group: TableGroup, lookups: Lookups, out: Tensor) -> bool:
        """Whether one can be made from this forward."""
        plain = group._plan.op.pooled and group._order.default_only and not group._strict
        return plain and lookups.batch_sizes is None and out.nbytes <= NEAR_BYTES

    def __init__(
        self,
        group: TableGroup,
        stored: Sequence[Tensor],
        lookups: Lookups,
        batch: Batch,
        mending: Mending | None,
    ) -> None:
        engine, plan, where = group._engine, group._plan, stored[0].device
        self.group, self._engine, self._where = group, engine, where
        self._order, self._arrived = group._order, engine.faults.arrived
        self._stream, self._submit = stream_reader(where), group._device.submit
        self._emulated, self._addresses = group._device.gpu is None, [*map(_address, stored)]
        self._id_types, self._offset_types = [lookups.ids.dtype], [lookups.offsets.dtype]
        self._offsets, self._weighted, self._form = lookups.offsets.shape, plan.weighted, batch[4:8]
        self._io_shape, self._io_types = io_shape(plan, batch), [TORCH_DTYPES[plan.op.output]]
        self._io_bytes = batch.shape.layout.io_size * plan.op.output.size
        faults = mending and mending[1]
        self._forward = engine.job("forward", 0, engine.lookups, batch, plan.io_align, faults)
        self._update: Job | None = None  # A bundle for inference lacks it.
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
            and offsets.shape == self._offsets
        ):
            return new_batch((first, second, third, count, *self._form, lookups[:3], False, None))
        return None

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

    def update(
        self, stored: Sequence[Tensor], lookups: Lookups, grad: Tensor, then: Sequence[Command]
    ) -> bool:
        """Of the batch that `forward` last took. Given any other, it does nothing and says so."""
        engine, waiting = self._engine, self._waiting
        if not (
            waiting
            and lookups.batch_sizes is None
            and has_arrays_of(batch := waiting[0], lookups)
            and engine.trains
            and self._is_open(stored)
            and grad.shape == self._io_shape
            and (address := address_of(grad, self._where, self._io_types))
            and not address % 16
        ):
            return False
        engine.memory.refuse_overlap("grad", address, self._io_bytes)
        if self._update is None:
            self._update = engine.job("update", 0, engine.updates, batch, engine.plan.io_align)
        commands = engine.updating(self._update, 0, batch, address, False)
        self._submit([*commands, *then, (waiting.clear,)])
        return True

    def _is_open(self, stored: Sequence[Tensor]) -> bool:
        """Whether a call has no fault to raise, and no other stream to wait for."""
        busy = self._arrived[0] or self._stream() or not self._order.default_only
        return not busy and [*map(_address, stored)] == self._addresses

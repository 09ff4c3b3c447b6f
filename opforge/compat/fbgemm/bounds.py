"""FBGEMM's bounds check. It rides in the forward, which mends a copy of the batch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from opforge.api.table_group import TableGroup
from opforge.compat.fbgemm.options import BoundsCheckMode
from opforge.errors import BatchError, OpforgeWarning
from opforge.runtime.embedding.batch import Batch, new_batch
from opforge.runtime.embedding.engine import Mending
from opforge.runtime.embedding.faults import Faults
from opforge.runtime.torch_device import empty
from opforge.torch.lookups import Lookups, new_lookups
from opforge.torch.tables import Tables


@dataclass(eq=False)
class CheckedTables(Tables):
    mode: BoundsCheckMode = BoundsCheckMode.WARNING
    names: Sequence[str] | None = None  # Of the tables, for messages.
    ignores_length: bool = False

    copies: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.repairs: Tensor | None = None  # The module lends it before each forward.
        self._faults: Faults | None = None
        self._counts = self.mode is BoundsCheckMode.WARNING
        self._tells = self._counts or self.mode is BoundsCheckMode.FATAL  # A warning comes once.

    def forward(
        self, stored: Sequence[Tensor], lookups: Lookups, keeps: bool
    ) -> tuple[Tensor, Lookups]:
        if self._faults and self._faults.arrived[0]:
            self._report("an earlier forward skipped it, and this one did nothing")
        found = Tables.forward(self, stored, lookups, keeps)
        if self._where.index is None:  # The emulator has finished.
            self._report("no table was changed")
        return found

    def _for_backward(
        self, group: TableGroup, lookups: Lookups, batch: Batch, keeps: bool
    ) -> tuple[Lookups, Batch, Mending | None]:
        (ids, offsets, weights, sizes), where = lookups, self._where
        if (faults := self._faults) is None or faults.device is not group._device:
            with group._device.on():
                faults = self._faults = Faults(group._device, group._plan, self.names)
                group._device.wait()  # So that the next call may come on any stream.
        offsets = empty(where, (offsets.numel(),), offsets.dtype)
        if keeps:
            ids = empty(where, (batch.id_count,), ids.dtype)
        owners = ids if keeps else batch.owners[0], offsets, batch.owners[2]
        address = ids.data_ptr() if keeps else batch.ids
        later = new_batch((address, offsets.data_ptr(), *batch[2:8], owners, False, None))
        repairs = self.repairs.data_ptr() if self._counts and self.repairs is not None else 0
        return new_lookups((ids, offsets, weights, sizes)), later, (repairs, faults.pointers)

    def _report(self, if_fatal: str) -> None:
        assert self._faults is not None
        if self.mode is BoundsCheckMode.FATAL:
            self._faults.raise_any(if_fatal)
        elif self._tells:
            try:
                self._faults.raise_any("bad ids are skipped, and bad offsets are clamped")
            except BatchError as error:
                self._tells = False
                message = f"{error}. From now on, only bounds_check_warning tells of them"
                warnings.warn(message, OpforgeWarning, stacklevel=2)

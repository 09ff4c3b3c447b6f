"""FBGEMM's bounds check. It rides in the forward, which mends a copy of the batch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from opforge.api.table_group import TableGroup
from opforge.compat.fbgemm.options import BoundsCheckMode
from opforge.errors import BatchError, OpforgeWarning
from opforge.runtime.embedding.batch import Batch
from opforge.runtime.embedding.engine import Mending
from opforge.runtime.embedding.faults import Faults
from opforge.runtime.torch_device import empty
from opforge.torch.tables import Lookups, Tables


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
        self, stored: Sequence[Tensor], lookups: Lookups, out: Tensor, keeps: bool
    ) -> Lookups:
        if self._faults and self._faults.arrived[0]:
            self._report("an earlier forward skipped it, and this one did nothing")
        lookups = Tables.forward(self, stored, lookups, out, keeps)
        if out.is_cpu:
            self._report("no table was changed")
        return lookups

    def _for_backward(
        self, group: TableGroup, lookups: Lookups, batch: Batch, keeps: bool
    ) -> tuple[Lookups, Batch, Mending | None]:
        (ids, offsets, weights, sizes), where = lookups, self._where
        if self._faults is None or self._faults.device is not group._device:
            with group._device.on():
                self._faults = Faults(group._device, group._plan, self.names)
                group._device.wait()  # So that the next call may come on any stream.
        offsets = empty(where, (offsets.numel(),), offsets.dtype)
        if keeps:
            ids = empty(where, (batch.id_count,), ids.dtype)
        pointers = ids.data_ptr() if keeps else batch.ids, offsets.data_ptr()
        owners = ids if keeps else batch.owners[0], offsets, batch.owners[2]
        repairs = self.repairs.data_ptr() if self._counts and self.repairs is not None else 0
        return (
            Lookups._make((ids, offsets, weights, sizes)),
            Batch._make((*pointers, *batch[2:8], owners, False, None)),
            Mending._make((repairs, self._faults.pointers)),
        )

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

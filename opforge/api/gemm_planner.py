"""A GEMM's plans on one device: by its tuning entries, or else by the cost model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opforge.api.tuned import Tuned
from opforge.dsl import ir
from opforge.lowering.gemm.plan import Plan, aligned_rows, plan
from opforge.lowering.gemm.program import is_aligned, program
from opforge.lowering.gemm.sizes import Sizes, size_class
from opforge.lowering.program import Program
from opforge.runtime.device import Device
from opforge.runtime.edits import edits_of
from opforge.runtime.expressions import evaluate


class Planner:
    """`portable` runs the mma.sync kernel, in place of the wgmma kernel, which no emulator runs."""

    def __init__(
        self, op: ir.TensorOp, device: Device, portable: bool, tuned: Tuned | None = None
    ) -> None:
        self._op, self._device, self._portable = op, device, portable
        self._tuned = tuned or Tuned()
        self._entries = {
            size_class(op.schedule, Sizes(**entry.shape)): entry
            for entry in reversed(self._tuned.of(op, device))
        }
        self._plan = lru_cache(maxsize=4096)(self._choose)

    def plan(self, sizes: Sizes, aligned: bool = True, strided: tuple[str, ...] = ()) -> Plan:
        aligned = aligned and aligned_rows(self._op, sizes.n)
        return self._plan(size_class(self._op.schedule, sizes), aligned, strided)

    def program(self, inputs: Mapping[str, Any], strided: tuple[str, ...] = ()) -> Program:
        """For a call with these sizes and addresses."""
        aligned = bool(
            evaluate(is_aligned(self._op.with_strides(strided), self._device.target), inputs)
        )
        sizes = Sizes(*(inputs[name] for name in Sizes._fields))
        chosen, limit = self.plan(sizes, aligned, strided), self._device.target.smem_limit
        knobs = tuple(tuple(layout.knob_values(limit).items()) for layout in chosen.layouts)
        return replace(program(chosen, inputs, aligned), knobs=knobs)

    def origin(self, sizes: Sizes) -> str:
        """Of the schedule that `plan` gives for these sizes."""
        if edits_of(self._op):
            return "the edited source was written with it"
        if entry := self._entries.get(size_class(self._op.schedule, sizes)):
            return self._tuned.describe(entry, self._op, self._device)
        return "there is no tuning entry, so the cost model chose"

    def _choose(self, sizes: Sizes, aligned: bool, strided: tuple[str, ...]) -> Plan:
        op = self._op
        if entry := self._entries.get(sizes):
            op = self._tuned.apply(entry, op, self._device)
        return plan(
            op.with_strides(strided),
            self._device.target,
            sizes,
            aligned=aligned,
            portable=self._portable,
        )

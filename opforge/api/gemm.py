"""A GEMM op."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opforge.api.gemm_planner import Planner
from opforge.api.tensor_op import Strided, TensorOp
from opforge.api.tuned import spell
from opforge.dsl import ir
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.program import program
from opforge.lowering.gemm.sizes import TYPICAL, Sizes
from opforge.lowering.program import Program, aligned_inputs
from opforge.lowering.targets import Target
from opforge.runtime import bundles
from opforge.runtime.arguments import whole_number
from opforge.runtime.calls import Call
from opforge.runtime.programs import bundled


@dataclass(frozen=True, repr=False)
class GemmOp(TensorOp):
    """A `gemm` of a spec. Call it."""

    def schedule(self, m: int, n: int, k: int, g: int = 1) -> str:
        """The kernels that a call of these sizes runs, and where their schedule comes from."""
        given = zip(Sizes._fields, (m, n, k, g), strict=True)
        sizes = Sizes(*(whole_number(name, size, 0, 2**31 - 1) for name, size in given))
        if found := bundled(self._device, Call(self._ir), self._inputs_at(sizes)):
            bundle, stored = found
            return f"{stored.note}\nthe bundle {bundle.path} has it, from opforge {stored.opforge}"
        origin = f"pinned: {spell(self._pins)}\n" * bool(self._pins) + self._planner.origin(sizes)
        if self._device.takes_bundles and not bundles.in_use().may_compile:
            origin += "; but no bundle has it and compiling is off, so the call would raise"
        return f"{self._planner.plan(sizes)}\n{origin}"

    def _lower(self, inputs: Mapping[str, Any], strided: Strided = ()) -> Program:
        return self._planner.program(inputs, strided)

    def _programs(self, op: ir.TensorOp, target: Target) -> tuple[Program, ...]:
        return (program(plan(op, target), aligned_inputs(op, TYPICAL), aligned=True),)

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self._ir, self._device, self._device.gpu is None, self._tuned)

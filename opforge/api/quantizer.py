"""A quantizer op."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opforge.api.tensor_op import Strided, TensorOp
from opforge.dsl import ir
from opforge.lowering.program import Program, aligned_inputs
from opforge.lowering.quantizer.plan import TYPICAL_COLUMNS
from opforge.lowering.quantizer.program import program
from opforge.lowering.targets import Target


@dataclass(frozen=True, repr=False)
class QuantizerOp(TensorOp):
    """A `quantizer` of a spec. Call it."""

    def _lower(self, inputs: Mapping[str, Any], strided: Strided = ()) -> Program:
        return program(self._ir.with_strides(strided), self._device.target, inputs)

    def _programs(self, op: ir.TensorOp, target: Target) -> tuple[Program, ...]:
        return (program(op, target, aligned_inputs(op, (1, TYPICAL_COLUMNS))),)

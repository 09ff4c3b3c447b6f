"""A GEMM op."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from opforge.api.gemm_runner import Runner
from opforge.api.tensor_op import TensorOp
from opforge.dsl import ir
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.runtime.arguments import whole_number


@dataclass(frozen=True, repr=False)
class GemmOp(TensorOp[ir.Gemm]):
    """A `gemm` of a spec. Call it."""

    def schedule(self, m: int, n: int, k: int, g: int = 1) -> str:
        """The kernels that a call of these sizes runs, and where their schedule comes from."""
        given = zip(Sizes._fields, (m, n, k, g), strict=True)
        sizes = Sizes(*(whole_number(name, size, 0, 2**31 - 1) for name, size in given))
        return f"{self._runner.plan(sizes)}\n{self._runner.origin(sizes)}"

    def _run(self, sizes: Mapping[str, int], arguments: Mapping[str, float], stream: int) -> None:
        self._runner.run(Sizes(**sizes), arguments, stream)

    def _sources(self, op: ir.Gemm, target: Target) -> tuple[Source, ...]:
        return emit.sources(plan(op, target))

    @cached_property
    def _runner(self) -> Runner:
        device = self._device
        return Runner(self._ir, device, device.gpu is None, self._tuned, self._scratch)

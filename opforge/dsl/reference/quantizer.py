"""The reference for a quantizer."""

from collections.abc import Mapping

from opforge.dsl import ir
from opforge.dsl.reference.evaluator import Array, Grid, parameters
from opforge.dsl.reference.tensors import gather, read_inputs, spread


def quantize(
    op: ir.Quantizer, inputs: Mapping[str, Array], params: Mapping[str, float]
) -> dict[str, Array]:
    """Every output, before rounding."""
    arrays, sizes = read_inputs(op, inputs)
    env = parameters(op, params) | {t.name: spread(t, arrays[t.name], sizes) for t in op.inputs}
    values = Grid(("m", "n"), (sizes["m"], sizes["n"])).define(op.equations, env)
    return {tensor.name: gather(tensor, values[tensor.name], sizes) for tensor in op.outputs}

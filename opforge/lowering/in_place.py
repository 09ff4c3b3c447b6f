"""Which outputs may take the place of an input, as a residual's sum does."""

from opforge.dsl import ir
from opforge.lowering.gemm.passes import fusable_blocks, split


def updatable(op: ir.TensorOp) -> set[tuple[str, str]]:
    """The names of such an output and input.

    They are matrices of one type, and each element is last read by the thread that then writes it.
    """
    equations = op.equations + (op.scatter.equations if op.scatter else ())
    refs = (node for e in equations for node in ir.walk(e.expr) if isinstance(node, ir.Ref))
    elsewhere = {ref.name for ref in refs if ref.at}
    return {
        (output.name, given.name)
        for output in op.outputs
        for given in op.inputs
        if output.sets_sizes
        and (given.axes, given.dtype) == (output.axes, output.dtype)
        and given.name in ir.names_in(*(e.expr for e in ir.needed(equations, [output.name])))
        and (
            not output.on_grid or (given.name not in elsewhere and _reads_first(op, given, output))
        )
    }


def _reads_first(op: ir.TensorOp, given: ir.Tensor, output: ir.Tensor) -> bool:
    """Under every schedule. A quantizer's last kernel writes all that it writes."""
    for block in (*fusable_blocks(op), None) if op.products else ():
        steps = split(op, block).order
        writer = next(at for at, step in enumerate(steps) if output in step.writes)
        if any(given in step.reads for step in steps[writer + 1 :]):
            return False
    return True

"""A quantizer's program. Its inputs are m and n, and `input_names`."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from opforge.dsl import ir
from opforge.dsl.regions import held_region, inner_blocks
from opforge.lowering.program import (
    Builder,
    Program,
    all_aligned,
    elements,
    stride_names,
    tensor_names,
)
from opforge.lowering.quantizer import emit
from opforge.lowering.quantizer.plan import VECTOR, extents, plan
from opforge.lowering.quantizer.stages import ranks
from opforge.lowering.rows import launch_after, launch_before
from opforge.lowering.targets import Target

_BLOCKS_PER_PROCESSOR = 4  # Of a streamed kernel: few enough to be resident together.
_MOST_COLUMNS = 2**31


def program(op: ir.TensorOp, target: Target, inputs: Mapping[str, Any]) -> Program:
    """For the calls that are planned like the one with these sizes and addresses."""
    names, spelling, (high, wide) = tensor_names(op), emit.spelling_of(op), extents(op)
    tensors = [*op.inputs, *(tensor for tensor in op.outputs if tensor.on_grid)]
    along_n = [t for t in tensors if t.indices[-1:] == (ir.N,)]
    addresses = [names[tensor.name] for tensor in along_n]
    strides = [x for tensor in along_n for x in stride_names(tensor, names[tensor.name])]
    in_vectors = addresses + [f"{stride} * {16 // VECTOR}" for stride in strides]
    n = inputs["n"]
    aligned = not any([inputs[x] % 16 for x in addresses] + [inputs[x] % VECTOR for x in strides])
    chosen = plan(op, target, n, aligned)
    build = Builder(op.variant.of(op.name), str(chosen))
    build.guard(all_aligned(in_vectors) if aligned else f"not ({all_aligned(in_vectors)})")
    # Among the lengths that allow the same vectors, a plan serves a run.
    lowest = (n | VECTOR) & -(n | VECTOR) if aligned else 1
    step = 1 if not aligned else min(2 * lowest, VECTOR)
    below, above = range(n, -1, -step), range(n, _MOST_COLUMNS, step)
    first, last = (
        side[bisect_left(side, True, key=lambda x: plan(op, target, x, aligned) != chosen) - 1]
        for side in (below, above)
    )
    build.guard(f"{first} <= n <= {last}" + f" and n % {step} == {n % step}" * (step > 1))
    build.let("regions", elements(held_region(op.equations)))
    together = chosen.threads // chosen.region_threads
    grid = f"ceil(regions, {together})" if together > 1 else "regions"
    source = emit.source(chosen)
    if chosen.streamed:
        rows = f"min({high}, m)" if high else "m"
        each = chosen.region_threads * chosen.pieces * chosen.vec
        inner = inner_blocks(op.equations)
        columns = wide or (f"(n + -n % {inner[-1]})" if inner else "n")
        build.let("chunks", f"ceil({rows} * {columns}, {each})")
        share = f"{_BLOCKS_PER_PROCESSOR} * processors // max(regions, 1)"
        build.let("parts", f"max(1, min(chunks, {share}))")
        build.scratch(
            "partials", f"{(8 if ranks(op) else 4) * len(source.kernels)} * regions * parts"
        )
        grid = "regions * parts"
    arguments = {spelling[name]: known for name, known in names.items()}
    launch_before(build, op, target)
    for role, _ in source.kernels:
        build.launch(source, role, [grid], arguments, "regions")
    launch_after(build, op, target)
    return build.build()

"""A GEMM's plan to a program. Its inputs are its sizes, `input_names`, and records of faults."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

from opforge.dsl import ir
from opforge.dsl.shapes import LARGEST_SIZE
from opforge.errors import ArgumentError
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.layout import Arguments, Layout
from opforge.lowering.gemm.passes import M, N, Sweep, is_real_matrix
from opforge.lowering.gemm.plan import Plan, architecture
from opforge.lowering.gemm.sizes import Sizes, bucket, key_of
from opforge.lowering.gemm.spare_rows import clear_output
from opforge.lowering.integers import grouped, plus, times
from opforge.lowering.program import (
    Builder,
    Program,
    all_aligned,
    elements,
    extent,
    holds,
    input_names,
    stride_names,
    tensor_names,
)
from opforge.lowering.rows import launch_after, launch_before
from opforge.lowering.source import Source
from opforge.lowering.targets import Target

_MOST_GRID_ROWS = 65535
_MOST_PITCH = 2**23  # A tile's 256 rows are addressed in 31 bits.


def is_aligned(op: ir.TensorOp, target: Target) -> str:
    """Whether every row of the [m, n] tensors that are reached in vectors starts at 16 bytes."""
    names = input_names(op)
    tensors = op.inputs + op.outputs if architecture(target).vector_inputs else op.outputs
    size = min((t.dtype.size for t in op.results if is_real_matrix(t)), default=4)
    matrices = {names[tensor.name]: tensor for tensor in tensors if tensor.indices == (M, N)}
    strides = [x for name, tensor in matrices.items() for x in stride_names(tensor, name)]
    return all_aligned([*matrices, *(str(times(count, size)) for count in ("n", *strides))])


def program(plan: Plan, inputs: Mapping[str, Any], aligned: bool) -> Program:
    """For the calls that are planned like this one, which `is_aligned` or not."""
    op, target, spelling, names = plan.op, plan.target, plan.spelling, tensor_names(plan.op)
    build = Builder(op.variant.of(op.name), str(plan))
    build.guard(*_size_guards(op.schedule, Sizes(*(inputs[name] for name in Sizes._fields))))
    build.guard(is_aligned(op, target) if aligned else f"not ({is_aligned(op, target)})")
    if plan.layouts and (most_k := plan.layouts[0].most_k):
        if inputs["k"] > most_k:
            raise ArgumentError(f"k is {inputs['k']}; the most on {target.name} is {most_k}")
        build.guard(f"k <= {most_k}")
    build.let("pitch", "max(16, k + -k % 16)")
    arguments: Arguments = {spelling.field(t): names[t.name] for t in op.sources + op.results}
    arguments |= {spelling[p.name]: names[p.name] for p in op.params if p.used}
    for tensor in plan.passes.scratch:
        field = spelling.field(tensor)
        arguments[field] = build.scratch(field, times(4, elements(tensor.axes)))
    if op.group_sizes:  # The last tile kernel zeroes the rows of no group, if it runs.
        for tensor in op.results:
            clear_output(
                build, tensor, names[tensor.name], target, "not (n and g)" * bool(plan.layouts)
            )
    arguments |= _padded(build, plan, inputs)
    launch_before(build, op, target, plan.copied)
    sources = emit.sources(plan)
    tiles, roles, partials = zip(plan.layouts, sources, strict=False), iter(sources[-1].kernels), []
    for step in plan.passes.order:
        if isinstance(step, Sweep):
            _sweep(build, plan, step, sources[-1], next(roles)[0], arguments)
        else:
            partials.append(_tiles(build, plan, *next(tiles), arguments))
    if any(partials):  # The passes use them in turn.
        build.scratch("partials", f"max(0, {', '.join(filter(None, partials))})")
    launch_after(build, op, target)
    return build.build()


def _size_guards(schedule: ir.Schedule, sizes: Sizes) -> Iterator[str]:
    """They take the sizes that have the same `size_class`."""
    for name, bucketed in key_of(schedule, sizes.g).items():
        size = getattr(sizes, name)
        if bucketed:
            last = bucket(size)
            yield f"{bisect_left(range(last), last, key=bucket)} <= {name} <= {last}"
        else:
            yield f"{name} == {size}" if size > 1 else f"{name} <= 1"


def _padded(build: Builder, plan: Plan, inputs: Mapping[str, Any]) -> Arguments:
    """Operands whose rows do not start at multiples of 16 bytes are copied to rows that do.

    So is a view that is not some of the rows of one larger matrix, which is all that TMA sees.
    """
    names, given = input_names(plan.op), Arguments()
    operands = {name for p in plan.op.products for name in (p.left, p.right)}
    gathered = (x for x in plan.op.gathers if x.tensor.name in operands and x not in plan.copied)
    sources = {gather.source.name for gather in gathered}
    given |= {f"{plan.spelling[name]}pitch": "pitch" for name in sources}
    operands |= sources
    for tensor in (tensor for tensor in plan.op.inputs if tensor.name in operands):
        name, rows, height = names[tensor.name], elements(tensor.axes[:-1]), tensor.indices[0].name
        strides, field = stride_names(tensor, name), plan.spelling[tensor.name]
        fits = f"k and {all_aligned([name, 'k', *strides])}"
        if strides:
            fits += f" and k <= {strides[-1]} <= {_MOST_PITCH}"
        if strides[1:]:
            between = f"{strides[0]} // {strides[1]}"
            fits += f" and not {strides[0]} % {strides[1]} and {height} <= {between}"
            fits += f" and (g or 1) * ({between}) <= {LARGEST_SIZE}"
        if holds(fits, inputs):
            build.guard(fits)
            given |= {f"{field}pitch": strides[-1]} if strides else {}
            given |= {f"{field}rows": f"({between})"} if strides[1:] else {}
            continue
        build.guard(f"not ({fits})")
        copy = build.scratch(f"{name}padded", f"{rows} * pitch if m and n and g else 0")
        blocks = f"min(ceil({rows} * pitch, {16 * emit.SWEEP_THREADS}), {1 << 16})"
        own: Arguments = {"from": name, "to": copy, "rows": rows, "height": height}
        own |= dict(zip(("row_stride", "matrix_stride"), (*strides[::-1], "0"), strict=False))
        source = emit.pad_source(plan.target, tensor.strided)
        build.launch(source, "pad", [blocks], own, f"m and n and g and {height}")
        given |= {field: copy, f"{field}pitch": "pitch", f"{field}rows": height}
    return given


def _tiles(build: Builder, plan: Plan, layout: Layout, source: Source, tensors: Arguments) -> str:
    """Gives the bytes of scratch that its split-K partials take."""
    down, across = layout.cluster_tiles
    height, width = layout.tiling.tile_m * down, layout.tiling.tile_n * across
    tiles_m = build.let("tiles_m", f"ceil(m, {height})")
    tiles_n = build.let("tiles_n", f"ceil(n, {width})")
    steps = f"ceil(k, {layout.step_k})"
    steps = build.let("steps", f"max({steps}, 1)" if layout.steps(0) else steps)
    given = tensors | {"tiles_m": tiles_m, "tiles_n": tiles_n, "steps": steps}
    for each in layout.choices[1:]:  # The last has the most tiles, for which the grid is.
        name = f"tiles_n{each.suffix}"
        tiles_n = given[name] = build.let(name, f"ceil(n, {each.tiling.tile_n * across})")
    given["band"] = f"ceil({tiles_m}, max(1, round({tiles_m} * {height} / {layout.band_rows})))"
    tiles = f"g * {tiles_m} * {tiles_n}"
    if layout.work.group_sizes:
        # With no warp to spare, the rows of no group are as one more group, and one more block
        # looks at the sizes.
        extra = int(not layout.spare_warp)
        # Groups have at most this many tiles along m, whatever their sizes.
        down_most = f"min(m, (m + {grouped(plus('g', extra))} * {height - 1}) // {height})"
        tiles = str(plus(f"{down_most} * {tiles_n}", extra))
    grid = layout.grid(build, plan.spelling, plan.target, build.let("tiles", tiles), given)
    build.launch(source, "tiles", [grid.blocks], given | grid.arguments, "m and n and g")
    return grid.partials


def _sweep(
    build: Builder, plan: Plan, sweep: Sweep, source: Source, role: str, tensors: Arguments
) -> None:
    down, across = ("1", "1", *map(extent, sweep.writes[0].indices))[-2:]
    lanes = emit.sweep_lanes(sweep, plan.target)
    blocks = build.let("blocks", f"ceil({times(across, lanes)}, {emit.SWEEP_THREADS})")
    rows = f"min({down}, {_MOST_GRID_ROWS}, 1 + 32 * processors // {blocks})"
    matrices = f"min(g, {_MOST_GRID_ROWS})" if plan.op.batched else 1
    build.launch(source, role, [blocks, rows, matrices], tensors, f"{blocks} and {down} and g")

"""A GEMM's plan to a program. Its inputs are m, n, k and g, `input_names`, and `fault`."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.choices import AnyLayout
from opforge.lowering.gemm.last_wave import LastWave
from opforge.lowering.gemm.layout import Layout
from opforge.lowering.gemm.mfma import MOST_K, MfmaLayout
from opforge.lowering.gemm.passes import M, N, Sweep
from opforge.lowering.gemm.plan import Plan
from opforge.lowering.gemm.sizes import Sizes, bucket, key_of
from opforge.lowering.gemm.tiling import TILE_K
from opforge.lowering.program import (
    Builder,
    Expression,
    Program,
    all_aligned,
    elements,
    extent,
    input_names,
)
from opforge.lowering.source import Source
from opforge.lowering.targets import Target

_BAND_ROWS = 2048  # Makes the tiles that run together cover about a square.
_XCD_BAND = 6  # Tiles: the same, for the compute units of one XCD.
_GROUPED_SHARE = 8  # Few, since the last workgroups of a grouped GEMM may find no tile.
_MOST_GRID_ROWS = 65535

Arguments = dict[str, Expression]


def is_aligned(op: ir.Gemm, target: Target) -> str:
    """Whether every row of the [m, n] tensors that are reached in vectors starts at 16 bytes."""
    names, tensors = input_names(op), op.inputs + op.outputs if target.mfma_k else op.outputs
    size = min((t.dtype.size for t in op.outputs if t.indices == (M, N)), default=4)
    pointers = [names[tensor.name] for tensor in tensors if tensor.indices == (M, N)]
    return all_aligned([*pointers, f"n * {size}"])


def program(plan: Plan, inputs: Mapping[str, Any], aligned: bool) -> Program:
    """For the calls that are planned like this one, which `is_aligned` or not."""
    op, target, spelling, names = plan.op, plan.target, plan.spelling, input_names(plan.op)
    build = Builder(op.variant.of(op.name), str(plan))
    build.guard(*_size_guards(op.schedule, Sizes(*(inputs[name] for name in Sizes._fields))))
    build.guard(is_aligned(op, target) if aligned else f"not ({is_aligned(op, target)})")
    if target.mfma_k and plan.layouts:
        if inputs["k"] > MOST_K:
            raise ArgumentError(f"k is {inputs['k']}; the most on {target.name} is {MOST_K}")
        build.guard(f"k <= {MOST_K}")
    build.let("pitch", "max(16, k + -k % 16)")
    arguments: Arguments = {spelling.field(t): names[t.name] for t in op.inputs + op.outputs}
    arguments |= {spelling[p.name]: names[p.name] for p in op.params if p.used}
    for tensor in plan.passes.scratch:
        field = spelling.field(tensor)
        arguments[field] = build.scratch(field, f"4 * {elements(tensor.axes)}")
    if op.group_sizes:  # The last tile kernel zeroes the rows of no group, if it runs.
        for tensor in op.outputs:
            nbytes = f"{tensor.dtype.size} * {elements(tensor.axes)}"
            build.fill(names[tensor.name], nbytes, "not (n and g)" * bool(plan.layouts))
    arguments |= _padded(build, plan, inputs)
    sources = emit.sources(plan)
    parcels = [
        _tiles(build, plan, *pair, arguments) for pair in zip(plan.layouts, sources, strict=False)
    ]
    if any(parcels):  # The passes use them in turn.
        build.scratch("parcels", f"max(0, {', '.join(filter(None, parcels))})")
    for (role, _), sweep in zip(sources[-1].kernels, plan.passes.sweeps, strict=False):
        _sweep(build, plan, sweep, sources[-1], role, arguments)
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
    """Operands whose rows do not start at multiples of 16 bytes are copied to rows that do."""
    names, copies = input_names(plan.op), Arguments()
    operands: Collection[str] = {name for p in plan.op.products for name in (p.left, p.right)}
    for tensor in (tensor for tensor in plan.op.inputs if tensor.name in operands):
        name, rows = names[tensor.name], elements(tensor.axes[:-1])
        fits = f"k and {all_aligned([name, 'k'])}"
        if inputs["k"] and not (inputs[name] | inputs["k"]) % 16:
            build.guard(fits)
            continue
        build.guard(f"not ({fits})")
        copy = build.scratch(f"{name}padded", f"{rows} * pitch if m and n and g else 0")
        blocks = f"min(ceil({rows} * pitch, {16 * emit.SWEEP_THREADS}), {1 << 16})"
        given: Arguments = {"from": name, "to": copy, "rows": rows}
        build.launch(emit.pad_source(plan.target), "pad", [blocks], given, "m and n and g")
        copies[plan.spelling[tensor.name]] = copy
    return copies


def _tiles(
    build: Builder, plan: Plan, layout: AnyLayout, source: Source, tensors: Arguments
) -> str:
    """Gives the bytes of scratch that its last wave takes."""
    tiling, parcels = layout.tiling, ""
    height, width = tiling.tile_m * tiling.cluster_m, tiling.tile_n * tiling.cluster_n
    tiles_m, tiles_n = (
        build.let("tiles_m", f"ceil(m, {height})"),
        build.let("tiles_n", f"ceil(n, {width})"),
    )
    band_rows = _XCD_BAND * height if isinstance(layout, MfmaLayout) else _BAND_ROWS
    bands = f"max(1, round({tiles_m} * {height} / {band_rows}))"
    steps = build.let("steps", f"max(ceil(k, {layout.step_k}), {int(not layout.precise)})")
    given = tensors | {"tiles_m": tiles_m, "tiles_n": tiles_n, "steps": steps}
    given["band"] = f"ceil({tiles_m}, {bands})"
    tiles = f"g * {tiles_m} * {tiles_n}"
    if layout.work.group_sizes:
        # Only wgmma has a warp to spare. Elsewhere the rows of no group are as one more group,
        # and one more block looks at the sizes.
        extra = int(not layout.wgmma)
        # Groups have at most this many tiles along m, whatever their sizes.
        tiles = f"min(m, (m + (g + {extra}) * {height - 1}) // {height}) * {tiles_n} + {extra}"
    clusters = tiles = build.let("tiles", tiles)
    if isinstance(layout, MfmaLayout):
        share = f"max(1, {tiles} // {plan.target.xcds})"
        given["share"] = f"min({share}, {_GROUPED_SHARE})" if layout.work.group_sizes else share
    else:
        slots = f"processors // {tiling.cluster}"
        if layout.tiling.split_last:
            last = build.let("last", f"last_wave({tiles}, {slots}, {steps}, {tiling.split_k})")
            given |= {name: f"{last}[{at}]" for at, name in enumerate(LastWave._fields)}
            clusters, parcels = (
                slots,
                f"{given['shared']} * {given['pieces']} * {layout.parcel_bytes}",
            )
        elif layout.persistent:
            clusters = f"min({tiles}, {slots})"
        given |= _operands(plan, layout, tensors)
    grid = f"{clusters} * {tiling.cluster}" if tiling.cluster > 1 else clusters
    build.launch(source, "tiles", [grid], given, "m and n and g")
    return parcels


def _operands(plan: Plan, layout: Layout, tensors: Arguments) -> Arguments:
    """Where they are. TMA sees a stack of matrices as one."""
    operands = emit.operands(plan, layout, plan.spelling).values()
    if not layout.wgmma:
        return {f"{operand.name}pitch": "pitch" for operand in operands}
    given, stage = Arguments(), []
    for operand in operands:
        rows, heights = elements(operand.tensor.axes[:-1]), _box_heights(operand, layout.trimmed)
        # A streaming kernel itself asks for 256 bytes of each row.
        fetch = 128 if layout.tiling.streaming and operand.axis == "n" else 256
        for kind, high in heights.items():
            described = f"1, {rows}, pitch, pitch, {high}, {TILE_K}, {fetch}"
            given[operand.name + kind] = f"tensor_map({tensors[operand.name]}, {described})"
        stage.append(f"{heights['map']} * {operand.sharers * TILE_K}")
    for tensor in layout.staged_outputs:
        field, size, rows = (
            plan.spelling.field(tensor),
            tensor.dtype.size,
            elements(tensor.axes[:-1]),
        )
        for width in layout.piece_widths:
            described = f"{size}, {rows}, n, n * {size}, 16, {width}, 256"
            given[f"{field}map{width}"] = f"tensor_map({tensors[field]}, {described})"
    return given | {"stage_bytes": " + ".join(stage)}


def _box_heights(operand: emit.Operand, trimmed: bool) -> Arguments:
    """For each of its maps. Filling rows past the end is slow, and they reach no output."""
    part = operand.rows // operand.sharers
    if trimmed:
        return {"map": part, "endmap": f"{operand.axis} % {part} or {part}"}
    return {"map": f"min({part}, {operand.axis})" if operand.sharers == 1 else part}


def _sweep(
    build: Builder, plan: Plan, sweep: Sweep, source: Source, role: str, tensors: Arguments
) -> None:
    down, across = ("1", "1", *map(extent, sweep.writes[0].indices))[-2:]
    lanes = emit.sweep_lanes(sweep, plan.target)
    blocks = build.let("blocks", f"ceil({across} * {lanes}, {emit.SWEEP_THREADS})")
    rows = f"min({down}, {_MOST_GRID_ROWS}, 1 + 32 * processors // {blocks})"
    matrices = f"min(g, {_MOST_GRID_ROWS})" if plan.op.batched else 1
    build.launch(source, role, [blocks, rows, matrices], tensors, f"{blocks} and {down} and g")

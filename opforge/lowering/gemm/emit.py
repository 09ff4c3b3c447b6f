"""A GEMM's plan to source: each kernel's arguments, and what its template lays out."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from opforge.dsl import ir
from opforge.lowering.gemm import spare_rows, statements
from opforge.lowering.gemm.layout import Layout
from opforge.lowering.gemm.passes import Sweep
from opforge.lowering.gemm.plan import Plan
from opforge.lowering.marks import mark, unmark
from opforge.lowering.printer import c_type, cite, comment, identifier, title
from opforge.lowering.records import Field, Record
from opforge.lowering.rows import row_of, size_fields
from opforge.lowering.source import Kernel, Source, render
from opforge.lowering.spelling import Spelling, c_extent
from opforge.lowering.staging import looked_up
from opforge.lowering.targets import Target

SWEEP_THREADS = 256


def sweep_lanes(sweep: Sweep, target: Target) -> int:
    """How many lanes share a cell: a wave, unless lanes side by side already read a row."""
    if sweep.reduction is None or not isinstance(expr := sweep.reduction.expr, ir.Reduce):
        return 1
    return 1 if expr.index == "m" and ir.Index("n") in sweep.indices else target.wave


def sources(plan: Plan) -> tuple[Source, ...]:
    """A module for each tile pass, then one for all sweeps if there are any."""
    spelling = plan.spelling
    tiles = [_tile_source(plan, at, spelling) for at in range(len(plan.layouts))]
    return (*tiles, _sweep_source(plan, spelling)) if plan.passes.sweeps else (*tiles,)


def tiles_name(op: ir.TensorOp) -> str:
    """Of the module with the last products."""
    return f"{identifier(op.name)}_tiles"


@cache
def pad_source(target: Target, strided: bool = False) -> Source:
    fields = [Field("const of_u8*", "from"), Field("of_u8*", "to"), Field("of_i64", "rows")]
    fields += [Field("int", "k"), Field("int", "pitch", "A multiple of 16.")]
    if strided:
        fields += [Field("of_i64", "matrix_stride"), Field("of_i64", "row_stride")]
        fields += [Field("int", "height", "The rows of one matrix.")]
    kernel = Kernel("pad_operand", Record("Arguments", tuple(fields)), SWEEP_THREADS)
    return render("gemm/pad.j2", "pad_operand", target, {"pad": kernel}, strided=strided)


def _fields(
    plan: Plan, spelling: Spelling, reads: Iterable[ir.Tensor], writes: Iterable[ir.Tensor]
) -> list[Field]:
    op = plan.op
    reads = [*reads, op.group_sizes] if op.group_sizes else reads
    return [
        *spelling.pointers(reads, writes),
        *(Field("float", spelling[param.name]) for param in op.params if param.used),
        *size_fields(op),
    ]


def _tile_source(plan: Plan, at: int, spelling: Spelling) -> Source:
    layout = plan.layouts[at]
    work, tiling = layout.work, layout.tiling
    widths = [_width(each, spelling) for each in layout.choices]
    loaded, swapped = {x.tensor.name: x for x in layout.operands(spelling)}, layout.weights_first
    last = at == len(plan.layouts) - 1
    cleared = plan.op.results if last and work.group_sizes else ()
    reads = (*work.reads, *work.scales, *looked_up(e.expr for e in work.equations))
    gathers = {x: row_of(plan.op, x.row) for x in work.gathers if x.tensor in layout.gathered}
    reads = (*(t for t in reads if t not in layout.gathered), *looked_up(gathers.values()))
    reads += tuple(gather.source for gather in gathers)
    fields = _fields(plan, spelling, reads, dict.fromkeys(work.writes + cleared))
    sources = dict.fromkeys(spelling[x.source.name] for x in gathers if x.tensor in work.lefts)
    fields += [Field("int", f"{source}pitch") for source in sources]
    fields += [
        Field("int", f"{x.name}rows", "From one matrix to the next.")
        for x in loaded.values()
        if x.tensor.strided and x.tensor.stacked
    ]
    fields += [spare_rows.FAULT_FIELD] if cleared else []
    fields += [
        Field("int", "steps", "Blocks of k that each tile adds up."),
        Field("int", "tiles_m", "These count a cluster's tiles as one."),
        *(Field("int", f"tiles_n{each.suffix}") for each in layout.choices),
        Field("int", "band", "Tiles are visited in bands this many high, to be found in L2."),
    ]
    name = tiles_name(plan.op) if last else f"{identifier(plan.op.name)}_part{at}"
    record = Record("Arguments", tuple(layout.fields(spelling, fields)))
    dynamic = 0 if layout.static_smem else max(x.smem for x in layout.choices)
    kernel = Kernel(name, record, layout.threads, dynamic, layout.overlaps)
    formats = [(loaded[p.left].tensor.dtype, loaded[p.right].tensor.dtype) for p in work.products]
    return render(
        layout.template,
        name,
        plan.target,
        {"tiles": kernel},
        header=[title(plan.op, plan.target), *map(comment, str(plan).splitlines())],
        op=plan.op,
        tiling=tiling,
        work=work,
        spelling=spelling,
        widths=widths,
        nested=False,
        formats=[pair[::-1] if swapped else pair for pair in dict.fromkeys(formats)],
        cleared={tensor: spare_rows.columns(tensor) for tensor in cleared},
        size_fault=spare_rows.SIZE_FAULT,
        **widths[0],
        **_gathering(gathers, spelling),
    )


def _width(layout: Layout, spelling: Spelling) -> dict[str, Any]:
    """What the templates see that depends on a tile's width."""
    loaded, products = {x.tensor.name: x for x in layout.operands(spelling)}, []
    for product in layout.work.products:
        pair = (loaded[product.left], loaded[product.right])
        rows, columns = reversed(pair) if layout.weights_first else pair
        lines, factor = statements.block_scale(product, layout, spelling)
        head = {"name": spelling[product.name], "citation": cite(product.loc)}
        head["mark"] = mark(product.loc)
        products.append(head | {"rows": rows, "columns": columns, "lines": lines, "factor": factor})
    return {
        "layout": layout,
        "operands": list(loaded.values()),
        "products": products,
        "epilogue": statements.epilogue(layout, spelling),
    }


def _gathering(gathers: Mapping[ir.Gather, ir.Expr], spelling: Spelling) -> dict[str, Any]:
    """Those along k by their row and its bound, and how each of the others is read for a row m."""
    loaded, values = dict[tuple[str, str], list[ir.Gather]](), {}
    for gather, at in gathers.items():
        source, row, size = (
            gather.source,
            spelling.expression(at),
            c_extent(gather.source.indices[0]),
        )
        if source.indices[1:]:
            loaded.setdefault((unmark(row)[0], size), []).append(gather)
        else:
            value = f"*({spelling.address(source, given=['row'])}) : {c_type(source.dtype)}{{}}"
            body = f"const of_u64 row = {row}; return row < of_u64({size}) ? {value};"
            values[gather.tensor] = f"[&](int m) {{ {body} }}(of_min(m, p.m - 1))"
    return {"loaded_rows": loaded, "gathered_values": values}


def _sweep_source(plan: Plan, spelling: Spelling) -> Source:
    name, kernels, sweeps = f"{identifier(plan.op.name)}_sweeps", {}, []
    for at, sweep in enumerate(plan.passes.sweeps):
        equations = (*sweep.body, *sweep.equations, *filter(None, [sweep.reduction]))
        reads = (*sweep.reads, *looked_up(equation.expr for equation in equations))
        fields = _fields(plan, spelling, reads, sweep.writes)
        kernel = Kernel(f"{name}{at}", Record(f"Arguments{at}", tuple(fields)), SWEEP_THREADS)
        kernels[f"sweep{at}"] = kernel
        reduction, lines = statements.sweep_statements(sweep, spelling)
        blocks = {index.name: index.block for index in sweep.indices}
        sweeps.append((kernel, blocks, sweep_lanes(sweep, plan.target), reduction, lines))
    return render(
        "gemm/sweeps.j2",
        name,
        plan.target,
        kernels,
        header=[title(plan.op, plan.target)],
        sweeps=sweeps,
        op=plan.op,
        spelling=spelling,
    )

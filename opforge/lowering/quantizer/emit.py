"""A quantizer's plan to source."""

from dataclasses import dataclass

from opforge.dsl import ir
from opforge.dsl.printing import format_expr
from opforge.dsl.regions import block_of, held_region, inner_blocks
from opforge.lowering.printer import C_KINDS, c_type, comment, identifier, title
from opforge.lowering.quantizer.plan import Plan, extents
from opforge.lowering.quantizer.runs import run_of
from opforge.lowering.quantizer.stages import Stage, ranks, stages
from opforge.lowering.records import Field, Record
from opforge.lowering.rows import size_fields
from opforge.lowering.source import Kernel, Source, render
from opforge.lowering.spelling import Spelling, Total
from opforge.lowering.staging import Element
from opforge.lowering.targets import Target

_MATRIX = (ir.M, ir.N)


@dataclass(frozen=True)
class Statements:
    """A stage in C++: for the region, for each vector `piece`, and for its element `i`."""

    region: list[str]
    matrices: list[ir.Tensor]
    vector: list[str]
    element: list[str]
    total: Total | None
    blocks: "list[tuple[int, Statements]]"  # With the width of each.


class _InVectors(Spelling):
    def element(self, use: Element) -> str:
        return f"of_element({_vector(use, self)}, i)" if _is_run(use) else super().element(use)


def _is_run(use: Element) -> bool:
    return bool(use.at) and run_of(use, use.tensor) > 1


def _vector(use: Element, spelling: Spelling) -> str:
    return spelling[f"{use.tensor.name} at {', '.join(map(format_expr, use.at))}"] + "vector"


def spelling_of(op: ir.TensorOp) -> Spelling:
    return _InVectors(op, [equation.name for equation in op.equations])


def call_fields(op: ir.TensorOp, spelling: Spelling) -> list[Field]:
    """The arguments that every kernel of a quantizer has."""
    return [
        *spelling.pointers(op.inputs, op.results),
        *(Field("float", spelling[param.name]) for param in op.params if param.used),
        *size_fields(op),
    ]


def header(op: ir.TensorOp, target: Target, plan: object) -> list[str]:
    return [title(op, target), comment(str(plan))]


def source(plan: Plan) -> Source:
    op, spelling = plan.op, spelling_of(plan.op)
    fields = [*call_fields(op, spelling), Field("of_i64", "regions")]
    if plan.streamed:
        fields += [
            Field("of_i64", "chunks", "In a region."),
            Field("float*", "partials", "For each reduction, one from each block."),
            Field("int", "parts", "The blocks that share a region."),
        ]
    steps = [_statements(stage, spelling, plan.vectors) for stage in stages(op)]
    widths, whole = inner_blocks(op.equations), [set(_MATRIX), set(held_region(op.equations))]
    by_block = [tensor for tensor in op.results if set(tensor.indices) not in whole]
    for tensor in by_block:
        width = block_of(tensor.indices)
        first = "i == 0 && " * (width % plan.vec == 0) + f"n % {width} == 0"
        steps[-1].element.append(f"if ({first}) {spelling.store(tensor)}")
    name, record = identifier(op.name), Record("Arguments", tuple(fields))
    roles = [f"reduce{at}" for at in range(len(steps) - 1) if plan.streamed] + ["store"]
    kernels = {
        role: Kernel(f"{name}_{role}", record, plan.threads, overlaps=plan.target.has_wgmma)
        for role in roles
    }
    return render(
        "quantizer/streamed.j2" if plan.streamed else "quantizer/held.j2",
        f"{name}_quantizer",
        plan.target,
        kernels,
        header=header(op, plan.target, plan),
        plan=plan,
        extents=extents(op),
        spelling=spelling,
        stages=steps,
        widest_block=max(widths, default=0),
        ranks=ranks(op),
        kinds=C_KINDS,
        matrices=list(dict.fromkeys(tensor for step in steps for tensor in step.matrices)),
        matrix_outputs=[tensor for tensor in op.results if tensor.indices == _MATRIX],
        region_stores=[
            spelling.store(t) for t in op.results if t.indices != _MATRIX and t not in by_block
        ],
    )


def _statements(stage: Stage, spelling: Spelling, vectors: tuple[ir.Tensor, ...]) -> Statements:
    region = [spelling.load(t, f"*({spelling.address(t)})") for t in stage.region_reads]
    matrices = [tensor for tensor in stage.reads if tensor.indices == _MATRIX or tensor in vectors]
    vector, element = [], []
    for tensor in stage.reads:
        name, address = spelling[tensor.name], spelling.address(tensor)
        if tensor in matrices:
            element.append(
                f"const {C_KINDS[tensor.kind]} {name} = of_element({name}held[piece], i);"
            )
        elif tensor.indices[-1] == ir.N:
            vector.append(f"const auto {name}vector = of_load<VEC>({address});")
            element.append(f"const {C_KINDS[tensor.kind]} {name} = of_element({name}vector, i);")
        elif ir.N in tensor.indices:
            element.append(spelling.load(tensor, f"*({address})"))
        else:
            vector.append(spelling.load(tensor, f"*({address})"))
    equations = (*stage.equations, *filter(None, [stage.reduction]))
    uses = (node for e in equations for node in ir.walk(e.expr) if isinstance(node, Element))
    for name, use in {_vector(use, spelling): use for use in uses if _is_run(use)}.items():
        names = ("row", "column")[-len(use.at) :]
        load = f"of_load<VEC>({spelling.address(use.tensor, given=names)})"
        zeros = f"of_vector<{c_type(use.tensor.dtype)}, VEC>{{}}"
        vector.append(f"const auto {name} = {spelling.if_inside(use, names, load, zeros)};")
    element += spelling.define(stage.equations)
    total = None
    if stage.reduction:
        total = spelling.total(stage.reduction)
        element.append(f"{total.name} = {total.join}()({total.name}, {total.term});")
    blocks = [
        (each.reduction.indices[1].block, _statements(each, spelling, vectors))
        for each in stage.blocks
        if each.reduction
    ]
    matrices = list(dict.fromkeys(matrices + [t for _, each in blocks for t in each.matrices]))
    region += spelling.define(stage.region_equations)
    return Statements(region, matrices, vector, element, total, blocks)

"""Splits a GEMM's equations into passes: what fuses with the products, and what must follow."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from opforge.dsl import ir
from opforge.dsl.dtypes import F32, I32
from opforge.lowering import precision
from opforge.lowering.staging import cell, reduces, staged

M, N = ir.Index("m"), ir.Index("n")
TILE_K = 128  # The elements of k in one block, which is what a stage holds.
PRODUCTS_PER_PASS = 4  # More would leave each too few registers.


@dataclass(frozen=True)
class TilePass:
    """Products, and the equations computed from their accumulators.

    A reduction here is over blocks of `fused_block` columns, which never straddle two tiles.
    """

    products: tuple[ir.Product, ...]
    lefts: tuple[ir.Tensor, ...]  # Their operands along m.
    rights: tuple[ir.Tensor, ...]
    equations: tuple[ir.Equation, ...]
    reads: tuple[ir.Tensor, ...]  # By the equations.
    scales: tuple[ir.Tensor, ...]  # Read for each block of k.
    writes: tuple[ir.Tensor, ...]
    promoted: bool  # Whether each 128 of k is added up in f32 registers.
    fused_block: int | None
    batched: bool
    group_sizes: ir.Tensor | None

    @property
    def stacked(self) -> bool:
        """Whether a tile belongs to one of several matrices or groups."""
        return self.batched or self.group_sizes is not None

    @cached_property
    def arithmetic(self) -> precision.Work:
        """Of the epilogue."""
        return precision.work(precision.shortened(self.equations, self.writes))

    @cached_property
    def row_bytes(self) -> int:
        """Of an operand's row, in one block of k."""
        return TILE_K * max(tensor.dtype.bits for tensor in self.lefts + self.rights) // 8


@dataclass(frozen=True)
class Sweep:
    """For each cell of `indices`: at most one reduction, and the values that then can be stored."""

    indices: tuple[ir.Index, ...]
    reduction: ir.Equation | None
    body: tuple[ir.Equation, ...]  # What the reduction needs for each of its terms.
    equations: tuple[ir.Equation, ...]
    reads: tuple[ir.Tensor, ...]
    writes: tuple[ir.Tensor, ...]


@dataclass(frozen=True)
class Passes:
    """In running order. `scratch` holds the 32-bit values that go from one pass to another."""

    tiles: tuple[TilePass, ...]
    sweeps: tuple[Sweep, ...]
    scratch: tuple[ir.Tensor, ...]


def is_real_matrix(tensor: ir.Tensor) -> bool:
    """Only these may be staged."""
    return tensor.indices == (M, N) and not tensor.dtype.is_integer


def fusable_blocks(op: ir.TensorOp) -> list[int]:
    """The widths of the reductions over blocks of n that a tile could hold whole."""
    blocks = (
        node.block
        for equation in op.equations
        for node in ir.walk(equation.expr)
        if isinstance(node, ir.Reduce) and node.index == "n" and node.block and node.kind == "real"
    )
    return [block for block in dict.fromkeys(blocks) if block % 8 == 0 and block <= 256]


def split(op: ir.TensorOp, fused_block: int | None) -> Passes:
    equations = staged(op)
    products = {product.name for product in op.products}
    on_tile, late = set(products), set[str]()  # Both are disjoint from values of inputs alone.
    for equation in equations:
        used, expr = ir.names_in(equation.expr), equation.expr
        fuses = not isinstance(expr, ir.Reduce) or (
            fused_block
            and (expr.index, expr.block, expr.kind) == ("n", fused_block, "real")
            and used & on_tile
        )
        if used & late or not fuses:
            late.add(equation.name)
        elif used & on_tile:
            on_tile.add(equation.name)

    # Sweeps read the last real values of the tile pass, and compute again what needs no product.
    shapes: dict[str, tuple[ir.Index, ...]] = dict.fromkeys(products, (M, N))
    cells = dict(shapes)
    for equation in (equation for equation in equations if equation.name in on_tile):
        own = cell(equation.expr.varies)
        shapes[equation.name] = own if own == (M, ir.Index("n", fused_block or 1)) else (M, N)
        if equation.expr.kind == "real":
            cells[equation.name] = shapes[equation.name]
    direct = [t for t in op.outputs if shapes.get(t.name) == t.indices]
    others = [t for t in op.outputs if t not in direct]
    remaining = _needed(equations, [t.name for t in others], cells)
    read = ir.names_in(*(e.expr for e in remaining)) | {t.name for t in others}
    handed = [
        ir.Tensor(name, shape, F32, op.batched) for name, shape in cells.items() if name in read
    ]
    reduced = [
        ir.Tensor(e.name, cell(e.expr.varies), I32 if e.expr.kind == "int" else F32, op.batched)
        for e in remaining
        if reduces(e)
    ]

    spilled = [
        tensor for tensor in handed if tensor not in direct
    ]  # An f32 output is its own copy.
    tiles, early = _tile_passes(op, equations, [*direct, *spilled])
    sweeps = _sweeps(remaining, [*op.inputs, *handed], reduced, others)
    return Passes(tiles, sweeps, (*early, *spilled, *reduced))


def _needed(
    equations: tuple[ir.Equation, ...], names: Iterable[str], known: Collection[str]
) -> tuple[ir.Equation, ...]:
    return ir.needed(tuple(e for e in equations if e.name not in known), names)


def _among(tensors: Iterable[ir.Tensor], names: Collection[str]) -> tuple[ir.Tensor, ...]:
    return tuple(tensor for tensor in tensors if tensor.name in names)


def _tile_passes(
    op: ir.TensorOp, equations: tuple[ir.Equation, ...], writes: list[ir.Tensor]
) -> tuple[tuple[TilePass, ...], list[ir.Tensor]]:
    """The passes, and the products that all but the last leave in scratch."""
    inputs = {tensor.name: tensor for tensor in op.inputs}

    def tile_pass(
        products: tuple[ir.Product, ...], known: list[ir.Tensor], stored: list[ir.Tensor]
    ) -> TilePass:
        used = ir.needed(equations, [tensor.name for tensor in stored])
        scales = [product.block_scale for product in products if product.block_scale]
        blocks = [e.expr.block for e in used if isinstance(e.expr, ir.Reduce)]
        return TilePass(
            products,
            tuple(dict.fromkeys(inputs[product.left] for product in products)),
            tuple(dict.fromkeys(inputs[product.right] for product in products)),
            used,
            _among([*op.inputs, *known], ir.names_in(*(equation.expr for equation in used))),
            _among(op.inputs, ir.names_in(*scales)),
            tuple(stored),
            promoted=bool(scales) or not op.fast_accumulation,
            fused_block=blocks[0] if blocks else None,
            batched=op.batched,
            group_sizes=op.group_sizes,
        )

    starts = range(0, len(op.products), PRODUCTS_PER_PASS)
    groups = [op.products[start : start + PRODUCTS_PER_PASS] for start in starts]
    passes, early = [], list[ir.Tensor]()
    for group in groups[:-1]:
        stored = [ir.Tensor(product.name, (M, N), F32, op.batched) for product in group]
        passes.append(tile_pass(group, [], stored))
        early += stored
    passes += [
        tile_pass(group, early, [t for t in writes if t not in early]) for group in groups[-1:]
    ]
    return tuple(passes), [tensor for tensor in early if tensor not in writes]


def _sweeps(
    equations: tuple[ir.Equation, ...],
    stored: list[ir.Tensor],
    reduced: list[ir.Tensor],
    outputs: list[ir.Tensor],
) -> tuple[Sweep, ...]:
    """A sweep for each reduction, then one for each shape of the outputs that are left."""
    results = {tensor.name for tensor in reduced}
    definitions = {equation.name: equation for equation in equations}
    steps: list[tuple[tuple[ir.Index, ...], ir.Tensor | None]] = [(t.indices, t) for t in reduced]
    steps += [(indices, None) for indices in dict.fromkeys(t.indices for t in outputs)]
    sweeps, pending = [], set(results)
    for indices, result in steps:
        reduction = definitions[result.name] if result else None
        pending -= {result.name} if result else set()
        ready = [
            tensor
            for tensor in outputs
            if tensor.indices == indices
            and not any(e.name in pending for e in ir.needed(equations, [tensor.name]))
        ]
        if not (ready or result):
            continue
        outputs = [tensor for tensor in outputs if tensor not in ready]
        terms = ir.names_in(reduction.expr) if reduction else set()
        body = _needed(equations, terms, results)
        after = _needed(equations, [tensor.name for tensor in ready], results)
        read = terms | ir.names_in(*(e.expr for e in body + after)) | {t.name for t in ready}
        writes = (result, *ready) if result else tuple(ready)
        sweeps.append(Sweep(indices, reduction, body, after, _among(stored, read), writes))
        stored = [*stored, result] if result else stored
    return tuple(sweeps)

"""Splits a GEMM's equations into passes: what fuses with the products, and what must follow."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from opforge.dsl import ir
from opforge.dsl.dtypes import F32, I32
from opforge.lowering import precision
from opforge.lowering.gemm.held import looked_up
from opforge.lowering.gemm.partials import with_partials
from opforge.lowering.staging import Element, Partner, cell, reduces, staged

M, N = ir.Index("m"), ir.Index("n")
TILE_K = 128  # The elements of k in one block, which is what a stage holds.
PRODUCTS_PER_PASS = 4  # More would leave each too few registers.
_PARTIAL_BLOCKS = (128, 64, 32, 16)  # The first that a schedule allows is taken.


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
    routed: bool  # Whether its rows are in groups, and gathered or scattered: a mixture of experts.
    gathers: tuple[ir.Gather, ...] = ()  # Those that it reads, and no sweep does.
    after: int = 0  # How many sweeps run before it.

    @property
    def stacked(self) -> bool:
        """Whether a tile belongs to one of several matrices or groups."""
        return self.batched or self.group_sizes is not None

    @cached_property
    def distances(self) -> set[int]:
        """Of the partners that its columns read."""
        return {e.expr.distance for e in self.equations if isinstance(e.expr, Partner)}

    @cached_property
    def lookups(self) -> tuple[Element, ...]:
        """Those of the epilogue that differ along both m and n."""
        return tuple(use for use in looked_up(self.equations) if {M, N} <= {*use.varies})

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
    """`scratch` holds the 32-bit values that go from one pass to another."""

    tiles: tuple[TilePass, ...]
    sweeps: tuple[Sweep, ...]
    scratch: tuple[ir.Tensor, ...]

    @property
    def spills(self) -> bool:
        return any(tensor.indices == (M, N) for tensor in self.scratch)

    @property
    def order(self) -> list[TilePass | Sweep]:
        """As they run."""
        steps: list[TilePass | Sweep] = list(self.sweeps)
        for tile in reversed(self.tiles):
            steps.insert(tile.after, tile)
        return steps


def is_real_matrix(tensor: ir.Tensor) -> bool:
    """Only these may be staged."""
    return tensor.indices == (M, N) and not tensor.dtype.is_integer


def fusable_blocks(op: ir.TensorOp) -> list[int]:
    """The widths of blocks of n that a tile could reduce whole: the spec's own, then partials'."""
    reductions = [x for e in op.equations for x in ir.walk(e.expr) if isinstance(x, ir.Reduce)]
    blocks = [x.block for x in reductions if (x.index, x.kind) == ("n", "real") and x.block]
    own = [block for block in blocks if block % 8 == 0 and block <= 256]
    spills = reductions and _split(op, _equations(op), None).spills
    partials = [block for block in _PARTIAL_BLOCKS if spills and _by_partials(op, block)]
    return list(dict.fromkeys(own + partials))


def split(op: ir.TensorOp, fused_block: int | None) -> Passes:
    plain = _split(op, _equations(op), fused_block)
    return (plain.spills and fused_block and _by_partials(op, fused_block)) or plain


def _equations(op: ir.TensorOp) -> tuple[ir.Equation, ...]:
    """A term of a scattered sum need not be cast, since storing it rounds it alike."""
    terms = {t.name: f"cast {t.dtype}" for t in op.results if t not in op.outputs}
    return tuple(
        replace(e, expr=e.expr.args[0])
        if isinstance(e.expr, ir.Call) and e.expr.function == terms.get(e.name)
        else e
        for e in staged(op)
    )


def _by_partials(op: ir.TensorOp, block: int) -> Passes | None:
    """Passes with no [m, n] scratch, if no output that varies along n waits for a whole row.

    Terms that wait for a row's total are computed in a later tile pass, which multiplies again.
    """
    if len(op.products) > PRODUCTS_PER_PASS:
        return None
    equations = with_partials(_equations(op), {product.name for product in op.products}, block)
    passes = _split(op, equations, block, again=True)
    late_outputs = any(t in op.results for tile in passes.tiles[1:] for t in tile.writes)
    return None if passes.spills or late_outputs or not passes.tiles[0].writes else passes


def _split(
    op: ir.TensorOp, equations: tuple[ir.Equation, ...], block: int | None, again: bool = False
) -> Passes:
    """A value's level is how many sweeps in a row it waits for. With `again`, tiles may wait."""
    products = {product.name for product in op.products}
    on_tile, levels = set(products), dict.fromkeys(products, 0)
    for equation in equations:
        used, expr = ir.names_in(equation.expr), equation.expr
        fuses = not isinstance(expr, ir.Reduce) or (
            block and (expr.index, expr.block, expr.kind) == ("n", block, "real") and used & on_tile
        )
        level = max((levels.get(name, 0) for name in used), default=0)
        levels[equation.name] = level + (not fuses)
        if fuses and used & on_tile and (again or not level):
            on_tile.add(equation.name)
    if again:
        equations = tuple(sorted(equations, key=lambda equation: levels[equation.name]))

    # Sweeps read the last real values of the tile pass, and compute again what needs no product.
    shapes: dict[str, tuple[ir.Index, ...]] = dict.fromkeys(products, (M, N))
    cells = dict(shapes)
    for equation in (equation for equation in equations if equation.name in on_tile):
        own = cell(equation.expr.varies)
        shapes[equation.name] = own if own == (M, ir.Index("n", block or 1)) else (M, N)
        if equation.expr.kind == "real":
            cells[equation.name] = shapes[equation.name]
    # A value that is made of neighbours may also be one for several columns.
    by_tile = {e.name for e in equations if e.name in on_tile and cell(e.expr.varies) == e.indices}
    direct = [t for t in op.results if shapes.get(t.name) == t.indices or t.name in by_tile]
    others = [t for t in op.results if t not in direct]
    reduced = [
        ir.Tensor(e.name, cell(e.expr.varies), I32 if e.expr.kind == "int" else F32, op.batched)
        for e in ir.needed(equations, [tensor.name for tensor in op.results])
        if reduces(e) and e.name not in on_tile
    ]
    swept = {tensor.name for tensor in reduced + others}
    remaining = _needed(equations, swept, cells)
    read = ir.names_in(*(e.expr for e in remaining)) | swept
    handed = [
        ir.Tensor(name, shape, F32, op.batched) for name, shape in cells.items() if name in read
    ]
    spilled = [t for t in handed if t not in direct]  # An f32 output is its own copy.
    sweeps = _sweeps(remaining, [*op.sources, *handed], reduced, others)
    writes = [*direct, *spilled]
    tiles, early = _tile_passes(op, equations, [t for t in writes if not levels[t.name]])
    for level in sorted({levels[tensor.name] for tensor in writes} - {0}):
        stored = [tensor for tensor in writes if levels[tensor.name] == level]
        tile = _tile_pass(op, equations, op.products, reduced, stored)
        tiles += (replace(tile, after=sum(levels[t.name] <= level for t in reduced)),)
    tiles = tuple(replace(tile, gathers=_own_gathers(op, tile, sweeps)) for tile in tiles)
    return Passes(tiles, sweeps, (*early, *spilled, *reduced))


def _own_gathers(
    op: ir.TensorOp, tile: TilePass, sweeps: tuple[Sweep, ...]
) -> tuple[ir.Gather, ...]:
    read = {*tile.lefts, *tile.scales, *tile.reads} - {t for sweep in sweeps for t in sweep.reads}
    return tuple(gather for gather in op.gathers if gather.tensor in read)


def _needed(
    equations: tuple[ir.Equation, ...], names: Iterable[str], known: Collection[str]
) -> tuple[ir.Equation, ...]:
    return ir.needed(tuple(e for e in equations if e.name not in known), names)


def _among(tensors: Iterable[ir.Tensor], names: Collection[str]) -> tuple[ir.Tensor, ...]:
    return tuple(tensor for tensor in tensors if tensor.name in names)


def _tile_pass(
    op: ir.TensorOp,
    equations: tuple[ir.Equation, ...],
    products: tuple[ir.Product, ...],
    known: list[ir.Tensor],
    stored: list[ir.Tensor],
) -> TilePass:
    inputs = {tensor.name: tensor for tensor in op.sources}
    used = _needed(equations, [t.name for t in stored], {tensor.name for tensor in known})
    scales = [product.block_scale for product in products if product.block_scale]
    blocks = [e.expr.block for e in used if isinstance(e.expr, ir.Reduce)]
    return TilePass(
        products,
        tuple(dict.fromkeys(inputs[product.left] for product in products)),
        tuple(dict.fromkeys(inputs[product.right] for product in products)),
        used,
        _among([*op.sources, *known], ir.names_in(*(equation.expr for equation in used))),
        _among(op.sources, ir.names_in(*scales)),
        tuple(stored),
        promoted=bool(scales) or not op.fast_accumulation,
        fused_block=blocks[0] if blocks else None,
        batched=op.batched,
        group_sizes=op.group_sizes,
        routed=bool(op.group_sizes and (op.gathers or op.scatter)),
    )


def _tile_passes(
    op: ir.TensorOp, equations: tuple[ir.Equation, ...], writes: list[ir.Tensor]
) -> tuple[tuple[TilePass, ...], list[ir.Tensor]]:
    """The passes, and the products that all but the last leave in scratch."""
    tile_pass = partial(_tile_pass, op, equations)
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

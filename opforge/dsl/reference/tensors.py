"""The reference for GEMMs and quantizers. It evaluates the equations as the spec has them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.diagnostics import Problem
from opforge.dsl.products import split_products
from opforge.dsl.reference import bounds
from opforge.dsl.reference.evaluator import Array, Grid, Sheet, Stretch, parameters
from opforge.dsl.shapes import measure, size_names
from opforge.dsl.subscripts import element, values_of
from opforge.errors import ArgumentError


@dataclass(frozen=True)
class _Part:
    """One matrix of a batch, one group of rows, or else the whole call."""

    g: int
    rows: slice

    @property
    def origin(self) -> dict[str, int]:
        return {"g": self.g, "m": self.rows.start}

    def of(self, axes: Iterable[ir.Index]) -> tuple[Any, ...]:
        chosen: dict[ir.Index, int | slice] = {ir.G: self.g, ir.M: self.rows}
        return (*(chosen.get(index, slice(None)) for index in axes), ...)


class Call:
    """An op and its arguments. The last block along an index may be short."""

    def __init__(
        self, op: ir.TensorOp, inputs: Mapping[str, Array], params: Mapping[str, float]
    ) -> None:
        if missing := [tensor.name for tensor in op.inputs if tensor.name not in inputs]:
            raise ArgumentError(f"{op.name} needs the input `{missing[0]}`")
        self.op, self._params = op, parameters(op, params)
        self.arrays: dict[str, Array] = {
            t.name: np.asarray(inputs[t.name]).astype(_KINDS[t.kind]) for t in op.inputs
        }
        sizes, _ = measure(op)(*(array.shape for array in self.arrays.values()))
        self.sizes = {"k": 0, "g": 1} | dict(zip(size_names(op), sizes, strict=True))
        self._shapes = {each.name: each.indices for each in op.written + op.sources}
        for gather in op.gathers:
            self.arrays[gather.tensor.name] = element(
                self.arrays[gather.source.name], [self._rows(gather.row)]
            )
        self._used = ir.needed(op.written, [tensor.name for tensor in op.results])

    def sheets(self) -> Iterator[Sheet]:
        yield from (self._sheet(part, self._used) for part in self._parts())
        if self.op.scatter:
            yield self._scattered(self._results(Sheet.values))

    def outputs(self) -> dict[str, Array]:
        """Each in its own shape. Rows past the last group are zeros."""
        results = self._results(Sheet.values)
        return self._outputs(results, self._scattered(results).values() if self.op.scatter else {})

    def errors(self, product_error: float) -> dict[str, Array]:
        """How far a right kernel may be from each of `outputs`."""
        found, later = self._results(partial(bounds.errors, product_error=product_error)), {}
        if self.op.scatter:
            values = self._results(Sheet.values)
            doubts = {
                t.name: self._summed(bounds.in_a_sum(values[t.name], found[t.name]))
                for t in self.op.scatter.terms
            }
            later = bounds.errors(self._scattered(values), doubts=doubts)
        return self._outputs(found, later)

    def _outputs(
        self, results: Mapping[str, Array], later: Mapping[str, Array]
    ) -> dict[str, Array]:
        return {
            t.name: results[t.name]
            if t.on_grid
            else np.broadcast_to(later[t.name], t.shape(self.sizes)).copy()
            for t in self.op.outputs
        }

    def _results(self, evaluate: Callable[[Sheet], Mapping[str, Array]]) -> dict[str, Array]:
        results: dict[str, Array] = {
            t.name: np.zeros(t.shape(self.sizes), _KINDS[t.kind]) for t in self.op.results
        }
        for part in self._parts():
            values = evaluate(self._sheet(part, self._used))
            for tensor in self.op.results:
                cells = _gather(tensor.indices, values[tensor.name], self._sizes(part))
                results[tensor.name][part.of(tensor.axes)] = cells
        return results

    def _rows(self, subscript: ir.Expr) -> Array:
        """Its value for each m."""
        m = np.arange(self.sizes["m"])
        return np.broadcast_to(values_of(subscript, {"m": m}, self.arrays, self._shapes), m.shape)

    def _summed(self, terms: Array) -> Array:
        assert self.op.scatter
        rows, size = self._rows(self.op.scatter.row), self.sizes[self.op.scatter.rows.name]
        sums, inside = np.zeros((size, self.sizes["n"])), (rows >= 0) & (rows < size)
        with np.errstate(all="ignore"):
            np.add.at(sums, rows[inside], terms[inside])
        return sums

    def _scattered(self, results: Mapping[str, Array]) -> Sheet:
        op, scatter = self.op, self.op.scatter
        assert scatter
        names, read = scatter.rows.name + "n", ir.names_in(*(e.expr for e in scatter.equations))
        box = _box(self.sizes, names)
        inputs = {
            t.name: _spread(t.indices, self.arrays[t.name], box)
            for t in op.inputs
            if t.name in read
        }
        return Sheet(
            Grid(tuple(names), tuple(self.sizes[name] for name in names)),
            scatter.equations,
            self._params | inputs | {t.name: self._summed(results[t.name]) for t in scatter.terms},
            {tensor.name: tensor.dtype for tensor in op.outputs if not tensor.on_grid},
        )

    def trace(self) -> dict[str, Array]:
        """Every equation's value, with the indices of its left side.

        Left out are those that have all of m, n and k, and unused ones that cannot be computed.
        """
        equations = self._computable()
        shown = [e for e in equations if not {"m", "n", "k"} <= {i.name for i in e.indices}]
        terms = ir.needed(equations, [e.name for e in shown if _has_k(e.indices)])
        traced: dict[str, Array] = {
            e.name: np.zeros(
                [-(-self.sizes[i.name] // i.block) for i in e.indices], _KINDS[e.expr.kind]
            )
            for e in shown
        }
        for part in self._parts():
            sizes, values = self._sizes(part), self._sheet(part, equations).values()
            if terms:  # These need a third axis.
                values = {name: np.asarray(value)[..., None] for name, value in values.items()}
                values |= {
                    t.name: _spread(
                        t.indices, self.arrays[t.name][part.of(t.axes)], _box(sizes, "mnk")
                    )
                    for t in self.op.sources
                    if _has_k(t.indices) and t.on_grid
                }
                grid = Grid(
                    ("m", "n", "k"), (sizes["m"], sizes["n"], sizes["k"]), origin=part.origin
                )
                values = grid.define((e for e in terms if _has_k(e.indices)), values)
            for e in shown:
                indices = tuple(index for index in e.indices if index != ir.G)
                traced[e.name][part.of(e.indices)] = _gather(indices, values[e.name], sizes)
        if scatter := self.op.scatter:
            sheet = self._scattered(traced)
            values = sheet.values()
            traced |= {
                e.name: np.broadcast_to(values[e.name], sheet.grid.shape).copy()
                for e in scatter.equations
                if e.indices == (scatter.rows, ir.N)
            }
        return traced

    def _computable(self) -> tuple[ir.Equation, ...]:
        known, used = {*self.arrays, *self._params}, {equation.name for equation in self._used}
        for equation in self.op.written:
            with suppress(Problem):
                if equation.name not in used and _sums_k(equation):  # It may be no product.
                    split_products(self.op.written, [equation.name], set())
                if ir.names_in(equation.expr) <= known:
                    known.add(equation.name)
        return tuple(equation for equation in self.op.written if equation.name in known)

    def _parts(self) -> Iterator[_Part]:
        sizes, end = self.op.group_sizes, 0
        for g in range(self.sizes["g"]):
            rows = slice(0, self.sizes["m"])
            if sizes:
                start, given = end, int(self.arrays[sizes.name][g + sizes.offsets])
                size = max(given - start * sizes.offsets, 0)
                rows = slice(start, end := min(start + size, self.sizes["m"]))
            yield _Part(g, rows)

    def _sizes(self, part: _Part) -> dict[str, int]:
        return self.sizes | {"m": part.rows.stop - part.rows.start}

    def _sheet(self, part: _Part, equations: tuple[ir.Equation, ...]) -> Sheet:
        op, sizes = self.op, self._sizes(part)
        arrays = {t: self.arrays[t.name][part.of(t.axes)] for t in op.sources if t.on_grid}
        whole = {t.name: self.arrays[t.name][(part.g,) * t.stacked + (...,)] for t in op.inputs}
        box, operands = _box(sizes, "mn"), [t for t in arrays if ir.K in t.indices]
        scales = [t for t in arrays if _has_k(t.indices) and t not in operands]
        blocks = [index.block for t in scales for index in t.indices if index.name == "k"]
        step = math.gcd(*blocks) or sizes["k"] or 1
        stretches = tuple(
            Stretch(
                k,
                {t.name: arrays[t][:, k : k + step] for t in operands},
                {t.name: _spread(t.indices, arrays[t], box | {"k": k}) for t in scales},
            )
            for k in range(0, sizes["k"], step)
        )
        terms = tuple(e for e in equations if _has_k(e.indices))
        inputs = {
            t.name: _spread(t.indices, x, box) for t, x in arrays.items() if not _has_k(t.indices)
        }
        return Sheet(
            Grid(
                ("m", "n"),
                (sizes["m"], sizes["n"]),
                stretches,
                terms,
                part.origin,
                whole,
                self._shapes,
            ),
            tuple(e for e in equations if not _has_k(e.indices)),
            self._params | inputs,
            {tensor.name: tensor.dtype for tensor in op.results},
            f"g={part.g}" * any(tensor.stacked for tensor in op.inputs),
            {"m": np.arange(part.rows.start, part.rows.stop)},
        )


_KINDS = {"real": np.float64, "int": np.int64, "bool": np.bool_}


def outputs(
    op: ir.TensorOp, inputs: Mapping[str, Array], params: Mapping[str, float]
) -> dict[str, Array]:
    """Every output, before rounding."""
    return Call(op, inputs, params).outputs()


def _has_k(indices: Iterable[ir.Index]) -> bool:
    return any(index.name == "k" for index in indices)


def _sums_k(equation: ir.Equation) -> bool:
    return any(isinstance(node, ir.Reduce) and node.index == "k" for node in ir.walk(equation.expr))


def _box(sizes: Mapping[str, int], names: str) -> dict[str, Any]:
    """The positions along each index, as arrays that broadcast to one grid."""
    return dict(zip(names, np.ix_(*(np.arange(sizes[name]) for name in names)), strict=True))


def _spread(indices: tuple[ir.Index, ...], array: Array, box: Mapping[str, Any]) -> Array:
    where = tuple(box[index.name] // index.block for index in indices)
    return np.asarray(array[where] if where else array.reshape(()))


def _gather(indices: tuple[ir.Index, ...], value: Array, sizes: Mapping[str, int]) -> Array:
    """From the grid to the shape that `indices` give."""
    blocks = {index.name: index.block for index in indices}
    names = "mnk" if np.ndim(value) == 3 or "k" in blocks else "mn"
    full = np.broadcast_to(value, [sizes[name] if name in blocks else 1 for name in names])
    cells = full[tuple(slice(None, None, blocks[name]) if name in blocks else 0 for name in names)]
    return np.transpose(cells, [sorted(blocks, key=names.index).index(name) for name in blocks])

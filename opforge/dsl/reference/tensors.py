"""The reference for GEMMs and quantizers. It evaluates the equations as the spec has them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.diagnostics import Problem
from opforge.dsl.products import split_products
from opforge.dsl.reference.evaluator import Array, Grid, Sheet, Stretch, parameters
from opforge.dsl.shapes import measure, size_names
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
        self._used = ir.needed(op.written, [tensor.name for tensor in op.outputs])

    def sheets(self) -> Iterator[Sheet]:
        return (self._sheet(part, self._used) for part in self._parts())

    def outputs(
        self, evaluate: Callable[[Sheet], Mapping[str, Array]] = Sheet.values
    ) -> dict[str, Array]:
        """What `evaluate` gives for each, in its own shape. Rows past the last group are zeros."""
        outputs: dict[str, Array] = {
            t.name: np.zeros(t.shape(self.sizes), _KINDS[t.kind]) for t in self.op.outputs
        }
        for part in self._parts():
            values = evaluate(self._sheet(part, self._used))
            for tensor in self.op.outputs:
                cells = _gather(tensor.indices, values[tensor.name], self._sizes(part))
                outputs[tensor.name][part.of(tensor.axes)] = cells
        return outputs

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
                    for t in self.op.inputs
                    if _has_k(t.indices)
                }
                grid = Grid(
                    ("m", "n", "k"), (sizes["m"], sizes["n"], sizes["k"]), origin=part.origin
                )
                values = grid.define((e for e in terms if _has_k(e.indices)), values)
            for e in shown:
                indices = tuple(index for index in e.indices if index != ir.G)
                traced[e.name][part.of(e.indices)] = _gather(indices, values[e.name], sizes)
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
                start, size = end, max(int(self.arrays[sizes.name][g]), 0)
                rows = slice(start, end := min(start + size, self.sizes["m"]))
            yield _Part(g, rows)

    def _sizes(self, part: _Part) -> dict[str, int]:
        return self.sizes | {"m": part.rows.stop - part.rows.start}

    def _sheet(self, part: _Part, equations: tuple[ir.Equation, ...]) -> Sheet:
        op, sizes = self.op, self._sizes(part)
        arrays = {t: self.arrays[t.name][part.of(t.axes)] for t in op.inputs}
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
            Grid(("m", "n"), (sizes["m"], sizes["n"]), stretches, terms, part.origin),
            tuple(e for e in equations if not _has_k(e.indices)),
            self._params | inputs,
            {tensor.name: tensor.dtype for tensor in op.outputs},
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

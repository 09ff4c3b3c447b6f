"""The reference for a GEMM."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.evaluator import Array, Grid, parameters
from opforge.dsl.reference.tensors import gather, read_inputs, spread


def gemm(op: ir.Gemm, inputs: Mapping[str, Array], params: Mapping[str, float]) -> dict[str, Array]:
    """Every output, before rounding. The last block along an index may be short.

    Rows past the last group are zeros.
    """
    arrays, sizes = read_inputs(op, inputs)
    if "g" not in sizes:
        return _one(op, arrays, sizes, params)
    outputs = {tensor.name: np.zeros(tensor.shape(sizes)) for tensor in op.outputs}
    end = 0
    for g in range(sizes["g"]):
        rows = slice(0, sizes["m"])
        if op.group_sizes:
            start, size = end, max(int(arrays[op.group_sizes.name][g]), 0)
            rows = slice(start, end := min(start + size, sizes["m"]))
        parts = {t.name: arrays[t.name][_part(t, g, rows)] for t in op.inputs}
        results = _one(op, parts, sizes | {"m": rows.stop - rows.start}, params)
        for tensor in op.outputs:
            outputs[tensor.name][_part(tensor, g, rows)] = results[tensor.name]
    return outputs


def _part(tensor: ir.Tensor, g: int, rows: slice) -> tuple[int | slice, ...]:
    chosen: dict[ir.Index, int | slice] = {ir.G: g, ir.M: rows}
    return tuple(chosen.get(index, slice(None)) for index in tensor.axes)


def _one(
    op: ir.Gemm, arrays: Mapping[str, Array], sizes: Mapping[str, int], params: Mapping[str, float]
) -> dict[str, Array]:
    grid = Grid(("m", "n"), (sizes["m"], sizes["n"]))
    env = parameters(op, params)
    for tensor in op.inputs:
        if all(index.name != "k" for index in tensor.indices):
            env[tensor.name] = spread(tensor, arrays[tensor.name], sizes, 0)
    for product in op.products:
        env[product.name] = _product(op, product, arrays, env, sizes, grid)
    values = grid.define(op.equations, env)
    return {tensor.name: gather(tensor, values[tensor.name], sizes) for tensor in op.outputs}


def _product(
    op: ir.Gemm,
    product: ir.Product,
    arrays: Mapping[str, Array],
    env: Mapping[str, Any],
    sizes: Mapping[str, int],
    grid: Grid,
) -> Array:
    left, right, scale = arrays[product.left], arrays[product.right], product.block_scale
    with np.errstate(all="ignore"):
        if scale is None:
            return np.asarray(left @ right.T)
        scales = [tensor for tensor in op.inputs if tensor.name in ir.names_in(scale)]
        step = math.gcd(*(index.block for index in scale.varies if index.name == "k"))
        total = np.zeros(grid.shape)
        for k in range(0, sizes["k"], step):
            at_k = {t.name: spread(t, arrays[t.name], sizes, k) for t in scales}
            partial = left[:, k : k + step] @ right[:, k : k + step].T
            total += partial * grid.value(scale, {**env, **at_k})
    return total

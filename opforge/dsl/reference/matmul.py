"""The reference for a GEMM."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.evaluator import Array, Grid, parameters
from opforge.errors import ArgumentError


def gemm(op: ir.Gemm, inputs: Mapping[str, Array], params: Mapping[str, float]) -> dict[str, Array]:
    """Every output, before rounding. The last block along an index may be short."""
    if missing := [tensor.name for tensor in op.inputs if tensor.name not in inputs]:
        raise ArgumentError(f"{op.name} needs the input `{missing[0]}`")
    arrays = {t.name: np.asarray(inputs[t.name]).astype(np.float64) for t in op.inputs}
    sizes = _sizes(op, arrays)
    grid = Grid(("m", "n"), (sizes["m"], sizes["n"]))
    env = parameters(op, params)
    for tensor in op.inputs:
        if all(index.name != "k" for index in tensor.indices):
            env[tensor.name] = _spread(tensor, arrays[tensor.name], sizes, 0)
    for product in op.products:
        env[product.name] = _product(op, product, arrays, env, sizes, grid)
    values = grid.define(op.equations, env)
    return {tensor.name: _gather(tensor, values[tensor.name], sizes) for tensor in op.outputs}


def _sizes(op: ir.Gemm, arrays: Mapping[str, Array]) -> dict[str, int]:
    left, right = arrays[op.products[0].left], arrays[op.products[0].right]
    if left.ndim != 2 or right.ndim != 2:
        raise ArgumentError(f"`{op.products[0].left}` and `{op.products[0].right}` must be 2-D")
    sizes = {"m": left.shape[0], "n": right.shape[0], "k": left.shape[1]}
    for tensor in op.inputs:
        shape, found = _shape(tensor, sizes), arrays[tensor.name].shape
        if found != shape and (shape, found) != ((), (1,)):
            raise ArgumentError(f"`{tensor.name}` has shape {found}, expected {shape}")
    return sizes


def _shape(tensor: ir.Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(-(-sizes[index.name] // index.block) for index in tensor.indices)


def _spread(tensor: ir.Tensor, array: Array, sizes: Mapping[str, int], k: int) -> Array:
    """An input over the grid of m and n, at one value of k."""
    positions = {"m": np.arange(sizes["m"])[:, None], "n": np.arange(sizes["n"])[None, :], "k": k}
    where = tuple(np.asarray(positions[index.name]) // index.block for index in tensor.indices)
    return np.asarray(array.reshape(_shape(tensor, sizes))[where])


def _gather(tensor: ir.Tensor, value: Array, sizes: Mapping[str, int]) -> Array:
    """An output in its own shape."""
    blocks = {index.name: index.block for index in tensor.indices}
    full = np.broadcast_to(value, [sizes[name] if name in blocks else 1 for name in "mn"])
    return np.array(full[:: blocks.get("m", 1), :: blocks.get("n", 1)]).reshape(
        _shape(tensor, sizes)
    )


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
            at_k = {t.name: _spread(t, arrays[t.name], sizes, k) for t in scales}
            partial = left[:, k : k + step] @ right[:, k : k + step].T
            total += partial * grid.value(scale, {**env, **at_k})
    return total

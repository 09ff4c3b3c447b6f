"""Moves tensors between their own shapes and the grid of m and n."""

from collections.abc import Mapping

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.evaluator import Array
from opforge.dsl.shapes import measure, size_names
from opforge.errors import ArgumentError


def read_inputs(
    op: ir.TensorOp, inputs: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, int]]:
    """The inputs in float64, and the size of each index."""
    if missing := [tensor.name for tensor in op.inputs if tensor.name not in inputs]:
        raise ArgumentError(f"{op.name} needs the input `{missing[0]}`")
    arrays = {t.name: np.asarray(inputs[t.name]).astype(np.float64) for t in op.inputs}
    sizes, _ = measure(op)(*(array.shape for array in arrays.values()))
    return arrays, dict(zip(size_names(op), sizes, strict=True))


def spread(tensor: ir.Tensor, array: Array, sizes: Mapping[str, int], k: int = 0) -> Array:
    """An input over the grid, at one value of k."""
    positions = {"m": np.arange(sizes["m"])[:, None], "n": np.arange(sizes["n"])[None, :], "k": k}
    where = tuple(np.asarray(positions[index.name]) // index.block for index in tensor.indices)
    return np.asarray(array[where] if where else array.reshape(()))


def gather(tensor: ir.Tensor, value: Array, sizes: Mapping[str, int]) -> Array:
    """An output in its own shape."""
    blocks = {index.name: index.block for index in tensor.indices}
    full = np.broadcast_to(value, [sizes[name] if name in blocks else 1 for name in "mn"])
    cells = np.array(full[:: blocks.get("m", 1), :: blocks.get("n", 1)])
    ordered = cells.T if list(blocks) == ["n", "m"] else cells
    return ordered.reshape([-(-sizes[name] // block) for name, block in blocks.items()])

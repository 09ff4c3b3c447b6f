"""From the shapes of a GEMM's or a quantizer's inputs to its sizes, and its outputs' shapes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from opforge.dsl import ir
from opforge.dsl.subscripts import first_outside, reads_inputs, values_of
from opforge.errors import ArgumentError

LARGEST_SIZE = 2**31 - 2**17  # Kernels count m, n and k in 32 bits, and a block past the end.

Shape = tuple[int, ...]
# Takes each input's shape. Gives the values of `size_names`, and each output's shape.
Measure = Callable[..., tuple[Shape, tuple[Shape, ...]]]


def size_names(op: ir.TensorOp) -> tuple[str, ...]:
    return (*(("m", "n", "k", "g") if op.products else ("m", "n")), *op.extents)


def with_extents(op: ir.TensorOp, sizes: Mapping[str, int], usual: int) -> dict[str, int]:
    """Each extent that is not given is as large as its subscripts need, or else `usual`."""
    found = dict.fromkeys(op.extents, 0)
    positions = {name: np.arange(sizes[name]) for name in "mn"} if op.lookups else {}
    for lookup in (each for each in op.lookups if each.extent.name in found):
        need = usual
        if not reads_inputs(lookup):
            need = int(values_of(lookup.subscript, positions, {}, {}).max(initial=0)) + 1
        found[lookup.extent.name] = max(found[lookup.extent.name], need * lookup.extent.block)
    return {**{name: size or usual for name, size in found.items()}, **sizes}


def outside(op: ir.TensorOp, sizes: Mapping[str, int]) -> str:
    """Tells of a subscript that these sizes alone put out of range, if any."""
    fixed = (lookup for lookup in op.lookups if not reads_inputs(lookup))
    return next(filter(None, (first_outside(lookup, sizes, {}, {}) for lookup in fixed)), "")


def measure(
    op: ir.TensorOp, labels: Mapping[str, str] | None = None, limit: bool = True
) -> Measure:
    """It is generated, since every call runs it. Sizes may be symbolic, if there is no `limit`.

    `labels` are the caller's names for inputs.
    """

    def refuse(position: int, shape: Sequence[int], *wanted: int | None) -> NoReturn:
        name, expected = op.inputs[position].name, str(wanted).replace("None", "any")
        raise ArgumentError(
            f"{(labels or {}).get(name, name)} has shape {tuple(shape)}; expected {expected}"
        )

    def refuse_large(*values: int) -> None:
        sizes = dict(zip(size_names(op), values, strict=True))
        for tensor in (
            tensor for tensor in op.inputs + op.outputs if tensor.sets_sizes or not tensor.on_grid
        ):
            shape, most = tensor.shape(sizes), f"the most is {LARGEST_SIZE}"
            if (side := max(shape)) > LARGEST_SIZE:
                raise ArgumentError(f"{tensor.name} has a side of {side}; {most}")
            if (rows := math.prod(shape[:-1])) > LARGEST_SIZE:
                raise ArgumentError(f"{tensor.name} has {rows} rows in all; {most}")

    @lru_cache(maxsize=4096)
    def refuse_outside(*values: int) -> None:
        if found := outside(op, dict(zip(size_names(op), values, strict=True))):
            raise ArgumentError(found)

    shapes = ", ".join(f"shape{position}" for position in range(len(op.inputs)))
    scope: dict[str, Any] = {"refuse": refuse, "refuse_large": refuse_large}
    scope["refuse_outside"] = refuse_outside
    exec("\n ".join([f"def measure({shapes}):", *_body(op, limit)]), scope)
    found: Measure = scope["measure"]
    return found


def _body(op: ir.TensorOp, limit: bool) -> Iterator[str]:
    known: set[str] = set()
    yield "k = g = 1"
    # Operands come first, then other matrices, since they set the sizes.
    inputs = sorted(
        enumerate(op.inputs), key=lambda x: (ir.K not in x[1].indices, not x[1].sets_sizes)
    )
    for position, tensor in sorted(inputs, key=lambda x: _order(x[1])):
        shape, axes = f"shape{position}", tensor.axes
        wanted = "".join(f"{_extent(i, tensor) if i.name in known else None}, " for i in axes)
        refusal = f"refuse({position}, {shape}, {wanted})"
        if new := {i.name: at for at, i in enumerate(axes) if i.block == 1 and i.name not in known}:
            empty = f" or not {shape}[0]" * tensor.offsets
            yield f"if len({shape}) != {len(axes)}{empty}: {refusal}"
            yield from (
                f"{name} = {shape}[{at}]{' - 1' * tensor.offsets}" for name, at in new.items()
            )
            known |= new.keys()
        if len(new) < len(axes) or not axes:
            yield f"if {shape} != {_shape(tensor)}{f' and {shape} != (1,)' * (not axes)}: {refusal}"
    sizes = ", ".join(size_names(op))
    if limit:
        total = " + ".join(("m", "n", "k", *op.extents))
        yield f"if ({total} + 1) * (g + 1) > {LARGEST_SIZE}: refuse_large({sizes})"
        if fixed := [lookup for lookup in op.lookups if not reads_inputs(lookup)]:
            # Its answer is remembered, so it is told only the sizes that matter.
            told = {index.name for x in fixed for index in (x.extent, *x.subscript.varies)}
            given = (name if name in told else f"{name} and 1" for name in size_names(op))
            yield f"refuse_outside({', '.join(given)})"
    yield f"return ({sizes}), ({''.join(f'{_shape(tensor)}, ' for tensor in op.outputs)})"


def _shape(tensor: ir.Tensor) -> str:
    return f"({''.join(f'{_extent(index, tensor)}, ' for index in tensor.axes)})"


def _order(tensor: ir.Tensor) -> tuple[bool, bool]:
    return not tensor.sets_sizes, any(index.block > 1 for index in tensor.indices)


def _extent(index: ir.Index, tensor: ir.Tensor) -> str:
    if tensor.offsets:
        return "g + 1"
    return (
        index.name if index.block == 1 else f"({index.name} + {index.block - 1}) // {index.block}"
    )

"""From the shapes of a GEMM's or a quantizer's inputs to its sizes, and its outputs' shapes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from opforge.dsl import ir
from opforge.errors import ArgumentError

LARGEST_SIZE = 2**31 - 2**17  # Kernels count m, n and k in 32 bits, and a block past the end.

Shape = tuple[int, ...]
# Takes each input's shape. Gives the values of `size_names`, and each output's shape.
Measure = Callable[..., tuple[Shape, tuple[Shape, ...]]]


def size_names(op: ir.TensorOp) -> tuple[str, ...]:
    return ("m", "n", "k", "g") if op.products else ("m", "n")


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
        for tensor in (tensor for tensor in op.inputs + op.outputs if tensor.sets_sizes):
            shape, most = tensor.shape(sizes), f"the most is {LARGEST_SIZE}"
            if (side := max(shape)) > LARGEST_SIZE:
                raise ArgumentError(f"{tensor.name} has a side of {side}; {most}")
            if (rows := math.prod(shape[:-1])) > LARGEST_SIZE:
                raise ArgumentError(f"{tensor.name} has {rows} rows in all; {most}")

    shapes = ", ".join(f"shape{position}" for position in range(len(op.inputs)))
    scope: dict[str, Any] = {"refuse": refuse, "refuse_large": refuse_large}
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
    for position, tensor in sorted(inputs, key=lambda x: not x[1].sets_sizes):
        shape, axes = f"shape{position}", tensor.axes
        wanted = "".join(f"{_extent(i) if i.name in known else None}, " for i in axes)
        refusal = f"refuse({position}, {shape}, {wanted})"
        if new := {i.name: at for at, i in enumerate(axes) if i.block == 1 and i.name not in known}:
            yield f"if len({shape}) != {len(axes)}: {refusal}"
            yield from (f"{name} = {shape}[{at}]" for name, at in new.items())
            known |= new.keys()
        if len(new) < len(axes) or not axes:
            yield f"if {shape} != {_shape(tensor)}{f' and {shape} != (1,)' * (not axes)}: {refusal}"
    sizes = ", ".join(size_names(op))
    if limit:
        yield f"if (m + n + k + 1) * (g + 1) > {LARGEST_SIZE}: refuse_large({sizes})"
    yield f"return ({sizes}), ({''.join(f'{_shape(tensor)}, ' for tensor in op.outputs)})"


def _shape(tensor: ir.Tensor) -> str:
    return f"({''.join(f'{_extent(index)}, ' for index in tensor.axes)})"


def _extent(index: ir.Index) -> str:
    return (
        index.name if index.block == 1 else f"({index.name} + {index.block - 1}) // {index.block}"
    )

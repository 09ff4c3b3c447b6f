"""Writes tables for serving, as the rows that FBGEMM's inference tables hold."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.api.checkpoint import EXPORT_KEY, naming
from opforge.dsl import ir
from opforge.dsl.dtypes import E4M3, F16
from opforge.dsl.reference.evaluator import Array, Grid, parameters
from opforge.errors import ArgumentError
from opforge.lowering.embedding import hooks
from opforge.runtime import tensor_file
from opforge.runtime.arguments import whole_number
from opforge.runtime.embedding.engine import Engine
from opforge.runtime.files import replacing

FORMAT_VERSION = 1
_AT_ONCE = 2**20  # Elements.
_USUAL_BIAS = 7


@dataclass(frozen=True)
class _Format:
    """`encode` takes f32 rows and an exponent bias. Each row of its result starts with `header`."""

    bits: int
    header: int
    encode: Callable[[Array, int], Array]
    largest: Callable[[int], float] = lambda _: F16.largest


def _levels(rows: Array, bits: int) -> Array:
    """An f16 scale and an f16 bias, and then the levels, of which the first takes the low bits."""
    top = 2**bits - 1
    least, most = rows.min(axis=1, keepdims=True), rows.max(axis=1, keepdims=True)
    # Both are rounded outwards, so that no element is clipped.
    bias = least.astype(np.float16)
    bias = np.where(bias > least, np.nextafter(bias, np.float16(-F16.largest)), bias)
    scale = (exact := (most - bias) / top).astype(np.float16)
    scale = np.where(scale < exact, np.nextafter(scale, np.float16(np.inf)), scale)
    levels = np.rint((rows - bias) / np.where(scale > 0, scale, 1)).astype(np.uint8)
    packed = levels if bits == 8 else levels[:, ::2] | levels[:, 1::2] << 4
    return np.concatenate([scale.view(np.uint8), bias.view(np.uint8), packed], axis=1)


FORMATS = {
    "f16": _Format(16, 0, lambda rows, _: rows.astype(np.float16)),
    "fp8": _Format(
        8,
        0,
        lambda rows, bias: (rows * 2.0 ** (bias - _USUAL_BIAS)).astype(E4M3.numpy),
        lambda bias: E4M3.largest * 2.0 ** (_USUAL_BIAS - bias),
    ),
    "int8": _Format(8, 4, lambda rows, _: _levels(rows, 8)),
    "int4": _Format(4, 4, lambda rows, _: _levels(rows, 4)),
}


def export(
    path: Any, engine: Engine, values: Mapping[str, Any], formats: Any, exponent_bias: int
) -> None:
    """`values` are the parameters."""
    op, memory = engine.plan.op, engine.memory
    shapes = [memory.view("w", number).shape for number in range(len(engine.plan.tables))]
    chosen = _chosen(formats, [dim for _, dim in shapes])
    bias = whole_number("exponent_bias", exponent_bias, 1, 64)
    with naming("export to", path) as checked:
        engine.settle(changing=False)
        step, aggregates = memory.read_step(), op.optimizer.aggregates if op.optimizer else ()
        known = {a.name: memory.read_value(a.name) for a in aggregates} | {"step": step + 1}
        tensors = {}
        for number, name in chosen.items():
            (rows, dim), form = shapes[number], FORMATS[name]
            seen = _seen(engine, number, parameters(op, values, number) | known)
            tensors[f"table.{number}"] = tensor_file.Computed(
                (rows, form.header + dim * form.bits // 8), _encoded(seen, number, name, bias)
            )
        described = {
            f"table.{number}": json.dumps({"format": name, "dim": shapes[number][1]})
            for number, name in chosen.items()
        }
        metadata = {EXPORT_KEY: FORMAT_VERSION, "step": step, "exponent_bias": bias, **described}
        with replacing(checked) as file:
            texts = {key: str(value) for key, value in metadata.items()}
            tensor_file.write(file, engine.device, tensors, texts)


def _chosen(formats: Any, dims: Sequence[int]) -> dict[int, str]:
    given = formats if isinstance(formats, Mapping) else dict.fromkeys(range(len(dims)), formats)
    chosen = {whole_number("a table of format", t, 0, len(dims) - 1): f for t, f in given.items()}
    if not chosen:
        raise ArgumentError("format names no table")
    for number, name in chosen.items():
        if not isinstance(name, str) or name not in FORMATS:
            raise ArgumentError(
                f"format is {name!r:.60}; expected one of {', '.join(FORMATS)}, or a dict of them "
                "by table"
            )
        if dims[number] * FORMATS[name].bits % 8:
            raise ArgumentError(f"table {number} has dim {dims[number]}; {name} needs an even one")
    return dict(sorted(chosen.items()))


def _seen(engine: Engine, table: int, known: Mapping[str, Any]) -> Iterator[Array]:
    """Its rows as the next lookup would see them, some at a time."""
    op, (rows, dim) = engine.plan.op, engine.memory.view("w", table).shape
    read, count = hooks.read_hook(op), max(_AT_ONCE // dim, 1)

    def part(storage: ir.Storage, first: int) -> Array:
        view, size = engine.memory.view(storage.name, table), min(count, rows - first)
        start = view.pointer + first * (view.nbytes // rows)
        values = engine.device.download(view._replace(pointer=start, shape=(size, *view.shape[1:])))
        return values.reshape(size, -1).astype(np.int64 if storage.dtype.is_integer else np.float32)

    for first in range(0, rows, count):
        w = part(op.table, first)
        states = {state.name: part(state, first) for state in hooks.states_read(op, read).values()}
        yield Grid(("row", "d"), w.shape).formula(read, {**known, **states, "w": w}) if read else w


def _encoded(pieces: Iterator[Array], table: int, name: str, bias: int) -> Iterator[Array]:
    form, first = FORMATS[name], 0
    for rows in pieces:
        if not (fits := np.abs(rows) <= form.largest(bias)).all():
            row, column = np.argwhere(~fits)[0]
            raise ArgumentError(
                f"row {first + row} of table {table} has {rows[row, column]:g}, and {name} rows "
                f"hold finite values up to {form.largest(bias):g}; nothing was written"
            )
        first += len(rows)
        yield form.encode(np.ascontiguousarray(rows, np.float32), bias).view(np.uint8)

"""What an op takes and gives: as values, as a Python signature, and as HTML."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from inspect import Parameter, Signature
from keyword import iskeyword
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.dtypes import F32, I64
from opforge.dsl.printing import format_op

_LEFT = 'style="text-align: left"'


@dataclass(frozen=True)
class ArrayType:
    """`shape` names each dimension, as in `("m", "k // 128")`. The last block may be short."""

    shape: tuple[str, ...]
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{', '.join(self.shape)}]"


def inputs_of(op: ir.Op) -> dict[str, ArrayType]:
    if not isinstance(op, ir.Embedding):
        return _types(op.inputs)
    types = {"ids": ArrayType(("ids",), I64.numpy), "offsets": ArrayType(("bags + 1",), I64.numpy)}
    if op.weighted:
        types["sample_weights"] = ArrayType(("ids",), F32.numpy)
    return types


def outputs_of(op: ir.Op) -> dict[str, ArrayType]:
    if not isinstance(op, ir.Embedding):
        return _types(op.outputs)
    shape = ("batch", "sum of dims") if op.pooled else ("ids", "dim")
    return {"output": ArrayType(shape, op.output.numpy)}


def _types(tensors: Iterable[ir.Tensor]) -> dict[str, ArrayType]:
    return {
        t.name: ArrayType(
            tuple(i.name + f" // {i.block}" * (i.block > 1) + " + 1" * t.offsets for i in t.axes),
            t.dtype.numpy,
        )
        for t in tensors
    }


def keywords_of(op: ir.TensorOp, own: Sequence[str] = ("out", "stream")) -> dict[str, str]:
    """The keyword for each input and parameter, in a function that has these of its `own`."""
    names, keywords = [value.name for value in op.inputs + op.params], {}
    for name in names:
        keyword = name
        while keyword in own or iskeyword(keyword) or (keyword != name and keyword in names):
            keyword += "_"
        keywords[name] = keyword
    return keywords


class CallSignature:
    """The `__signature__` of a GEMM or a quantizer. Its class keeps that of its constructor."""

    def __get__(self, instance: Any, owner: type | None = None) -> Signature | None:
        if instance is None:
            return None
        op = instance._expected
        keywords, (first, *others) = keywords_of(op), outputs_of(op).values()
        inputs = [
            Parameter(keywords[name], Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
            for name, kind in inputs_of(op).items()
        ]
        defaults = {
            keywords[p.name]: Parameter.empty if p.default is None else p.default
            for p in op.params
            if p.used
        }
        named = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=default)
            for name, default in (defaults | {"out": None, "stream": None}).items()
        ]
        return Signature(inputs + named, return_annotation=(first, *others) if others else first)


def html_of(op: ir.Op, pins: Mapping[str, int]) -> str:
    """It sets no colours, so it suits any notebook's theme."""
    sections = {
        "variant": [f"{axis}={value}" for axis, value in op.variant.values],
        "inputs": [f"{name}: {kind}" for name, kind in inputs_of(op).items()],
        "outputs": [f"{name}: {kind}" for name, kind in outputs_of(op).items()],
        "parameters": [
            p.name if p.default is None else f"{p.name}={p.default:g}" for p in op.params if p.used
        ],
        "pinned": [f"{knob}={value}" for knob, value in pins.items()],
    }
    rows = "".join(
        f"<tr><th {_LEFT}>{label}</th><td {_LEFT}>"
        + ", ".join(f"<code>{escape(item)}</code>" for item in items)
        + "</td></tr>"
        for label, items in sections.items()
        if items
    )
    return (
        f"<div><strong>{op.family} {escape(op.name)}</strong><table>{rows}</table>"
        f"<details><summary>Equations</summary><pre>{escape(format_op(op))}</pre></details></div>"
    )

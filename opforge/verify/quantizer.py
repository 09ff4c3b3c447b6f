"""Runs a quantizer once, and holds each output against the float64 reference."""

from collections.abc import Mapping

import numpy as np

from opforge.api.quantizer import QuantizerOp
from opforge.dsl import ir, reference
from opforge.verify.compare import Comparison, compare
from opforge.verify.inputs import Array, given_tensor

_SIZES = {"m": 150, "n": 328}  # More than one block of each index, and a short one.
_ARITHMETIC = 2.0**-18  # The relative error of f32 equations.
_TRIALS = 8


def verify(
    op: QuantizerOp, arrays: Mapping[str, Array] | None, parameters: Mapping[str, float], seed: int
) -> list[Comparison]:
    """With no `arrays`, the inputs are random."""
    spec, rng = op._ir, np.random.default_rng(seed)
    inputs = {
        t.name: _random(t, rng) if arrays is None else given_tensor(t, arrays) for t in spec.inputs
    }
    named = {op._keywords.get(name, name): value for name, value in parameters.items()}
    results = op(*inputs.values(), **named)
    exact = reference.quantize(spec, inputs, parameters)
    # An output may be off by as much as a small error in each input would move it.
    allowed = {name: np.zeros(value.shape) for name, value in exact.items()}
    for _ in range(_TRIALS):
        shifted = {
            name: x.astype(np.float64) * (1 + _ARITHMETIC * rng.choice([-1, 1], x.shape))
            for name, x in inputs.items()
        }
        for name, value in reference.quantize(spec, shifted, parameters).items():
            with np.errstate(invalid="ignore"):
                moved = np.abs(value - exact[name]) + _ARITHMETIC * np.abs(exact[name])
            allowed[name] = np.fmax(allowed[name], moved)
    return [
        compare(t.name, got, exact[t.name], t.dtype, allowed[t.name])
        for t, got in zip(spec.outputs, results if spec.outputs[1:] else [results], strict=True)
    ]


def _random(tensor: ir.Tensor, rng: np.random.Generator) -> Array:
    shape = tensor.shape(_SIZES)
    values = rng.standard_normal(shape) if tensor.sets_sizes else rng.uniform(0.1, 0.4, shape)
    return tensor.dtype.round(values)

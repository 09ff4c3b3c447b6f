"""Runs a GEMM once, and holds each output against the float64 reference."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opforge.api.gemm import GemmOp
from opforge.dsl import ir, reference
from opforge.dsl.dtypes import F32
from opforge.verify.compare import Comparison, compare
from opforge.verify.inputs import given_tensor

Array = NDArray[Any]

_SIZES = {"m": 150, "n": 272, "k": 656, "g": 4}  # No multiple of any tile.
_GROUP_SIZES = (37, 0, 1, 112)
# A product's error, as a share of the sum of its terms' magnitudes.
_PRECISE, _FAST = 2.0**-11, 2.0**-9
_FAST_FOR_EACH_K = 2.0**-18  # Tensor cores cut a running sum to 14 bits after each 32 of k.
_EPILOGUE = 2.0**-18  # The relative error of f32 arithmetic after the products.
_TRIALS = 8


def verify(
    op: GemmOp, arrays: Mapping[str, Array] | None, parameters: Mapping[str, float], seed: int
) -> list[Comparison]:
    """With no `arrays`, the inputs are random. FP8 and bf16 may come as raw bytes or as floats."""
    return checker(op._ir, arrays, parameters, seed)(op)


def checker(
    gemm: ir.Gemm, arrays: Mapping[str, Array] | None, parameters: Mapping[str, float], seed: int
) -> Callable[[GemmOp], list[Comparison]]:
    """Computes the reference once, for any number of ops that differ only in their schedules."""
    rng = np.random.default_rng(seed)
    inputs = {
        t.name: _random(t, rng) if arrays is None else given_tensor(t, arrays) for t in gemm.inputs
    }

    @cache
    def expected() -> tuple[dict[str, Array], dict[str, Array]]:
        exact = reference.gemm(gemm, inputs, parameters)
        return exact, _allowed(gemm, inputs, parameters, exact, rng)

    def check(op: GemmOp) -> list[Comparison]:
        named = {op._keywords.get(name, name): value for name, value in parameters.items()}
        if not expected.cache_info().currsize:
            op(*inputs.values(), **named)  # Refuses bad arguments better than the reference does.
        exact, allowed = expected()
        # Fresh memory could still hold the results of another call.
        device = op._device
        with device.on():
            outputs = [
                device.upload(t.dtype.round(np.full(exact[t.name].shape, np.nan)))
                for t in gemm.outputs
            ]
            op(*inputs.values(), out=[view.owner for view in outputs], **named)
            results = [device.download(view) for view in outputs]
        return [
            compare(t.name, got, exact[t.name], t.dtype, allowed[t.name])
            for t, got in zip(gemm.outputs, results, strict=True)
        ]

    return check


def _random(tensor: ir.Tensor, rng: np.random.Generator) -> Array:
    """Scales are positive, and small enough to keep activations away from their flat ends."""
    shape = tensor.shape(_SIZES)
    if tensor.dtype.is_integer:
        return tensor.dtype.round(_GROUP_SIZES)
    if ir.Index("k") in tensor.indices:
        return tensor.dtype.round(rng.standard_normal(shape))
    return tensor.dtype.round(rng.uniform(0.1, 0.4, shape))


def _allowed(
    gemm: ir.Gemm,
    inputs: dict[str, Array],
    parameters: Mapping[str, float],
    exact: dict[str, Array],
    rng: np.random.Generator,
) -> dict[str, Array]:
    """How far each output moves when every product is off by its bound, in either direction."""
    plain = _products(gemm, inputs, parameters, magnitudes=False)
    sizes = _products(gemm, inputs, parameters, magnitudes=True)
    k = inputs[gemm.products[0].left].shape[-1]
    share = max(_FAST, k * _FAST_FOR_EACH_K) if gemm.fast_accumulation else _PRECISE
    # Inputs stand in for the products. One product stays, unused, to give the reference its sizes.
    cell = (ir.Index("m"), ir.Index("n"))
    first = gemm.products[0]
    stand_ins = tuple(ir.Tensor(name, cell, F32, gemm.batched) for name in plain)
    epilogue = replace(
        gemm,
        inputs=gemm.inputs + stand_ins,
        products=(replace(first, name=" ", block_scale=None),),
    )
    allowed = {name: _EPILOGUE * np.abs(value) for name, value in exact.items()}
    for trial in range(_TRIALS):
        shifted = {
            name: value + share * sizes[name] * _signs(trial, value.shape, rng)
            for name, value in plain.items()
        }
        for name, value in reference.gemm(epilogue, inputs | shifted, parameters).items():
            with np.errstate(invalid="ignore"):
                moved = np.abs(value - exact[name]) + _EPILOGUE * np.abs(exact[name])
            allowed[name] = np.fmax(allowed[name], moved)
    return allowed


def _signs(trial: int, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return np.full(shape, 1 - 2 * trial) if trial < 2 else rng.choice([-1, 1], shape)


def _products(
    gemm: ir.Gemm, inputs: dict[str, Array], parameters: Mapping[str, float], magnitudes: bool
) -> dict[str, Array]:
    products = gemm.products
    if magnitudes:
        operands = {name for product in products for name in (product.left, product.right)}
        inputs = inputs | {name: np.abs(inputs[name].astype(np.float64)) for name in operands}
        products = tuple(
            replace(p, block_scale=ir.Call("real", scale.varies, scale.loc, "abs", (scale,)))
            if (scale := p.block_scale)
            else p
            for p in products
        )
    cell = (ir.Index("m"), ir.Index("n"))
    outputs = tuple(ir.Tensor(product.name, cell, F32, gemm.batched) for product in products)
    bare = replace(gemm, products=products, equations=(), outputs=outputs)
    return reference.gemm(bare, inputs, parameters)

"""The reference evaluator against loops and dense formulas."""

import math

import numpy as np
import pytest

from opforge.dsl import reference
from opforge.dsl.loader import load_module
from opforge.dsl.resolve import resolve
from opforge.errors import ArgumentError
from tests.dsl.helpers import EXAMPLES, gemm, initial_states, op_of, optimizer

M, N, K = 5, 150, 300
PRODUCT = "sum(k: a[m, k] * b[n, k])"


def random_inputs(op):
    rng, sizes = np.random.default_rng(1), {"m": M, "n": N, "k": K}
    shapes = {t: [-(-sizes[i.name] // i.block) for i in t.indices] for t in op.inputs}
    return {t.name: t.dtype.round(rng.normal(size=s)).astype(float) for t, s in shapes.items()}


def test_swiglu():
    op = resolve(load_module(EXAMPLES / "swiglu.op"), None, "sm_90", {})
    x = random_inputs(op)
    a = x["a"] * x["sa"][:, None]
    gate = a @ (x["wg"].T * x["sg"]) + x["bg"]
    z = gate / (1 + np.exp(-gate)) * (a @ (x["wu"].T * x["su"]) + x["bu"])
    scale = abs(z).max(1) / 448
    result = reference.outputs(op, x, {})
    np.testing.assert_allclose(result["sy"], scale)
    np.testing.assert_allclose(result["y"], z / scale[:, None])


def test_block_scales_with_short_last_blocks():
    op = op_of(
        gemm("""input sa[m, k // 128], sb[k // 256, n // 128], s: f32
        output sy[m, n // 128], top: f32
        x[m, k] = -a[m, k] * sa[m, k // 128] * s
        z[m, n] = sum(k: x[m, k] * b[n, k] / sb[k // 256, n // 128])
        sy[m, n // 128] = mean(n: abs(z[m, n]))
        y[m, n] = z[m, n] / sy[m, n // 128]
        top = max(m: max(n: z[m, n]))""")
    )
    x = random_inputs(op)
    a = -x["a"] * x["sa"].repeat(128, 1)[:, :K] * x["s"]
    z = a @ (x["b"].T / x["sb"].repeat(256, 0).repeat(128, 1)[:K, :N])
    scale = np.stack([abs(z[:, :128]).mean(1), abs(z[:, 128:]).mean(1)], 1)
    result = reference.outputs(op, x, {})
    np.testing.assert_allclose(result["sy"], scale)
    np.testing.assert_allclose(result["y"], z / scale.repeat(128, 1)[:, :N])
    np.testing.assert_allclose(result["top"], z.max())
    assert result["top"].shape == ()


def test_softmax_in_dependent_stages():
    op = op_of(
        gemm(f"""z[m, n] = {PRODUCT}
        e[m, n] = exp(z[m, n] - max(n: z[m, n]))
        y[m, n] = e[m, n] / sum(n: e[m, n])""")
    )
    x = random_inputs(op)
    e = np.exp(x["a"] @ x["b"].T)
    np.testing.assert_allclose(reference.outputs(op, x, {})["y"], e / e.sum(1, keepdims=True))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_sizes(m, n, k):
    op = op_of(gemm(f"y[m, n] = {PRODUCT} + 1"))
    y = reference.outputs(op, {"a": np.ones((m, k)), "b": np.ones((n, k))}, {})["y"]
    np.testing.assert_array_equal(y, np.full((m, n), k + 1.0), strict=True)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("sigmoid", lambda x: (1 + np.tanh(x / 2)) / 2),
        ("silu", lambda x: x * (1 + np.tanh(x / 2)) / 2),
        ("gelu", lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2),
        ("gelu_tanh", lambda x: x / (1 + np.exp(-((8 / np.pi) ** 0.5) * (x + 0.044715 * x**3)))),
        ("softplus", lambda x: np.logaddexp(x, 0)),
    ],
)
def test_activations(name, formula):
    op = op_of(f"import std.act ({name})\n" + gemm(f"y[m, n] = {name}({PRODUCT})"))
    x = np.linspace(-6, 6, 25)[:, None]
    y = reference.outputs(op, {"a": x, "b": np.ones((1, 1))}, {})["y"]
    np.testing.assert_allclose(y, formula(x), atol=1e-6)


def tables_op(**choices):
    return resolve(load_module("std.tables"), None, "sm_90", choices)


def test_padding_shared_tables_and_batch_sizes():
    op, table = tables_op(pooling="mean"), np.array([[1.0], [10.0], [100.0]])
    ids, offsets = np.array([0, 1, 2, 1, 2, 2, 7]), np.array([0, 3, 4, 4, 7])
    batch = reference.Batch(ids, offsets, [0, 0], [3, 1], padding_ids=[1, None])
    tables = [table, np.ones((2, 4))]
    first, second = reference.forward(op, tables, {}, batch, {}, 1, {})
    assert first.ravel().tolist() == [50.5, 0, 0]
    assert second.item() == pytest.approx(200 / 3)
    grads = [np.array([[2.0], [5.0], [7.0]]), np.array([[3.0]])]
    (rows, g), (untouched, _) = reference.row_gradients(op, tables, batch, grads, {})
    assert (rows.tolist(), g.ravel().tolist(), untouched.size) == ([0, 2], [1, 3], 0)


def test_aggregates_skip_frozen_tables_and_keep_their_period():
    body = "state c: i32\nglobal total = sum(row: c) every 2\nc' = c + 1\nw'[d] = w[d] + total"
    op, tables = op_of(optimizer(body, "")), [np.zeros((2, 1)), np.zeros((2, 1))]
    states, totals, seen = initial_states(op, tables), {}, []
    states["c"][1] += 100
    batch = reference.Batch(np.array([0, 0]), np.arange(3), [0, 1], [1, 1])
    for step in range(1, 5):
        tables, states, totals = reference.update(
            op, tables, states, batch, [np.ones((1, 1))] * 2, {}, step, totals, frozen={1}
        )
        seen.append(totals["total"])
    assert seen == [0, 1, 1, 3]
    assert [table.ravel().tolist() for table in tables] == [[5, 0], [0, 0]]


def test_wrong_arguments_are_named():
    table, batch = [np.ones((1, 1))], reference.Batch(np.array([0]), np.arange(2), [0], [1])
    with pytest.raises(ArgumentError, match="sample_weights"):
        reference.forward(tables_op(weighted=True), table, {}, batch, {}, 1, {})
    with pytest.raises(ArgumentError, match="no parameter `lr`"):
        reference.forward(tables_op(), table, {}, batch, {"lr": 1}, 1, {})
    with pytest.raises(ArgumentError, match="b has shape"):
        op = op_of(gemm(f"y[m, n] = {PRODUCT}"))
        reference.outputs(op, {"a": np.ones((2, 3)), "b": np.ones((2, 4))}, {})

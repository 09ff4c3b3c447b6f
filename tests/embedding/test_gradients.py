"""Gradients out, accumulation, and the gradient of sample weights."""

from dataclasses import replace

import numpy as np
import pytest

from opforge import ArgumentError, Table
from opforge.dsl import reference
from opforge.verify.embedding import split_features
from tests.embedding.helpers import arrays, draw, everything, make, ragged


def expected(group, batch, grad):
    op, tables = group._plan.op, [group.read(t) for t in range(len(group.weights))]
    shapes = [part.shape for part in reference.forward(op, tables, {}, batch, {}, 1, {})]
    return reference.row_gradients(op, tables, batch, split_features(op, grad, shapes), {})


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_sparse_and_dense(emulate, pooling):
    tables = [(5000, 12), Table(9, 12, frozen=True), (3, 12), (8, 12)]
    group = make(emulate, tables, "std.tables", {"pooling": pooling, "wt": "f16"})
    lengths = ragged(4, bags=1500)
    lengths[3] = 0
    batch, grad = draw(np.random.default_rng(0), group, lengths)
    before = everything(group)
    sparse = group.gradient(grad, *arrays(batch))
    dense = group.gradient(grad, *arrays(batch), dense=True)
    assert sparse[1] is None and dense[1] is None
    for table, (rows, values) in enumerate(expected(group, batch, grad)):
        if table != 1:
            np.testing.assert_array_equal(sparse[table].rows, rows)
            np.testing.assert_allclose(sparse[table].values, values, atol=1e-3)
            np.testing.assert_array_equal(dense[table][rows], sparse[table].values)
            assert not np.delete(dense[table], rows, axis=0).any()
    assert (everything(group), group.step) == (before, 0)
    with pytest.raises(ArgumentError, match="no `update`"):
        group.backward(grad, *arrays(batch))


@pytest.mark.parametrize("variant", [{"weighted": True, "pooling": "mean"}, {"pooling": "none"}])
def test_micro_batches_make_one_update(emulate, variant):
    group = make(emulate, [(40, 16), (6, 16)], "std.adagrad", variant, eps=1)
    rng = np.random.default_rng(0)
    for step in (1, 2):
        before, total = everything(group), [np.zeros((40, 16)), np.zeros((6, 16))]
        old = [(group.read(t), group.read(t, "v")) for t in (0, 1)]
        for bags, id_type in ((5, np.int32), (0, np.int64), (90, np.int64), (11, np.int32)):
            assert everything(group) == before
            batch, grad = draw(rng, group, ragged(2, bags), id_type=id_type)
            plain = make(emulate, [(40, 16), (6, 16)], "std.tables", variant)
            for table, (rows, values) in enumerate(expected(plain, batch, grad)):
                total[table][rows] += values
            group.forward(*arrays(batch))
            group.backward(grad, accumulate=bags != 11)
            batch.ids[:], grad[:] = 0, np.nan  # What is held is a copy.
        for table, ((w, v), g) in enumerate(zip(old, total, strict=True)):
            want = w - 0.1 * g / (np.sqrt(v + g * g) + 1)
            np.testing.assert_allclose(group.read(table), want, atol=1e-5)
        assert group.step == step


EXTERN = 'extern fn bent(a, b) = a * a + b\non cuda """return fmaf(a, a, b);"""'
COEFS = [
    "x / sqrt(bag_len)",
    "tanh(x) * erf(x) - exp(-x) / rsqrt(x) + log(x)^2 + abs(1 - x) + x^x + clamp(x, 0.7, 1.2)",
    "(if x > 1 then cbrt(x) else exp2(x)) + log2(x) * log1p(x) + sqrt(x) + 3 % x + floor(x)"
    " + sin(x) * cos(3 * x) + expm1(x) + atan2(x, 2 - x^2) + round(x) + bent(2 * x, bent(x, 1))",
]


@pytest.mark.parametrize(
    ("coef", "pooled", "dims"),
    [(COEFS[0], "true", [3, 640]), (COEFS[1], "true", [16, 16]), (COEFS[2], "false", [16, 16])],
)
def test_sample_weight_gradient_is_the_true_one(emulate, coef, pooled, dims):
    spec = (
        EXTERN
        + f"""
    embedding e {{
      table w[d]: f32
      pooled = {pooled}
      x = sample_weight
      coef = {coef}
    }}"""
    )
    group = make(emulate, [Table(9, dim, init=1, padding_id=0) for dim in dims], spec)
    batch, grad = draw(np.random.default_rng(3), group, [[3, 0, 5, 1], [2, 300, 1, 7]])
    got = group.sample_weight_gradient(grad, *arrays(batch))
    op, tables = group._plan.op, [group.read(0), group.read(1)]

    def loss(position, nudge):
        weights = batch.sample_weights.astype(float)
        weights[position] += nudge
        parts = reference.forward(op, tables, {}, replace(batch, sample_weights=weights), {}, 1, {})
        return np.sum(np.concatenate(parts, axis=int(op.pooled)) * grad)

    positions = [*range(14), *range(305, 319)]
    want = [(loss(at, 1e-6) - loss(at, -1e-6)) / 2e-6 for at in positions]
    np.testing.assert_allclose(got[positions], want, rtol=1e-3, atol=1e-4)

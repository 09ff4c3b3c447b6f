"""Reductions over whole rows, which keep partials and no [m, n] scratch."""

import numpy as np
import pytest

from opforge import loads
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.runtime.expressions import scratch_bytes
from opforge.verify.tensors import verify
from tests.gemm.support import call, gemm, product, whole

LOSS = """input bias[n]: f32
input label[m]: i32
output loss[m]: f32
output best[m]: i64
z[m, n] = sum(k: a[m, k] * w[n, k]) + bias[n]
top[m] = max(n: z[m, n])
best[m] = argmax(n: z[m, n])
picked[m] = sum(n: if n == label[m] then z[m, n] else 0)
loss[m] = top[m] + log(sum(n: exp(z[m, n] - top[m]))) - picked[m]"""
MOMENTS = """output y[m, n]: bf16
output spread[m], worst: f32
y[m, n] = sum(k: a[m, k] * w[n, k])
centre[m] = mean(n: y[m, n])
spread[m] = mean(n: (y[m, n] - centre[m])^2)
worst = max(m: spread[m])"""


@pytest.mark.parametrize(("m", "knobs"), [(70, {}), (5, {}), (70, {"tile_n": 96})])
def test_a_loss_and_a_greedy_choice(where, m, knobs):
    n, rng = 300, np.random.default_rng(0)
    a, w, bias = whole(0, (m, 64)), whole(1, (n, 64)), np.full(n, 200, np.float32)
    bias[128:256], label = -np.inf, rng.choice([0, 127, 256, 299, -100], m).astype(np.int32)
    op = gemm(LOSS, **where, **knobs)
    assert "[m, n] to f32" not in op.schedule(m, n, 64)
    loss, best = call(op, a, w, bias, label)
    z = product(a, w) + bias
    picked = np.where(label < 0, 0, z[np.arange(m), np.maximum(label, 0)])
    np.testing.assert_allclose(loss, np.logaddexp.reduce(z, 1) - picked, atol=1e-4)
    np.testing.assert_array_equal(best, z.argmax(1))
    bias[[290, 270]] = np.nan
    loss, best = call(op, a, w, bias, label)
    assert np.isnan(loss).all() and (best == 270).all()


def test_a_loss_multiplies_once_and_keeps_few_bytes():
    op, sizes = gemm(LOSS), Sizes(4096, 128256, 4096)
    assert all(
        len(plan(op._resolve(x), TARGETS[x], sizes).layouts) == 1 for x in ("sm_90", "gfx950")
    )
    inputs = op._inputs_at(sizes) | {"processors": 132}
    assert scratch_bytes(op._lower(inputs), inputs) < 4 * sizes.m * sizes.n / 30


def test_a_term_that_needs_a_total_multiplies_again(where):
    a, w, op = whole(0, (70, 64)), whole(1, (304, 64)), gemm(MOMENTS, **where)
    assert op.schedule(70, 304, 64).count("1 product(s)") == 2
    y, spread, worst = call(op, a, w)
    np.testing.assert_array_equal(y.astype(np.float64), product(a, w))
    np.testing.assert_allclose(spread, product(a, w).var(1), rtol=1e-5)
    assert worst == spread.max()


@pytest.mark.parametrize(
    ("head", "at"),
    [
        ("input a[g, m, k]: e4m3", "g, m"),
        ("input a[m, k]: e4m3; input s[g]: i32; group m by s", "m"),
    ],
)
def test_batches_and_groups(emulate, head, at):
    text = f"""gemm g {{
      {head}
      input w[g, n, k]: e4m3
      output y[{at}]: f32
      z[{at}, n] = sum(k: a[{at}, k] * w[g, n, k])
      y[{at}] = sum(n: abs(z[{at}, n] - min(n: z[{at}, n]))) + g
    }}"""
    assert all(each.ok for each in verify(loads(text, emulate=emulate).op(), None, {}, 0))

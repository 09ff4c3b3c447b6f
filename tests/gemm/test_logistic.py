"""Hopper's short path for gates."""

import numpy as np
import pytest

import opforge

SPEC = """gemm gate {{
  input a[m, k], w[n, k]: e4m3
  input x[m, n]: f32
  output y[m, n]: f32
  y[m, n] = sum(k: a[m, k] * w[n, k]) + 3 / ({})
}}"""


@pytest.mark.parametrize(
    ("divisor", "short"),
    [("exp(x[m, n]) + 1", True), ("-1 + exp(x[m, n])", False), ("1 + exp2(x[m, n])", False)],
)
def test_only_a_divisor_that_is_never_small_takes_it(divisor, short):
    op = opforge.loads(SPEC.format(divisor)).op()
    assert ("of_over_logistic" in op.source("sm_90")) == short
    assert "of_over_logistic" not in op.source("sm_89")


@pytest.mark.gpu
def test_it_is_accurate_over_the_whole_range():
    x = np.linspace(-120, 120, 64 * 128, dtype=np.float32).reshape(64, 128)
    x[0, :3] = np.inf, -np.inf, np.nan
    op = opforge.loads(SPEC.format("1 + exp(x[m, n])"), emulate=False).op()
    got = op(np.zeros((64, 16), np.uint8), np.zeros((128, 16), np.uint8), x)
    want, finite = 3 / (1 + np.exp(x.astype(float))), np.isfinite(x)
    np.testing.assert_array_equal(got[0, :3], [0, 3, np.nan])
    assert (abs(got - want) <= (3 + abs(x)) * 2.0**-23 * want + 3 * 2.0**-126)[finite].all()

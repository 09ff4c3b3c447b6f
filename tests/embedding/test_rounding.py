"""Stochastic rounding, the default, is unbiased and depends only on seed, step, row and element."""

import numpy as np
import pytest

from opforge import Table
from tests.embedding.helpers import make, native

SPEC = """
optimizer assign() {
  w'[d] = g[d]
}
embedding e {
  variant wt in {f16, bf16, e4m3, e5m2}
  table w[d]: wt
  update assign
}"""
ROWS = 4096


def rounded(emulate, wt, values, rows=ROWS, ids=None, seed=0, step=0):
    """Each row of a table after `values` were stored to it."""
    group = make(emulate, [Table(rows, len(values), init=0)], SPEC, {"wt": wt}, seed=seed)
    group.step = step
    ids = np.arange(rows) if ids is None else ids
    grad = np.tile(np.asarray(values, np.float32), (len(ids), 1))
    group.backward(grad, ids, np.arange(len(ids) + 1))
    return group.read(0).astype(np.float64)


@pytest.mark.parametrize("wt", ["f16", "bf16", "e4m3", "e5m2"])
def test_unbiased_for_normal_and_subnormal_values(emulate, wt):
    dtype, rng = native(emulate, wt), np.random.default_rng(0)
    tiny = dtype.spacing(0.0)
    values = np.concatenate([rng.standard_normal(32) * 3, rng.uniform(-3, 3, 32) * tiny])
    values = values.astype(np.float32).astype(np.float64)
    got = rounded(emulate, wt, values)
    errors = (got - values) / dtype.spacing(values)
    assert abs(errors).max() < 1
    assert abs(errors.mean(axis=0)).max() < 4.5 * 0.5 / ROWS**0.5
    assert abs((errors * np.sign(values)).mean()) < 4 * 0.5 / errors.size**0.5
    exact = dtype.round(values).astype(np.float64)
    assert (rounded(emulate, wt, exact) == exact).all()


def test_elements_rows_steps_and_seeds_are_independent(emulate):
    def ups(**options):
        return rounded(emulate, "f16", np.full(64, 1 + 2.0**-11), **options) > 1

    base = ups()
    correlations = np.corrcoef(base.T) - np.eye(64)
    assert abs(correlations).max() < 5 / ROWS**0.5
    for other in (np.roll(base, 1, axis=0), ups(step=1), ups(seed=1), ups(seed=2**32)):
        assert (base == other).mean() == pytest.approx(0.5, abs=0.005)


def test_nothing_else_matters(emulate):
    """Not the other ids, the table's size, or how lanes split a row."""
    values = np.random.default_rng(0).standard_normal(64)
    base, ids = rounded(emulate, "f16", values, rows=50), np.array([40, 3, 17])
    for dim in (64, 20, 7):
        got = rounded(emulate, "f16", values[:dim], rows=2000, ids=ids)
        np.testing.assert_array_equal(got[ids], base[ids, :dim])


def test_nan_stays_and_fp8_saturates(emulate):
    values = np.resize([np.nan, 1e30, -np.inf, 449], 64)
    got = rounded(emulate, "e4m3", values, rows=64)
    top = 240 if native(emulate, "e4m3").name == "e4m3fnuz" else 448
    np.testing.assert_array_equal(got, np.resize([np.nan, top, -top, top], (64, 64)))
    assert np.isnan(rounded(emulate, "f16", values, rows=64)[:, 0]).all()


def test_narrow_state_stalls_only_if_told_to_round_to_nearest(emulate):
    spec = """
    optimizer count() {
      state each[d]: bf16 = 256
      state row: bf16 = 256
      state told: bf16 round nearest = 256
      each'[d] = each[d] + 0.5
      row' = row + 0.5
      told' = told + 0.5
      w'[d] = g[d]
    }"""
    group = make(emulate, [(256, 4)], spec)
    for _ in range(20):
        group.backward(np.ones((256, 4), np.float32), np.arange(256), np.arange(257))
    for state in ("each", "row"):
        assert group.read(0, state).astype(float).mean() == pytest.approx(266, abs=1)
    assert (group.read(0, "told") == 256).all()

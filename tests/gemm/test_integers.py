"""Integer inputs and outputs, an index as a value, and argmax."""

import numpy as np
import pytest

from opforge import SpecError, loads
from opforge.verify.tensors import verify
from tests.gemm.support import BF16, call, gemm, normal, product, whole

MASKED = """input length[m]: i32
input keep[m, n]: i8
input group[n]: i64
output y[m, n]: f32
output code[m, n]: i8
output hits[m, n // 16], worst[n]: i32
p[m, n] = sum(k: a[m, k] * w[n, k])
y[m, n] = if n < length[m] and keep[m, n] != 0 then p[m, n] + group[n] % 7 else m - n
code[m, n] = int(p[m, n]) * 9
hits[m, n // 16] = argmax(n: p[m, n]) + n // 16
worst[n] = argmin(m: p[m, n])"""
GREEDY = """quantizer greedy {
  input x[m, n]: bf16
  input banned[m, n]: i8
  output best[m]: i64
  output top[m]: f32
  output flags[m, n]: i16
  z[m, n] = if banned[m, n] == 1 then -inf else x[m, n]
  best[m] = argmax(n: z[m, n])
  top[m] = max(n: z[m, n])
  flags[m, n] = if n == best[m] then 100000 else m
}"""


def test_ints_and_indices_in_an_epilogue(where):
    m, n, rng = 70, 48, np.random.default_rng(0)
    a, w, keep = whole(0, (m, 64)), whole(1, (n, 64)), rng.random((m, n)) < 0.7
    length, group = rng.integers(-1, n + 2, m, np.int32), rng.integers(-(2**60), 2**60, n)
    y, code, hits, worst = call(gemm(MASKED, **where), a, w, length, keep, group)
    p, (rows, columns) = product(a, w), np.ogrid[:m, :n]
    inside = (columns < length[:, None]) & keep
    np.testing.assert_array_equal(y, np.where(inside, p + group % 7, rows - columns))
    np.testing.assert_array_equal(code, np.clip(9 * p, -128, 127))
    np.testing.assert_array_equal(hits, p.reshape(m, 3, 16).argmax(2) + 17 * np.arange(3))
    np.testing.assert_array_equal(worst, p.argmin(0))


@pytest.mark.parametrize("n", [1000, 40001])
def test_argmax_takes_the_first_of_equals_and_a_nan_above_all(where, n):
    x, banned = normal(0, (5, n), BF16), np.zeros((5, n), np.int8)
    x[0], x[0, 9], x[1, [n - 1, 700]], x[2, [n - 2, n - 1]], banned[3] = -0.0, 0.0, 50, np.nan, 1
    best, top, flags = loads(GREEDY, **where).op()(x, banned)
    z = np.where(banned, -np.inf, x.astype(np.float64))
    assert best.tolist() == [0, 700, n - 2, 0, z[4].argmax()]
    np.testing.assert_array_equal(top, z.max(1))
    rows, columns = np.ogrid[:5, :n]
    np.testing.assert_array_equal(flags, np.where(columns == best[:, None], 32767, rows))


def test_the_verifier_draws_ints_and_allows_for_near_ties():
    assert all(each.ok for each in verify(gemm(MASKED), None, {}, 0))


def test_a_group_has_its_number_and_its_size_as_values(emulate):
    text = """gemm g {
      input a[m, k], w[e, n, k]: e4m3
      input sizes[e]: i32
      output y[m, n]: f32
      group m by sizes
      y[m, n] = sum(k: a[m, k] * w[e, n, k]) + 1000 * e + 100 * sizes[e] + m
    }"""
    op, sizes = loads(text, emulate=emulate).op(), np.array([2, 0, 3], np.int32)
    a, w = whole(0, (5, 16)), np.zeros((3, 16, 16), whole(0, 1).dtype)
    assert call(op, a, w, sizes)[:, 0].tolist() == [200, 201, 2302, 2303, 2304]
    assert op.reference(a, w, sizes)[:, 0].tolist() == [200, 201, 2302, 2303, 2304]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("output y[m, n]: f32\ny[m, n] = sum(k: a[m, k] * w[n, k] * k)", "`k` is not a value"),
        ("output y[m]: f32\ny[m] = max(n: P) + n", "`n` is not bound"),
        ("output y[m, n // 8]: f32\ny[m, n // 8] = max(n: P) + n", "varies inside a block"),
        ("output y[m, n]: i32\ny[m, n] = P", "int"),
        ("input e[m, k // 128]: i8\noutput y[m, n]: f32\ny[m, n] = P", "cannot be i8"),
        ("output y[m]: i32\ny[m] = argmax(P)", "needs an index"),
    ],
)
def test_refusals(body, words):
    with pytest.raises(SpecError, match=words):
        gemm(body.replace("P", "sum(k: a[m, k] * w[n, k])"))

"""Another column of a value that a kernel holds in registers."""

import numpy as np
import pytest

from opforge import ArgumentError, SpecError, VariantError, loads
from opforge.dsl.dtypes import DTYPES
from opforge.verify.tensors import verify
from tests.gemm.support import call, gemm, product, whole

HEAD = "input bias[n]: f32\nz[m, n] = sum(k: a[m, k] * w[n, k]) + bias[n]\n"
# Partners in a lane's own registers, in other lanes, and in both.
NEAR = """output y[m, n], gated[m, n // 2]: f32
y[m, n] = z[m, n + 1 - 2 * (n % 2)] + 1000 * z[m, n // 16 * 16 + 15 - n % 16]
gated[m, n // 2] = z[m, n // 2 * 2] - 3 * z[m, n // 2 * 2 + 1]"""
HALVES = """input turn[t, u]: f32
input place[m]: i32
output y[m, n]: f32
top[m, n // 64] = max(n: abs(z[m, n]))
v[m, n] = z[m, n] * top[m, n // 64]
other[m, n] = if n % 64 < 32 then v[m, n + 32] else v[m, n - 32]
y[m, n] = v[m, n] + turn[place[m], n % 32] * other[m, n]"""
REPEATS = """input turn[t, u]: {}
input place[m]: i32
output y[m, n]: f32
other[m, n] = z[m, n + 33 - 2 * (n % 2) - 64 * (n // 32 % 2)]
y[m, n] = z[m, n] * turn[place[m], n % 16] + other[m, n] * turn[place[m], 8 + n % 32]"""
NORMED = """quantizer normed {
  input x[m, n], gain[n]: f32
  output y[m, n]: f32
  z[m, n] = x[m, n] * gain[n] * rsqrt(mean(n: x[m, n]^2))
  y[m, n] = z[m, n] - z[m, (n + 5) % 7]
}"""


def operands(m, n):
    a, w, bias = whole(0, (m, 64)), whole(1, (n, 64)), np.arange(n, dtype=np.float32)
    return (a, w, bias), product(a, w) + bias


@pytest.mark.parametrize("tile_m", [16, 64])
def test_pairs_and_interleaved_rows(where, tile_m):
    arrays, z = operands(70, 208)
    y, gated = call(gemm(HEAD + NEAR, **where, tile_m=tile_m), *arrays)
    np.testing.assert_array_equal(y, z[:, np.arange(208) ^ 1] + 1000 * z[:, np.arange(208) ^ 15])
    np.testing.assert_array_equal(gated, z[:, ::2] - 3 * z[:, 1::2])


@pytest.mark.parametrize("m", [3, 130])
def test_a_head_is_scaled_and_then_rotated(where, m):
    (arrays, z), columns = operands(m, 192), np.arange(192)
    turn, place = whole(2, (5, 32), np.float32), np.arange(m, dtype=np.int32) % 5
    op = gemm(HEAD + HALVES, **where)
    assert "scratch" not in op.schedule(m, 192, 64)
    v = z * np.repeat(abs(z).reshape(m, 3, 64).max(2), 64, 1)
    want = v + turn[place][:, columns % 32] * v[:, columns ^ 32]
    np.testing.assert_array_equal(call(op, *arrays, turn, place), want)


def test_the_reference_agrees():
    ops = gemm(HEAD + NEAR), gemm(HEAD + HALVES), loads(NORMED, emulate=True).op()
    assert all(each.ok for op in ops for each in verify(op, None, {}, 0))


def test_a_row_must_end_with_a_whole_block():
    with pytest.raises(ArgumentError, match="as a subscript of z; expected 0 to 23"):
        call(gemm(HEAD + NEAR), *operands(2, 24)[0])


def test_a_schedule_must_hold_the_block():
    with pytest.raises(VariantError, match="neighbour"):
        gemm(HEAD + HALVES, tile_n=96).source()


@pytest.mark.parametrize(
    ("use", "words"),
    [
        ("z[m, n + 1]", "fixed partner"),
        ("z[m, if n < 4096 then n + 1 - 2 * (n % 2) else n]", "fixed partner"),
        ("z[m, n + 128 - 256 * (n // 128 % 2)]", "fixed partner"),
        ("z[m + 1, n]", "only its own row"),
        ("v[m, n + 64 - 128 * (n // 64 % 2)]", "outside the block"),
    ],
)
def test_mistakes(use, words):
    with pytest.raises(SpecError, match=words):
        gemm(f"{HEAD}{HALVES} + {use}")


@pytest.mark.parametrize(("dtype", "width"), [("bf16", 40), ("bf16", 45), ("f32", 42)])
def test_far_partners_and_a_table_that_repeats(where, dtype, width):
    """Rows of any length are held, and so is a part of one."""
    (arrays, z), columns = operands(70, 192), np.arange(192)
    turn = whole(2, (5, width), DTYPES[dtype].numpy)
    place = np.arange(70, dtype=np.int32) * 3 % 5
    op = gemm(HEAD + REPEATS.format(dtype), **where, tile_m=64, tile_n=64)
    rows = turn.astype(np.float32)[place]
    want = z * rows[:, columns % 16] + z[:, columns ^ 33] * rows[:, 8 + columns % 32]
    np.testing.assert_array_equal(call(op, *arrays, turn, place), want)
    assert ("own_pairs" in op.source()) == ("mfma" not in op.schedule(70, 192, 64).lower())

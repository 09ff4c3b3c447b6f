"""Epilogues against formulas in NumPy. Operands are small integers, so products are exact."""

import numpy as np
import pytest

from opforge.api.spec import load, loads
from opforge.errors import ArgumentError
from opforge.runtime.choose import choose_device
from opforge.verify.tensors import checker, verify

from .support import (
    BF16,
    BLOCK_SWIGLU,
    E4M3,
    E5M2,
    SWIGLU,
    assert_close,
    call,
    gemm,
    largest,
    normal,
    pinned,
    product,
    run,
    scales,
    spread,
    whole,
    wide,
)

F32 = np.float32


def per_block(function, values, block, axis):
    parts = np.split(values, range(block, values.shape[axis], block), axis)
    return np.stack([function(part, axis=axis) for part in parts], axis)


@pytest.mark.parametrize("block", [None, 128])
def test_swiglu_with_fp8_output(where, block):
    m, n, k = 70, 272, 144
    op = loads(BLOCK_SWIGLU if block else SWIGLU, **where).op()
    a, wg, wu = whole(0, (m, k)), whole(1, (n, k)), whole(2, (n, k))
    rest = [scales(3, m), scales(4, n), scales(5, n), normal(6, n, BF16), normal(7, n, BF16)]
    y, sy = run(op, [a, wg, wu, *rest], [((m, n), E4M3), ((m, 3) if block else (m,), F32)])
    sa, sg, su, bg, bu = wide(*rest)
    gate, up = product(a, wg) * np.outer(sa, sg) + bg, product(a, wu) * np.outer(sa, su) + bu
    z = gate / (1 + np.exp(-gate)) * up
    want = per_block(np.max, abs(z), block or n, 1) / largest(op)
    assert_close(sy.reshape(m, -1), want, slack=1e-7)
    assert_close(y, z / spread(want, (1, block or n), z.shape), E4M3, slack=1e-3)


@pytest.mark.parametrize(("m", "n"), [(5, 37), (150, 208)])
def test_every_kind_of_input_and_output(where, m, n):
    op = gemm(
        """input r[m, n]: bf16
        input t[n, m], c[n // 48], g[m // 32], one: f32
        input h[m]: f16
        output y[m, n]: f32
        output q[m, n]: e5m2
        output half[m, n], again[m, n]: f16
        output edge[n]: f32
        p[m, n] = sum(k: a[m, k] * w[n, k])
        y[m, n] = alpha * p[m, n] + r[m, n] - t[n, m] + c[n // 48] * g[m // 32] + h[m] * one
        q[m, n] = p[m, n] * 4096
        half[m, n] = if p[m, n] > 0 then y[m, n] else int(p[m, n]) % 3
        again[m, n] = p[m, n]
        edge[n] = 2 * c[n // 48]""",
        params="(alpha = 1)",
        **where,
    )
    a, w = whole(0, (m, 48)), whole(1, (n, 48))
    rest = [normal(2, (m, n), BF16), normal(3, (n, m), F32), scales(4, -(-n // 48))]
    rest += [scales(5, -(-m // 32)), scales(6, ()), normal(7, m, np.float16)]
    outputs = [((m, n), dtype) for dtype in (F32, E5M2, np.float16, np.float16)] + [((n,), F32)]
    y, q, half, again, edge = run(op, [a, w, *rest], outputs, alpha=0.5)
    r, t, c, g, one, h = wide(*rest)
    p = product(a, w)
    want = p / 2 + r - t.T + spread(np.outer(g, c), (32, 48), p.shape) + h[:, None] * one
    assert_close(y, want, slack=1e-5)
    assert_close(q, np.clip(p * 4096, -57344, 57344), E5M2)
    assert_close(half, np.where(p > 0, want, p % 3), np.float16, slack=1e-5)
    assert_close(again, p)
    assert_close(edge, 2 * np.repeat(c, 48)[:n])


def test_reductions_along_both_indices(where):
    op = gemm(
        """output soft[m, n], low[n], total, tiles[m // 16, n // 50]: f32
        output raw[m, n]: bf16
        raw[m, n] = sum(k: a[m, k] * w[n, k]) / 7
        e[m, n] = exp(raw[m, n] - max(n: raw[m, n]))
        soft[m, n] = e[m, n] / sum(n: e[m, n])
        low[n] = min(m: raw[m, n])
        total = sum(m: mean(n: raw[m, n]))
        tiles[m // 16, n // 50] = mean(m: max(n: raw[m, n]))""",
        **where,
    )
    for m, n in [(70, 120), (1, 1)]:
        a, w = whole(0, (m, 32)), whole(1, (n, 32))
        shapes = [(m, n), (n,), (), (-(-m // 16), -(-n // 50))]
        soft, low, total, tiles, raw = run(
            op, [a, w], [*((s, F32) for s in shapes), ((m, n), BF16)]
        )
        p = product(a, w) / 7
        assert_close(raw, p, BF16)
        assert_close(soft, np.exp(p) / np.exp(p).sum(1, keepdims=True), slack=2e-6)
        assert_close(low, p.min(0))
        assert_close(total, p.mean(1).sum(), slack=1e-5)
        assert_close(tiles, per_block(np.mean, per_block(np.max, p, 50, 1), 16, 0), slack=1e-5)
    _, low, total, _, _ = call(op, whole(0, (0, 32)), whole(1, (3, 32)))
    assert (low == np.inf).all() and total == 0


def test_fused_reductions_feed_each_other_and_a_sweep(where):
    op = gemm(
        """output y[m, n], spread[m, n // 32], widest[m]: f32
        p[m, n] = sum(k: a[m, k] * w[n, k])
        centre[m, n // 32] = mean(n: p[m, n])
        y[m, n] = p[m, n] - centre[m, n // 32]
        spread[m, n // 32] = sum(n: y[m, n]^2)
        widest[m] = max(n: spread[m, n // 32])""",
        **where,
    )
    a, w = whole(0, (20, 32)), whole(1, (75, 32))
    y, got, widest = run(op, [a, w], [((20, 75), F32), ((20, 3), F32), ((20,), F32)])
    p = product(a, w)
    centred = p - spread(per_block(np.mean, p, 32, 1), (1, 32), p.shape)
    want = per_block(np.sum, centred**2, 32, 1)
    assert_close(y, centred, slack=1e-5)
    assert_close(got, want, slack=1e-3)
    assert_close(widest, want.max(1), slack=1e-3)


def check_centred_blocks(emulate, block, m, n, k, **knobs):
    """Reductions of three kinds, each of which needs the one before."""
    if choose_device(emulate=emulate).target.cdna:
        pytest.skip("these tiles are NVIDIA's")
    cell = f"[m, n // {block}]"
    op = gemm(
        f"""output y[m, n]: f32
        output q[m, n]: e4m3
        output spread{cell}, top{cell}: f32
        accumulate fast
        p[m, n] = sum(k: a[m, k] * w[n, k])
        centre{cell} = mean(n: p[m, n])
        y[m, n] = p[m, n] - centre{cell}
        spread{cell} = sum(n: y[m, n]^2)
        top{cell} = max(n: -abs(p[m, n]) - spread{cell})
        q[m, n] = p[m, n]""",
        emulate,
        **knobs,
    )
    assert "further kernel" not in op.schedule(m, n, k)
    a, w, cells = whole(0, (m, k)), whole(1, (n, k)), ((m, -(-n // block)), F32)
    y, q, got, top = run(op, [a, w], [((m, n), F32), ((m, n), E4M3), cells, cells])
    p = product(a, w)
    centred = p - spread(per_block(np.mean, p, block, 1), (1, block), p.shape)
    want = per_block(np.sum, centred**2, block, 1)
    assert_close(y, centred, slack=1e-4)
    assert_close(q, np.clip(p, -448, 448), E4M3)
    assert_close(got, want, slack=1e-5 * want)
    assert_close(top, -per_block(np.min, abs(p), block, 1) - want, slack=1e-5 * want)


@pytest.mark.parametrize(("tile_m", "block", "split_k"), [(16, 128, 4), (32, 64, 1)])
def test_reductions_fuse_in_a_swapped_tile(emulate, tile_m, block, split_k):
    check_centred_blocks(emulate, block, 37, 2 * block + 21, 400, tile_m=tile_m, split_k=split_k)


def test_a_block_across_a_cluster_takes_further_kernels_on_the_emulator():
    op = pinned("std.swiglu", {"tile_m": 64, "tile_n": 32}, emulate=True, target="sm_90")
    assert "cluster_n=4" in op.source() and "further kernel" not in op.source()
    assert "further kernel" in op.schedule(70, 272, 144)
    assert all(result.ok for result in checker(op._ir, None, {}, seed=0)(op))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "knobs",
    [
        {"tile_m": 16, "tile_n": 64, "split_k": 1},
        {"tile_m": 64, "tile_n": 128, "prefetch": 1, "split_k": 1},
        {"tile_m": 128, "tile_n": 128, "split_k": 4, "split_last": 0},
        {"tile_m": 128, "tile_n": 128, "split_last": 1, "stagger": 1},
        {"tile_m": 256, "tile_n": 64, "stagger": 1},
        {"tile_m": 64, "tile_n": 16, "cluster_m": 2},
        {"tile_m": 128, "tile_n": 16, "cluster_m": 1},
        {"tile_m": 128, "tile_n": 32, "cluster_m": 2},
    ],
)
@pytest.mark.parametrize("n", [1104, 1101])
def test_reductions_fuse_in_hoppers_schedules(knobs, n):
    if not choose_device(emulate=False).target.has_wgmma:
        pytest.skip("these knobs are Hopper's")
    check_centred_blocks(False, 64, 2000, n, 2064, **knobs)


def test_more_products_than_one_kernel_holds(where):
    terms = [(left, right) for left in "abc" for right in "wv"]
    sums = " + ".join(f"{i + 1} * sum(k: {x}[m, k] * {y}[n, k])" for i, (x, y) in enumerate(terms))
    body = f"input b[m, k], c[m, k], v[n, k]: e4m3\noutput y[m, n]: f32\ny[m, n] = {sums}"
    arrays = {name: whole(ord(name), (70 if name in "abc" else 24, 150)) for name in "awbcv"}
    y = run(gemm(body, **where), arrays.values(), [((70, 24), F32)])
    assert_close(y, sum((i + 1) * product(arrays[x], arrays[y]) for i, (x, y) in enumerate(terms)))


def test_names_from_cpp_and_from_the_call(where):
    op = loads(
        """gemm main(stream = 2, new = 1) {
          input float[i, j], __shared__[o, j]: e4m3
          input out[i], threadIdx[o]: f32
          output p[i, o], lane[i]: f32
          sums[i, o] = sum(j: float[i, j] * __shared__[o, j]) * out[i] * stream
          p[i, o] = sums[i, o] + threadIdx[o] * new
          lane[i] = max(o: p[i, o])
        }""",
        **where,
    ).op()
    a, w, row, column = whole(0, (5, 16)), whole(1, (8, 16)), whole(2, 5, F32), whole(3, 8, F32)
    p, lane = call(op, a, w, out_=row, threadIdx=column, stream_=3, new=2)
    np.testing.assert_array_equal(p, product(a, w) * row[:, None] * 3 + 2 * column)
    np.testing.assert_array_equal(lane, p.max(1))


def test_verify_passes_a_right_kernel_and_fails_a_wrong_one(where):
    op = loads(SWIGLU, **where).op()
    assert [(c.name, c.ok) for c in verify(op, None, {}, 0)] == [("y", True), ("sy", True)]
    wrong = loads(SWIGLU.replace("+ bu[n]", "+ 1.1 * bu[n]"), **where).op()
    vars(op)["_dispatcher"] = wrong._dispatcher
    assert not any(comparison.ok for comparison in verify(op, None, {}, 0))


def test_verify_takes_raw_bytes_and_exact_floats():
    op = gemm("input b[n]: bf16\noutput y[m, n]: f32\ny[m, n] = sum(k: a[m, k] * w[n, k]) + b[n]")
    arrays = {"a": normal(0, (3, 20)).view("V1"), "w": whole(1, (5, 20), np.float64)}
    assert verify(op, arrays | {"b": normal(2, 5, BF16).view("V2")}, {}, 0)[0].ok
    with pytest.raises(ArgumentError, match="b has dtype float64"):
        verify(op, arrays | {"b": np.full(5, 0.1)}, {}, 0)
    with pytest.raises(ArgumentError, match="input b"):
        verify(op, arrays, {}, 0)


def test_an_infinity_in_swiglu_gives_no_wrong_finite_value(where):
    op, (m, n, k) = load("std.swiglu", **where).op(), (150, 272, 656)
    inputs = [normal(0, (m, k)), normal(1, (n, k)), normal(2, (n, k))]
    inputs += [scales(3, m), scales(4, n), scales(5, n)]

    def values():
        y, sy = run(op, inputs, [((m, n), E4M3), ((m, 3), np.float32)])
        with np.errstate(invalid="ignore"):
            return y * spread(sy, (1, 128), (m, n))

    want = values()
    inputs[-1][130], want[:, 128:256] = np.inf, np.nan
    np.testing.assert_array_equal(values(), want)

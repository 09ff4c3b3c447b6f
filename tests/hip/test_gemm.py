"""The MFMA kernel's schedules and limits. tests/gemm runs every kind of spec on it."""

import numpy as np
import pytest

from opforge import ArgumentError, VariantError, load
from opforge.lowering.gemm.sizes import Sizes
from tests.gemm.support import (
    E4M3,
    E5M2,
    assert_close,
    call,
    format_on,
    gemm,
    normal,
    pinned,
    product,
    run,
    scales,
    spread,
    whole,
    wide,
)
from tests.gemm.test_epilogues import per_block
from tests.gemm.test_products import check_blocks, check_rows
from tests.gemm.test_stacks import check_batch, check_groups

PLAIN = "output y[m, n]: f32\ny[m, n] = sum(k: a[m, k] * w[n, k])"


@pytest.fixture(params=["gfx942", "gfx950", pytest.param(None, marks=pytest.mark.gpu)])
def cdna(request):
    """Both emulated targets, and an AMD GPU."""
    if not request.param and not load("std.gemm").op()._device.target.mfma_k:
        pytest.skip("the GPU has no MFMA")
    return {"target": request.param, "emulate": bool(request.param)}


def knobs(*values):
    names = ("tile_m", "tile_n", "stages", "split_k", "waves", "direct")
    return dict(zip(names, (*values, 0), strict=False))


@pytest.mark.parametrize(
    "values",
    [(224, 256, 2, 1, 4), (224, 256, 2, 1, 8), (16, 16, 5, 4, 1), (32, 96, 4, 2, 2)],
    ids=str,
)
def test_tiles(cdna, values):
    """With several tiles, ragged ones, and steps that are no multiple of those in flight."""
    sizes = (values[0] + 21, 2 * values[1] + 8, 128 * values[2] * values[3] + 144)
    check_rows(pinned("std.gemm", knobs(*values), **cdna), *sizes)


@pytest.mark.parametrize("values", [(64, 192, 3, 1, 4), (32, 32, 5, 2, 4)], ids=str)
def test_block_scales_that_tiles_straddle(cdna, values):
    check_blocks(pinned("std.gemm_block", knobs(*values), **cdna), 70, 264, 1400)


def test_the_order_of_tiles_misses_none(cdna):
    """Counts that the XCDs do not divide, several bands, and groups that leave workgroups idle."""
    small = knobs(16, 16, 2, 1, 1)
    check_batch(pinned("std.gemm_batched", small, **cdna), 3, 200, 40, 16)
    check_groups(pinned("std.gemm_grouped", small, **cdna), [0, 300, 1, 0, 50], 400, 104, 16)


@pytest.mark.parametrize("values", [(32, 128, 2, 1, 1), (32, 128, 2, 2, 4)], ids=str)
def test_fused_blocks_within_a_wave_and_across_waves(cdna, values):
    body = """output y[m, n]: f16
    output top[m, n // 64]: f32
    p[m, n] = sum(k: a[m, k] * w[n, k])
    centre[m, n // 64] = mean(n: p[m, n])
    y[m, n] = p[m, n] - centre[m, n // 64]
    top[m, n // 64] = max(n: y[m, n])"""
    op, a, w = gemm(body, **cdna, **knobs(*values)), whole(0, (40, 160)), whole(1, (232, 160))
    assert "further kernel" not in op.schedule(40, 232, 160)
    y, top = run(op, [a, w], [((40, 232), np.float16), ((40, 4), np.float32)])
    want = product(a, w) - spread(per_block(np.mean, product(a, w), 64, 1), (1, 64), y.shape)
    assert_close(y, want, np.float16, slack=1e-5)
    assert_close(top, per_block(np.max, want, 64, 1), slack=1e-5)


def test_a_misaligned_matrix_input(amd):
    op = gemm(f"input r[m, n]: f32\n{PLAIN} + r[m, n]", target=amd)
    a, w, flat = whole(0, (9, 32)), whole(1, (24, 32)), whole(2, 9 * 24 + 1, np.float32)
    for r in (flat[:-1].reshape(9, 24), flat[1:].reshape(9, 24)):
        np.testing.assert_array_equal(call(op, a, w, r), product(a, w) + r)


def test_every_code_of_both_formats_on_both_sides(cdna):
    op = gemm(
        """input b[m, k], v[n, k]: e5m2
        output x[m, n], y[m, n]: f32
        x[m, n] = sum(k: a[m, k] * v[n, k])
        y[m, n] = sum(k: b[m, k] * w[n, k])""",
        **cdna,
    )
    codes = np.arange(256, dtype=np.uint8)[:, None]
    four, five = (codes.view(format_on(op._device, dtype)) for dtype in (E4M3, E5M2))
    x, y = op(four, four, five, five)
    with np.errstate(invalid="ignore"):
        want = np.outer(*wide(four, five))
    np.testing.assert_array_equal(x, want)
    np.testing.assert_array_equal(y, want.T)


def test_a_rows_bits_do_not_depend_on_the_schedule_without_a_split(cdna):
    inputs = normal(0, (20, 656)), normal(1, (40, 656)), scales(2, 20), scales(3, 40)
    direct = int(load("std.gemm", **cdna).op()._device.target.has_direct_loads)
    small, large = (
        call(pinned("std.gemm", knobs(*values), **cdna), *inputs)
        for values in [(16, 16, 5, 1, 1), (224, 256, 2, 1, 4, direct)]
    )
    np.testing.assert_array_equal(small, large)
    op = load("std.gemm", **cdna).op
    assert "split_k=1" in op(batch_invariant=True).schedule(16, 1280, 8192)
    assert "split_k=1" not in op().schedule(16, 1280, 8192)


def test_weights_past_two_to_the_31(amd):
    """Only the last group has rows, so the host never touches the rest of the stack."""
    op, (g, n, k) = load("std.gemm_grouped", target=amd, emulate=True).op(), (2**15 + 2, 64, 1024)
    a, last, w = whole(0, (3, k)), whole(1, (n, k)), np.zeros((g, n, k), np.uint8)
    w[-1] = last.astype(np.float32).astype(format_on(op._device, E4M3)).view(np.uint8)
    sizes = np.zeros(g, np.int64)
    sizes[-1] = 3
    y = call(op, a, w, np.ones(3, np.float32), np.ones((g, n), np.float32), sizes)
    assert_close(wide(y)[0], product(a, last), y.dtype)


def test_what_cannot_run_is_refused():
    with pytest.raises(VariantError, match=r"gfx90a cannot run .* have no FP8 instructions"):
        load("std.gemm").op().source("gfx90a")
    for elsewhere in ({"cluster_m": 2}, {"pingpong": 1}, {"direct": 1}):
        with pytest.raises(VariantError, match="allows no tiling"):
            gemm(PLAIN, target="gfx942", **elsewhere).source()
    op, long = gemm(PLAIN, target="gfx942"), np.zeros((1, 2**23 + 16), np.uint8)
    with pytest.raises(ArgumentError, match="k is 8388624; the most on gfx942 is 8388608"):
        op(long, long)
    with pytest.raises(ArgumentError, match="e4m3fnuz"):
        op(whole(0, (1, 16)), whole(1, (1, 16)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("m", [4096, 7200, 8192])
def test_shipped_entries_for_the_shapes_that_fbgemm_retuned(m):
    op = load("std.gemm", target="gfx942", emulate=True).op(accumulation="fast")
    tiling = op._planner.plan(Sizes(m, 3584, 9728)).layouts[0].tiling
    assert (tiling.tile_m, tiling.tile_n) == (224, 256)
    assert "not measured: taken from FBGEMM's" in op.schedule(m, 3584, 9728)

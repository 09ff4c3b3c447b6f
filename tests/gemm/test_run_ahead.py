"""Hopper's loop that starts each tile during the last one's epilogue, and copies scales by TMA."""

import numpy as np
import pytest

from opforge.errors import VariantError
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.runtime.compilers import compile_source

from .support import PLAIN, gemm, pinned, run, spread, whole, wide
from .test_stacks import check_batch, check_groups

HOPPER = TARGETS["sm_90"]
WIDE = {"tile_m": 128, "tile_n": 256, "run_ahead": 1}
TALL = {"tile_m": 256, "tile_n": 128, "run_ahead": 1}
SCALED = """input sa[k // 128, m], sw[k // 128, n // BLOCK], r[m, n], bias[n]: f32
output y[m, n]: f32
z[m, n] = sum(k: a[m, k] * sa[k // 128, m] * w[n, k] * sw[k // 128, n // BLOCK])
y[m, n] = z[m, n] + r[m, n] + bias[n]"""


def check_scaled(op, block, m, n, k):
    """All values are small integers, so the result is exact."""
    steps = -(-k // 128)
    a, w = whole(0, (m, k)), whole(1, (n, k))
    shapes = (steps, m), (steps, -(-n // block)), (m, n), n
    sa, sw, r, bias = (whole(seed, shape, np.float32) for seed, shape in enumerate(shapes, 2))
    y = run(op, [a, w, sa, sw, r, bias], [((m, n), np.float32)])
    a = wide(a)[0] * spread(sa.T, (1, 128), a.shape)
    w = wide(w)[0] * spread(sw.T, (block, 128), w.shape)
    np.testing.assert_array_equal(y, a @ w.T + r + bias)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "knobs"),
    [
        (128, WIDE | {"cluster_m": 2}),
        (128, TALL | {"cluster_n": 2}),
        (1, {"tile_m": 128, "tile_n": 48, "stages": 2, "cluster_n": 2, "run_ahead": 1}),
    ],
)
def test_any_k_and_scales_that_are_aligned_or_not(processors, block, knobs):
    op = gemm(SCALED.replace(" // BLOCK", f" // {block}" * (block > 1)), False, **knobs)
    n = knobs["tile_n"] * (processors // 2) - 24  # Some blocks get several tiles.
    for m, k in ((644, 0), (644, 128), (643, 256), (644, 656)):
        check_scaled(op, block, m, n, k)
    for sizes in ((4, 8, 1296), (132, 7, 400), (0, 8, 16)):
        check_scaled(op, block, *sizes)


@pytest.mark.gpu
def test_batches_and_groups(processors):
    check_batch(pinned("std.gemm_batched", WIDE), 40, 300, 264, 528)
    for spec in ("std.gemm_grouped", "std.gemm_grouped_block"):
        op = pinned(spec, WIDE | {"cluster_n": 2})
        for k in (128, 528):
            check_groups(op, [700, 0, 5, 900, 130, 64, 65], 1900, 4104, k)


@pytest.mark.parametrize("knobs", [WIDE, TALL])
def test_the_largest_tiles_neither_spill_nor_wait_for_each_wgmma(knobs):
    op = pinned("std.gemm_block", knobs, emulate=True, transposed_scales=True)
    log = compile_source(op._sources(op._resolve("sm_90"), HOPPER)[0]).log
    assert " 0 bytes spill stores" in log and "serialized" not in log


@pytest.mark.parametrize(
    "body",
    [PLAIN + "\naccumulate fast", "input v[n, k]: e4m3\n" + PLAIN + " * sum(k: a[m, k] * v[n, k])"],
)
def test_it_needs_one_promoted_product(body):
    with pytest.raises(VariantError, match="allows no tiling"):
        plan(gemm(body, target="sm_90", run_ahead=1)._resolve("sm_90"), HOPPER)


@pytest.mark.parametrize("sizes", [Sizes(8192, 6144, 5120), Sizes(3000, 20480, 640)])
def test_large_products_with_block_scales_run_ahead_by_default(sizes):
    op = pinned("std.gemm_block", {}, emulate=True)._resolve("sm_90")
    assert plan(op, HOPPER, sizes).layouts[0].tiling.run_ahead


def test_an_accumulated_gradient_is_read_during_the_products_by_default():
    """Read in the epilogue, with no registers to spare, it would double the time."""
    op = gemm(SCALED.replace(" // BLOCK", ""), target="sm_90")._resolve("sm_90")
    (layout,) = plan(op, HOPPER, Sizes(4096, 7168, 16384)).layouts
    assert layout.staged_inputs or layout.held

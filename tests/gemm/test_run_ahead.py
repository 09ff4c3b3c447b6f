"""Hopper's loop that finishes each tile during the next one's first step."""

import numpy as np
import pytest

from opforge import loads
from opforge.errors import VariantError
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.runtime.compilers import compile_source
from opforge.verify.tensors import checker

from .support import PLAIN, gemm, pinned, run, spread, whole, wide
from .test_stacks import check_batch, check_groups

HOPPER = TARGETS["sm_90"]
WIDE = {"tile_m": 128, "tile_n": 256, "run_ahead": 1}
TALL = {"tile_m": 256, "tile_n": 128, "run_ahead": 1}
SCALED = """input sa[k // 128, m], sw[k // 128, n // BLOCK], r[m, n], bias[n]: f32
output y[m, n]: f32
z[m, n] = sum(k: a[m, k] * sa[k // 128, m] * w[n, k] * sw[k // 128, n // BLOCK])
y[m, n] = z[m, n] + r[m, n] + bias[n]"""

HALVES = """gemm halves {
  input a[m, k], w[n, k]: e4m3
  input r[m, n]: bf16
  input up[m], bias[n]: f32
  output y[m, n]: bf16
  z[m, n] = sum(k: a[m, k] * w[n, k])
  y[m, n] = z[m, n] * bias[n] + z[m, COLUMN] * up[m] + r[m, n]
}"""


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


@pytest.mark.gpu
@pytest.mark.parametrize("width", [144, 208, 256])
def test_groups_with_odd_and_even_counts_of_tiles(processors, width):
    op = pinned("std.gemm_grouped_block", WIDE | {"tile_n": width, "cluster_n": 2})
    assert plan(op._ir, HOPPER).layouts[0].turns
    sizes = [128, 129, 0, 256, 257, 1, 385, 2200, 2330]  # The last two fill more than a band.
    for n, k in ((8, 128), (5 * width - 8, 0), (7 * width, 656), (8 * width - 16, 128)):
        check_groups(op, sizes, sum(sizes) + 3, n, k)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "column", "at_once"),
    [(256, "n", 64), (240, "n + 1 - 2 * (n % 2)", 60), (224, "n + 16 - 32 * (n // 16 % 2)", 112)],
)
def test_an_epilogue_sees_only_its_own_tiles_sums(processors, width, column, at_once):
    op = loads(HALVES.replace("COLUMN", column), emulate=False).op()
    op = op.with_schedule(**WIDE | {"tile_n": width})
    assert plan(op._ir, HOPPER).layouts[0].finished_at_once == at_once
    for k in (128, 400):
        check = checker(op._ir, None, {}, 0, {"m": 700, "n": 128 * processors, "k": k})
        assert all(result.ok for result in check(op))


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


def test_groups_of_a_few_long_tiles_share_their_weights_by_default():
    op = pinned("std.gemm_grouped_block", {}, emulate=True)._resolve("sm_90")
    assert plan(op, HOPPER, Sizes(7680, 5120, 6144, 24)).layouts[0].turns


def test_an_accumulated_gradient_is_read_during_the_products_by_default():
    """Read in the epilogue, with no registers to spare, it would double the time."""
    op = gemm(SCALED.replace(" // BLOCK", ""), target="sm_90")._resolve("sm_90")
    (layout,) = plan(op, HOPPER, Sizes(4096, 7168, 16384)).layouts
    assert layout.staged_inputs or layout.held

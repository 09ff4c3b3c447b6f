"""Hopper's grouped kernel that picks its tiles' width once it has read the groups' sizes."""

import pytest

from opforge import load, loads
from opforge.errors import VariantError
from opforge.lowering.gemm.plan import legal_layouts, plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.gemm.wgmma.cost import picked
from opforge.lowering.targets import TARGETS
from opforge.runtime.compilers import compile_source
from opforge.verify.tensors import checker

from .support import pinned
from .test_stacks import check_groups

HOPPER = TARGETS["sm_90"]
WIDEST = {"tile_n": 256, "run_ahead": 1, "adaptive": 1}
FUSED = """gemm experts {
  input a[m, k], w[g, n, k]: e4m3
  input bias[g, n]: f32
  input r[m, n]: bf16
  input starts[g + 1]: i32
  output y[m, n]: e4m3
  output sy[m, n // 64]: f32
  group m by starts
  accumulate fast
  z[m, n] = sum(k: a[m, k] * w[g, n, k]) + bias[g, n] + r[m, n]
  sy[m, n // 64] = max(n: abs(z[m, n])) / 448
  y[m, n] = z[m, n] / sy[m, n // 64]
}"""


def widths(op):
    """Of each adaptive kernel that its schedule allows."""
    (layouts,) = legal_layouts(op._resolve("sm_90"), HOPPER, True)[1]
    return {tuple(y.tiling.tile_n for y in (x, *x.narrower)) for x in layouts if x.tiling.adaptive}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "knobs", "variant"),
    [
        ("std.gemm_grouped_block", WIDEST | {"cluster_n": 1}, {}),
        ("std.gemm_grouped_block", WIDEST | {"cluster_n": 2}, {}),
        (
            "std.gemm_grouped",
            {"tile_n": 160, "pingpong": 1, "adaptive": 1},
            {"accumulation": "fast"},
        ),
    ],
)
def test_each_width_that_it_picks(processors, spec, knobs, variant):
    op, n, left = pinned(spec, knobs, **variant), 2040, {}
    (layout,) = plan(op._ir, HOPPER).layouts
    for down in range(60, 1, -1):
        left[picked(layout, down, n, processors).tiling.tile_n] = down
    assert len(left) == 1 + len(layout.narrower)
    for down in left.values():
        check_groups(op, [0, 128 * (down - 1) - 120, 77], 128 * down, n, 400)
        check_groups(op, [3] * down + [0] * 40, 3 * down, n, 128)
    for sizes, m, k in (([0, 0], 5, 16), ([200, 3], 203, 0)):
        check_groups(op, sizes, m, 8, k)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [300, 1300])
def test_a_fused_epilogue(processors, m):
    op = loads(FUSED, emulate=False).op().with_schedule(adaptive=1)
    check = checker(op._ir, None, {}, 0, {"m": m, "n": 1800, "k": 272, "g": 3})
    assert all(result.ok for result in check(op))


def test_it_does_not_wait_for_each_wgmma():
    op = pinned("std.gemm_grouped_block", WIDEST | {"tile_n": 160}, emulate=True)
    (source,) = op._sources(op._resolve("sm_90"), HOPPER)
    assert "width128::consume" in source.text and "C75" not in compile_source(source).log


def test_a_few_groups_adapt_by_default():
    op = load("std.gemm_grouped_block", emulate=True).op()._resolve("sm_90")
    assert plan(op, HOPPER, Sizes(1408, 5120, 4096, 6)).layouts[0].tiling.adaptive


def test_every_width_holds_a_fused_block_and_meets_the_rules():
    assert widths(loads(FUSED, emulate=True).op()) == {(256, 192, 128), (192, 128)}
    rule = 'schedule experts { require tile_n > 128 because "of a test" }'
    assert widths(loads(f"{FUSED}\n{rule}", emulate=True).op()) == {(256, 192)}


def test_a_pinned_width_is_kept_unless_the_schedule_asks():
    op = load("std.gemm_grouped_block", emulate=True).op().with_schedule(tile_n=192)
    assert not widths(op)
    assert widths(op.with_schedule(adaptive=1)) == {(192, 160, 128)}


def test_it_needs_groups():
    op = pinned("std.gemm_block", {"adaptive": 1}, target="sm_90", emulate=True)
    with pytest.raises(VariantError, match="allows no tiling"):
        plan(op._resolve("sm_90"), HOPPER)

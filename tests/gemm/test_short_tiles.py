"""On Hopper, a warpgroup that is past its group's last row leaves out a tile's products."""

import pytest

from opforge import loads
from opforge.lowering.gemm.plan import plan
from opforge.lowering.targets import TARGETS
from opforge.verify.tensors import checker

from .support import pinned
from .test_adaptive import FUSED
from .test_stacks import check_groups

PLAIN = {"tile_m": 128, "tile_n": 128, "split_k": 1, "pingpong": 0, "stagger": 0, "adaptive": 0}
FAST = {"accumulation": "fast"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "knobs", "variant"),
    [
        ("std.gemm_grouped", {"cluster_n": 2}, FAST),
        ("std.gemm_grouped", {"tile_m": 256}, FAST),
        ("std.gemm_grouped_block", {"run_ahead": 0, "cluster_m": 2}, {}),
        ("std.gemm_grouped_block", {"run_ahead": 1, "cluster_m": 2, "tile_n": 256}, {}),
    ],
)
def test_short_and_whole_tiles_in_turn(processors, spec, knobs, variant):
    op, sizes = pinned(spec, PLAIN | knobs, **variant), [64, 65, 1, 0, 192, 128, 257] * 4
    assert plan(op._ir, TARGETS["sm_90"]).layouts[0].rests
    for k in (128, 1000, 1280):
        check_groups(op, sizes, sum(sizes) + 5, 16 * processors, k)


@pytest.mark.gpu
def test_a_fused_epilogue(processors):
    op = loads(FUSED, emulate=False).op().with_schedule(**PLAIN)
    check = checker(op._ir, None, {}, 0, {"m": 900, "n": 16 * processors, "k": 272, "g": 12})
    assert all(result.ok for result in check(op))

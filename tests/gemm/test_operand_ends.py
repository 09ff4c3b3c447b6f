"""Hopper loads no row past an operand's end, so there a stage holds what it held before."""

from dataclasses import asdict

import numpy as np
import pytest

from opforge.lowering.gemm.sizes import Sizes

from .support import E4M3, PLAIN, check_exact, gemm, product, run, whole

ALONE = {"cluster_m": 1, "cluster_n": 1, "split_k": 1, "stages": 3}
SCHEDULES = [
    {"tile_m": 64, "tile_n": 48},
    {"tile_m": 64, "tile_n": 48, "split_k": 2, "prefetch": 1},
    {"tile_m": 128, "tile_n": 48, "cluster_m": 2, "pingpong": 1},
    {"tile_m": 128, "tile_n": 32, "cluster_n": 2},
    {"tile_m": 16, "tile_n": 64, "cluster_m": 2},
    {"tile_m": 32, "tile_n": 128, "cluster_n": 2},
]


def ends(size):
    """Around the edges of the boxes of a cluster's tiles, and in a second cluster."""
    return [1, size // 2, size // 2 + 1, size - 1, size, size + 1, 2 * size - 3, 2 * size + 5]


@pytest.mark.gpu
@pytest.mark.parametrize("knobs", SCHEDULES, ids=str)
def test_an_end_anywhere_in_a_cluster(processors, knobs):
    op = gemm(PLAIN, False, **ALONE | knobs)
    (layout,) = op._planner.plan(Sizes(1, 1, 1)).layouts
    assert layout.trimmed and knobs.items() <= asdict(layout.tiling).items()
    for m in ends(knobs["tile_m"]):
        for n in ends(knobs["tile_n"]):
            check_exact(op, m, n, 650)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "knobs",
    [
        {"tile_m": 64, "tile_n": 128},
        {"tile_m": 16, "tile_n": 128},
        {"tile_m": 16, "tile_n": 64, "cluster_n": 2},
        {"tile_m": 64, "tile_n": 32, "cluster_m": 2, "cluster_n": 4},
    ],
    ids=str,
)
def test_a_nan_left_in_a_stage_reaches_no_reduction(processors, knobs):
    body = PLAIN + "\noutput s[m, n // 128]: f32\ns[m, n // 128] = sum(n: y[m, n])"
    op = gemm(body, False, **ALONE | knobs)
    assert "further kernel" not in op.schedule(3, 136, 512)
    a, w = whole(0, (3, 512)), whole(1, (136, 512))
    everywhere = [np.full((rows, 512), np.nan, E4M3) for rows in (128, 128 * processors)]
    run(op, everywhere, [((128, 128 * processors), np.float32), ((128, processors), np.float32)])
    y, s = run(op, [a, w], [((3, 136), np.float32), ((3, 2), np.float32)])
    np.testing.assert_array_equal(y, product(a, w))
    np.testing.assert_array_equal(s, np.add.reduceat(y, [0, 128], 1))

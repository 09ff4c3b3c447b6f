"""Inputs of the output's shape, which wait in shared memory or registers during the products."""

import re
from dataclasses import replace

import numpy as np
import pytest

from opforge import loads
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.plan import legal_layouts, plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.runtime import nvrtc
from opforge.verify.tensors import checker

from .support import BF16, E4M3, PLAIN, gemm, product, run, to_gpu, whole, wide

HOPPER = TARGETS["sm_90"]
ONE = f"input r[m, n]: bf16\n{PLAIN} + r[m, n]\naccumulate fast"
THREE = (
    "input r[m, n]: bf16\ninput q[m, n]: e4m3\ninput t[m, n]: f32\n"
    f"{PLAIN} + r[m, n] + 8 * q[m, n] + 64 * t[m, n]\naccumulate fast"
)
ALONE = {"cluster_m": 1, "cluster_n": 1, "split_k": 1, "pingpong": 0, "stagger": 0, "split_last": 0}
SCHEDULES = [
    {"tile_m": 64, "tile_n": 48},
    {"tile_m": 128, "tile_n": 48, "pingpong": 1, "cluster_m": 2, "stages": 4},
    {"tile_m": 128, "tile_n": 48, "pingpong": 1, "cluster_m": 2, "stages": 9},  # These hold two.
    {"tile_m": 256, "tile_n": 32, "stagger": 1, "cluster_n": 2},
    {"tile_m": 128, "tile_n": 32, "split_k": 4, "split_last": 1},
    {"tile_m": 64, "tile_n": 64, "split_k": 2},
    {"tile_m": 16, "tile_n": 256},
    {"tile_m": 32, "tile_n": 64, "pingpong": 1},
]


def layout_of(op, sizes=(4096, 4096, 4096)):
    return plan(op._described, HOPPER, Sizes(*sizes)).layouts[0]


@pytest.mark.gpu
@pytest.mark.parametrize("knobs", SCHEDULES, ids=str)
def test_inputs_of_each_width_with_rows_of_any_length(processors, knobs):
    op = gemm(THREE, False, **ALONE | knobs)
    counts = len(layout_of(op).staged_inputs), len(layout_of(op).held)
    assert counts == ((0, 2) if knobs.get("stages") == 9 else (3, 0))
    several_each = (3 * knobs["tile_m"] - 5, knobs["tile_n"] * (processors + 8) - 16, 2200)
    for m, n, k in [several_each, (70, 136, 300), (33, 100, 16), (5, 13, 0), (1, 1, 1)]:
        a, w = whole(0, (m, k)), whole(1, (n, k))
        added = [whole(seed, (m, n), t) for seed, t in enumerate((BF16, E4M3, np.float32), 2)]
        r, q, t = wide(*added)
        y = run(op, [a, w, *added], [((m, n), np.float32)])
        np.testing.assert_array_equal(y, product(a, w) + r + 8 * q + 64 * t)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [1, 4])
def test_an_input_at_an_odd_address(processors, offset):
    a, w, r = whole(0, (300, 256)), whole(1, (272, 256)), whole(2, offset + 300 * 272, BF16)
    y = gemm(ONE, False)(to_gpu(a), to_gpu(w), to_gpu(r)[offset:].reshape(300, 272))
    np.testing.assert_array_equal(y.get(), product(a, w) + wide(r[offset:])[0].reshape(300, 272))


@pytest.mark.gpu
@pytest.mark.parametrize("tile_m", [16, 128])
@pytest.mark.parametrize(
    "body",
    [
        """input a[b, m, k], w[b, n, k]: e4m3
        input r[b, m, n]: f16
        output y[b, m, n]: bf16
        y[b, m, n] = sum(k: a[b, m, k] * w[b, n, k]) * r[b, m, n]""",
        """input a[m, k], w[g, n, k]: e4m3
        input r[m, n]: bf16
        input sizes[g]: i64
        output y[m, n]: bf16
        group m by sizes
        y[m, n] = sum(k: a[m, k] * w[g, n, k]) + r[m, n]""",
        """input a[m, k], w[n, k]: e4m3
        input r[m, n], sa[m, k // 128]: f32
        output y[m, n], top[m, n // 128]: f32
        y[m, n] = sum(k: a[m, k] * sa[m, k // 128] * w[n, k]) + r[m, n]
        top[m, n // 128] = max(n: y[m, n] * r[m, n])""",
    ],
    ids=["batches", "groups", "reduced"],
)
def test_with_stacks_and_reductions(processors, body, tile_m):
    text = f"gemm op {{\n{body}\n}}\nschedule op {{\ntune tile_m in {{{tile_m}}}\n}}"
    op = loads(text, emulate=False).op()
    assert layout_of(op).staged_inputs or layout_of(op).held
    assert all(result.ok for result in checker(op._ir, None, {}, seed=0)(op))


def test_a_schedule_with_no_room_for_them_still_reads_them(emulate):
    op = gemm(ONE, emulate, tile_m=128, tile_n=128, stages=6, **ALONE)
    assert not layout_of(op).staged_inputs
    a, w, r = whole(0, (70, 144)), whole(1, (136, 144)), whole(2, (70, 136), BF16)
    y = run(op, [a, w, r], [((70, 136), np.float32)])
    np.testing.assert_array_equal(y, product(a, w) + wide(r)[0])


def test_staging_rules_out_no_tiling():
    bodies = THREE, PLAIN + "\naccumulate fast"
    staged, plain = (legal_layouts(gemm(body)._ir, HOPPER, True)[1][0] for body in bodies)
    shallow = [{replace(x.tiling, stages=0) for x in each} for each in (staged, plain)]
    assert shallow[0] == shallow[1]
    assert {bool(layout.staged_inputs) for layout in staged} == {False, True}
    assert all(layout.smem <= HOPPER.smem_limit for layout in staged)


@pytest.mark.parametrize("sizes", [(768, 3584, 3584), (8192, 4096, 1024)])
def test_the_planner_copies_a_residual_and_nothing_spills(sizes):
    chosen = plan(gemm(ONE)._ir, HOPPER, Sizes(*sizes))
    log = nvrtc.compile_source(*emit.sources(chosen)).log
    assert chosen.layouts[0].staged_inputs or chosen.layouts[0].held
    assert " 0 bytes spill stores" in log and not re.search(r"C75\d\d", log)

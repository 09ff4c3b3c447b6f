"""Hopper's `streaming`: stages filled in pairs, and a fused block across two short tiles."""

import numpy as np
import pytest

from opforge import load
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.runtime import nvrtc
from opforge.verify.tensors import checker

from .support import PLAIN, check_exact, gemm, normal, pinned, replay_chain, scales, to_gpu
from .test_epilogues import check_centred_blocks
from .test_stacks import check_batch, check_groups

HOPPER = TARGETS["sm_90"]
ACROSS = {"tile_m": 16, "tile_n": 64, "cluster_n": 2, "streaming": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("accumulation", ["fast", "precise"])
@pytest.mark.parametrize(
    "knobs",
    [
        {"tile_m": 16, "tile_n": 64, "stages": 3, "cluster_n": 1, "split_k": 1},
        {"tile_m": 32, "tile_n": 128, "stages": 4, "cluster_n": 2},
        {"tile_m": 64, "tile_n": 48, "stages": 5, "split_k": 2},
    ],
    ids=str,
)
def test_an_odd_or_even_k_over_several_tiles(processors, knobs, accumulation):
    op = gemm(f"{PLAIN}\naccumulate {accumulation}", False, streaming=1, **knobs)
    for k in (0, 100, 256, 260, 512, 128 * 11):
        check_exact(op, knobs["tile_m"] + 1, knobs["tile_n"] * processors + 8, k)


@pytest.mark.gpu
def test_batches_and_groups_with_block_scales(processors):
    knobs = {"tile_m": 16, "tile_n": 64, "stages": 3, "split_k": 1, "streaming": 1}
    check_batch(pinned("std.gemm_batched", knobs), 20, 20, 264, 528)
    check_groups(pinned("std.gemm_grouped_block", knobs), [70, 0, 5, 190, 13], 280, 1288, 528)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile_m", "tile_n", "cluster_n"), [(16, 64, 2), (32, 64, 4), (16, 128, 2)]
)
def test_each_buffer_of_a_cluster_reduction_serves_several_tiles(
    processors, tile_m, tile_n, cluster_n
):
    """With the shortest k, one tile's totals follow closest on the last one's."""
    knobs = {"tile_m": tile_m, "tile_n": tile_n, "cluster_n": cluster_n, "streaming": 1}
    for k in (16, 400):
        n = tile_n * 2 * processors + 21
        check_centred_blocks(False, tile_n * cluster_n, 2 * tile_m + 5, n, k, **knobs)


@pytest.mark.gpu
def test_a_block_across_two_tiles_has_the_bits_of_one_in_a_single_tile(processors):
    m, n, k = 9, 128 * 3 * processors, 272
    arrays = [normal(0, (m, k)), normal(1, (n, k)), normal(2, (n, k))]
    arrays = list(map(to_gpu, [*arrays, scales(3, m), scales(4, n), scales(5, n)]))
    wanted = pinned("std.swiglu", {"tile_m": 16, "tile_n": 128, "split_k": 1})(*arrays)
    op = pinned("std.swiglu", ACROSS)
    out = op(*arrays)
    for array in out:
        array.fill(0)
    replay_chain(lambda: op(*arrays, out=out), 50)
    for got, want in zip(out, wanted, strict=True):
        np.testing.assert_array_equal(got.get(), want.get())


def test_two_short_tiles_hold_a_block_and_the_emulator_takes_further_kernels():
    op = pinned("std.swiglu", ACROSS, emulate=True, target="sm_90")
    (source,) = emit.sources(plan(op._ir, HOPPER))
    assert "reduce_cluster_async(" in source.text
    assert " 0 bytes spill stores" in nvrtc.compile_source(source).log
    assert "further kernel" in op.schedule(9, 272, 144)
    assert all(result.ok for result in checker(op._ir, None, {}, seed=0)(op))


@pytest.mark.parametrize(("m", "k", "streams"), [(16, 8192, 1), (2048, 8192, 0), (16, 512, 0)])
def test_the_cost_model_streams_only_long_rows_that_one_tile_reads(m, k, streams):
    op = load("std.gemm").op()._resolve("sm_90")
    assert plan(op, HOPPER, Sizes(m, 12288, k)).layouts[0].tiling.streaming == streams

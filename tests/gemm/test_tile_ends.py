"""What Hopper does between tiles and kernels: staggers, splits of k, and prefetches.

Operands are small integers, so every order of adding gives the same sums.
"""

from importlib.resources import files

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opforge import load, loads
from opforge.errors import VariantError
from opforge.lowering.gemm.plan import legal_layouts, plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.verify.tensors import checker

from .support import (
    E4M3,
    PLAIN,
    check_exact,
    gemm,
    normal,
    pinned,
    product,
    replay_chain,
    run,
    to_gpu,
    whole,
)
from .test_stacks import check_batch, check_groups

HOPPER = TARGETS["sm_90"]
FAST = PLAIN + "\naccumulate fast"
LAST = {"tile_m": 128, "tile_n": 32, "split_k": 4, "split_last": 1}
CLUSTERS = [{"cluster_m": m, "cluster_n": n} for m, n in ((1, 1), (2, 1), (1, 2))]


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("stages", [2, 5])
def test_a_stagger_with_k_under_at_and_over_the_ring(processors, cluster, stages):
    op = gemm(FAST, False, tile_m=128, tile_n=32, stages=stages, stagger=1, split_k=1, **cluster)
    for steps in (0, 1, stages - 1, stages, stages + 1, 2 * stages + 1):
        check_exact(op, 5 * 128 - 3, 32 * processors - 8, 128 * steps)


@pytest.mark.gpu
def test_a_stagger_in_batches_and_groups(processors):
    knobs = {"tile_m": 128, "tile_n": 16, "stages": 3, "stagger": 1}
    check_batch(pinned("std.gemm_batched", knobs, accumulation="fast"), 9, 300, 264, 528)
    grouped = pinned("std.gemm_grouped", knobs, accumulation="fast")
    check_groups(grouped, [700, 0, 5, 900, 130], 1735, 520, 528)


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("body", [PLAIN, FAST], ids=["precise", "fast"])
def test_a_split_last_wave_of_any_fullness(processors, cluster, body):
    op = gemm(body, False, stages=3, **LAST, **cluster)
    high, wide = 128 * cluster["cluster_m"], 32 * cluster["cluster_n"]
    slots, pieces = processors * 128 * 32 // (high * wide), set()
    for tiles in (1, slots, *(slots + slots * tenths // 10 for tenths in (1, 3, 4, 7))):
        sizes = Sizes(high - 3, wide * tiles - 8, 9008)
        pieces.add(op._planner.plan(sizes).layouts[0].last_wave(sizes, processors).pieces)
        check_exact(op, *sizes[:3])
    assert pieces == {0, 1, 2, 3}
    for sizes in ((0, 8, 16), (8, 8, 0), (300, 40, 130)):
        check_exact(op, *sizes)


@pytest.mark.gpu
def test_split_last_waves_on_two_streams_keep_their_bits(processors):
    """Neither kernel has the chip to itself, and each launch finds the last one's partials."""
    import cupy

    op = gemm(FAST, False, **LAST)
    inputs = [
        (to_gpu(normal(seed, (256, 4096))), to_gpu(normal(9, (32 * 80, 4096)))) for seed in (0, 1)
    ]
    wanted = [op(*pair).get() for pair in inputs]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    outputs = [cupy.full_like(op(*inputs[0]), np.nan) for _ in range(40)]
    cupy.cuda.Device().synchronize()
    for at, out in enumerate(outputs):
        op(*inputs[at // 2 % 2], out=out, stream=streams[at % 2])
    cupy.cuda.Device().synchronize()
    for at, out in enumerate(outputs):
        np.testing.assert_array_equal(out.get(), wanted[at // 2 % 2])


@pytest.mark.gpu
def test_passes_of_different_sizes_share_the_partials(processors):
    names = [f"p{at}" for at in range(5)]
    body = "".join(f"input w{name}[n, k]: e4m3\n" for name in names) + "output y[m, n]: f32\n"
    body += "".join(f"{name}[m, n] = sum(k: a[m, k] * w{name}[n, k])\n" for name in names)
    body += "y[m, n] = sum(k: a[m, k] * w[n, k]) + " + " + ".join(f"{x}[m, n]" for x in names)
    a, weights = whole(0, (200, 4096)), [whole(seed, (100, 4096)) for seed in range(1, 7)]
    y = run(gemm(body, False, **LAST), [a, *weights], [((200, 100), np.float32)])
    np.testing.assert_array_equal(y, sum(product(a, w) for w in weights))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "tile_m", "tile_n", "split_k"),
    [(FAST, 64, 256, 4), (PLAIN, 128, 128, 4), (FAST, 128, 96, 8), (PLAIN, 256, 64, 8)],
)
def test_a_split_too_large_for_one_block(processors, body, tile_m, tile_n, split_k):
    op = gemm(body, False, tile_m=tile_m, tile_n=tile_n, split_k=split_k, split_last=0)
    assert op._planner.plan(Sizes(300, 520, 2200)).layouts[0].scattered
    check_exact(op, 300, 520, 2200)


@pytest.mark.gpu
@pytest.mark.parametrize("streaming", [0, 1])
def test_prefetched_weights_are_those_that_the_kernel_ahead_wrote(processors, streaming):
    body = "output y[m, n]: e4m3\ny[m, n] = sum(k: a[m, k] * w[n, k])"
    op = gemm(body, False, tile_m=64, tile_n=128, split_k=1, prefetch=1, streaming=streaming)
    start = whole(0, (512, 512))
    shift = to_gpu(np.roll(np.eye(512, dtype=np.float32), 1, 1).astype(E4M3))
    x, y = to_gpu(start), to_gpu(start)
    op(shift, x, out=y)
    replay_chain(lambda: (op(shift, x, out=y), op(shift, y, out=x)), 50)
    want = np.roll(start.astype(np.float32), (-50, -50), (0, 1))
    np.testing.assert_array_equal(x.get().view(E4M3).astype(np.float32), want)


@given(st.integers(0, 9000), st.integers(0, 9000), st.integers(0, 20000), st.integers(1, 150))
def test_a_last_wave_covers_k_once_and_its_helpers_end_first(m, n, k, processors):
    layout = plan(gemm(FAST, **LAST, cluster_m=1, cluster_n=1)._ir, HOPPER).layouts[0]
    wave, steps = layout.last_wave(Sizes(m, n, k), processors), max(1, -(-k // 128))
    assert wave.whole + wave.shared == -(-m // 128) * -(-n // 32)
    assert wave.whole % processors == 0 and wave.shared < processors
    assert wave.owner_steps + wave.pieces * wave.piece_steps == steps
    assert wave.pieces < 4 and bool(wave.pieces) == bool(wave.piece_steps)
    assert (
        -(-wave.shared * wave.pieces // (processors - wave.shared)) * wave.piece_steps
        < wave.owner_steps
    )


def test_batch_invariance_rules_out_a_split_last_wave():
    def split(**variant):
        op = load("std.swiglu").op(accumulation="fast", **variant)._resolve("sm_90")
        return any(layout.tiling.split_last for layout in legal_layouts(op, HOPPER, True)[1][0])

    assert split() and not split(batch_invariant=True)


@pytest.mark.parametrize(
    ("body", "knobs", "target"),
    [
        (PLAIN, {"stagger": 1}, "sm_90"),
        (FAST, {"split_last": 1, "split_k": 1}, "sm_90"),
        (FAST, {"stagger": 1}, "sm_89"),
        (FAST, {"prefetch": 1}, "gfx942"),
        (FAST, {"streaming": 1}, "gfx942"),
        (FAST, {"streaming": 1}, "sm_89"),
        (FAST, {"streaming": 1, "stages": 2}, "sm_90"),
        (FAST, {"streaming": 1, "cluster_m": 2}, "sm_90"),
    ],
)
def test_a_knob_that_cannot_be_honoured_is_refused(body, knobs, target):
    with pytest.raises(VariantError, match="allows no tiling"):
        gemm(body, **knobs).source(target)


@pytest.mark.parametrize("name", ["stagger", "split_last", "prefetch", "streaming"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_variant_may_have_the_name_of_an_option(name, shared):
    variant = f"variant {name} in {{false, true}}\n"
    spec = loads(
        f"{variant * shared}gemm g {{\n{variant * (not shared)}input a[m, k], w[n, k]: e4m3\n"
        f"{FAST}\n}}\nschedule g {{\n"
        f'require tile_n == 48 or not {name} because "it is narrow"\n}}'
    )
    for narrow in (False, True):
        assert ("tile_n=48 " in spec.op(**{name: narrow}).source("sm_90")) == narrow


@pytest.mark.gpu
@pytest.mark.parametrize(
    "knobs",
    [
        {"tile_m": 16, "tile_n": 128, "split_k": 2},
        {"tile_m": 64, "tile_n": 32, "cluster_m": 2},
        {"tile_m": 64, "tile_n": 128, "split_k": 4},
    ],
)
def test_a_fused_block_of_groups_with_block_scales(processors, knobs):
    """The warps that fetch scales end before a cluster's tiles join their totals."""
    tunes = "".join(f"tune {knob} in {{{value}}}\n" for knob, value in knobs.items())
    text = (files("opforge") / "specs" / "gemm_grouped_block.op").read_text()
    text = text.replace("  require", f"{tunes}require").replace(
        "  output y", "  output top[m, n // 128]: f32\n  output y"
    )
    text = text.replace("\n}", "\n  top[m, n // 128] = max(n: y[m, n])\n}", 1)
    op = loads(text, emulate=False).op(y_format="f32")
    assert "further kernel" not in op.schedule(300, 300, 700, 4)
    assert all(result.ok for result in checker(op._ir, None, {}, seed=0)(op))

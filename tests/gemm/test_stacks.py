"""Batched and grouped GEMM, and the mode in which a row's bits do not depend on M."""

import numpy as np
import pytest

from opforge import ArgumentError, BatchError, SpecError, load, loads
from opforge.api.gemm import GemmOp
from opforge.api.gemm_planner import Planner
from opforge.cli import main
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.verify.tensors import verify

from .support import (
    BF16,
    E4M3,
    assert_close,
    call,
    normal,
    pinned,
    product,
    run,
    scales,
    spread,
    to_gpu,
    whole,
)

WAYS = [{}, {"cluster_m": 2}, {"cluster_n": 2}, {"split_k": 2}, {"pingpong": 1}]
WAYS += [{"pingpong": 1, "cluster_m": 2}]
TILES = [(16, 128), (64, 80), (128, 112)]


def powers(seed, shape):
    """Scales that keep sums of small integers exact."""
    return np.exp2(np.random.default_rng(seed).integers(-2, 3, shape)).astype(np.float32)


def check_batch(op, b, m, n, k):
    a, w, sa, sw = whole(0, (b, m, k)), whole(1, (b, n, k)), scales(2, (b, m)), scales(3, (b, n))
    y = run(op, [a, w, sa, sw], [((b, m, n), BF16)])
    for i in range(b):
        assert_close(y[i], product(a[i], w[i]) * np.outer(sa[i], sw[i]), BF16)


def check_groups(op, sizes, m, n, k, runs=None):
    """`runs` is what bad `sizes` come to. Scales that belong to no row of a group are NaN."""
    g, blocks, runs = len(sizes), -(-k // 128), runs or sizes
    by_block = "block" in op.name
    a, w = whole(0, (m, k)), whole(1, (g, n, k))
    sa = powers(2, (m, blocks) if by_block else m)
    sw = powers(3, (g, -(-n // 128), blocks) if by_block else (g, n))
    sa[sum(runs) :] = sw[np.equal(runs, 0)] = np.nan
    kind = np.int32 if op.variant["sizes_format"] == "i32" else np.int64
    y = run(op, [a, w, sa, sw, np.array(sizes, kind)], [((m, n), BF16)])
    assert not y[sum(runs) :].any()
    for i, end in enumerate(np.cumsum(runs)):
        rows = slice(end - runs[i], end)
        left = spread(sa[rows], (1, 128), (m, k)) if by_block else sa[rows, None]
        right = spread(sw[i], (128, 128), (n, k)) if by_block else sw[i, :, None]
        want = product(a[rows].astype(float) * left, w[i].astype(float) * right)
        assert_close(y[rows], want, BF16)


def test_batches(where):
    op = load("std.gemm_batched", **where).op()
    for sizes in [(3, 70, 136, 272), (2, 5, 13, 129), (0, 8, 8, 16), (2, 0, 8, 16), (2, 8, 8, 0)]:
        check_batch(op, *sizes)


@pytest.mark.parametrize("spec", ["gemm_grouped", "gemm_grouped_block"])
def test_groups_of_any_size(where, spec):
    op = load(f"std.{spec}", **where).op()
    check_groups(op, [0, 70, 1, 0, 0, 129, 16, 0], 230, 136, 272)
    check_groups(op, [2, 3], 5, 13, 129)
    check_groups(op, [2, 1], 200, 13, 129)
    check_groups(op, [1] * 70, 230, 136, 272)
    for sizes, m in [([0, 0], 5), ([], 5), ([0], 0)]:
        check_groups(op, sizes, m, 16, 16)


@pytest.mark.parametrize(("kind", "huge"), [("i32", 2**31 - 1), ("i64", 2**40 + 1)])
def test_bad_sizes_on_the_device_stay_within_the_output_and_are_reported(
    where, kind, huge, monkeypatch
):
    monkeypatch.setattr(GemmOp, "_refuse_values", lambda *_: None)  # As if the emulator were a GPU.
    op = load("std.gemm_grouped", **where).op(sizes_format=kind)
    check_groups(op, [30, huge, -1, -huge, huge, 7], 100, 64, 32, runs=[30, 70, 0, 0, 0, 0])
    with pytest.raises(BatchError, match=rf"sizes\[1\] = {huge}, where 0 to 70 rows") as caught:
        op.check()
    assert (caught.value.position, caught.value.value) == (1, huge)
    check_groups(op, [-2, 30], 100, 64, 32, runs=[0, 30])
    with pytest.raises(BatchError, match=r"sizes\[0\] = -2"):
        check_groups(op, [70, 30], 100, 64, 32)
    check_groups(op, [70, 30], 100, 64, 32)
    op.check()


@pytest.mark.parametrize("sizes", [[3, 6], [-2, 10], [4, -1], [2**63 - 1] * 2])
def test_bad_sizes_in_host_memory_are_refused_before_anything_is_written(emulate, sizes):
    op, ones = load("std.gemm_grouped", emulate=emulate).op(), np.ones((2, 8), np.float32)
    arrays, y = (whole(0, (8, 16)), whole(1, (2, 8, 16)), ones[0], ones), np.empty((8, 8), BF16)
    for _ in range(2):  # The second is like an accepted call, and takes a shorter path.
        y[:] = 7
        with pytest.raises(ArgumentError, match=r"sizes\[.\] is -?\d+; expected 0 to"):
            call(op, *arrays, np.array(sizes), out=y)
        assert (y == 7).all()
        call(op, *arrays, np.array([3, 5]), out=y)


def test_sizes_are_checked():
    op, ones = load("std.gemm_grouped", emulate=True).op(), np.ones((2, 8), np.float32)
    with pytest.raises(ArgumentError, match=r"sizes has shape \(3,\); expected \(2,\)"):
        op(whole(0, (8, 16)), whole(1, (2, 8, 16)), ones[0], ones, np.arange(3))


BATCHED = """gemm b {
  input a[m, k], w[e, n, k]: e4m3
  input r[e, m, n], alpha[e], bias[n]: f32
  output y[e, m, n]: e4m3
  output top[e], column[e, n]: f32
  z[e, m, n] = sum(k: a[m, k] * w[e, n, k]) * alpha[e] + r[e, m, n] + bias[n]
  top[e] = max(m: max(n: abs(z[e, m, n])))
  column[e, n] = mean(m: z[e, m, n])
  y[e, m, n] = z[e, m, n] / top[e]
}"""
GROUPED = """gemm experts {
  input a[t, k], w[e, n, k], v[n, k]: e4m3
  input bias[e, n], gain[e]: f32
  input counts[e]: i32
  output y[t, n]: e4m3
  output sy[t, n // 128], top[t]: f32
  group t by counts
  z[t, n] = sum(k: a[t, k] * w[e, n, k]) * gain[e] + sum(k: a[t, k] * v[n, k])
  sy[t, n // 128] = max(n: abs(z[t, n])) / 448
  y[t, n] = z[t, n] / sy[t, n // 128]
  top[t] = max(n: z[t, n] + bias[e, n]) + sum(n: bias[e, n])
}"""


@pytest.mark.parametrize("text", [BATCHED, GROUPED], ids=["batched", "grouped"])
def test_shared_operands_and_reductions(where, text):
    assert all(result.ok for result in verify(loads(text, **where).op(), None, {}, 0))


@pytest.mark.parametrize(("counts", "n"), [([37, 0, 1, 9], 272), ([], 272), ([37, 0, 1, 9], 0)])
def test_spare_rows_are_zeros_in_every_output(where, counts, n):
    op, m, k, g = loads(GROUPED, **where).op(), 150, 656, len(counts)
    inputs = [normal(0, (m, k)), normal(1, (g, n, k)), normal(2, (n, k)), scales(3, (g, n))]
    outputs = [((m, n), E4M3), ((m, -(-n // 128)), np.float32), ((m,), np.float32)]
    for got in run(op, [*inputs, scales(4, g), np.array(counts, np.int32)], outputs):
        assert not got[sum(counts) :].any() and not np.isnan(got).any()
        assert not got.size or got[: sum(counts)].reshape(-1, got.size // m).any(1).all()


def test_run_command_reads_sizes_that_leave_rows_over(tmp_path):
    a, w, ones = whole(0, (9, 16), np.float32), whole(1, (2, 9, 16), np.float32), np.ones((2, 9))
    np.savez(path := tmp_path / "in.npz", a=a, w=w, sa=ones[0], sw=ones, sizes=[3, 4])
    assert main(["run", "std.gemm_grouped", "--emulate", "--inputs", str(path)]) == 0


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (BATCHED, "top[e], column", "top, column", "its own outputs"),
        (BATCHED, "mean(m:", "mean(e:", "nothing can reduce over `e`"),
        (BATCHED, "r[e, m, n], alpha", "r[e, m, n], u[n, e], alpha", "comes first"),
        (GROUPED, "group t", "group n", "write `group t by counts`"),
        (GROUPED, "by counts", "by sizes", "not an input with one index"),
        (GROUPED, "i32", "f32", "group sizes cannot be f32"),
        (GROUPED, "gain[e]: f32", "gain[e], s[t // 128]: f32", "could lie in two groups"),
        (GROUPED, "gain[e]: f32", "gain[e], s[e, t]: f32", "already belongs"),
        (GROUPED, "sum(n: bias[e, n])", "sum(t: gain[e])", "nothing can reduce over `t`"),
    ],
    ids=range(9),
)
def test_mistakes(text, old, new, message):
    with pytest.raises(SpecError, match=message):
        loads(text.replace(old, new))


def test_only_the_invariant_mode_never_splits_k():
    def split(invariant):
        op = load("std.gemm").op(batch_invariant=invariant)._described
        return plan(op, TARGETS["sm_90"], Sizes(16, 1280, 8192)).layouts[0].tiling.split_k

    assert split(False) > split(True) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["precise", "fast", "block"])
def test_a_rows_bits_do_not_depend_on_m(mode):
    variant = {} if mode == "block" else {"accumulation": mode}
    spec = load("std.gemm_block" if mode == "block" else "std.gemm", emulate=False)
    op = spec.op(batch_invariant=True, y_format="f32", **variant)
    a, w = normal(0, (4100, 2048)), normal(1, (1280, 2048))
    sa, sw = scales(2, 4100 if variant else (4100, 16)), scales(3, 1280 if variant else (10, 16))
    every = call(op, a, w, sa, sw)
    for m in (1, 30, 200, 1000):
        np.testing.assert_array_equal(call(op, a[-m:], w, sa[-m:], sw), every[-m:])


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS, ids=lambda way: "+".join(way) or "plain")
@pytest.mark.parametrize(("tile_m", "tile_n"), TILES)
def test_hopper_schedules(way, tile_m, tile_n):
    """With more tiles than multiprocessors."""
    if not load("std.gemm").op()._device.target.has_wgmma:
        pytest.skip("these knobs are Hopper's")
    knobs = {"cluster_m": 1, "cluster_n": 1, "split_k": 1, "pingpong": 0} | way
    knobs |= {"tile_m": tile_m, "tile_n": tile_n}
    n, sizes = 17 * tile_n - 8, [0, 9 * tile_m + 5, 1, 0, tile_m, 17, 5 * tile_m - 1, 0]
    grouped = pinned("std.gemm_grouped", knobs, accumulation="fast")
    check_groups(grouped, sizes, sum(sizes) + 20, n, 400)
    check_batch(pinned("std.gemm_batched", knobs), 5, 3 * tile_m - 3, n, 400)
    knobs |= {"tile_n": 64} if knobs["pingpong"] else {}
    check_groups(pinned("std.gemm_grouped_block", knobs), sizes, sum(sizes), n, 400)


@pytest.mark.gpu
@pytest.mark.nvidia
def test_portable_kernel_on_the_gpu():
    ops = [load(f"std.gemm_{name}", emulate=False).op() for name in ("batched", "grouped_block")]
    for op in ops:
        vars(op)["_planner"] = Planner(op._ir, op._device, portable=True)
    check_batch(ops[0], 3, 150, 200, 400)
    check_groups(ops[1], [0, 300, 1, 77], 400, 200, 400)


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_graph_sees_new_sizes():
    import cupy

    op = load("std.gemm_grouped", emulate=False).op(y_format="f32")
    a, w, ones = whole(0, (300, 64)), whole(1, (3, 96, 64)), np.ones(300, np.float32)
    arrays = list(map(to_gpu, (a, w, ones, ones[:288].reshape(3, 96), np.array([300, 0, 0]))))
    y = op(*arrays)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        op(*arrays, out=y)
        graph = stream.end_capture()
    arrays[-1].set(np.array([0, 7, 293]))
    graph.launch()
    np.testing.assert_array_equal(y.get(), np.vstack([product(a[:7], w[1]), product(a[7:], w[2])]))
    arrays[-1].set(np.array([7, -1, 0]))
    graph.launch()
    np.testing.assert_array_equal(y.get(), np.vstack([product(a[:7], w[0]), np.zeros((293, 96))]))
    with pytest.raises(BatchError, match=r"sizes\[1\] = -1"):
        op.check()
    with pytest.raises(BatchError):  # It waits for an output in host memory, so it knows at once.
        op(*arrays, out=np.empty((300, 96), np.float32))

"""Arguments, streams and graphs."""

import numpy as np
import pytest

from opforge.api.spec import load, loads
from opforge.errors import ArgumentError

from .support import (
    BF16,
    E5M2,
    PLAIN,
    SWIGLU,
    call,
    gemm,
    native,
    product,
    replay_chain,
    scales,
    to_gpu,
    to_torch,
    whole,
)

A, W, SA, SW = whole(0, (9, 32)), whole(1, (24, 32)), scales(2, 9), scales(3, 24)


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((A, W, SA), {}, "needs the input sw"),
        ((A, W, SA, SW, SW), {}, "takes 4 inputs"),
        ((A, W, SA, SW), {"alpha": 1}, "no input or parameter alpha"),
        ((A, W, SA, SW), {"sa": SA}, "sa both by position and by name"),
        ((A.astype(E5M2), W, SA, SW), {}, "a has dtype"),
        ((A[0], W, SA, SW), {}, "a has shape"),
        ((A, W[:, :16].copy(), SA, SW), {}, r"w has shape \(24, 16\); expected \(any, 32\)"),
        ((A, np.asfortranarray(W), SA, SW), {}, "w has the strides"),
        ((A, W, SW, SW), {}, r"sa has shape \(24,\); expected \(9,\)"),
        ((A, W, SA, 1.0), {}, "sw is a float"),
        ((A, W, SA, SW), {"out": np.empty((9, 23), BF16)}, "out has shape"),
        ((A, W, SA, SW), {"out": (None, None)}, "out has 2"),
    ],
)
def test_bad_arguments_are_named(inputs, named, message):
    with pytest.raises(ArgumentError, match=message):
        load("std.gemm", emulate=True).op()(*inputs, **named)


def test_parameters_and_overlap_are_checked():
    op = gemm(f"input r[m, n]: f32\n{PLAIN} * alpha + r[m, n]", params="(alpha)")
    r = np.zeros((9, 24), np.float32)
    with pytest.raises(ArgumentError, match="needs the parameter alpha"):
        op(A, W, r)
    with pytest.raises(ArgumentError, match="alpha is a str"):
        op(A, W, r, alpha="1")
    longer = np.zeros((10, 24), np.float32)
    with pytest.raises(ArgumentError, match="out shares memory with r"):
        op(A, W, longer[1:], alpha=1, out=longer[:9])


def test_misaligned_pointers(where):
    op, emulate = gemm(PLAIN, **where), where["emulate"]

    def shifted(array):
        flat = native(op._device, np.concatenate([array.ravel()[:1], array.ravel()]))
        return (flat if emulate else to_gpu(flat))[1:].reshape(array.shape)

    a, y = whole(0, (70, 32)), shifted(np.full((70, 24), np.nan, np.float32))
    assert op(w=shifted(W), a=shifted(a), out=y) is y
    np.testing.assert_array_equal(y if emulate else y.get(), product(a, W))


@pytest.mark.gpu
@pytest.mark.nvidia
def test_graph_replay_with_scratch():
    """K = 200 needs padded copies, and the reduction needs f32 scratch."""
    import cupy

    op = loads(SWIGLU, emulate=False).op()

    def inputs(seed, m):
        weights = [whole(seed + i, (96, 200)) for i in (1, 2)]
        rest = [
            scales(3, m),
            scales(4, 96),
            scales(5, 96),
            scales(6, 96, BF16),
            scales(7, 96, BF16),
        ]
        return [whole(seed, (m, 200)), *weights, *rest]

    arrays, stream = list(map(to_gpu, inputs(0, 70))), cupy.cuda.Stream()
    out = op(*arrays, stream=stream)
    used = cupy.get_default_memory_pool().used_bytes()
    op(*arrays, out=out, stream=stream)
    assert cupy.get_default_memory_pool().used_bytes() == used
    stream.begin_capture()
    op(*arrays, out=out, stream=stream)
    graph = stream.end_capture()
    call(op, *inputs(20, 900), stream=stream)
    fresh = inputs(10, 70)
    arrays[0].set(native(op._device, fresh[0]).view(np.uint8))
    graph.launch()
    want = call(op, fresh[0], *inputs(0, 70)[1:])
    np.testing.assert_array_equal(out[0].get(), want[0].view(np.uint8))
    np.testing.assert_array_equal(out[1].get(), want[1])


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_chain_of_calls_sees_each_result():
    op = gemm("output y[m, n]: e4m3\ny[m, n] = sum(k: a[m, k] * w[n, k])", False)
    start = whole(0, (16, 4096))
    shift = to_gpu(np.roll(np.eye(4096, dtype=np.float32), 1, 0).astype(start.dtype))
    x, y = to_gpu(start), to_gpu(start)
    op(x, shift, out=y)
    replay_chain(lambda: (op(x, shift, out=y), op(y, shift, out=x)), 50)
    np.testing.assert_array_equal(x.get(), to_gpu(np.roll(start, 100, 1)).get())


@pytest.mark.gpu
@pytest.mark.nvidia
def test_torch_tensors_in_a_torch_graph():
    torch = pytest.importorskip("torch")
    op, a, w = gemm(PLAIN, False), whole(0, (70, 40)), whole(1, (24, 40))
    x, v = (to_torch(op, t) for t in (a, w))
    y, graph = torch.empty(70, 24, device="cuda"), torch.cuda.CUDAGraph()
    op(x, v, out=y)
    with torch.cuda.graph(graph):
        op(x, v, out=y)
    y.fill_(np.nan)
    graph.replay()
    np.testing.assert_array_equal(y.cpu().numpy(), product(a, w))


def test_a_repeated_call_is_checked_like_the_first():
    op = gemm(f"input r[m, n]: f32\n{PLAIN} + r[m, n]")
    r, y = both = np.ones((2, 9, 24), np.float32)
    op(A, W, r, out=y)
    fresh = np.empty_like(y)
    assert op(A, W, 2 * r, out=fresh) is fresh
    np.testing.assert_array_equal(fresh, product(A, W) + 2)
    fresh.flags.writeable = False
    odd = np.zeros(y.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(y.shape)
    across = both.reshape(18, 24)[1:10]
    for out, message in [(across, "shares memory"), (fresh, "read-only"), (odd, "not aligned")]:
        with pytest.raises(ArgumentError, match=message):
            op(A, W, r, out=out)
    with pytest.raises(ArgumentError, match="r has the strides"):
        op(A, W, np.asfortranarray(r), out=y)


def test_a_parameter_out_of_range_is_refused_at_any_call():
    body = 'require alpha > 0 because "it is a gain"\noutput y[m, n]: f32\n'
    op = gemm(body + "y[m, n] = alpha * sum(k: a[m, k] * w[n, k])", params="(alpha = 2)")
    np.testing.assert_array_equal(out := op(A, W), 2 * product(A, W))
    for _ in range(2):
        with pytest.raises(ArgumentError, match=r"g refuses alpha=-1\.0: it is a gain"):
            op(A, W, alpha=-1, out=out)
    np.testing.assert_array_equal(out, 2 * product(A, W))

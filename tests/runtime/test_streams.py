"""Calls from several streams and threads on a GPU. A stalled stream stands for queued work."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import ml_dtypes
import numpy as np
import pytest

import opforge
from opforge import Table

pytestmark = pytest.mark.gpu
ROWS, DIM = 512, 16


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.cuda.Device().synchronize()


@cache
def _stalling():
    import cupy

    return cupy.RawKernel(
        'extern "C" __global__ void stall() { for (auto t = clock64(); clock64() < t + 2e8;); }',
        "stall",
    )


def stall(stream):
    """For about a tenth of a second."""
    _stalling()((1,), (1,), (), stream=stream)


def side_stream(cupy):
    return cupy.cuda.Stream(non_blocking=True)


def warm_group(cupy, *streams, placement="device"):
    """Zeros, a rate of 1 and a step of 0; a batch that has each row once; and its gradient."""
    op = opforge.load("std.sgd", emulate=False).op(wt="f32")
    cached = {"cache_bytes": 2**14} if placement == "cached" else {}
    group = op.tables([Table(ROWS, DIM, init=0, placement=placement)], lr=1.0, **cached)
    batch = cupy.asarray(np.arange(ROWS)), cupy.asarray(np.arange(ROWS + 1))
    zeros, ones = (cupy.asarray(np.full((ROWS, DIM), x, np.float32)) for x in (0, 1))
    cupy.cuda.Device().synchronize()
    for stream in (None, *streams):
        group.forward(*batch, stream=stream)
        group.backward(zeros, stream=stream)
    group.step = 0
    stall(cupy.cuda.get_current_stream())
    cupy.cuda.Device().synchronize()
    return group, batch, ones


def pinned(cupy, shape, dtype):
    count = int(np.prod(shape))
    memory = cupy.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def test_pinned_inputs_may_be_refilled_once_the_call_has_returned(cupy):
    group, batch, _ = warm_group(cupy)
    grad, ids = pinned(cupy, (ROWS, DIM), np.float32), pinned(cupy, (ROWS,), np.int64)
    for value in (1, 2, 4):
        grad[...], ids[...] = value, np.arange(ROWS)
        stall(cupy.cuda.get_current_stream())
        group.backward(grad, ids, batch[1])
        grad[...], ids[...] = 100, 0
    assert (group.read(0) == -7).all()


@pytest.mark.parametrize("placement", ["device", "cached"])
@pytest.mark.parametrize("call", ["set", "read", "step", "write", "forward", "save"])
def test_a_call_comes_after_a_backward_on_another_stream(cupy, call, placement, tmp_path):
    side = side_stream(cupy)
    group, batch, ones = warm_group(cupy, side, placement=placement)
    stall(side)
    group.backward(ones, *batch, stream=side)
    assert not side.done
    if call == "set":
        group.set(lr=100.0)
    elif call == "read":
        assert (group.read(0) == -1).all()
    elif call == "step":
        assert group.step == 1
    elif call == "write":
        group.write(0, ones)
    elif call == "forward":
        assert (group.forward(*batch).get() == -1).all()
    else:
        group.save(tmp_path / "saved")
        group.load(tmp_path / "saved")
    cupy.cuda.Device().synchronize()
    assert (group.read(0) == (1 if call == "write" else -1)).all()


def test_lookups_on_two_streams_overlap_and_an_update_waits_for_both(cupy):
    slow, fast = side_stream(cupy), side_stream(cupy)
    group, batch, ones = warm_group(cupy, slow, fast)
    values = np.arange(ROWS * DIM, dtype=np.float32).reshape(ROWS, DIM)
    group.write(0, values)
    backwards = cupy.asarray(np.arange(ROWS)[::-1].copy())
    late, early = cupy.empty_like(ones), cupy.empty_like(ones)
    cupy.cuda.Device().synchronize()
    stall(slow)
    group.forward(*batch, out=late, stream=slow)
    group.forward(backwards, batch[1], out=early, stream=fast)
    fast.synchronize()
    assert not slow.done
    group.backward(ones, stream=fast)
    cupy.cuda.Device().synchronize()
    np.testing.assert_array_equal(late.get(), values)
    np.testing.assert_array_equal(early.get(), values[::-1])
    np.testing.assert_array_equal(group.read(0), values - 1)


def product(cupy, seed, calls=1):
    """A GEMM's inputs, its result, and outputs. K is no multiple of 16, so a call has scratch."""
    size, rng = 1024, np.random.default_rng(seed)
    numbers = np.arange(-1, 2, dtype=np.float32)
    a, w = rng.integers(0, 3, (2, size, 2052))
    codes = numbers.astype(opforge.load("std.gemm", emulate=False).op()._ir.inputs[0].dtype.numpy)
    scales = [np.ones(size, np.float32)] * 2
    given = [cupy.asarray(x) for x in (codes.view(np.uint8)[a], codes.view(np.uint8)[w], *scales)]
    want = (numbers[a] @ numbers[w].T).astype(ml_dtypes.bfloat16)
    outs = [cupy.empty(want.shape, want.dtype) for _ in range(calls)]
    cupy.cuda.Device().synchronize()
    return given, want, outs


def wrong(cases):
    return sum(not np.array_equal(out.get(), want) for _, want, outs in cases for out in outs)


def test_a_gemm_with_scratch_on_two_streams(cupy):
    gemm, streams = opforge.load("std.gemm", emulate=False).op(), [side_stream(cupy) for _ in "ab"]
    cases = [product(cupy, seed, calls=20) for seed in (0, 1)]
    for stream, (given, _, outs) in zip(streams, cases, strict=True):
        gemm(*given, out=outs[0], stream=stream)
    assert gemm._scratch.nbytes
    stall(streams[0])
    streams[1].wait_event(streams[0].record())
    for call in range(20):
        for stream, (given, _, outs) in zip(streams, cases, strict=True):
            gemm(*given, out=outs[call], stream=stream)
    cupy.cuda.Device().synchronize()
    assert wrong(cases) == 0


@pytest.mark.nvidia
def test_threads_on_their_own_default_streams_share_no_scratch(cupy):
    gemm, gate = opforge.load("std.gemm", emulate=False).op(), Barrier(2, timeout=60)
    cases = [product(cupy, seed, calls=20) for seed in (0, 1)]
    gemm(*cases[0][0], out=cases[0][2][0])

    def work(case):
        cupy.cuda.Device(gemm._device.gpu).use()
        with cupy.cuda.Stream.ptds as stream:
            gate.wait()
            for out in case[2]:
                gemm(*case[0], out=out)
            stream.synchronize()

    stall(cupy.cuda.Stream.null)  # Both threads' streams wait for it.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, cases))
    assert wrong(cases) == 0


def in_new_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.mark.nvidia
def test_a_lookup_comes_after_an_update_on_another_thread_s_default_stream(cupy):
    group, batch, ones = warm_group(cupy)

    def update():
        cupy.cuda.Device(ones.device.id).use()
        with cupy.cuda.Stream.ptds as stream:
            group.backward(ones, *batch)
            stall(stream)
            group.backward(ones, *batch)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(update).result()
        with cupy.cuda.Stream.ptds:
            assert (group.forward(*batch).get() == -2).all()


def test_warm_calls_from_a_thread_that_has_not_used_the_gpu(cupy):
    gemm, case = opforge.load("std.gemm", emulate=False).op(), product(cupy, 0, calls=2)
    gemm(*case[0], out=case[2][0])
    in_new_thread(lambda: gemm(*case[0], out=case[2][1]))
    assert wrong([case]) == 0
    group, batch, ones = warm_group(cupy)
    in_new_thread(lambda: group.backward(ones, *batch))
    in_new_thread(lambda: group.forward(*batch, out=ones))
    assert (ones.get() == -1).all()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    torch.cuda.synchronize()


def test_calls_without_tensors_come_after_a_backward_on_torch_s_stream(cupy, torch):
    side = torch.cuda.Stream()
    group, batch, ones = warm_group(cupy, side)
    ids, offsets, ones = map(torch.from_dlpack, (*batch, ones))
    with torch.cuda.stream(side):
        torch.cuda._sleep(2 * 10**8)
        group.backward(ones, ids, offsets)
        group.set(lr=100.0)
        assert (group.read(0) == -1).all()


@pytest.mark.parametrize("placement", ["device", "host"])
@pytest.mark.parametrize("call", ["set", "weights", "forward"])
def test_a_module_s_call_comes_after_a_backward_on_another_stream(torch, call, placement):
    from opforge.torch import EmbeddingTables

    op, table = opforge.load("std.sgd").op(wt="f32"), Table(ROWS, DIM, init=0, placement=placement)
    module, side = EmbeddingTables(op, [table], lr=1.0, device="cuda"), torch.cuda.Stream()
    ids, offsets = torch.arange(ROWS, device="cuda"), torch.arange(ROWS + 1, device="cuda")
    ones = torch.ones(ROWS, DIM, device="cuda")
    for _ in range(2):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(2 * 10**8)
            module(ids, offsets).backward(ones)
    assert not side.query()
    if call == "set":
        module.set(lr=100.0)
        torch.cuda.synchronize()
    with torch.no_grad():
        found = module(ids, offsets) if call == "forward" else module.weights[0]
    assert (found.cpu() == -2).all()


def test_a_function_on_tensors_from_a_thread_that_has_not_used_the_gpu(cupy, torch):
    from opforge.torch import function

    gemm, (given, want, _) = function(opforge.load("std.gemm").op()), product(cupy, 0)
    tensors = [torch.from_dlpack(array) for array in given]
    gemm(*tensors)
    found = in_new_thread(lambda: gemm(*tensors))
    np.testing.assert_array_equal(found.float().cpu().numpy(), want.astype(np.float32))

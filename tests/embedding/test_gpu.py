"""What only a GPU can show: streams, graphs, sharing memory, and very large tables."""

import numpy as np
import pytest

import opforge
from opforge import ArgumentError, BatchError, DeviceError, Table
from opforge.runtime.cache import Binary
from tests.embedding.helpers import arrays, draw, everything, make, ragged, train

pytestmark = pytest.mark.gpu
SHAPES = [(500, 16), (90, 16)]


@pytest.fixture
def cupy():
    import cupy

    return cupy


def on_device(cupy, group, bags=24):
    batch, grad = draw(np.random.default_rng(0), group, ragged(len(group.weights), bags))
    return cupy.asarray(batch.ids), cupy.asarray(batch.offsets), cupy.asarray(grad)


@pytest.mark.parametrize("presort", [False, True])
@pytest.mark.nvidia
def test_graph_replays_follow_new_ids_parameters_and_steps(cupy, presort):
    eager, replayed = (make(False, SHAPES, "std.adam", {"wt": "f16"}) for _ in range(2))
    ids, offsets, grad = on_device(cupy, eager)
    out, stream = cupy.empty_like(grad), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()

    def step(group):
        group.forward(ids, offsets, out=out, presort=presort)
        group.backward(grad)

    with stream:
        step(eager), step(replayed)
        stream.begin_capture()
        step(replayed)
        graph = stream.end_capture()
        for lr in (0.3, 0.02):
            replayed.forward(*on_device(cupy, eager, bags=3000)[:2])  # Outgrows the workspace.
            litter = [cupy.full(size, 255, np.uint8) for size in (64, 512, 2048, 8192) * 8]
            ids[...] = (ids + 1) % 90
            eager.set(lr=lr), replayed.set(lr=lr)
            step(eager)
            graph.launch()
            assert all((block == 255).all() for block in litter)
        assert replayed.step == 3
        assert everything(replayed) == everything(eager)


def test_a_warm_call_neither_waits_nor_allocates_and_uses_the_given_stream(cupy):
    group = make(False, SHAPES)
    ids, offsets, grad = on_device(cupy, group)
    out, stream = cupy.empty_like(grad), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    group.forward(ids, offsets, out=out, stream=stream)
    group.backward(grad, stream=stream)
    stream.synchronize()
    stall = cupy.RawKernel(
        'extern "C" __global__ void stall() { for (auto t = clock64(); clock64() < t + 1e9;); }',
        "stall",
    )
    out.fill(0)
    before = everything(group)
    stall((1,), (1,), (), stream=stream)

    def refuse(size):
        raise AssertionError(f"allocated {size} bytes")

    with cupy.cuda.using_allocator(refuse):
        group.forward(ids, offsets, out=out, stream=stream)
        group.set(lr=0.2, stream=stream)
        group.backward(grad, stream=stream.ptr)
    assert not out.get().any() and not stream.done
    assert group.weights[0].get().tobytes() == before[0]
    stream.synchronize()
    assert out.get().any() and everything(group) != before


def test_a_fault_surfaces_at_a_later_call(cupy):
    group = make(False, SHAPES)
    ids, offsets, grad = on_device(cupy, group)
    group.forward(ids + 500, offsets)
    cupy.cuda.Device().synchronize()
    with pytest.raises(BatchError, match="this call did nothing"):
        group.backward(grad)
    group.backward(grad)
    group.check()
    group.forward(ids + 500, offsets)
    with pytest.raises(BatchError):
        group.check()


def test_torch_tensors_are_shared_and_torch_s_stream_is_used():
    torch = pytest.importorskip("torch")
    group = make(False, SHAPES, variant={"output_type": "bf16"})
    batch, _ = draw(np.random.default_rng(0), group, ragged(2))
    want = group.forward(*arrays(batch)).astype(np.float32)
    ids, offsets = (torch.tensor(array, device="cuda") for array in arrays(batch)[:2])
    late_ids, out = ids * 0, torch.zeros(want.shape, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late_ids.copy_(ids)
        assert group.forward(late_ids, offsets, out=out) is out
        np.testing.assert_array_equal(out.float().cpu().numpy(), want)
    with pytest.raises(ArgumentError, match="grad has the strides"):
        group.backward(out.t().contiguous().t())


def test_a_table_of_more_than_two_to_the_32_elements(cupy):
    rows = 2**25 + 1000
    group = make(False, [Table(rows, 128, init=0)], "std.sgd", {"wt": "f16"}, lr=1)
    ids, offsets = np.array([rows - 1, 2**24 + 5, rows - 1, 999], np.int32), np.arange(5)
    group.backward(np.ones((4, 128), np.float32), ids, offsets)
    assert group.forward(ids, offsets).mean(axis=1).tolist() == [-2, -1, -2, -1]
    assert int(cupy.count_nonzero(group.weights[0][:, 0])) == 3


def test_more_memory_than_there_is():
    with pytest.raises(DeviceError, match=r"need 16,384,000,000,000 bytes, and .* free"):
        make(False, [(10**9, 4096)], "std.sgd")


def test_device_arrays_are_refused_by_the_emulator(cupy):
    with pytest.raises(ArgumentError, match="ids is on device GPU 0"):
        make(True, SHAPES).forward(cupy.arange(2), np.arange(3))


@pytest.mark.nvidia
def test_emitted_source_also_works_through_cupy_s_own_compiler(cupy, monkeypatch):
    device = opforge.load("std.sgd", emulate=False).op()._device
    texts, from_code = [], cupy.RawModule
    monkeypatch.setattr(device, "_modules", {})
    monkeypatch.setattr(device, "compile", lambda source: Binary(source.text, "", False))
    monkeypatch.setattr(
        cupy,
        "RawModule",
        lambda path: texts.append(path) or from_code(code=path, options=("-std=c++17",)),
    )
    train(make(False, SHAPES, variant={"wt": "f16"}), ragged(2))
    assert len(texts) == 5

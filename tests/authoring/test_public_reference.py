"""`op.reference`."""

import numpy as np
import pytest

from opforge import ArgumentError, Table, load, loads
from tests.gemm.support import BF16, normal, product, scales, to_gpu, wide
from tests.needs import need_installed

TRACED = """gemm traced(trace = 2, unread = 0) {
  variant biased in {false, true}
  input a[m, k], w[g, n, k]: e4m3
  input sa[m, k // 128], bias[g, n]: f32
  input sizes[g]: i32
  output y[m, n]: f32
  group m by sizes
  x[m, k] = a[m, k] * sa[m, k // 128]
  z[m, n] = sum(k: x[m, k] * w[g, n, k])
  same[m, n] = z[m, n]
  twice[g, n] = 2 * bias[g, n]
  y[m, n] = if biased then z[m, n] + twice[g, n] else trace * same[m, n]
  positive[m, n] = z[m, n] > 0
}"""
IDS, OFFSETS = np.array([2, 2, 0, 1]), np.array([0, 2, 3, 3, 4])


def gemm_inputs():
    return normal(0, (3, 32)), normal(1, (16, 32)), scales(2, 3), scales(3, 16)


def scaled(a, w, sa, sw):
    return product(a, w) * wide(sa)[0][:, None] * sw


def test_a_gemm_is_unrounded_and_needs_no_device(capsys):
    op, (a, w, sa, sw) = load("std.gemm", target="sm_89").op(), gemm_inputs()
    for given in (a, a.view(np.uint8), np.asfortranarray(a.astype(np.float32))):
        y = op.reference(given, w, sw=sw, sa=sa)
        np.testing.assert_allclose(y, scaled(a, w, sa, sw), rtol=1e-12, strict=True)
    assert "_device" not in vars(op) and capsys.readouterr().err == ""


def test_tensors_of_pytorch():
    need_installed("torch")
    import torch

    a, w, sa, sw = gemm_inputs()
    fp8 = [torch.tensor(x.view(np.uint8)).view(torch.float8_e4m3fn) for x in (a, w)]
    y = (
        load("std.gemm", emulate=True)
        .op()
        .reference(*fp8, torch.tensor(sa, requires_grad=True), sw)
    )
    np.testing.assert_allclose(y, scaled(a, w, sa, sw))


@pytest.mark.nvidia
@pytest.mark.gpu
def test_arrays_on_the_gpu():
    y = load("std.gemm").op().reference(*map(to_gpu, gemm_inputs()))
    np.testing.assert_allclose(y, scaled(*gemm_inputs()))


def test_a_quantizer_gives_its_outputs_in_order():
    x = normal(0, (2, 130), BF16)
    q, s = load("std.quantize_1x128", emulate=True).op().reference(x, bound=0.5)
    assert s.shape == (2, 2) and s[0, 0] == 0.5 / 448
    np.testing.assert_allclose(q[:, :128] * s[:, :1], wide(x)[0][:, :128], atol=1e-12)


def test_a_trace_has_every_equation_in_its_own_shape():
    a, w, sa, bias = (
        normal(0, (5, 130)),
        normal(1, (2, 4, 130)),
        scales(2, (5, 2)),
        scales(3, (2, 4)),
    )
    spec, sizes = loads(TRACED, emulate=True), np.array([2, 3], np.int32)
    trace = spec.op().reference(a, w, sa, sizes, trace=True, trace_=3)
    x = wide(a)[0] * sa.repeat(128, 1)[:, :130]
    z = np.concatenate([product(x[:2], w[0]), product(x[2:], w[1])])
    assert set(trace) == {"x", "z", "same", "y", "positive"}  # This variant has no bias.
    for name, want in {"x": x, "z": z, "same": z, "y": 3 * z}.items():
        np.testing.assert_allclose(trace[name], want, strict=True)
    np.testing.assert_array_equal(trace["positive"], z > 0, strict=True)
    trace = spec.op(biased=True).reference(a, w, sa, bias, sizes, trace=True)
    np.testing.assert_allclose(trace["twice"], 2 * bias)


def test_wrong_arguments_are_named():
    op, (a, w, sa, sw) = load("std.gemm", emulate=True).op(), gemm_inputs()
    for arrays, message in [
        ((a, w, sa), "needs the input sw"),
        ((a, w, sw, sa), r"sa has shape \(16,\)"),
        ((a.view(np.int8), w, sa, sw), "a has dtype int8"),
        ((a, w, [1, 2, 3], sw), "sa is a list"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            op.reference(*arrays)
    grouped, more = loads(TRACED, emulate=True).op(), (np.ones((2, 4, 8)), np.ones((5, 1)))
    with pytest.raises(ArgumentError, match="sizes"):
        grouped.reference(np.ones((5, 8)), *more, np.array([4, 4]))
    adam, tables = load("std.adam", emulate=True).op(), [np.ones((3, 2))] * 2
    for given, named, message in [
        ([(3, 2)], {}, r"tables\[0\] has no weights"),
        (tables, {"grad": np.ones(3)}, r"grad has shape \(3,\); expected \(2, 4\)"),
        (tables, {"state": {"q": 1}}, "state has 'q'; this variant has m, v"),
        (tables, {"state": {"m": [np.ones(3)] * 2}}, r"state\['m'\]\[0\] has shape"),
        (tables + tables[:1], {}, "expected 3 features"),
        (tables, {"rate": 1}, "no parameter rate"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            adam.reference(given, IDS, OFFSETS, lr=1, **named)


def test_steps_of_an_optimizer_and_their_trace():
    op = load("std.rowwise_adagrad", emulate=True).op(pooling="mean")
    tables = [np.arange(6.0).reshape(3, 2), Table(2, 1, init=np.ones((2, 1)), frozen=True)]
    assert op.reference(tables, IDS, OFFSETS, lr=1).tolist() == [[4, 5, 0], [0, 1, 1]]
    given = {"grad": np.array([[2.0, 2, 7], [4, 4, 7]]), "lr": 0.5, "eps": 0}
    step = op.reference(tables, IDS, OFFSETS, **given)
    assert step.weights[0].tolist() == [[-0.5, 0.5], [2, 3], [3.5, 4.5]]
    assert step.state["v"][0].tolist() == [16, 0, 4] and step.gradients[1] is None
    assert step.gradients[0].rows.tolist() == [0, 2] and step.weights[1].tolist() == [[1], [1]]
    trace = op.reference(step.weights, IDS, OFFSETS, state=step.state, trace=True, **given)
    first = {name: each[0].tolist() for name, each in trace.items()}
    assert (first["row"], first["g"], first["v'"]) == ([0, 2], [[4, 4], [2, 2]], [32, 8])
    assert first["coef"] == [0.5, 0.5, 1] and first["gamma"] == [1, 1] and first["r"] == first["g"]
    assert {"norm", "shrink", "rate", "u", "w'"} <= set(trace)


def test_a_group_gives_what_its_next_step_will(emulate):
    op, rng = load("std.adam", emulate=emulate).op(), np.random.default_rng(0)
    tables = [Table(3, 64, init=1, padding_id=0), Table(2, 20, init=1)]
    group, by_rank = op.tables(tables, features=[1, 0], lr=0.1), {"batch_sizes": [[1, 1], [2, 0]]}
    ids = np.array([1, 1, 0, 2])
    for _ in range(2):
        grad = rng.standard_normal(2 * 84).astype(np.float32)
        want = op.reference(group, ids, OFFSETS, grad=grad, **by_rank)
        np.testing.assert_allclose(group.forward(ids, OFFSETS, **by_rank), want.output, atol=1e-6)
        group.backward(grad)
        for table in (0, 1):
            np.testing.assert_allclose(group.read(table), want.weights[table], atol=1e-4)
            np.testing.assert_allclose(group.read(table, "m"), want.state["m"][table], atol=1e-6)

"""`trainable`, on kernels."""

import pytest

import opforge
from opforge.api.gemm_planner import Planner
from opforge.dsl import training
from opforge.dsl.reference import scalars
from opforge.torch import trainable
from tests.hip.machine_code import need_clang

from .fp8_support import E4M3, assert_same, compiled, normal, on_each_device, torch
from .training_support import (
    F,
    M,
    N,
    assert_trains_like,
    leaves,
    operands,
    random_epilogue,
    spec_of,
)

A, W = operands()
BIAS, LABELS = normal(2, N), torch.arange(M) * 3 - 1


def linear(**variant):
    return trainable(opforge.load("std.linear").op(biased=True, y_format="f32", **variant))


def swiglu(a, wg, wu):
    return F.silu(a @ wg.T) * (a @ wu.T)


@on_each_device
@pytest.mark.parametrize("scales", ["row", "block"])
def test_bias_and_residual(device, scales):
    tensors = [A, W, BIAS, normal(3, M, N)]
    ours = linear(residual=True, w_scales=scales)
    errors = assert_trains_like(ours, lambda a, w, b, r: a @ w.T + b + r, tensors, device)
    assert max(errors[-2:]) < 1e-6


@on_each_device
def test_gelu(device):
    op = spec_of("input b[n]: f32; output y[m, n]: bf16; y[m, n] = gelu(z[m, n] + b[n])")
    tensors = [A.bfloat16(), W.bfloat16(), BIAS]
    assert_trains_like(trainable(op), lambda *x: F.gelu(F.linear(*x)), tensors, device)


def test_swiglu(where):
    ours, device = (
        trainable(opforge.load("std.swiglu", **where).op()),
        "cpu" if where["emulate"] else "cuda",
    )
    assert_trains_like(ours, swiglu, [A, W, W.flip(0)], device)


@on_each_device
def test_products_may_be_saved_in_fp8(device):
    ours, saved = trainable(opforge.load("std.swiglu").op(), save_fp8=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert_trains_like(ours, swiglu, [A, W, W.flip(0)], device)
    assert [x.dtype for x in saved if x.shape == (M, N) and x.dtype != torch.float64] == [E4M3] * 2


@on_each_device
def test_cross_entropy(device):
    op = spec_of("""input label[m]: i32; output loss[m]: f32
        top[m] = max(n: z[m, n])
        all[m] = top[m] + log(sum(n: exp(z[m, n] - top[m])))
        own[m] = sum(n: if n == label[m] then z[m, n] else 0)
        loss[m] = if label[m] < 0 then 0 else all[m] - own[m]""")

    def plain(a, w, label):
        return F.cross_entropy(a @ w.T, label, reduction="none", ignore_index=-1)

    assert_trains_like(trainable(op), plain, [A, W, LABELS], device)


@on_each_device
@pytest.mark.parametrize("seed", range(2))
def test_random_epilogues(device, seed):
    body, plain, tensors = random_epilogue(seed)
    assert_trains_like(trainable(spec_of(body)), plain, tensors, device)


@on_each_device
def test_neighbours_and_an_output_that_is_not_used(device):
    op = spec_of("""output gated[m, n // 2], wild[m, n]: f32
        gated[m, n // 2] = silu(z[m, n // 2 * 2]) * z[m, n // 2 * 2 + 1]
        wild[m, n] = sqrt(z[m, n])""")
    ours = trainable(op)
    assert_trains_like(
        lambda a, w: ours(a, w)[0], lambda a, w: swiglu(a, w[::2], w[1::2]), [A, W], device
    )


@on_each_device
def test_a_batch(device):
    ours = trainable(opforge.load("std.gemm_batched").op(y_format="f32"))
    assert_trains_like(
        ours, lambda a, w: a @ w.mT, [torch.stack([A, -A]), torch.stack([W, 2 * W])], device
    )


@pytest.mark.parametrize(("target", "scales"), [("gfx942", "block"), ("gfx950", "row")])
def test_the_backward_builds_for_amd(target, scales, tmp_path):
    need_clang()
    op = opforge.load("std.swiglu_linear", target=target, emulate=True)
    text = training.format_training(op.op(w_scales=scales, biased=True)._expected)
    specs = opforge.loads(text, target=target)
    for name in ("swiglu_linear_backward", "transpose", "weight_gradient"):
        assert any(file.suffix == ".hsaco" for file in specs.op(name).build(tmp_path))


@on_each_device
def test_tiny_gradients_keep_their_precision_and_an_overflow_shows(device):
    def gradients(dy):
        tensors = leaves([A, W, BIAS], device)
        return torch.autograd.grad(linear()(*tensors), tensors, dy.to(device))

    dy = normal(4, M, N)
    assert_same([x * 2.0**70 for x in gradients(dy * 2.0**-70)], gradients(dy))
    assert not any(x.any() for x in gradients(dy * 0))
    dy[3, 5] = torch.inf
    assert not any(x.isfinite().all() for x in gradients(dy))


@on_each_device
def test_no_rows(device):
    tensors = leaves([A[:0], W, BIAS], device)
    linear()(*tensors).sum().backward()
    assert all(x.grad.shape == x.shape and not x.grad.any() for x in tensors)


@on_each_device
def test_compiled_with_dynamic_sizes(device):
    ours = linear()
    traced = compiled(lambda *tensors: ours(*tensors).relu_(), device, dynamic=True)
    for rows in (M, M - 8):
        tensors = leaves([A[:rows], W, BIAS], device)
        got, want = traced(*tensors), ours(*tensors).relu_()
        assert_same(*([y, *torch.autograd.grad(y.sum(), tensors)] for y in (got, want)))


def test_misuse():
    ours, (a, w, bias) = linear(), leaves([A, W, BIAS], "cpu")
    for arguments, message in [
        ((a, w, bias, bias), r"takes 3 inputs, not 4; call it with \(a, w, bias\)"),
        ((a.double(), w, bias), "a has dtype torch.float64; expected torch.bfloat16"),
        ((a, w.to(torch.float8_e4m3fn), bias), "w has dtype torch.float8_e4m3fn"),
        ((a, w[:, 1:], bias), r"w has shape \(136, 47\); expected \(any, 48\)"),
        ((a, w, bias.to("meta")), "bias is on device meta, but a is on cpu"),
    ]:
        with pytest.raises(opforge.ArgumentError, match=message):
            ours(*arguments)
    with pytest.raises(opforge.OpforgeError, match="has no derivative: create_graph is on"):
        torch.autograd.grad(ours(a, w, bias).sum(), a, create_graph=True)
    with pytest.raises(opforge.ArgumentError, match="op is a QuantizerOp; expected a GemmOp"):
        trainable(opforge.load("std.quantize_row").op())
    with pytest.raises(opforge.ArgumentError, match="keep has 'sx', which is no input of gemm"):
        trainable(opforge.load("std.gemm").op(), keep="sx")
    ruled = spec_of(
        'require alpha > 0 because "why"; output y[m, n]: f32; y[m, n] = alpha * z[m, n]'
    )
    with pytest.raises(opforge.ArgumentError, match="why"):
        trainable(ruled)(a, w, alpha=-1)


def test_a_new_number_of_tokens_is_not_planned_again(monkeypatch):
    def step(rows):
        linear()(*leaves([A[:rows], W, BIAS], "cpu")).sum().backward()

    step(M)
    monkeypatch.setattr(Planner, "program", lambda *_: pytest.fail("it was planned again"))
    step(M - 2)


def test_rules_are_not_compiled_again_for_each_call(monkeypatch):
    body = 'require alpha > 0 because "why"; output y[m, n]: f32; y[m, n] = alpha * z[m, n]'
    ours, (a, w) = trainable(spec_of(body)), leaves([A, W], "cpu")
    ours(a, w, alpha=1)
    monkeypatch.setattr(scalars, "_python", lambda *_: pytest.fail("they were compiled again"))
    with pytest.raises(opforge.ArgumentError, match="why"):
        ours(a, w, alpha=-1)

"""`opforge.testing.check` passes right functions, and fails those that are slightly wrong."""

import math
from functools import partial

import numpy as np
import pytest

from opforge import ArgumentError, OpforgeWarning, load, loads
from opforge.testing import check
from tests.gemm.support import BF16, E4M3
from tests.needs import need_installed

GELU = """import std.act (gelu)
gemm fused(alpha = 1) {
  input a[m, k], w[n, k]: e4m3
  input sa[m], sw[n], bias[n]: f32
  output y[m, n]: bf16
  z[m, n] = alpha * sum(k: a[m, k] * sa[m] * w[n, k] * sw[n]) + bias[n]
  y[m, n] = gelu(z[m, n])
}"""
SMALL = {"m": 40, "n": 48, "k": 144}


def exact_gelu(z):
    return z * np.vectorize(math.erfc)(-z / 2**0.5) / 2


def fused(a, w, sa, sw, bias, alpha, activation=exact_gelu):
    return activation(alpha * (a * sa[:, None]) @ (w * sw[:, None]).T + bias)


def quantize(x, floor=1e-12, largest=448, block=128, store=lambda q: q):
    tops = [abs(part).max(1) for part in np.split(x, range(block, x.shape[1], block), 1)]
    s = np.maximum(np.stack(tops, 1), floor) / largest
    return store(x / s.repeat(block, 1)[:, : x.shape[1]]), s


def adam(w, g, m, v, step, lr, b1, b2, eps, wd, root=None, decay=1, late=0):
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    unbiased = v / (1 - b2 ** (step + late))
    below = root(unbiased, eps) if root else unbiased**0.5 + eps
    return w * (1 - decay * lr * wd) - lr * m / (1 - b1**step) / below, m, v


@pytest.fixture(scope="module")
def gemm(emulate):
    return loads(GELU, emulate=emulate).op()


@pytest.fixture(scope="module")
def quantizer(emulate):
    return load("std.quantize_1x128", emulate=emulate).op()


@pytest.fixture(scope="module")
def optimizer(emulate):
    return load("std.adam", emulate=emulate).op()


def test_right_functions_pass(gemm, quantizer, optimizer):
    check(gemm, fused, sizes=SMALL)
    check(gemm, lambda *inputs: fused(*inputs, 1).astype(BF16), sizes=SMALL)
    check(quantizer, quantize)
    check(quantizer, partial(quantize, store=lambda q: q.clip(-448, 448).astype(E4M3)))
    check(optimizer, adam)


def test_right_functions_of_pytorch_pass(gemm, quantizer, optimizer):
    need_installed("torch")
    import torch

    def linear(a, w, sa, sw, bias):
        z = torch.nn.functional.linear(a.float() * sa[:, None], w.float() * sw[:, None], bias)
        return torch.nn.functional.gelu(z).bfloat16()

    def blocks(x):
        s = (x := x.view(len(x), -1, 128)).abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return {"s": s, "q": (x / s).to(torch.float8_e4m3fn).flatten(1)}

    def in_place(w, m, v, g, step, lr, b1, b2, eps, wd):
        settings = {"lr": lr, "betas": (b1, b2), "eps": eps, "weight_decay": wd}
        w.grad, theirs = g, torch.optim.AdamW([w], **settings)
        theirs.state[w] = {"step": torch.tensor(step - 1.0), "exp_avg": m, "exp_avg_sq": v}
        theirs.step()

    check(gemm, linear, sizes=SMALL)
    with pytest.warns(OpforgeWarning, match="only whole blocks"):
        check(quantizer, blocks)
    check(optimizer, in_place)


def tanh_gelu(z):
    return z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2


@pytest.mark.parametrize(
    "wrong",
    [
        partial(fused, activation=tanh_gelu),
        partial(fused, activation=lambda z: 1.002 * exact_gelu(z)),
        lambda a, w, sa, sw, bias: fused(a, w, sa, sw, abs(bias), 1),
        lambda a, w, sa, sw, bias, alpha: fused(a, w, sa, sw, alpha * bias, alpha),
        lambda a, w, sa, sw, bias: fused(a[:, :-1], w[:, :-1], sa, sw, bias, 1),
    ],
    ids=["tanh", "a factor", "sign", "alpha", "last k"],
)
def test_a_slightly_wrong_gemm_fails(gemm, wrong):
    with pytest.raises(
        AssertionError, match=r"(?s)y differs .* follow the spec, .* z\[\d+, \d+\] = "
    ):
        check(gemm, wrong, sizes=SMALL)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"floor": 1e-10}, "s"),
        ({"largest": 447.9}, "s"),
        ({"block": 127}, "s"),
        ({"store": lambda q: (0.999 * q).astype(E4M3)}, "q"),
    ],
)
def test_a_slightly_wrong_quantizer_fails(quantizer, change, name):
    with pytest.raises(AssertionError, match=f"\n{name} differs"):
        check(quantizer, partial(quantize, **change))


@pytest.mark.parametrize(
    "change",
    [{"root": lambda v, eps: (v + eps * eps) ** 0.5}, {"decay": 0.9}, {"late": 1}],
    ids=["epsilon", "decay, which is off by default", "step"],
)
def test_a_slightly_wrong_optimizer_fails(optimizer, change):
    with pytest.raises(AssertionError, match=r"(?s)w' differs .* m'\[d\] = "):
        check(optimizer, partial(adam, **change), lr=1e-3)


def test_a_lookup(emulate):
    op = load("std.tables", emulate=emulate).op(pooling="sqrt", weighted=True)

    def pooled(w, ids, offsets, sample_weights, power=0.5):
        bags = np.split(w[ids] * sample_weights[:, None], offsets[1:-1])
        return np.stack([bag.sum(0) / max(len(bag), 1) ** power for bag in bags])

    check(op, pooled)
    with pytest.raises(AssertionError, match=r"(?s)output differs .* ids = \["):
        check(op, partial(pooled, power=0.5001))


def test_wrong_kernels_are_told_from_a_wrong_function():
    op = load("std.quantize_1x128", emulate=True).op()
    run = op._run
    vars(op)["_run"] = lambda *values, **_: run(*values[:-1], 1.0)  # Another bound.
    with pytest.raises(AssertionError, match="The kernels do not follow the spec"):
        check(op, quantize)
    check(op, quantize, rtol=1e9, atol=1e9)


def test_nan_on_both_sides_is_no_match():
    text = "quantizer q {\ninput x[m, n]: f32\noutput y[m, n]: f32\ny[m, n] = log(x[m, n])\n}"
    op = loads(text, emulate=True).op()
    with pytest.raises(AssertionError, match=r"(?s)not finite .* y makes NaN"):
        check(op, np.log)
    check(op, np.log, inputs={"x": np.linspace(0.1, 9, 328)[None]})


def test_a_quotient_by_what_overflows_f32_may_be_zero():
    text = "quantizer q {\ninput x[m, n]: f32\noutput y[m, n]: f32\ny[m, n] = silu(x[m, n])\n}"
    op, x = loads(f"import std.act (silu)\n{text}", emulate=True).op(), np.linspace(-110, -80, 328)
    check(op, lambda x: x / (1 + np.exp(-x)), inputs={"x": x[None]})


@pytest.mark.parametrize(
    ("function", "named", "message"),
    [
        (
            lambda x, eps: x,
            {},
            r"takes eps, which the op lacks. It gets \(x\), and by name any of: bound",
        ),
        (lambda x: x, {}, "gives no s"),
        (lambda x: (x, x), {}, r"s has shape \(150, 384\); expected \(150, 3\)"),
        (lambda x: None, {}, "must give q, s"),
        (lambda x: 1 / 0, {}, "on NumPy arrays, ZeroDivisionError"),
        (quantize, {"limit": 1}, "no parameter limit"),
        (quantize, {"inputs": {"y": np.ones(1)}}, "no input y"),
        (3, {}, "expected a NumPy or PyTorch function"),
    ],
)
def test_misuse_is_named(function, named, message):
    with pytest.raises(ArgumentError, match=message):
        check(load("std.quantize_1x128", emulate=True).op(), function, **named)

"""`opforge run`: results that are not finite, and its flags."""

import re
from dataclasses import replace

import numpy as np
import pytest

from opforge import loads
from opforge.dsl import products
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.reference.blame import not_finite
from opforge.dsl.reference.tensors import Call
from opforge.verify.tensors import verify

CENTERED = """optimizer centered(lr = 0.1, b = 0.9, eps = 1e-8) {
  state m[d]: f32 = 0
  state v[d]: f32 = 0
  m'[d] = b * m[d] + (1 - b) * g[d]
  v'[d] = b * v[d] + (1 - b) * g[d]^2
  var[d] = m'[d]^2 - v'[d]
  w'[d] = w[d] - lr * g[d] / (sqrt(var[d]) + eps)
}"""
GROWING = """optimizer growing(rate = 1) {
  state v: f32 = 1
  v' = rate * v
  w'[d] = w[d] + g[d] / v'
}"""
LOGS = """gemm logs {
  input a[m, k], w[n, k]: e4m3
  output y[m, n]: bf16
  z[m, n] = sum(k: a[m, k] * w[n, k])
  y[m, n] = log(z[m, n])
}"""


def quantizer(body, dtype="f32"):
    return f"quantizer q(c = 1) {{\ninput x[m, n]: f32\noutput y[m, n]: {dtype}\n{body}\n}}"


@pytest.fixture
def run(cli, tmp_path, emulate):
    def with_text(text, *flags, **arrays):
        (tmp_path / "spec.op").write_text(text)
        np.savez(tmp_path / "in.npz", **arrays)
        flags += ("--emulate",) * emulate + ("--inputs", tmp_path / "in.npz") * bool(arrays)
        status, out, err = cli("run", tmp_path / "spec.op", *flags)
        return status, (out + err).replace(f"{tmp_path}/", "")

    return with_text


def number(name, text):
    return float(re.search(rf"{re.escape(name)} = ([^\s,]+)", text)[1])


def test_an_optimizer_names_the_equation_and_its_operands(run):
    arrays = {"ids": np.array([4]), "offsets": np.array([0, 1]), "table0": np.ones((5, 64))}
    status, out = run(CENTERED, grad=np.full((1, 64), 2.0), **arrays)
    assert status == 1 and "matches" not in out and "NOT FINITE in 64 of 320" in out
    assert "spec.op:7:31: error: w' makes NaN" in out and "at table 0, row=4, d=0" in out
    assert "sqrt(var[d]) = NaN" in out and "var[d] = -0.36, from line 6" in out
    assert "m'[d] = 0.2, from line 4" in out and out.endswith("not finite at step 1\n")


def test_steps_reach_an_overflow_that_only_f32_has(run):
    flags = "--param", "rate=1e10", "--size", "tables=1,rows=3,dim=64,batch=8"
    assert run(GROWING, *flags)[0] == 0
    status, out = run(GROWING, *flags, "--steps", "9", "--trace")
    assert status == 1 and "v' makes an infinity in f32, though not in float64" in out
    assert "rate * v = inf" in out and "v = 1e+30" in out and out.endswith("at step 4\n")
    assert re.search(r"step 2 .*?v' +1e\+20 +1e\+20 +1e\+20\n", out, re.S) and "step 5" not in out


def test_a_state_may_start_at_infinity_and_is_still_compared(run, monkeypatch):
    text = GROWING.replace("f32 = 1", "f32 = inf").replace("rate * v", "min(v, rate)")
    flags = "--size", "tables=1"
    status, out = run(text, *flags)
    assert status == 0 and "not finite as an input or the spec asks" in out
    monkeypatch.setitem(BUILTINS, "min", replace(BUILTINS["min"], numpy=lambda v, x: 2 * x))
    assert re.search("v of table 0 .* MISMATCH", run(text, *flags)[1])


def test_a_gemm_at_chosen_sizes_with_a_trace(run):
    status, out = run(LOGS, "--size", "m=7,n=16,k=32", "--trace")
    assert status == 1 and "spec.op:5:13: error: y makes NaN" in out
    assert number("z[m, n]", out.partition("log(z[m, n]) = NaN")[2]) < 0
    assert re.search(r"\n  y .* \d+ NaN of 112\n", out) and re.search(r"\n  z [^N]*\n", out)


def test_a_store_that_overflows_and_an_input_that_is_not_finite(run):
    text, x = quantizer("y[m, n] = c * x[m, n]", "f16"), np.ones((2, 8), np.float32)
    x[1, 3] = 7e4
    status, out = run(text, x=x)
    assert status == 1 and "y makes an infinity when it is stored as f16" in out
    assert "at m=1, n=3" in out and "70000, and the largest f16 is 65504" in out
    x[1, 3] = np.nan
    status, out = run(text, x=x)
    assert status == 0 and "ok, with 1 not finite" in out


def test_a_pooled_output_that_overflows(cli, tmp_path):
    arrays = {"ids": np.array([0, 0]), "offsets": np.array([0, 2]), "table0": np.full((1, 8), 4e4)}
    np.savez(path := tmp_path / "in.npz", **arrays)
    status, out, _ = cli("run", "std.sgd", "--emulate", "--set=output_type=f16", "--inputs", path)
    assert status == 1 and "the reference is 80000, and the largest f16 is 65504" in out


def blamed(body, x):
    op = loads(quantizer(body), emulate=True).op()
    return not_finite(Call(op._ir, {"x": np.array(x, float)}, {}).sheets())


@pytest.mark.parametrize(
    ("body", "x", "words"),
    [
        # The first NaN is not the one that is kept.
        ("r[m, n] = sqrt(x[m, n])\ny[m, n] = if x[m, n] > 0 then r[m, n] else log(x[m, n])",
         [[1, -1]], ["y makes NaN", "log(x[m, n]) = NaN", "n=1"]),
        ("r[m, n] = 1 / x[m, n]\ny[m, n] = x[m, n] / max(n: r[m, n]) * sum(n: r[m, n])",
         [[1, 1], [1, 0]], ["r makes an infinity", "at m=1, n=1", "x[m, n] = 0", "so y is NaN"]),
        ("y[m, n] = log(x[m, n])", [[np.nan, -2]], ["n=1", "x[m, n] = -2"]),
        ("y[m, n] = exp(x[m, n]) / (1 + exp(x[m, n]))", [[100]], ["in f32", "exp(x[m, n]) = inf"]),
        ("y[m, n] = x[m, n] / sqrt(x[m, n]^2)", [[1e-30]], ["in f32", "sqrt(x[m, n]^2.0) = 0"]),
        ("z[m, n] = if x[m, n] > 0 then x[m, n] else -inf\ny[m, n] = z[m, n] - max(n: z[m, n])",
         [[1, -1], [-1, -1]], ["y makes NaN", "at m=1, n=0", "z[m, n] = -inf"]),
    ],
)  # fmt: skip
def test_the_operation_that_made_a_result_is_blamed(body, x, words):
    text = blamed(body, x)
    assert [word for word in words if word not in text] == [], text


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y[m, n] = 1 / (1 + exp(x[m, n]))", [[1000]]),
        ("y[m, n] = x[m, n] * 0", [[np.inf]]),
        ("y[m, n] = 2 * (if x[m, n] > 0 then x[m, n] else -inf)", [[-1]]),
    ],
)
def test_what_no_result_shows_or_what_was_asked_for_is_not_blamed(body, x):
    assert blamed(body, x) == ""


def test_a_block_scale_and_a_group_are_named():
    text = """gemm g {
      input a[m, k], w[g, n, k]: e4m3
      input s[g, k // 128]: f32
      input sizes[g]: i32
      output y[m, n]: f32
      group m by sizes
      y[m, n] = sum(k: a[m, k] * w[g, n, k] * sqrt(s[g, k // 128]))
    }"""
    arrays = {"a": np.ones((5, 256)), "w": np.ones((2, 3, 256)), "sizes": np.array([2, 3])}
    call = Call(loads(text, emulate=True).op()._ir, arrays | {"s": np.array([[1, 1], [1, -4]])}, {})
    text = not_finite(call.sheets())
    assert "at g=1, m=2, n=0" in text and "s[k // 128] = -4" in text


def test_the_reference_sees_a_fault_of_the_pass_that_finds_products(monkeypatch):
    chain = products._chain
    monkeypatch.setattr(products, "_chain", lambda factors, loc: chain(factors[:1], loc))
    text = LOGS.replace("w[n, k])", "w[n, k] * 2)").replace("log(", "abs(")
    assert not verify(loads(text, emulate=True).op(), None, {}, 0)[0].ok


@pytest.mark.parametrize("family", ["quantizer", "optimizer"])
def test_math_fast_widens_the_tolerance_and_nothing_else_does(cli, tmp_path, monkeypatch, family):
    for name in ("tanh", "fast tanh"):  # So the kernels are off by as much as the hardware may be.
        off = replace(BUILTINS[name], numpy=lambda x: np.tanh(x) + 2.0**-11)
        monkeypatch.setitem(BUILTINS, name, off)
    text = quantizer("y[m, n] = tanh(x[m, n])")
    text = text if family == "quantizer" else "optimizer o { w'[d] = w[d] - tanh(g[d]) }"
    for mode, status in (("fast", 0), ("precise", 1)):
        (tmp_path / "spec.op").write_text(f"math {mode}\n{text}")
        size = "m=4" if family == "quantizer" else "tables=1"
        assert cli("run", tmp_path / "spec.op", "--emulate", "--size", size)[0] == status


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("std.gemm --steps 2", "has no steps"),
        ("std.gemm --size rows=2", "no size 'rows'; its sizes are m, n, k"),
        ("std.sgd --size m=2", "its sizes are tables, rows, dim, batch, bag"),
        ("std.gemm --size m=1M,n=1M", "the reference takes at most"),
        ("std.sgd --size rows=1G", "the reference takes at most"),
        ("std.sgd --size rows=2 --inputs x.npz", "leave --size out"),
    ],
)
def test_flags_that_do_not_fit(cli, flags, message):
    status, _, err = cli("run", "--emulate", *flags.split())
    assert status == 1 and message in err

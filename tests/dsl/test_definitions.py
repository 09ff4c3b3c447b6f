"""Constants, a spec's own names beside built-in ones, casts, and `math`."""

import math

import pytest

from opforge.dsl.loader import load_module
from opforge.dsl.printing import format_expr
from opforge.dsl.resolve import resolve
from tests.dsl.helpers import assert_valid, op_of, optimizer


def update(value, before="", body="", params="lr", arch="sm_90", **choices):
    op = op_of(f"{before}\n" + optimizer(f"{body}\nw'[d] = {value}", params), arch, **choices)
    assert_valid(op)
    return format_expr(op.optimizer.equations[-1].expr)


@pytest.mark.parametrize(
    ("value", "folded"),
    [
        ("round(2.5) + round(-3.5) + round(0.51)", -1),
        ("atan2(1, -1)", 0.75 * math.pi),
        ("sin(pi / 2) + cos(pi) + expm1(1e-20)", 1e-20),
        ("min(inf, 3) + max(-inf, 4) + 1 / inf", 7),
        ("if isfinite(-inf) or not isfinite(3) then 1 else 2", 2),
        ("cast(257, bf16) + cast(1e9, e4m3)", 256 + 448),
        ("cast(300, i8) + cast(-2.5, i64) + cast(-1e9, i16)", 127 - 2 - 32768),
        ("floor(-7 / 2) + 7 // 2", -1),
    ],
)
def test_builtins_fold(value, folded):
    assert float(update(value)) == pytest.approx(folded, abs=0)


def test_constants_and_fns_use_each_other_in_any_order():
    before = "top = twice(half) * largest(e4m3)\nfn twice(x) = x * two\nhalf = 0.5; two = 2"
    assert update("top * g[d]", before) == "448.0 * g[d]"
    assert update("top * g[d]", before, arch="gfx942") == "240.0 * g[d]"
    assert update("f(3)", "x = 10\nfn f(x) = x") == "3.0"


def test_constants_serve_as_defaults_in_rules_and_in_other_files(tmp_path):
    (tmp_path / "shared.op").write_text("tiny = 1e-3\nhidden = 4\nfn grown(x) = hidden * x")
    body = 'require eps >= tiny because "why"\nw\'[d] = grown(eps) + hidden'
    text = "import shared (tiny, grown)\nhidden = 5\n" + optimizer(body, "eps = 2 * tiny")
    (tmp_path / "main.op").write_text(text)
    op = resolve(load_module(tmp_path / "main.op"), None, "sm_90", {})
    assert op.params[-1].default == 2e-3
    assert format_expr(op.constraints[-1].condition) == "eps >= 0.001"
    assert format_expr(op.optimizer.equations[-1].expr) == "4.0 * eps + 5.0"


@pytest.mark.parametrize("name", ["sin", "round", "cast", "isfinite", "exp", "largest", "extern"])
def test_a_fn_comes_before_a_builtin(name):
    assert update(f"{name}(lr, 2)", f"fn {name}(a, b) = a + b") == "lr + 2.0"


@pytest.mark.parametrize("name", ["pi", "inf", "math", "extern", "sin"])
def test_a_value_comes_before_a_builtin_or_a_keyword(name):
    assert update(name, params=name) == name
    assert update(name, body=f"{name} = 3") == update(name, f"{name} = 3") == "3.0"
    assert update(name, body=f"state {name}: f32\n{name}' = {name} + 1") == name
    chosen = update(f"if v == {name} then 1 else 2", body=f"variant v in {{a, {name}}}", v=name)
    assert chosen == "1.0"


def test_an_import_keeps_the_builtins_of_its_own_file():
    assert "exp(" in update("sigmoid(lr)", "import std.act (sigmoid)\nfn exp(x) = x")


def test_a_cast_follows_the_variant_and_the_target():
    body = "variant t in {bf16, e4m3}"
    assert update("cast(g[d], t)", body=body) == "cast(g[d], bf16)"
    assert update("cast(g[d], t)", body=body, t="e4m3", arch="gfx942") == "cast(g[d], e4m3fnuz)"


def test_math_is_a_blocks_own_or_else_its_files():
    value, body = "exp(g[d]) + exp(0)", "variant m in {precise, fast}\nmath m"
    assert (
        update(value, "math fast") == update(value, body=body, m="fast") == "fast exp(g[d]) + 1.0"
    )
    assert update(value, "math fast", body) == update(value) == "exp(g[d]) + 1.0"

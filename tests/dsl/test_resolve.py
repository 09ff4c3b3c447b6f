"""From accepted specs to the IR: folding, variants, rules, schedules and imports."""

import pickle
import time

import pytest

from opforge.dsl import ir, reference
from opforge.dsl.loader import load_module, module_from_text, standard_specs
from opforge.dsl.platforms import VENDOR_OF
from opforge.dsl.printing import format_expr, format_op
from opforge.dsl.resolve import resolve
from opforge.errors import SpecError, VariantError
from tests.dsl.helpers import EXAMPLES, assert_valid, embedding, gemm, op_of, optimizer

VENDOR_RULE = """variant cache in {like_table, f32}
on hip prefer cache == f32 because "narrow f16 stores to host memory have run 500x slower on ROCm"
"""
CONTRACT = [EXAMPLES / f"{name}.op" for name in ("rowwise_adagrad", "norm_lion", "swiglu")]


@pytest.mark.parametrize("spec", [*CONTRACT, *standard_specs()], ids=str)
def test_shipped_specs_resolve_on_every_platform(spec):
    module = load_module(spec)
    for name in module.ops:
        for arch in VENDOR_OF:
            op = resolve(module, name, arch, {})
            assert_valid(op)
            assert pickle.loads(pickle.dumps(op)) == op
    assert all(name in str(module) for name in module.ops)


def test_printed_ir():
    choices = {"wt": "f16", "decay": "decoupled", "pooling": "mean", "weighted": True}
    assert format_op(resolve(load_module(CONTRACT[0]), None, "sm_90", choices)) == (
        """embedding tbe {
  variant wt = f16
  variant pooling = mean
  variant weighted = true
  variant decay = decoupled
  param lr
  param eps = 1e-08
  param wd = 0.0
  table w[d]: f16 round stochastic
  output: f32
  pooled = true
  coef = sample_weight / real(bag_len)
  update rowwise_adagrad {
    state h: f32 = 0.0
    h' = h + mean(d: g[d]^2.0)
    keep = 1.0 - lr * wd
    w'[d] = keep * w[d] - lr * g[d] / (sqrt(h') + eps)
  }
}
"""
    )


@pytest.mark.parametrize(
    ("text", "folded"),
    [
        ("-2^2", "-4.0"),
        ("2^3^2", "512.0"),
        ("2^-1 + 7 / 2", "4.0"),
        ("-7 // 2 + -7 % 2", "-3.0"),
        ("max(1, 5, 3) + pow(2, 3) + int(2.9)", "15.0"),
        ("largest(e4m3)", "448.0"),
        ("(1 * lr + 0) / 1", "lr"),
        ("lr - (lr - 1)", "lr - (lr - 1.0)"),
        ("(-lr)^2 - -lr^2", "(-lr)^2.0 - -lr^2.0"),
        ("if step > 1 then 2 else step", "if step > 1 then 2.0 else real(step)"),
        ("if step in {1, 2} and true then lr else 0", "if step == 1 or step == 2 then lr else 0.0"),
        ("if 1 > 2 then 1 / 0 else lr", "lr"),
        ("mean(j: w[j] * sum(i: g[i]))", "mean(d: w[d] * sum(d: g[d]))"),
    ],
)
def test_folding(text, folded):
    (equation,) = op_of(optimizer(f"w'[d] = {text}")).optimizer.equations
    assert format_expr(equation.expr) == folded


@pytest.mark.parametrize(
    "name", ["state", "key", "input", "read", "global", "in", "on", "gemm", "int", "__global__"]
)
def test_keywords_are_names(name):
    for body, params in [
        (f"{name} = lr * 2\nw'[d] = {name} * w[d]", "lr"),
        (f"state {name}[d]: f32\n{name}'[d] = {name}[d] + 1\nw'[d] = {name}'[d]", ""),
        (f"w'[d] = (w[d] *\n{name})", name),
        (f"variant {name} in {{on, {name}2}}\nw'[d] = if {name} == on then 1 else 2", ""),
    ]:
        assert name in format_op(op_of(optimizer(body, params)))


def test_unused_state_read_and_aggregate_are_dropped():
    module = load_module("std.rowwise_adagrad")
    plain, decayed = (resolve(module, None, "sm_90", {"decay": d}) for d in ("l2", "global"))
    assert ([s.name for s in plain.optimizer.states], plain.optimizer.read) == (["v"], None)
    assert [s.name for s in decayed.optimizer.states] == ["v", "last"]
    assert "last" in ir.inputs_of(decayed.optimizer.read)
    module = load_module("std.rowwise_adagrad_counter")
    for mode, count in (("equal", 0), ("tail_increase", 1)):
        assert len(resolve(module, None, "sm_90", {"lr_mode": mode}).optimizer.aggregates) == count


def test_a_state_that_is_only_written_stays():
    op = op_of(optimizer("state a: i32\nstate b: f32\na' = a + 1\nw'[d] = w[d]"))
    assert [state.name for state in op.optimizer.states] == ["a"]


def test_equations_never_shadow_the_other_blocks_parameters():
    text = "embedding e(c = 2) {\ntable emb[j]: f32\nlr = c * c\ncoef = lr + 1\nupdate o\n}\n"
    op = op_of(text + optimizer("c = lr * lr\nw'[d] = c * w[d]"))
    assert_valid(op)
    assert [e.name for e in (*op.coef.equations, *op.optimizer.equations)] == ["lr2", "c2", "w'"]


@pytest.mark.parametrize("text", [embedding(VENDOR_RULE), VENDOR_RULE + embedding("")])
def test_prefer_moves_only_the_default(text):
    assert op_of(text).variant == ir.Variant((("cache", "like_table"),), ())
    moved = op_of(text, "gfx942").variant
    assert moved.values == (("cache", "f32"),)
    assert "500x slower" in moved.reasons[0]
    assert op_of(text, "gfx942", cache="like_table").variant == op_of(text).variant


def test_require_moves_defaults_and_refuses_conflicts():
    text = embedding("""variant a in {x, y}
    variant bits in {4, 8, -1}
    variant t in {f16, f32}
    require a == y or bits > 4 because "x needs room"
    require largest(t) > 1e5 because "large values"
    coef = bits""")
    assert op_of(text).variant.values == (("a", "x"), ("bits", "8"), ("t", "f32"))
    assert op_of(text, bits=-1).coef.result.value == -1.0
    with pytest.raises(VariantError, match=r"(?s)a=x, bits=4.*x needs room.*of bits .*: 8"):
        op_of(text, a="x", bits=4)


@pytest.mark.parametrize(
    ("op", "arch", "choices", "message"),
    [
        ("sdg", "sm_90", {}, "did you mean `sgd`"),
        (None, "sm_70", {}, "unknown architecture"),
        (None, "sm_90", {"poolng": "sum"}, "did you mean `pooling`"),
        (None, "sm_90", {"lr": 1}, "it is a parameter"),
        (None, "sm_90", {"pooling": "min"}, "Legal values: sum, mean, sqrt, none, max"),
    ],
)
def test_wrong_requests(op, arch, choices, message):
    with pytest.raises(VariantError, match=message):
        resolve(load_module("std.sgd"), op, arch, choices)


def test_several_ops_need_a_name():
    with pytest.raises(VariantError, match="choose one of e, o"):
        op_of(embedding("") + optimizer("w'[d] = 0"))


def test_dtypes_follow_the_platform():
    op = resolve(load_module(CONTRACT[2]), None, "gfx942", {})
    assert op.outputs[0].dtype.name == "e4m3fnuz"
    assert "/ 240.0" in format_op(op)
    assert "its matrix cores use FNUZ" in op.variant.reasons[0]


def test_fp8_is_fnuz_on_gfx942_only_and_the_user_is_told():
    text = gemm("y[m, n] = sum(k: a[m, k] * b[n, k]) / largest(e4m3)")
    fnuz, ocp = op_of(text, "gfx942"), op_of(text, "gfx950")
    assert (fnuz.inputs[0].dtype.name, ocp.inputs[0].dtype.name) == ("e4m3fnuz", "e4m3")
    assert "/ 240.0" in format_op(fnuz) and "/ 448.0" in format_op(ocp)
    assert "on gfx942 e4m3 is e4m3fnuz" in fnuz.variant.reasons[0] and not ocp.variant.reasons
    with pytest.raises(SpecError, match=r"t.op:2:25: error: gfx950 has no e4m3fnuz"):
        op_of(text.replace("e4m3", "e4m3fnuz"), "gfx950")


def test_a_default_follows_the_platform():
    text = "optimizer o(top = largest(e4m3) / 2) { w'[d] = min(w[d], top) }"
    tops = [op_of(text, arch).params[-1] for arch in ("sm_90", "gfx942")]
    assert [(top.name, top.default) for top in tops] == [("top", 224), ("top", 120)]


def test_gemm_roles_products_and_inputs():
    text = """gemm g {
      variant scale in {row, block}
      input right[j, p], left[i, p]: e5m2
      input r[i], s[i, p // 256], y_acc: f32
      output y[i, j]: f32
      x[i, p] = left[i, p] * (if scale == row then r[i] else s[i, p // 256])
      y[i, j] = sum(p: right[j, p] * x[i, p]) * sum(p: x[i, p] * right[j, p]) + y_acc
    }"""
    for scale, block_scale in (("row", None), ("block", "s[m, k // 256]")):
        op = op_of(text, scale=scale)
        (product,) = op.products
        assert (product.name, product.left, product.right) == ("y_acc2", "left", "right")
        assert (product.block_scale and format_expr(product.block_scale)) == block_scale
        assert [t.name for t in op.inputs] == [
            "right",
            "left",
            "s" if block_scale else "r",
            "y_acc",
        ]


def test_the_most_specific_schedule_wins():
    text = embedding("") + "".join(
        f'schedule e {on} {{ tune unroll in {{{n}}}; require smem < 9 * unroll because "r" }}\n'
        for on, n in (("on sm_90", 1), ("", 2), ("on cuda", 4))
    )
    for arch, unroll in (("sm_90", 1), ("gfx942", 2), ("sm_80", 4)):
        assert op_of(text, arch).schedule.knobs == (("unroll", (unroll,)),)
    (constraint,) = op_of(text).schedule.constraints
    assert reference.evaluate(constraint.condition, {"smem": 8, "unroll": 1}) is True


def test_imports_resolve_names_in_their_own_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.op").write_text("fn rate() = 2\ntype narrow = bf16")
    (tmp_path / "sub/helpers.op").write_text(
        "import base (rate, narrow)\nfn scale(x) = rate() * x\n"
        + optimizer("state s: narrow\ns' = scale(s)\nw'[d] = w[d]")
    )
    (tmp_path / "main.op").write_text(
        "import sub.helpers (scale, o)\nfn rate() = 5\ntype narrow = f16\n"
        + embedding("coef = scale(rate())\nupdate o")
    )
    op = resolve(load_module(tmp_path / "main.op"), None, "sm_90", {})
    assert (op.coef.result.value, op.optimizer.states[0].dtype.name) == (10.0, "bf16")


def test_loading_does_not_enumerate_variants():
    axes = "".join(f"variant v{i} in {{1, 2, 3, 4}}\n" for i in range(30))
    rules = "".join(f'require v{i} < v{i + 1} because "r"\n' for i in range(0, 30, 2))
    total = " + ".join(f"v{i}" for i in range(30))
    start = time.process_time()
    module = module_from_text(embedding(f"{axes}{rules}coef = {total}"))
    assert resolve(module, None, "sm_90", {"v0": 3}).coef.result.value == 7 + 14 * 3
    assert time.process_time() - start < 3

"""Which edits of a spec keep its programs, and which lose them."""

import dataclasses
from itertools import combinations
from pathlib import Path

import pytest

import opforge
from opforge.dsl import ir
from opforge.dsl.canonical import canonical
from tests.bundle.specs import EMBEDDING, GEMM, HELPERS, QUANTIZER

IN_IMPORT = [("1 + abs", "2 + abs"), ("abs(x)", "x * x")]
EDITS = {
    EMBEDDING: [
        ("v: f32", "v: bf16"),
        ("f32 = 0", "f32 = 1"),
        ("f16 round nearest", "f16 round stochastic"),
        ("h[d]: f16", "h[d]: bf16"),
        (
            "  state v: f32 = 0\n  state h[d]: f16 round nearest = 0",
            "  state h[d]: f16 round nearest = 0\n  state v: f32 = 0",
        ),
        ("max(row", "min(row"),
        ("row: v)", "row: v * v)"),
        ("every 10", "every 11"),
        ("  read w[d] * (1 - lr * v)\n", ""),
        ("1 - lr * v", "1 + lr * v"),
        ("mean(d", "sum(d"),
        ("g[d]^2", "g[d]^4"),
        ("damp(h'[d])", "damp(h[d])"),
        ("step > 2", "step >= 2"),
        ("then 1 else 0.5", "then 0.5 else 1"),
        ("0.5)", "0.5000001)"),
        ("lr * damp(h'[d]) / (1 + top)", "lr * (damp(h'[d]) / (1 + top))"),
        ("{f16, bf16}", "{bf16, f16}"),
        ("wt round nearest", "wt round stochastic"),
        ("wt round nearest", "wt round nearest cached f32"),
        ("output: f32", "output: f16"),
        ("/ bag_len", "/ sqrt(bag_len)"),
        ("sample_weight /", "1 /"),
        ("true\n  coef = sample_weight / bag_len", "true"),
        ("true\n  coef = sample_weight / bag_len", "false"),
        ("min(dy", "max(dy"),
        ("  dy'[d] = min(dy[d], limit)\n", ""),
        ("  update rule\n", ""),
        ("rule(lr, beta = 0.9)", "rule(beta, lr)"),
    ],
    GEMM: [
        ("alpha = 1, beta = 0", "beta = 0, alpha = 1"),
        ("{bf16, f16}", "{f16, bf16}"),
        (": e4m3", ": e5m2"),
        ("w[n, k], u[n, k]", "u[n, k], w[n, k]"),
        ("bias[n]: f32", "bias[n]: bf16"),
        ("bias[n]", "bias[m]"),
        ("precise", "fast"),
        ("t[n // 128", "t[n"),
        ("k // 128", "k // 256"),
        (" * s[m, k // 128]", ""),
        ("64", "128"),
        ("max(n", "sum(n"),
        ("- beta", "+ beta"),
        ("alpha * damp(p[m, n]) - beta", "beta * damp(p[m, n]) - alpha"),
        ("max(n: y[m, n]", "max(n: p[m, n]"),
    ],
    QUANTIZER: [
        ("{e4m3, e5m2}", "{e5m2, e4m3}"),
        ("x[m, n]: f32", "x[m, n]: f16"),
        ("s[m]: f32", "s[m]: bf16"),
        ("max(n", "mean(n"),
        ("abs(x[m, n])", "x[m, n]"),
        ("/ s[m] * 0.1", "/ (s[m] * 0.1)"),
        ("0.1", "-0.1"),
        (
            "  output q[m, n]: q_format\n  output s[m]: f32",
            "  output s[m]: f32\n  output q[m, n]: q_format",
        ),
    ],
}


SGD = """\
op sgd
param lr
table w[d] f16 stochastic
cache w[d] f16 stochastic
output f32 pooled
coef {1.0}
w'[d] = (- w[d] (* lr g[d]))"""
BLOCK = """\
op gemm_block
input a[m,k] e4m3
input w[n,k] e4m3
input sa[m,k/128] f32
input sw[n/128,k/128] f32
output y[m,n] bf16
accumulate precise
product y_acc a w (* sa[k/128,m] sw[k/128,n/128])
y[m,n] = y_acc[m,n]"""


def text_of(folder, spec, helpers=HELPERS):
    folder.mkdir()
    (folder / "helpers.op").write_text(helpers)
    (folder / "spec.op").write_text(spec)
    loaded = opforge.load(folder / "spec.op", emulate=True)
    return canonical(loaded.op(next(iter(loaded.ops)))._ir)


@pytest.mark.parametrize("spec", EDITS, ids=["embedding", "gemm", "quantizer"])
def test_every_edit_that_changes_results_changes_it(tmp_path, spec):
    texts = {"none": text_of(tmp_path / "plain", spec)}
    for number, edit in enumerate(EDITS[spec] + IN_IMPORT):
        texts[edit] = text_of(tmp_path / str(number), spec.replace(*edit), HELPERS.replace(*edit))
    assert [(a, b) for a, b in combinations(texts, 2) if texts[a] == texts[b]] == []


@pytest.mark.parametrize("spec", EDITS, ids=["embedding", "gemm", "quantizer"])
def test_other_edits_do_not(tmp_path, spec):
    edited = "# A title.\n" + spec.replace("\n", "  # Why.\n\n").replace(" * ", "*")
    edited = edited.replace("f16}", "f16, f32}").replace("alpha = 1", "alpha = 2, spare = 3")
    edited = edited.replace("  variant", "  variant new in {off, on_too}\n  variant")
    if spec is GEMM:
        edited = edited.replace(
            "max(n: y[m, n]", "max(n: if new == off then y[m, n] else spare * y[m, n]"
        )
        edited += "schedule product { tune tile_m in {64} }"
    helpers = f"fn other(x) = x\n{HELPERS}"
    assert text_of(tmp_path / "one", spec) == text_of(tmp_path / "other", edited, helpers)


def test_it_is_what_bundles_have_stored():
    """A change to this text hides the programs of every bundle that exists."""
    spec = opforge.load("std.gemm_block", emulate=True)
    assert canonical(opforge.load("std.sgd", emulate=True).op(wt="f16")._ir) == SGD
    assert canonical(spec.op()._ir) == BLOCK


def test_each_field_of_the_ir_is_printed_or_known_to_change_no_code():
    """A field that is neither would let a bundle answer for an op that computes something else."""
    source = Path(canonical.__code__.co_filename).read_text()
    classes = [
        c for c in vars(ir).values() if dataclasses.is_dataclass(c) and c.__module__ == ir.__name__
    ]
    fields = {f.name for c in classes if c is not ir.Loc for f in dataclasses.fields(c)}
    unprinted = {name for name in fields if f".{name}" not in source}
    assert unprinted == {
        "loc",
        "default",
        "variant",
        "values",
        "reason",
        "reasons",
        "cache_reasons",
        "schedule",
        "stacked",
        "platform",
        "written",
    }

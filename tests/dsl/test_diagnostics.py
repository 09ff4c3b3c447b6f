"""Each mistake gives one error, at its place, with its cause and a fix."""

import pytest

from opforge.dsl.loader import load_module
from opforge.errors import SpecError
from tests.dsl.helpers import embedding, gemm, message_of, optimizer, places

W = "\nw'[d] = w[d]"
Y = "\ny[m, n] = sum(k: a[m, k] * b[n, k])"
EXTERN = "extern fn f(x) = x\n"
MODES = "variant v in {a, b}\nvariant u in {a, b}\n"

# `$` marks where the caret must point.
MISTAKES = [
    ("optimizer o$(lr {" + W + "\n}", "never closed"),
    ("optimizer $o(lr)" + W + "\n}", "has no `{`"),
    ("optimizer $o(lr) {" + W + "\n" + embedding(""), "never closed"),
    (embedding("") + "$}", "closes nothing"),
    ("$optimiser o(lr) {" + W + "\n}\n" + embedding("update o"), "did you mean `optimizer`"),
    (optimizer("x = sqrt$(lr\nw'[d] = x"), "add `)`"),
    (optimizer("w'[d] = lr +$\n  1"), "put brackets around"),
    (optimizer("w'[d] = if lr > 0 then 1$\n  else 2"), "`else`"),
    (optimizer("w'[d] = if lr > 0$: 1"), "`then`"),
    (optimizer("w'[d] = g[d]$**2"), "`x^2`"),
    (optimizer("w'[d] = 2 $lr"), "such as `*`"),
    (optimizer("w'[d] = 2 * $if lr > 0 then 1 else 2"), "put brackets around the `if`"),
    (optimizer("w[d]$' = 1"), "a prime follows"),
    (optimizer("w'[d] = 1 $\u2212 lr"), "plain `-`"),
    (optimizer("$\u00e9 = 1" + W), "U+00E9"),
    (optimizer("w'[d] = w[d $+ 1]"), "cannot shift or gather"),
    (optimizer("state h $f32\nh' = h" + W), "state m[d]: f32 = 0"),
    (optimizer("variant v ${a, b}\nw'[d] = if v == a then 1 else 2"), "expected `in`"),
    (optimizer("x = $lrr\ny = x * 2\nw'[d] = y + x"), "did you mean `lr`"),
    (optimizer("w'[d] = $sqr(lr)"), "did you mean `sqrt`"),
    (optimizer("w'[d] = $gelu(lr)"), "add `import std.act (gelu)`"),
    (optimizer("w'[d] = $magnitude(lr)"), "add `import std.scaling (magnitude)`"),
    (optimizer("w'[d] = $sinh(lr)"), "the language has no `sinh`: write `(expm1"),
    (optimizer("w'[d] = $tan(lr)"), "`sin(x) / cos(x)`"),
    (optimizer("w'[d] = $rand(lr)"), "the language has no random numbers"),
    (optimizer("w'[d] = $mish(lr)"), "no such function: define it with `fn mish(x)"),
    (optimizer("w'[d] = $bf16(lr)"), "write `cast(x, bf16)`"),
    (optimizer("w'[d] = $lr(1 + lr)"), "`lr` is a value, not a function"),
    (optimizer("w'[d] = $argmax(d: g[d])"), "reduces only with"),
    (optimizer("w'[d] = $nan"), "no constant for NaN"),
    (optimizer("state h: $i4\nh' = h" + W), "no such format: use one of f32"),
    (optimizer("variant i in {f32}\nstate h: $f64\nh' = h" + W), "no such format"),
    (optimizer("w'[d] = cast(lr, $e2m1)"), "no such format"),
    (optimizer("w'[d] = $cast(lr)"), "write `cast(x, bf16)`"),
    (embedding("update $lion"), "add `import std.lion (lion)`"),
    (gemm("input c[m, $j]: f32" + Y), "one summed index, `k`"),
    (optimizer("w'[d] = w[d] - g[d]  $// lr"), "with `#`, or write `floor(a / b)`"),
    (optimizer("w'[d] = w[d] - g[d]  $// descend"), "`//` divides ints"),
    (optimizer("w'[d] = step $// 2.0"), "here it has a real"),
    ("fn half(x) = x // 2\n" + optimizer("w'[d] = $half(lr)"), "in `half`: `//` divides"),
    ("a = b\nb = $a\n" + optimizer("w'[d] = a"), "nor can a constant"),
    ("a = 1\n$a = 2\n" + optimizer("w'[d] = a"), "`a` is already defined"),
    ("a = $lr\n" + optimizer("w'[d] = a"), "unknown name `lr`"),
    ("step = 0.1\n" + optimizer("w'[d] = $step"), "rename the constant"),
    (optimizer("w'[d] = inf $- inf"), "is not a number"),
    (optimizer("state $h: e4m3 = inf\nw'[d] = h"), "does not fit in e4m3"),
    (optimizer("math $quick" + W), "expected `fast`, `precise` or a variant"),
    ("extern fn $f(x) = x\n" + optimizer(W), "has no body"),
    ('fn f(x) = x\non cuda $"""return x;"""', "follows no `extern fn`"),
    (EXTERN + 'on cuda $"""return x;\n' + optimizer(W), "is never closed"),
    (EXTERN + 'on cuda $"""x + 1"""', "returns nothing"),
    (EXTERN + 'on $cdua """return x;"""', "unknown platform"),
    (EXTERN + 'on hip """\nreturn x;\n"""\non $hip """return x;"""', "already has a body"),
    ('extern fn f(x) = x $> 0\non hip """return x;"""', "expected a number"),
    (optimizer("w'[d] = $clamp(lr, 1)"), "takes 3 arguments, not 2"),
    (optimizer("w'[d] = $mean(g[d])"), "`mean(d: ...)`"),
    (optimizer("w'[d] = $g"), "write `g[d]`"),
    (optimizer("x = g[$d]" + W), "not bound"),
    (optimizer("w'[d] = sum(j: w[j] * g[$d])"), "only through a reduction"),
    (optimizer("w'[d] = $sum(row: lr)"), "across them"),
    (optimizer("w'[d] = 2 * (lr $> 0)"), "found a truth value"),
    (optimizer("w'[d] = if $lr then 1 else 2"), "expected a truth value"),
    (optimizer("a = b\nb = $a\nw'[d] = a"), "a -> b -> a"),
    (optimizer("a = 1\n$a = 2" + W), "already defined on line 2"),
    (optimizer("$w[d] = 1"), "`w'[d]`"),
    (optimizer("state h: f32\n$h = 1" + W), "`h'`"),
    (optimizer("state acc: f32\n$ac' = 1" + W), "did you mean `acc'`"),
    (optimizer("state h: f32\n$h'[d] = 1" + W), "write `h' = ...`"),
    (optimizer("state h: i32\nh' = h $/ 2" + W), "`int(...)`"),
    (optimizer("state h: $float32\nh' = h" + W), "did you mean `f32`"),
    (optimizer("state h: i32 round $stochastic" + W), "not rounded"),
    (optimizer("state h: f32 = $step" + W), "an initial value cannot depend on `step`"),
    (optimizer("state h[d]: f32 = $g[d]" + W), "an initial value cannot depend on `g`"),
    (optimizer("state a: f32\nstate h: f32 = $a" + W), "an initial value cannot depend on `a`"),
    (optimizer("state h: f32 = sum(d: w[d])\nread w[d] * $h" + W), "does not start from `w`"),
    (optimizer("state $h: i8 = 200\nw'[d] = h"), "does not fit in i8"),
    (optimizer("read w[d] - $g[d]" + W), "`read` cannot depend on `g`"),
    (optimizer("n = $sum(d: w[d])\nread w[d] / n" + W), "reduction"),
    (optimizer("global m = max(row: $step) every 2" + W), "per-row state"),
    (optimizer("state c: f32\nglobal m = max(row: c) every $c" + W), "only parameters"),
    (optimizer("w'[d] = lr $/ (1 - 1)"), "division by zero"),
    (optimizer("w'[d] = 1e30 $* 1e30"), "overflows f32"),
    (optimizer("w'[d] = $sqrt(-1)"), "not a number"),
    (optimizer("w'[d] = $1e39"), "too large"),
    (optimizer("w'[d] = $1e-60"), "is 0 in f32"),
    (optimizer("w'[d] = 4611686018427387904 $* 2"), "64 bits"),
    (optimizer("w'[d] = $" + "9" * 5000), "64 bits"),
    (optimizer(MODES + "w'[d] = if v == b then $zz else 1"), "unknown name `zz`"),
    (optimizer(MODES + "w'[d] = if v == $bb then 0 else 1"), "did you mean `b`"),
    (optimizer(MODES + "z = if v == b and u == b then 0 else 1\nw'[d] = 1 $/ z"), "v=b, u=b"),
    (optimizer(MODES + "$require v == a" + W), "needs a reason"),
    (optimizer('require $step > 0 because "r"' + W), "a rule cannot depend on `step`"),
    (optimizer('prefer $lr > 0 because "r"' + W), "`prefer` cannot depend on `lr`"),
    (optimizer(MODES + 'require v == a because "r"\n$require v == b because "r"' + W), "line 4"),
    (optimizer(MODES + 'on $amd prefer v == b because "r"' + W), "unknown platform"),
    ("optimizer $o(lr) {\n}", "never updates"),
    (optimizer(W, "$self"), "cannot be `self`"),
    (optimizer(W, "$clip"), "std.tables"),
    ("embedding e($lr) {\ntable w[d]: f32\nupdate o\n}\n" + optimizer(W), "rename one"),
    ("fn f(x) = $f(x)\n" + optimizer("w'[d] = f(1)"), "recursive"),
    ("fn f(x) = x * $lr\n" + optimizer("w'[d] = f(1)"), "unknown name `lr`"),
    ("fn f(x) = $sum(d: x)", "reduce in an equation"),
    ("fn f(x) = not x\n" + optimizer("w'[d] = $f(1)"), "in `f`"),
    ("import $std.acts (silu)\n" + optimizer("w'[d] = silu(1)"), "did you mean `std.act`"),
    ("import std.act ($sliu)\n" + optimizer("w'[d] = sliu(1)"), "did you mean `silu`"),
    ("import $no_such_file (f)", "there is no file"),
    ("on hip type $t = f16", "add a default"),
    ("type a = b\ntype b = $a", "depends on itself"),
    ("$pi[d] = 3\n" + optimizer("w'[d] = pi"), "outside a block"),
    (embedding("coef = $w[d]"), "give the output an equation"),
    (embedding("y[d] = max(i: $w[d])"), "write `w[j, d]`"),
    (embedding("$coeff = 2"), "did you mean `coef`"),
    (embedding("pooled = $bag_len > 1"), "variants"),
    (embedding("variant $pooled in {true, false}"), "set by an equation"),
    (embedding("dy'[d] = dy[d] / $bag_len"), "cannot depend on `bag_len`"),
    (embedding("output: $e4m3"), "use f32, f16 or bf16"),
    (embedding("update $adam"), "import"),
    ("embedding e {\nvariant t in {f32, i8}\ntable w[d]: $t\n}", "cannot be i8"),
    (gemm("y[m, n] = sum(k: a[m, k] $+ b[n, k])"), "only multiply"),
    (gemm("y[m, n] = sum(k: a[m, k] / $b[n, k])"), "divide by an operand"),
    (gemm("y[m, n] = $sum(k: a[m, k] * a[m, k])"), "not 2 and 0"),
    (gemm("y[m, n] = $max(k: a[m, k] * b[n, k])"), "only sum products"),
    (
        gemm(
            MODES + "x[m, k] = if v == b then $abs(a[m, k]) else a[m, k]\n"
            "y[m, n] = sum(k: x[m, k] * b[n, k])"
        ),
        "with v=b",
    ),
    (gemm("$y[m, n] = 1"), "no output depends on a matrix product"),
    (gemm("input s[m, $k // 64]: f32" + Y), "multiple of 128"),
    (gemm("input $c[k, n]: e4m3" + Y), "`c[n, k]`"),
    (gemm("input c[n, k]: $bf16" + Y), "an operand is FP8"),
    (gemm("input c[e, f, n, $k]: e4m3" + Y), "at most three"),
    (gemm("output $s[m]: f32" + Y), "has no equation"),
    (gemm("s[m, n // 128] = y[m, $n]" + Y), "reduce over the block"),
    (gemm("accumulate $fats" + Y), "did you mean `fast`"),
    (gemm(Y) + "schedule $h {\n}", "not an op"),
    (gemm(Y) + "schedule g { tune $stage in {3} }", "did you mean `stages`"),
    (gemm(Y) + "schedule g { tune tile_m in {64, $100} }", "use 16, 32, 64, 128, 224, 256"),
    (gemm(Y) + "schedule g { key m, $j }", "unknown size"),
]


@pytest.mark.parametrize(("marked", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_one_located_error(marked, words):
    before = marked[: marked.index("$")].split("\n")
    message = message_of(marked.replace("$", ""))
    assert places(message) == [(len(before), len(before[-1]) + 1)], message
    assert words in message
    assert "\n  fix: " in message


def test_all_errors_come_at_once():
    body = "a = sqrt(lr\nb = 2 ** 3\nstat h: f32\nh' = a + b + c\nw'[d] = g"
    message = message_of(optimizer(body) + "embedding e {\ntable w[d]: f64\nupdate o\n}")
    assert [line for line, _ in places(message)] == [2, 3, 4, 5, 6, 9]


def test_layout_with_tabs_and_wide_characters():
    text = embedding('\trequire true because "\u8868e\u0301\x1b"; coef = bag_ln')
    assert message_of(text).split("\n") == [
        "t.op:3:38: error: unknown name `bag_ln`",
        '        require true because "\u8868e\u0301 "; coef = bag_ln',
        " " * 44 + "^",
        "  fix: did you mean `bag_len`?",
    ]


def test_errors_in_imports_name_their_file(tmp_path):
    (tmp_path / "a.op").write_text("import b (f)\nfn h(x) = f(x)")
    (tmp_path / "b.op").write_text("import a (h)\nfn f(x) = y")
    with pytest.raises(SpecError, match=r"(?s)b.op:1:8: error: circular.*b.op:2:11") as caught:
        load_module(tmp_path / "a.op")
    assert len(places(str(caught.value))) == 2

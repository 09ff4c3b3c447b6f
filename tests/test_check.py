import json
import pickle
from pathlib import Path

import pytest

import opforge
from opforge import Diagnostic, SpecError
from opforge.runtime import nvrtc
from tests.needs import need

GOOD = "optimizer o(lr) {\n  w'[d] = w[d] - lr * g[d]\n}\n"
BAD = "optimizer o(rate) {\n  w'[d] = w[d] - rat * g[d]\n}\n"
UNKNOWN = (2, 18, "error", "unknown name `rat`", "did you mean `rate`?")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def error_of(call, *arguments):
    with pytest.raises(SpecError) as caught:
        call(*arguments)
    return caught.value


def test_a_spec_error_holds_its_diagnostics_through_a_pickle():
    error = error_of(opforge.loads, BAD)
    copy = pickle.loads(pickle.dumps(error))
    assert copy.diagnostics == error.diagnostics == (Diagnostic("<string>", *UNKNOWN),)
    assert str(copy) == str(error) == str(copy.diagnostics[0]) and "rat * g[d]" in str(copy)


def test_every_spec_error_has_diagnostics():
    fnuz = opforge.loads("embedding e {\n  table w[d]: e4m3fnuz\n}\n", target="sm_90")
    rare = "optimizer o(lr) {\n variant n in {1, 2}\n w'[d] = g[d] / (largest(t) - 240)\n}\n"
    late = opforge.loads(f"type t = e4m3\n{rare}", target="gfx942")
    for error, line, count in (
        (error_of(opforge.load, "absent.op"), 1, 1),
        (error_of(opforge.load, "s3://bucket/x"), 1, 1),
        (error_of(opforge.load, "std.nothing"), 1, 1),
        (error_of(opforge.loads, "a b\n" * 60), 1, 50),
        (error_of(fnuz.op), 2, 1),
        (error_of(late.op), 4, 1),
    ):
        assert (error.diagnostics[0].line, len(error.diagnostics)) == (line, count)
        assert str(error).startswith(str(error.diagnostics[0]))


def test_folders_are_searched_and_an_error_is_told_once(cli):
    save({"s/a.op": GOOD, "s/deep/b.op": BAD, "s/deep/c.op": "import b (o)\n", "s/notes.txt": BAD})
    save({"s/.git/x.op": BAD, "s/.#a.op": BAD, "s/env/pyvenv.cfg": "", "s/env/lib/x.op": BAD})
    assert opforge.check("s") == [Diagnostic("s/deep/b.op", *UNKNOWN)]
    status, out, err = cli("check", "s")
    assert (status, out, err.count("error")) == (1, "s/a.op: ok (o)\n", 1)


def test_a_folder_with_no_spec_is_an_error(cli):
    status, _, err = cli("check", ".")
    assert status == 1 and "holds no `.op` file" in err


def test_json_is_all_that_is_printed(cli):
    save({"a.op": GOOD, "b.op": BAD})
    assert cli("check", "a.op", "--format", "json") == (0, "[]\n", "")
    status, out, err = cli("check", ".", "--format", "json")
    names = ("file", "line", "column", "severity", "message", "fix")
    assert (status, err) == (1, "")
    assert json.loads(out) == [dict(zip(names, ("b.op", *UNKNOWN), strict=True))]


@pytest.mark.parametrize(
    ("flags", "message"), [("--op p", "has no op `p`"), ("--set wt=f64", "cannot be 'f64'")]
)
def test_a_wrong_request_is_a_diagnostic_too(cli, flags, message):
    status, out, _ = cli("check", "std.sgd", "--format", "json", *flags.split())
    assert status == 1 and message in json.loads(out)[0]["message"]


def test_annotations_keep_a_users_text_as_text(cli):
    save({"a,b::100%\n.op": "optimizer o(lr) {\n  w'[d] = % g[d]\n}\n"})
    status, out, _ = cli("check", ".", "--format", "github")
    assert status == 1
    assert out == (
        "::error file=a%2Cb%3A%3A100%25%0A.op,line=2,col=11,title=opforge::"
        "expected a value, found `%25`%0Afix: the form is `NAME = VALUE`\n"
    )


GEMM = """gemm plain {
  variant steady in {false, true}
  input a[m, k], w[n, k]: e4m3
  output y[m, n]: bf16
  y[m, n] = sum(k: a[m, k] * w[n, k])
}
"""
TOO_BIG = "{\n  tune tile_m in {256}\n  tune tile_n in {256}\n  tune stages in {8}\n}\n"
SPLIT = (
    'schedule plain {\n  tune split_k in {2}\n  require split_k == 1 or not steady because "x"\n}'
)
THREADS = (
    'schedule o {\n  tune threads in {64}\n  require threads > 64 or wt != bf16 because "x"\n}'
)
FNUZ = "embedding e {\n  variant t in {f32, e4m3fnuz}\n  table w[d]: t\n}\n"
NARROW = "embedding e {\n  variant t in {f16, f32}\n  table w[d]: t cached f16\n}\n"
OVERFLOW = (
    "optimizer o(lr) {\n  variant n in {1, 2}\n  w'[d] = g[d] / (n * largest(e4m3) - 480) * lr\n}"
)


@pytest.mark.parametrize(
    ("text", "target", "variant", "line", "message", "works_on"),
    [
        (GEMM, "gfx90a", {}, 1, "no FP8 instructions", "gfx942"),
        (f"{GEMM}schedule plain {TOO_BIG}", "gfx90a", {}, 1, "no FP8 instructions", None),
        (f"{GEMM}schedule plain on sm_90 {TOO_BIG}", "sm_90", {}, 7, "no tiling", "sm_89"),
        (
            f"{GEMM}schedule plain {{}}\nschedule plain on hip {TOO_BIG}",
            "gfx942",
            {},
            8,
            "no tiling",
            "sm_89",
        ),
        (GEMM + SPLIT, "sm_90", {"steady": "true"}, 7, "with steady=true: the schedule", None),
        (GOOD + THREADS, "gfx950", {"wt": "bf16"}, 4, "with wt=bf16: no point", None),
        (FNUZ, "sm_90", {"t": "e4m3fnuz"}, 3, "with t=e4m3fnuz: sm_90 has no", "gfx942"),
        (NARROW, "sm_90", {"t": "f32"}, 3, "narrower than a table", None),
        (OVERFLOW, "gfx942", {"n": "2"}, 3, "with n=2: division by zero", "sm_90"),
    ],
)
def test_check_refuses_what_emit_refuses(text, target, variant, line, message, works_on):
    save({"s.op": text})
    with pytest.raises(opforge.OpforgeError):
        opforge.emit(opforge.load("s.op", target=target).op(**variant))
    (found,) = opforge.check("s.op", target=target)
    assert (found.severity, found.line) == ("error", line) and message in found.message
    assert not works_on or opforge.check("s.op", target=works_on) == []


def test_only_variants_that_can_be_chosen_must_build():
    save({"s.op": GEMM + SPLIT})
    assert opforge.check("s.op", variant={"steady": False}) == []
    rule = opforge.check("s.op")[0].fix.split("`")[-2]
    save({"s.op": GEMM.replace("  input", f"  {rule}\n  input") + SPLIT})
    assert opforge.check("s.op") == []


def test_one_bad_combination_is_found_among_too_many_to_try():
    axes = "".join(f"  variant v{n} in {{false, true}}\n" for n in range(20))
    rule = 'schedule plain {\n  require tile_m < 0 or not (v0 and v7 and v19) because "x"\n}\n'
    save({"s.op": GEMM.replace("  input", f"{axes}  input") + rule})
    (found,) = opforge.check("s.op", target="sm_89")
    assert found.message.startswith("with v0=true, v19=true, v7=true:")


STEP = "w'[d] = w[d] - lr * g[d]"
PRODUCT = "input a[m, k], b[n, k]: e4m3; output y[m, n]: bf16"
SUM = "sum(k: a[m, k] * b[n, k])"


def warnings_in(text):
    save({"s.op": text})
    found = opforge.check("s.op", target="sm_89")
    assert all(each.severity == "warning" and each.fix for each in found), found
    return [(text[each.column - 1 :], each.message) for each in found]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"optimizer o(lr, wd = 0) {{ {STEP} }}", [("wd = 0", "parameter `wd` is never used")]),
        (
            f'optimizer o(lr, wd) {{ require wd > 0 because "x"; {STEP} }}',
            [("wd)", "parameter `wd` is never used")],
        ),
        (
            f"optimizer o(lr, wd) {{ r[d] = wd * w[d]; u[d] = r[d]; {STEP} }}",
            [("wd)", "`wd` has no effect"), ("u[d] =", "equation `u` is never used")],
        ),
        (f"optimizer o(lr) {{ c = 2; {STEP} }}", [("c = 2", "equation `c` is never used")]),
        (f"optimizer o(lr) {{ state m[d]: f32; {STEP} + m[d] }}", [("m[d]:", "never updated")]),
        (f"optimizer o(lr) {{ state m: f32; m' = m; {STEP} }}", [("m:", "never updated")]),
        (
            f"optimizer o(lr) {{ state n: f32; n' = 1; global t = max(row: n) every 1; {STEP} }}",
            [("t = max", "global `t` is never used")],
        ),
        ("optimizer o(lr) { w'[d] = w[d] - lr * w[d] }", [("w'[d]", "ignores the gradient")]),
        (
            "optimizer o(lr) { state m[d]: f32; m'[d] = g[d]; w'[d] = lr * w[d] }",
            [("w'[d]", "ignores the gradient")],
        ),
        (
            "fn first(a, b) = a; optimizer o() { w'[d] = first(w[d], g[d]) }",
            [("b) =", "parameter `b` is never used"), ("w'[d]", "ignores the gradient")],
        ),
        ("embedding e(c) { table w[d]: f32; dy'[d] = c }", [("dy'", "ignores the gradient")]),
        ("embedding e(c) { table w[d]: f32 }", [("c)", "parameter `c` is never used")]),
        (
            f"gemm g {{ {PRODUCT}; input s[m]: f32; y[m, n] = {SUM} }}",
            [("s[m]", "input `s` is never used")],
        ),
        (
            "quantizer q { input x[m, n], t: f32; output y[m, n]: e4m3; y[m, n] = x[m, n] }",
            [("t:", "input `t` is never used")],
        ),
    ],
)
def test_warnings(text, expected):
    for (rest, message), (start, words) in zip(warnings_in(text), expected, strict=True):
        assert rest.startswith(start) and words in message


@pytest.mark.parametrize(
    "text",
    [
        f"optimizer o(lr, _old = 0) {{ state _kept: f32; _u = 1; {STEP} }}",
        "optimizer o(lr) { r[d] = g[d]; c = 2; w'[d] = w[d] - c * lr * r[d] }",
        "optimizer o(lr) { variant on in {false, true}; w'[d] = if on then lr * g[d] else w[d] }",
        "optimizer o(lr) { state m[d]: f32; m'[d] = g[d]; w'[d] = w[d] - lr * m[d] }",
        "optimizer o(lr) { state b: f32; b' = b - lr * sum(d: g[d]); w'[d] = w[d]; read w[d] + b }",
        f"optimizer o(lr) {{ state start[d]: f32 = w[d]; {STEP} - lr * (w[d] - start[d]) }}",
        f"optimizer o(lr, first) {{ state n: f32 = first; n' = n + 1; {STEP} }}",
        f"optimizer o(lr, p) {{ state n: f32; n' = 1; global t = max(row: n) every p; {STEP}*t }}",
    ],
)
def test_no_false_alarm(text):
    assert warnings_in(text) == []


def test_a_warning_fails_only_a_strict_check_and_belongs_to_its_own_file(cli):
    save({"a.op": GOOD.replace("(lr)", "(lr, wd)"), "b.op": "import a (o)\n"})
    status, out, err = cli("check", "a.op")
    assert (status, out) == (0, "a.op: ok (o)\n") and "a.op:1:17: warning: the parameter" in err
    assert cli("check", "a.op", "--format", "github")[1].startswith("::warning file=a.op,line=1,")
    assert [cli("check", "--strict", name)[0] for name in ("a.op", "b.op")] == [1, 0]


@pytest.mark.parametrize(
    ("statement", "column", "fix"),
    [
        ("x = 2 * y  // the old momentum", 12, "a comment starts with `#`"),
        ("state m[d]: f32  // momentum", 18, "a comment starts with `#`"),
        ("x = a // b +", 13, "a newline ends a statement"),
        ("x[m // 2] = a b", 15, "put an operator"),
        ("const x = 1", 1, "that is a constant"),
    ],
)
def test_habits_from_c_get_their_own_fix(statement, column, fix):
    (found,) = error_of(opforge.loads, statement).diagnostics
    assert found.column == column and fix in found.fix


def test_a_constant_can_be_imported():
    save(
        {"a.op": "half = 0.5\n", "b.op": "import a (half)\n" + GOOD.replace("lr *", "half * lr *")}
    )
    assert opforge.check("b.op") == []


def test_extern_bodies_are_compiled_for_their_target(monkeypatch):
    need("cuda.bindings")
    extern = 'extern fn f(x) = x\non cuda """ return x; """\non sm_89 """\n  return y;\n"""\n'
    save({"a.op": f"{extern}fn h(x) = f(x)\n", "b.op": "import a (h)\n"})
    assert opforge.check("b.op") == opforge.check("b.op", target="gfx942") == []
    (found,) = opforge.check("b.op", target="sm_89")
    assert (found.file, found.line, found.severity) == ("a.op", 3, "error")
    assert found.message.startswith("the body of `f` does not compile") and '"y"' in found.message

    def absent():
        raise opforge.CompileError("install it")

    monkeypatch.setattr(nvrtc, "_library", absent)
    (found,) = opforge.check("b.op", target="sm_89")
    assert (found.severity, found.fix) == ("warning", "install it")

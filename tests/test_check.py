import json
import pickle
from pathlib import Path

import pytest

import opforge
from opforge import Diagnostic, SpecError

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

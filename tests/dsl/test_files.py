"""Encodings, unreadable files and the limits on size."""

import random
import time

import pytest

from opforge.dsl import limits
from opforge.dsl.loader import load_module
from opforge.dsl.resolve import resolve
from opforge.errors import SpecError
from tests.dsl.helpers import EXAMPLES, assert_valid, embedding, gemm, message_of, op_of, optimizer

TEXT = "# caf\u00e9 \u2013 na\u00efve\n" + (EXAMPLES / "norm_lion.op").read_text("utf-8")
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "t.op"
    path.write_bytes(TEXT.rstrip().replace("  ", "\t").replace("\n", newline).encode(encoding))
    op, expected = resolve(load_module(path), None, "sm_90", {}), op_of(TEXT)
    assert op == expected
    assert op.optimizer.equations[-1].loc.line == expected.optimizer.equations[-1].loc.line


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lion.opp", r"(?s)no such file.*did you mean `lion.op`"),
        (".", "directory"),
        ("junk.op", "not a text file"),
        ("lion.op/x", "cannot read"),
        ("x" * 300, "cannot read"),
        ("nul\0.op", "cannot read"),
    ],
)
def test_unreadable_files(tmp_path, name, message):
    (tmp_path / "lion.op").write_text(TEXT, "utf-8")
    (tmp_path / "junk.op").write_bytes(random.Random(0).randbytes(4096))
    with pytest.raises(SpecError, match=message):
        load_module(tmp_path / name)


def test_unknown_standard_spec():
    with pytest.raises(SpecError, match=r"did you mean `std\.adam`"):
        load_module("std.adm")


def chain(first, link, count):
    return first + "".join(link.format(new=i + 1, old=i) for i in range(count))


PIGEONS = "".join(f"variant v{i} in {{1, 2, 3, 4, 5, 6, 7, 8, 9}}\n" for i in range(10)) + "".join(
    f'require v{i} != v{j} because "r"\n' for i in range(10) for j in range(i)
)
TOO_MUCH = {
    "characters": "#" * (limits.FILE_CHARACTERS + 1),
    "chain": optimizer("w'[d] = " + "lr + " * 5000 + "1"),
    "nesting": optimizer("w'[d] = " + "abs(" * 3000 + "lr" + ")" * 3000),
    "arguments": optimizer("w'[d] = max(" + "lr, " * 1000 + "1)"),
    "calls": chain("fn f0(x) = x\n", "fn f{new}(x) = f{old}(x)\n", 2000)
    + embedding("coef = f2000(1)"),
    "doubling": chain("fn f0(x) = x * x\n", "fn f{new}(x) = f{old}(f{old}(x))\n", 50)
    + embedding("coef = f50(bag_len)"),
    "shared": "fn f(x) = x * x\n" + embedding("coef = " + "f(" * 50 + "bag_len" + ")" * 50),
    "equations": optimizer(chain("x0 = lr\n", "x{new} = x{old} * lr\n", 3000) + "w'[d] = x3000"),
    "blocks": chain("", "embedding e{new} {{ table w[d]: f32 }}\n", 65),
    "parameters": optimizer("w'[d] = 0", chain("lr", ", p{new} = 1", 5000)),
    "axes": embedding(chain("", "variant v{new} in {{a, b}}\n", 33)),
    "rules": embedding(PIGEONS),
    "factors": gemm(
        chain("x0[m, k] = a[m, k]\n", "x{new}[m, k] = x{old}[m, k] * x{old}[m, k]\n", 50)
        + "y[m, n] = sum(k: x50[m, k] * b[n, k])"
    ),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_limits_refuse_quickly(name):
    start = time.process_time()
    message = message_of(TOO_MUCH[name])
    assert time.process_time() - start < 3
    assert message.count(": error: ") == 1
    assert "limit" in message
    assert len(message) < 1000


def test_specs_just_inside_the_limits_work():
    assert_valid(op_of(optimizer("w'[d] = " + "lr + " * (limits.DEPTH - 1) + "lr")))
    equations = chain("x0 = lr\n", "x{new} = x{old} * lr\n", 1200)
    assert len(op_of(optimizer(equations + "w'[d] = x1200")).optimizer.equations) == 1201


def test_the_limit_on_imports(tmp_path):
    for i in range(40):
        (tmp_path / f"m{i}.op").write_text(f"import m{i + 1} (f)")
    with pytest.raises(SpecError, match="limit of 32 files"):
        load_module(tmp_path / "m0.op")


def test_a_flood_of_errors_is_cut_short():
    message = message_of("1\nstate x\n" * 5000)
    assert message.count(": error: ") == limits.ERRORS
    assert message.endswith("stopped after 50 errors")

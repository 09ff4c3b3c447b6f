import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opforge.dsl import limits
from opforge.dsl.diagnostics import Report
from opforge.dsl.formatting import formatted
from opforge.dsl.lexer import statements
from opforge.dsl.parser import parse
from opforge.dsl.source import from_text
from tests.dsl.helpers import DOC_EXAMPLES, EXAMPLES

SHIPPED = [EXAMPLES, EXAMPLES.with_name("opforge")]
MESSY = "optimizer  o ( lr,b=-.5 )\n{\n\n\tstate m [ d ] :f32;m'[d]=b*m[d]+g[d] ^ 2#so\n\n\n"
MESSY += " w'[d]=(w[d]-\nlr*m'[d])\n\n}"
NEAT = """optimizer o(lr, b = -.5) {
  state m[d]: f32
  m'[d] = b * m[d] + g[d]^2  #so

  w'[d] = (w[d] - lr * m'[d])
}
"""
# Already laid out. They need only parse.
SAMPLE = '''# About the file.

import std.act (silu, gelu,)
on hip require (a or b) because "a # is no comment here; nor a ;"
tiny = -1e-8
math fast
extern fn quick(x) = tanh(x)
on cuda """
\t#pragma  unroll \x20


  return x;  // }
"""  # After the body.
on hip """ return x;}"""

# About the block.
optimizer o(lr,  # The rate.
            # The rest.
            read = 1) {  # Open.
  global top = max(row: count) every -(1 - p)
  read (w[d] - -read(every))
  state = 2^-x - (-y)
  input[m // 128, n] = not x in {a, -1}
  x = (if a_long_name_for_a_condition > 0 then a_long_name_for_a_value * another_long_name
       else if b then 1 else 2)
  a_name_that_pushes_the_bracket_to_the_right = (
    if a_long_name_for_a_condition > 0 then a_long_name_for_a_value * another_long_name
    else a_long_name_for_a_value)
  y = (a_long_name_for_a_value * another_long_name + a_long_name_for_a_value * another_long_name
       + a_long_name_for_a_value)
  z = max(  # Why.
    a, b  # Last.
  )
  # At the end.
}  # Closed.

embedding e {
  output: f16
}

# The end.
'''
TEXTS = [SAMPLE, *DOC_EXAMPLES, *(p.read_text() for d in SHIPPED for p in sorted(d.rglob("*.op")))]


def fmt(text):
    return formatted(from_text(text, "t.op"))


def meaning(text):
    """The syntax tree, whose text leaves places out."""
    report = Report()
    tree = parse(from_text(text, "t.op"), report)
    return None if report.count else repr(tree)


def test_the_layout():
    assert [fmt(text) for text in (MESSY, NEAT, SAMPLE, "", " \n;\n")] == [
        NEAT,
        NEAT,
        SAMPLE,
        "",
        "",
    ]


def test_blocks_are_set_apart_with_their_comments():
    text = "type a = f32\n# One.\ngemm g # Two.\n{ # Three.\n} gemm h {}"
    assert fmt(text) == "type a = f32\n\n# One.\ngemm g {  # Three.\n  # Two.\n}\n\ngemm h {\n}\n"


def test_all_that_ships_is_laid_out(cli):
    assert cli("fmt", "--check", *SHIPPED) == (0, "", "")


def scrambled(text, rng, comments):
    """The same tokens, with other space between them. `comments` gets those that are added."""

    def newline():
        if comments is not None and rng.random() < 0.5:
            comments.append(f'# {len(comments)} = ("{{ \u8868')
            return rng.choice([" ", "\n"]) + comments[-1] + "\n"
        return "\n"

    parts = []
    for statement in statements(from_text(text, "t.op")):
        depth, spans, texts = 0, False, [token.text for token in statement.tokens]
        for at, token in enumerate(texts):
            depth += (token in "([{") - (token in ")]}")
            free = depth > 0 and texts != ["{"] and (statement.is_header or "=" not in texts[at:])
            gap = newline() if free and rng.random() < 0.1 else ""
            spans |= bool(gap)
            parts += [token, gap, rng.choice([" ", " ", "   ", "\t"])]
        parts.append(newline() if spans or rng.random() < 0.8 else ";")
    return "".join(parts)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_meaning_and_comments_are_kept_and_the_layout_is_one(rng):
    text, comments = rng.choice([SAMPLE, rng.choice(TEXTS), rng.choice(TEXTS)]), []
    assert fmt(scrambled(text, rng, None)) == fmt(scrambled(text, rng, None))
    once = fmt(scrambled(text, rng, comments))
    assert meaning(once) == meaning(text) is not None
    assert fmt(once) == once
    assert all(once.count(f"{comment}\n") == 1 for comment in comments)


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(["x", "1e-3", "u'[d]", "every", "a_rather_long_name" * rng.randint(1, 3)])
    forms = ["{} + {}", "{} * -{}", "({})^({})", "max({}, {})", "sum(d: {} / {})"]
    forms.append("(if {} < 0 and v in {{a, b}} then 1 else {})")
    return rng.choice(forms).format(expression(rng, depth - 1), expression(rng, depth - 1))


@settings(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_long_statements_are_broken_only_where_they_may_be(rng):
    form = rng.choice(
        ["y[d] = {}", "y = ({})", "read {}", "fn f(a, b) = ({})", "gemm g(a = {}) {{}}"]
    )
    text = form.format(expression(rng, 5))
    if text.startswith("gemm"):  # A header's first `{` opens its block.
        text = text.replace(" in {a, b}", "")
    once = fmt(scrambled(text, rng, rng.choice([None, []])))
    assert meaning(once) == meaning(text) is not None and fmt(once) == once


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("a.op")


def test_check_changes_nothing_and_a_neat_file_is_not_written(cli, spec):
    spec.write_text(MESSY)
    assert cli("fmt", "--check", ".") == (1, "would reformat a.op\n", "")
    assert spec.read_text() == MESSY
    assert cli("fmt", ".") == (0, "reformatted a.op\n", "")
    written = spec.stat().st_ino
    assert cli("fmt", spec) == cli("fmt", "--check", spec) == (0, "", "")
    assert (spec.read_text(), spec.stat().st_ino, os.listdir()) == (NEAT, written, ["a.op"])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_stays_as_it_was_saved(cli, spec, encoding, newline):
    messy, neat = (f"# caf\xe9\n{t}".replace("\n", newline).encode(encoding) for t in (MESSY, NEAT))
    spec.write_bytes(messy)
    assert (cli("fmt", spec)[0], spec.read_bytes(), cli("fmt", "--check", spec)[0]) == (0, neat, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (MESSY[:-1].encode(), "never closed"),
        (b"x = a +* b", "a.op:1:8: error"),
        (b"# \x81\x8d\xff\nx=1", "would be lost"),
        (b"x=" + b"(" * 2000 + b"#\n1" + b")" * 2000, "nested too deeply"),
        (b"x=1#" + b"." * (limits.FILE_CHARACTERS - 4), "laid out, the file is over the limit"),
    ],
    ids=range(5),
)
def test_a_file_that_is_refused_is_left_alone_and_others_are_not(cli, spec, data, message):
    spec.write_bytes(data)
    Path("b.op").write_text(MESSY)
    status, _, err = cli("fmt", ".", "absent.op")
    assert status == 1 and "no such file" in err and Path("b.op").read_text() == NEAT
    assert message in err and spec.read_bytes() == data


def test_a_link_and_a_mode_are_kept(cli, spec):
    spec.write_text(MESSY)
    spec.chmod(0o640)
    Path("link.op").symlink_to(spec)
    assert cli("fmt", "link.op")[0] == 0 and Path("link.op").is_symlink()
    assert (spec.read_text(), spec.stat().st_mode & 0o777) == (NEAT, 0o640)

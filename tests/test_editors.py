"""The language server, through pygls's client and a real process, and the TextMate grammar."""

import asyncio
import json
import re
import sys
from pathlib import Path

import pytest

from opforge.dsl import parser
from opforge.dsl.diagnostics import Report
from opforge.dsl.dtypes import DTYPES
from opforge.dsl.expressions import CONSTANTS
from opforge.dsl.lexer import statements
from opforge.dsl.loader import file_from_text
from opforge.dsl.navigation import meaning_of, token_at
from opforge.dsl.source import from_text
from tests.dsl.test_formatting import MESSY, NEAT, TEXTS
from tests.needs import need

ROOT = Path(__file__).parents[1]
SPEC = """import std.act (silu)
import std.adam (adam)
tiny = 1e-8
type fp8 = e4m3
fn mix(a, t) = a * t
optimizer o(lr, b = 0.9) {
  variant decay in {none, l2}
  state m[d]: bf16
  state n: i32
  l2 = n + 1
  n' = l2
  big = decay == l2
  m'[d] = mix(m[d], b) + silu(g[d]) + tiny
  w'[d] = if big then w[d] else sqrt(lr) * m'[d]
}
embedding e {
  variant wt in {f32, fp8}
  table w[d]: wt
  require state_type == f32 because "x"
  update adam
}
gemm p {
  input a[m, k], u[n, k]: fp8
  output y[m, n]: bf16
  y[m, n] = sum(k: a[m, k] * u[n, k])
}
schedule p {
}
"""


def place_of(text, needle):
    """From 0. A `|` in `needle` marks the place."""
    before = text[: text.index(needle.replace("|", "")) + needle.index("|")].split("\n")
    return len(before) - 1, len(before[-1])


@pytest.mark.parametrize(
    ("use", "signature", "definition"),
    [
        ("sqrt(|lr)", "lr: f32", "o(|lr"),
        ("m[d], b|)", "b: f32 = 0.9", "|b = 0.9"),
        ("mix(|m[d]", "state m[d]: bf16", "state |m"),
        ("* |m'[d]", "m'[d]: f32", "|m'[d] ="),
        ("n' = |l2", "l2: i64", "|l2 = n"),
        ("if b|ig", "big: bool", "|big ="),
        ("== |l2", "variant decay in {none, l2}", "variant |decay"),
        ("= |mix(m", "fn mix(a, t) = a * t", "fn |mix"),
        ("a * |t", "t", "(a, |t)"),
        ("+ |tiny", "tiny = 1e-8", "|tiny ="),
        ("+ |silu", "fn silu(x) = x / (1 + exp(-x))", "std.act"),
        ("(|silu)", "fn silu(x) = x / (1 + exp(-x))", "std.act"),
        ("std.|act", "std.act", "std.act"),
        ("update |adam", "optimizer adam(", "std.adam"),
        ("|state_type", "variant state_type in {f32, bf16}", "std.adam"),
        ("[d]: |wt", "variant wt in {f32, fp8}", "variant |wt"),
        ("f32, |fp8", "type fp8 = e4m3", "type |fp8"),
        ("* |u[n", "input u[n, k]: fp8", "|u[n, k]:"),
        ("output |y", "output y[m, n]: bf16", "|y[m, n] ="),
        ("schedule |p", "gemm p", "gemm |p"),
        ("|g[d]", "g[d]: f32", None),
        ("|sqrt", "sqrt(a)", None),
        ("]: |bf16", "bf16", None),
        ("|state m", None, None),
        ("a[|m, k]", None, None),
    ],
)
def test_what_a_name_means(use, signature, definition):
    file = file_from_text(SPEC, "t.op", report := Report())
    line, column = place_of(SPEC, use)
    meaning = meaning_of(file, token_at(file, line + 1, column + 1))
    assert not report.count and bool(meaning) == bool(signature)
    if meaning:
        assert meaning.signature.startswith(signature)
        loc = meaning.home and meaning.home[1]
        home = loc and ((loc.line - 1, loc.column - 1) if loc.file == "t.op" else loc.file)
        assert home == (place_of(SPEC, definition) if "|" in (definition or "") else definition)


def test_any_token_of_a_broken_spec_can_be_asked_about():
    text = SPEC.replace("std.adam", "absent").replace("n + 1", "n +") + "x[d] = 1\nstate z: f32\n"
    text = text.replace("  state n:", "  update o\n  state n:")
    file = file_from_text(text, "t.op", Report())
    tokens = [token for statement in statements(file.text) for token in statement.tokens]
    found = {meaning.signature for token in tokens if (meaning := meaning_of(file, token))}
    assert {"state m[d]: bf16", "m'[d]", "input a[m, k]: fp8"} <= found


async def session(folder):
    lsp, client = need("lsprotocol.types"), need("pygls.lsp.client").LanguageClient("test", "1")
    published = {}

    def queue(uri):
        return published.setdefault(uri, asyncio.Queue())

    @client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    def _(params):
        queue(params.uri).put_nowait(params.diagnostics)

    def opened(uri, text):
        item = lsp.TextDocumentItem(uri, "op", 1, text)
        client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))

    def changed(uri, text):
        name = lsp.VersionedTextDocumentIdentifier(version=2, uri=uri)
        change = lsp.TextDocumentContentChangeWholeDocument(text)
        client.text_document_did_change(lsp.DidChangeTextDocumentParams(name, [change]))

    def formatting(uri):
        name, options = lsp.TextDocumentIdentifier(uri), lsp.FormattingOptions(4, False)
        return client.text_document_formatting_async(lsp.DocumentFormattingParams(name, options))

    await client.start_io(sys.executable, "-m", "opforge", "lsp", cwd=ROOT)
    try:
        await client.initialize_async(lsp.InitializeParams(lsp.ClientCapabilities()))
        client.initialized(lsp.InitializedParams())
        main, shared = (folder / "main.op").as_uri(), (folder / "shared.op").as_uri()
        (folder / "shared.op").write_text("\nfn half(x) = x / 2\n")

        # Each emoji is two units of UTF-16, and a form feed ends no line. main.op is never saved.
        rule = 'require lr > 0 because "\U0001f600\U0001f600"; '
        text = f"import shared (half)  # \f\r\noptimizer o(lr, wd) {{\r\n{rule}w'[d] = half(g[d])"
        opened(main, f"{text} * l\r\n}}")
        (found,) = await queue(main).get()
        assert (str(found.range), found.severity) == (f"2:{len(rule) + 23}-2:{len(rule) + 24}", 1)
        assert found.message.startswith("unknown name `l`\nfix: ")

        changed(main, f"{text} * lr\r\n}}")
        (found,) = await queue(main).get()
        assert (str(found.range), found.severity) == ("1:16-1:18", 2)

        name = lsp.TextDocumentIdentifier(main)
        at = lsp.Position(2, len(rule) + 2 + len("w'[d] = half"))
        hover = await client.text_document_hover_async(lsp.HoverParams(name, at))
        assert hover.contents.value == "```op\nfn half(x) = x / 2\n```" and hover.range.end == at
        where = await client.text_document_definition_async(lsp.DefinitionParams(name, at))
        assert (where.uri, str(where.range)) == (shared, "1:3-1:7")
        past = lsp.HoverParams(name, lsp.Position(99, 99))
        assert await client.text_document_hover_async(past) is None

        opened(shared, "fn half(x) = y")
        (own,), (found,) = await queue(shared).get(), await queue(main).get()
        assert (str(own.range), str(found.range)) == ("0:13-0:14", "0:7-0:13")
        assert "shared.op:1:14: unknown name `y`" in found.message
        client.text_document_did_close(
            lsp.DidCloseTextDocumentParams(lsp.TextDocumentIdentifier(shared))
        )
        assert not await queue(shared).get()
        assert [each.severity for each in await queue(main).get()] == [2]

        opened("untitled:new", f"{MESSY}  # \U0001f600")
        (edit,) = await formatting("untitled:new")
        assert (str(edit.range), edit.new_text) == ("0:0-9:7", f"{NEAT[:-1]}  # \U0001f600\n")
        for same in (NEAT, NEAT.replace("\n", "\r\n"), "x = (", "\0"):
            changed("untitled:new", same)
            assert not await formatting("untitled:new")
        await client.shutdown_async(None)
    finally:
        client.exit(None)
        await client.stop()


def test_a_session_with_a_client(tmp_path):
    (folder := tmp_path / "my sp\xe9cs #1").mkdir()
    asyncio.run(asyncio.wait_for(session(folder), 120))


def test_the_server_names_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls", None)
    status, _, err = cli("lsp")
    assert status == 1 and "lsp extra" in err


def grammar():
    folder = ROOT / "editors" / "vscode"
    (entry,) = json.loads((folder / "package.json").read_text())["contributes"]["grammars"]
    return json.loads((folder / entry["path"]).read_text())["patterns"]


def words_of(scope):
    rules = (
        r for r in grammar() if r.get("captures", {}).get("1", {}).get("name", "").startswith(scope)
    )
    return {word for r in rules for word in re.search(r"\(([\w|]+)\)", r["match"])[1].split("|")}


def test_the_grammar_has_the_words_of_the_language():
    assert words_of("keyword") == {word for word in parser._TERMINAL if word.isidentifier()}
    assert words_of("storage.type") == set(DTYPES)
    assert words_of("constant") == {"true", "false", *CONSTANTS}


def keywords_in(line):
    """As TextMate does: the earliest match wins, and of those the first rule."""
    rules, at = [(re.compile(r["match"]), r) for r in grammar() if "match" in r], 0
    while found := [(match, r) for pattern, r in rules if (match := pattern.search(line, at))]:
        match, rule = min(found, key=lambda pair: pair[0].start())
        at = match.end()
        if "captures" in rule and rule["captures"]["1"]["name"].startswith("keyword"):
            yield match.start(1)


def test_the_grammar_and_the_parser_agree_on_what_is_a_keyword(monkeypatch):
    taken, classify = {}, parser._token

    def noting(lexeme, fits):
        token = classify(lexeme, fits)
        columns = taken.setdefault(lexeme.loc.text, set())
        columns |= {lexeme.loc.column - 1} if lexeme.kind == "NAME" != token.type else set()
        return token

    monkeypatch.setattr(parser, "_token", noting)
    for text in TEXTS:
        parser.parse(from_text(text, "t.op"), Report())
    lines = {line: columns for line, columns in taken.items() if '"""' not in line}
    assert {line: set(keywords_in(line)) for line in lines} == lines

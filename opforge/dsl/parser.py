"""A spec's text to syntax tree. Each statement parses alone, so one error hides no other."""

from dataclasses import replace
from pathlib import Path

from lark import Lark, Token, UnexpectedToken

from opforge.dsl import syntax
from opforge.dsl.diagnostics import Problem, Report
from opforge.dsl.lexer import RESERVED, Lexeme, Statement, statements
from opforge.dsl.source import SpecText
from opforge.dsl.syntax_errors import explain
from opforge.dsl.tree_builder import Located, TreeBuilder

_LARK = Lark(
    Path(__file__).with_name("grammar.lark").read_text("utf-8"),
    parser="lalr",
    lexer="basic",
    start="statement",
    transformer=TreeBuilder(),
)
_TERMINAL = {terminal.pattern.value: terminal.name for terminal in _LARK.terminals}
_SPELLING = {name: text for text, name in _TERMINAL.items()}


def parse(source: SpecText, report: Report) -> tuple[syntax.Node, ...]:
    """The top-level statements. One that does not parse is reported and becomes `Broken`."""
    top: list[syntax.Node] = []
    header: syntax.Node | None = None  # Of the open block.
    body: list[syntax.Node] = []
    previous: syntax.Node | None = None
    top_broken = False  # Then a stray `}` may close a block whose header was not recognised.
    pieces = list(statements(source))

    def close(braced: bool) -> None:
        nonlocal header
        if isinstance(header, syntax.Block):
            if not braced and not any(isinstance(node, syntax.Broken) for node in body):
                report.add(header.loc, f"the block `{header.name}` is never closed", "add `}`")
            top.append(replace(header, body=tuple(body)))
        elif header:
            top.append(header)
        header = None
        body.clear()

    for position, piece in enumerate(pieces):
        first = piece.tokens[0]
        if first.text == "}":
            if header is None and not top_broken:
                report.add(first.loc, "this `}` closes nothing", "remove it")
            close(braced=True)
        elif first.text == "{":
            if not isinstance(previous, syntax.Block | syntax.Broken):
                report.add(first.loc, "this `{` opens nothing", "start a block as `gemm NAME {`")
            if header is None:
                header = syntax.Broken(first.loc, frozenset())
            previous = None
        else:
            continues = isinstance(previous, syntax.Broken) and _may_continue(pieces, position)
            previous = _parse_or_report(piece, None if continues else report)
            if piece.is_header:
                close(braced=False)
                header = previous
                following = [p.tokens[0].text for p in pieces[position + 1 : position + 2]]
                if isinstance(header, syntax.Block) and following != ["{"]:
                    report.add(header.loc, f"the block `{header.name}` has no `{{`", "add `{`")
                    header = syntax.Broken(header.loc, frozenset({header.name}))
            else:
                (top if header is None else body).append(previous)
                top_broken |= header is None and isinstance(previous, syntax.Broken)
    close(braced=False)
    return tuple(top)


def _may_continue(pieces: list[Statement], position: int) -> bool:
    """Whether a statement looks like the rest of the one before it."""
    tokens = pieces[position].tokens
    starts_with_keyword = tokens[0].kind == "NAME" and tokens[0].text in _TERMINAL
    if starts_with_keyword and tokens[0].text not in RESERVED | {"because", "every"}:
        return False
    two_words = [t.kind == "NAME" and t.text not in _TERMINAL for t in tokens[:2]] == [True, True]
    return not two_words and all(token.text != "=" for token in tokens)


def _parse_or_report(statement: Statement, report: Report | None) -> syntax.Node:
    try:
        return _parse(statement)
    except Problem as problem:
        if report:
            report.add(problem.loc, problem.cause, problem.fix)
    texts = [token.text for token in statement.tokens]
    defined = texts[: texts.index("=")] if "=" in texts and not statement.is_header else texts
    return syntax.Broken(statement.tokens[0].loc, frozenset(defined))


def _parse(statement: Statement) -> syntax.Node:
    parser = _LARK.parse_interactive()
    tokens = statement.tokens
    starts_equation = len(tokens) > 1 and tokens[1].text in ("=", "[")
    position = 0
    try:
        for position, lexeme in enumerate(tokens):
            fits = _TERMINAL.get(lexeme.text) in parser.choices()  # type: ignore[no-untyped-call]
            parser.feed_token(_token(lexeme, fits and not (position == 0 and starts_equation)))
        position = len(tokens)
        node: syntax.Node = parser.feed_token(Token("$END", ""))
    except UnexpectedToken as error:
        if statement.unclosed and position == len(tokens):
            raise statement.unclosed from None
        expected = {_SPELLING.get(name, name) for name in error.expected}
        raise explain(tokens, position, expected) from None
    return node


def _token(lexeme: Lexeme, keyword_fits: bool) -> Token:
    is_word = lexeme.kind == "NAME" and not keyword_fits and lexeme.text not in RESERVED
    token = Located(
        lexeme.kind if is_word else _TERMINAL.get(lexeme.text, lexeme.kind), lexeme.text
    )
    token.loc = lexeme.loc
    return token

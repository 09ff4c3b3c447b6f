"""Splits a file into tokens, and the tokens into statements and the braces of blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import Loc
from opforge.dsl.source import SpecText

RESERVED = frozenset({"if", "then", "else", "and", "or", "not"})
BLOCK_WORDS = ("optimizer", "embedding", "gemm", "quantizer", "schedule")

QUOTES = '"""'

_CLOSER = {"(": ")", "[": "]", "{": "}"}
_TOKEN = re.compile(
    r"""[\s\u200b\ufeff]+ | \#.*
    | (?P<NUMBER> (?:[0-9]+\.?[0-9]* | \.[0-9]+) (?:[eE][-+]?[0-9]+)? )
    | (?P<PRIMED> [A-Za-z_][A-Za-z0-9_]*' )
    | (?P<NAME> [A-Za-z_][A-Za-z0-9_]* )
    | (?P<CODE> "{3} )
    | (?P<STRING> "[^"]*" )
    | (?P<SYMBOL> \*\* | && | \|\| | // | [-+*/=!<>]= | \S )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Lexeme:
    kind: str
    text: str
    loc: Loc

    @property
    def last_line(self) -> int:
        """Only the C++ between triple quotes, a `CODE`, spans lines."""
        return self.loc.line + self.text.count("\n")


@dataclass(frozen=True)
class Statement:
    """The tokens of one statement, or the lone `{` or `}` of a block."""

    tokens: tuple[Lexeme, ...]
    unclosed: Problem | None = None

    @property
    def is_header(self) -> bool:
        return _is_header(self.tokens[:2])


def statements(source: SpecText) -> Iterator[Statement]:
    tokens: list[Lexeme] = []
    brackets: list[Lexeme] = []
    in_block = False

    def finish() -> Iterator[Statement]:
        if tokens:
            yield Statement(tuple(tokens), _unclosed(brackets[-1]) if brackets else None)
        tokens.clear()
        brackets.clear()

    for line in _lines(source):
        if not brackets or _starts_statement(line, _is_header(tuple(tokens[:2]))):
            yield from finish()
        for token in line:
            if token.text == ";" and not brackets:
                yield from finish()
            elif token.text == "{" and _opens_block(tokens, in_block):
                yield from finish()
                yield Statement((token,))
                in_block = True
            elif token.text == "}" and not _closes_set(brackets, tokens, token):
                yield from finish()
                yield Statement((token,))
                in_block = False
            else:
                tokens.append(token)
                if token.text in _CLOSER:
                    brackets.append(token)
                elif token.text in _CLOSER.values() and brackets:
                    brackets.pop()
    yield from finish()


def _lines(source: SpecText) -> Iterator[list[Lexeme]]:
    """A `CODE` joins the lines that it spans. One that is never closed runs to the end."""
    numbered = enumerate(source.lines, 1)
    for number, text in numbered:
        line, at = [], 0
        while match := _TOKEN.match(text, at):
            loc, at = Loc(source.name, number, at + 1, text), match.end()
            if match.lastgroup == "CODE":
                parts, start = [], match.start()
                while (end := text.find(QUOTES, at)) < 0 and number < len(source.lines):
                    parts.append(text[start:])
                    (number, text), start, at = next(numbered), 0, 0
                at = len(text) if end < 0 else end + len(QUOTES)
                line.append(Lexeme("CODE", "\n".join([*parts, text[start:at]]), loc))
            elif match.lastgroup:
                line.append(Lexeme(match.lastgroup, match[0], loc))
        yield line


def _is_header(start: tuple[Lexeme, ...]) -> bool:
    return len(start) == 2 and start[0].text in BLOCK_WORDS and start[1].text not in ("=", "[")


def _opens_block(tokens: list[Lexeme], in_block: bool) -> bool:
    if not tokens or _is_header(tuple(tokens[:2])):
        return True
    return not in_block and tokens[-1].text != "in" and tokens[0].text != "variant"


def _closes_set(brackets: list[Lexeme], tokens: list[Lexeme], brace: Lexeme) -> bool:
    """A `}` on the line of a wrong bracket, or of a list of values, is a typo in that statement."""
    if not tokens:
        return False
    if tokens[-1].loc.line == brace.loc.line:
        return bool(brackets) or (tokens[0].text in ("variant", "tune") and tokens[-1].text != "}")
    return bool(brackets) and brackets[-1].text == "{"


def _starts_statement(line: list[Lexeme], in_header: bool) -> bool:
    """Whether a line cannot continue an open bracket, which was then left unclosed."""
    words = [t.kind == "NAME" and t.text not in RESERVED and t.text != "in" for t in line[:2]]
    return words == [True, True] or (not in_header and any(t.text == "=" for t in line))


def _unclosed(bracket: Lexeme) -> Problem:
    cause = f"this `{bracket.text}` is never closed"
    return Problem(bracket.loc, cause, f"add `{_CLOSER[bracket.text]}`")

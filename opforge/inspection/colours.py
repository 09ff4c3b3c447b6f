"""Highlighting, by Pygments. Specs, the IR and plans share one lexer."""
# mypy: disable-error-code="import-untyped"

from collections.abc import Iterator
from typing import Any

from pygments import highlight
from pygments.formatters import TerminalFormatter
from pygments.lexer import RegexLexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, String, Text

_WORDS = (
    "accumulate|and|because|by|else|embedding|every|fn|gemm|global|group|if|import|in|input|key|"
    "launch|not|on|optimizer|or|output|param|prefer|product|quantizer|read|require|round|schedule|"
    "state|table|then|tune|type|update|variant|where"
)
_NUMBER = (r"0x[0-9a-fA-F]+|\d+\.?\d*(e-?\d+)?", Number)
_REST = (r"[\w']+|\s|.", Text)
_RULES = {
    "spec": [(r"#.*", Comment), (r'"[^"\n]*"', String), (rf"({_WORDS})\b", Keyword), _NUMBER],
    "asm": [
        (r"//.*", Comment),
        (r"^\S+:$", Name.Function),
        (r"^  [0-9a-f]{4,}(?=  )", Comment),
        (r"(?<=\s)[a-z]+(\.[\w:]+)+", Keyword),  # PTX.
        (r"(?<=\s)(?!U?[RP][\dZT])[A-Z][A-Z][\w.]+", Keyword),  # NVIDIA's.
        (r"(?<=  )[a-z]+_\w+", Keyword),  # AMD's.
        _NUMBER,
    ],
}


def _lexer(language: str) -> Any:
    if language not in _RULES:
        return get_lexer_by_name(language, stripnl=False)
    tokens = {"root": [*_RULES[language], _REST]}
    return type(RegexLexer)(language, (RegexLexer,), {"tokens": tokens})(stripnl=False)


def for_terminal(text: str, language: str) -> str:
    """`language` is `spec`, `asm`, or one of Pygments'."""
    return str(highlight(text, _lexer(language), TerminalFormatter(bg="dark")))


def for_page(text: str, language: str) -> Iterator[list[tuple[str, str]]]:
    """Each line as pieces, with the class of each."""
    classes = {Comment: "c", Keyword: "k", Number: "n", String: "s"}
    line: list[tuple[str, str]] = []
    for token, value in _lexer(language).get_tokens(text):
        kind = next((short for family, short in classes.items() if token in family), "")
        for at, piece in enumerate(value.split("\n")):
            if at:
                yield line
                line = []
            if line and line[-1][0] == kind:
                line[-1] = (kind, line[-1][1] + piece)
            elif piece:
                line.append((kind, piece))

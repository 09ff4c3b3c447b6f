"""A user's text: it stays text, and a statement of it may take several lines."""

import re
from collections.abc import Sequence

from opforge.dsl.lexer import statements
from opforge.dsl.source import SpecText

# Control codes, marks that reorder what follows them, and halves of undecodable file names.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def statement_lines(lines: Sequence[str]) -> dict[int, range]:
    """For each line of a spec that is part of a statement, all the lines of that statement."""
    spans: dict[int, range] = {}
    for statement in statements(SpecText("", tuple(lines))):
        span = range(statement.tokens[0].loc.line, statement.tokens[-1].loc.line + 1)
        spans |= {line: max(span, spans.get(line, span), key=len) for line in span}
    return spans

"""The one layout of a spec.

Only the space between tokens changes, and `;` becomes a line break. Where lines were broken inside
a statement does not matter, unless a comment is there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from opforge.dsl import limits
from opforge.dsl.diagnostics import Problem, Report
from opforge.dsl.ir import Loc
from opforge.dsl.lexer import RESERVED, Lexeme, statements
from opforge.dsl.parser import parse
from opforge.dsl.source import SpecText, start_of

WIDTH = 100
_INDENT = 2
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
# Where a line may break, the loosest first: after a comma, and before any of the others.
_BREAKS = (
    *({","}, {"else"}, {"then"}, {"or"}, {"and"}),
    *({"==", "!=", "<", "<=", ">", ">="}, {"+", "-"}, {"*", "/", "//", "%"}),
)


def formatted(source: SpecText) -> str:
    """With `\\n` between lines. Raises `SpecError` if the spec does not parse."""
    report, text = Report(), ""
    parse(source, report)
    report.raise_any()
    with report.catching():
        try:
            text = "".join(f"{line}\n" for line in _lines(list(_entries(source))))
        except RecursionError:
            cause = "brackets are nested too deeply to lay out"
            raise Problem(start_of(source.name), cause, "split its longest expression") from None
        if len(text) > limits.FILE_CHARACTERS:
            cause = f"laid out, the file is over the limit of {limits.FILE_CHARACTERS} characters"
            raise Problem(start_of(source.name), cause, "split it")
    report.raise_any()
    return text


@dataclass(frozen=True)
class _Entry:
    """A statement, a block's header with its `{`, a `}`, or a comment on a line of its own."""

    first: int  # Its lines in the file as it was.
    last: int
    kind: str  # "statement", "{", "}" or "#".
    lines: Sequence[str]


@dataclass(frozen=True)
class _Comments:
    after: dict[Loc, str]  # By the token that they follow on its line.
    alone: dict[int, str]  # By line.


def _comments(source: SpecText, tokens: list[Lexeme]) -> _Comments:
    last = {token.last_line: token for token in tokens}
    quoted = {line for token in tokens for line in range(token.loc.line, token.last_line)}
    found = _Comments({}, {})
    for number, text in enumerate(source.lines, 1):
        start, token = 0, last.get(number)
        if token:
            _, spans, tail = token.text.rpartition("\n")
            start = len(tail) + (0 if spans else token.loc.column - 1)
        if number not in quoted and (at := text.find("#", start)) >= 0:
            if token:
                found.after[token.loc] = text[at:].rstrip(" \t")
            else:
                found.alone[number] = text[at:].rstrip(" \t")
    return found


def _entries(source: SpecText) -> Iterator[_Entry]:
    """In order."""
    pieces = list(statements(source))
    comments = _comments(source, [token for piece in pieces for token in piece.tokens])
    indent, done = 0, 0

    def alone(until: int) -> Iterator[_Entry]:
        for line in range(done, until):
            if line in comments.alone:
                yield _Entry(line, line, "#", [" " * indent + comments.alone.pop(line)])

    for position, piece in enumerate(pieces):
        tokens, first, last = piece.tokens, piece.tokens[0].loc.line, piece.tokens[-1].last_line
        if tokens[0].text == "{":
            continue
        yield from alone(first)
        kind = "{" if piece.is_header else "}" if tokens[0].text == "}" else "statement"
        done, indent = last, indent if kind == "statement" else 0
        inner = {
            token.loc: [comments.alone.pop(n) for n in between if n in comments.alone]
            for previous, token in pairwise(tokens)
            if (between := range(previous.last_line + 1, token.loc.line))
        }
        if piece.is_header:  # Comments between it and its `{` move into the block.
            if comment := comments.after.pop(tokens[-1].loc, None):
                comments.alone[last] = comment
            tokens += pieces[position + 1].tokens
        lines = _Statement(tokens, comments.after, inner).laid_out(indent, piece.is_header)
        yield _Entry(first, tokens[-1].last_line, kind, lines)
        indent = _INDENT if piece.is_header else indent
    yield from alone(len(source.lines) + 1)


def _lines(entries: list[_Entry]) -> Iterator[str]:
    """A blank line is kept, and one goes around each block with the comments just above it."""
    leads_block = [entry.kind == "{" for entry in entries]
    for at in reversed(range(len(entries) - 1)):
        if entries[at].kind == "#" and entries[at + 1].first <= entries[at].last + 1:
            leads_block[at] = leads_block[at + 1]
    for at, entry in enumerate(entries):
        if at and (before := entries[at - 1]).kind != "{" and entry.kind != "}":
            starts = leads_block[at] and before.kind != "#"
            if starts or before.kind == "}" or entry.first > before.last + 1:
                yield ""
        yield from entry.lines


def _spaced(tokens: Sequence[Lexeme]) -> tuple[list[bool], list[bool]]:
    """For each token, whether a space comes before it, and whether it follows a value."""
    texts = [token.text for token in tokens]
    keywords = 0 if texts[1:2] in (["="], ["["]) else 2 if texts[0] == "extern" else 1
    spaces, follows, after_value, tight = [], [], False, True
    for at, token in enumerate(tokens):
        called = token.text == "(" and after_value and texts[0:1] * keywords != ["import"]
        spaces.append(not (tight or called or token.text in (*_CLOSERS, "[", ",", ":", ".", "^")))
        follows.append(after_value)
        tight = token.text in (*_OPENERS, ".", "^") or (token.text == "-" and not after_value)
        if token.kind == "NAME":  # Right after a value, a word can only be a keyword.
            after_value = not (after_value or at < keywords or token.text in RESERVED)
        else:
            after_value = token.kind != "SYMBOL" or token.text in _CLOSERS
    return spaces, follows


class _Statement:
    """Fills lines. A range of tokens is `start` to `end`, which is left out.

    Only brackets let a statement span lines, and what is in them lines up under their start.
    """

    def __init__(
        self, tokens: Sequence[Lexeme], after: dict[Loc, str], before: dict[Loc, list[str]]
    ):
        self._texts = [token.text for token in tokens]
        self._spaces, self._follows_value = _spaced(tokens)
        self._after = [after.get(token.loc) for token in tokens]
        self._before = [before.get(token.loc, []) for token in tokens]
        widths = (len(text) + space for text, space in zip(self._texts, self._spaces, strict=True))
        self._offsets = [0, *accumulate(widths)]
        # Whether a comment comes just before each token, and how many do so far.
        above = zip([None, *self._after], self._before, strict=False)
        self._commented = [bool(comment or own) for comment, own in above]
        self._comments = [0, *accumulate(self._commented)]
        self._closer: dict[int, int] = {}
        openers = []
        for at, text in enumerate(self._texts):
            if text in _OPENERS:
                openers.append(at)
            elif text in _CLOSERS and openers:
                self._closer[openers.pop()] = at
        self._lines: list[str] = []

    def laid_out(self, indent: int, header: bool) -> list[str]:
        self._lines = [" " * indent]
        # Outside a header, a line with `=` starts a statement.
        start = self._texts.index("=") if "=" in self._texts and not header else 0
        self._put(0, start, indent)
        self._around_brackets(start, len(self._texts), indent, 0)
        return self._lines

    def _width(self, start: int, end: int) -> int:
        return self._offsets[end] - self._offsets[start]

    def _has_comment(self, start: int, end: int) -> bool:
        return self._comments[end] > self._comments[start + 1]

    def _column(self, at: int, indent: int) -> int:
        """Where `at` would start, less the space before it."""
        if self._commented[at] or not self._lines[-1].strip():
            return (indent if self._commented[at] else len(self._lines[-1])) - self._spaces[at]
        return len(self._lines[-1])

    def _fits(self, start: int, end: int, indent: int, tail: int) -> bool:
        """`tail` is the width of what must follow on the same line."""
        room = WIDTH - self._column(start, indent) - tail
        return self._width(start, end) <= room and not self._has_comment(start, end)

    def _break(self, indent: int) -> None:
        if not self._lines[-1].strip():
            self._lines.pop()
        self._lines.append(" " * indent)

    def _put(self, start: int, end: int, indent: int) -> None:
        for at in range(start, end):
            for comment in self._before[at]:
                self._break(indent)
                self._lines[-1] += comment
            if self._commented[at]:
                self._break(indent)
            space = " " * (self._spaces[at] and not self._lines[-1].isspace())
            self._lines[-1] += space + self._texts[at]
            if trailing := self._after[at]:
                self._lines[-1] += f"  {trailing}"

    def _outer(self, start: int, end: int) -> Iterator[int]:
        """The tokens of a range that are not inside its brackets."""
        while start < end:
            yield start
            start = self._closer.get(start, start) + 1

    def _parts(self, start: int, end: int) -> list[tuple[int, int]]:
        """Between the loosest breaks."""
        inner = [at for at in self._outer(start, end) if self._follows_value[at] and at > start]
        for words in _BREAKS:
            cuts = [at + ("," in words) for at in inner if self._texts[at] in words]
            if cuts := [cut for cut in cuts if cut < end]:
                return list(pairwise([start, *cuts, end]))
        return [(start, end)]

    def _in_brackets(self, start: int, end: int, indent: int, tail: int) -> None:
        if self._fits(start, end, indent, tail):
            return self._put(start, end, indent)
        parts = self._parts(start, end)
        if len(parts) == 1:
            return self._around_brackets(start, end, indent, tail)
        was_broken = False
        for first, last in parts:
            rest = tail if last == end else 0
            own_line = was_broken or self._texts[first : first + 2] == ["else", "if"]
            if first > start and (own_line or not self._fits(first, last, indent, rest)):
                self._break(indent)
            was_broken = not self._fits(first, last, indent, rest)
            self._in_brackets(first, last, indent, rest)
        return None

    def _around_brackets(self, start: int, end: int, indent: int, tail: int) -> None:
        """Breaks inside the widest brackets, where that helps, and inside any with a comment."""
        groups = [(at, self._closer[at]) for at in self._outer(start, end) if at in self._closer]
        widest = max(groups, key=lambda group: self._width(*group), default=None)
        for opener, closer in groups:
            self._put(start, opener + 1, indent)
            start, rest = opener + 1, self._width(closer, end) + tail
            if start == closer:
                continue
            column = len(self._lines[-1]) if not self._after[opener] else WIDTH
            helps = (
                (opener, closer) == widest and self._texts[opener] != "[" and column + rest < WIDTH
            )
            if helps or self._has_comment(opener, closer + 1):
                parts = self._parts(start, closer)
                cramped = len(parts) > 1 and any(
                    column + self._width(a, b) - self._spaces[a] + rest * (b == closer) > WIDTH
                    for a, b in parts
                )
                if self._commented[start] or (cramped and column > indent + 4 * _INDENT):
                    column = indent + _INDENT
                    self._break(column)
                self._in_brackets(start, closer, column, rest)
                start = closer
        self._put(start, end, indent)

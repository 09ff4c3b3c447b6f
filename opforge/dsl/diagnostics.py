"""Located errors: collecting them and laying them out."""

import difflib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opforge.dsl import limits
from opforge.dsl.ir import Loc
from opforge.errors import SpecError

_WINDOW = 80  # Characters shown on each side of the caret.


class Problem(Exception):
    """One mistake in a spec. It reaches the user only inside a `SpecError`."""

    def __init__(self, loc: Loc, cause: str, fix: str = ""):
        super().__init__(cause)
        self.loc, self.cause, self.fix = loc, cause, fix

    def __str__(self) -> str:
        loc = self.loc
        start = max(0, loc.column - 1 - _WINDOW)
        end = loc.column + _WINDOW
        before = ("..." if start else "") + _visible(loc.text[start : loc.column - 1])
        after = _visible(loc.text[loc.column - 1 : end]) + ("..." if loc.text[end:] else "")
        lines = [f"{place(loc)}: error: {_visible(self.cause)}"]
        if loc.text.strip():
            lines += [f"    {before}{after}".rstrip(), f"    {' ' * _width(before)}^"]
        if self.fix:
            lines.append(f"  fix: {_visible(self.fix)}")
        return "\n".join(lines)


class Report:
    """The problems found so far. One too many raises `SpecError` at once."""

    def __init__(self) -> None:
        self._problems: dict[tuple[Loc, str], Problem] = {}
        self.count = 0  # Repeats included, so that any failed step moves it.

    def add(self, loc: Loc, cause: str, fix: str = "") -> None:
        self.count += 1
        if (loc, cause) not in self._problems and len(self._problems) == limits.ERRORS:
            raise SpecError(f"{self}\nstopped after {limits.ERRORS} errors")
        self._problems.setdefault((loc, cause), Problem(loc, cause, fix))

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            self.add(problem.loc, problem.cause, problem.fix)

    def raise_any(self) -> None:
        if self._problems:
            raise SpecError(str(self)) from None

    def __str__(self) -> str:
        found = self._problems.values()
        ordered = sorted(found, key=lambda p: (p.loc.file, p.loc.line, p.loc.column))
        return "\n".join(map(str, ordered))


def place(loc: Loc) -> str:
    return f"{loc.file}:{loc.line}:{loc.column}"


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {name.lower()[:64]: name for name in known}
    matches = difflib.get_close_matches(word.lower()[:64], by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A did-you-mean, or else `otherwise`, or else the list of what is known."""
    names = list(known)
    if match := closest(word, names):
        return f"did you mean `{match}`?"
    return otherwise or (f"use one of {', '.join(names)}" if names else "")


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else "    " if c == "\t" else " " for c in text)


def _width(text: str) -> int:
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)

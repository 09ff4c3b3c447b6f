"""Located errors: collecting them, and suggesting their fixes."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opforge.dsl import limits
from opforge.dsl.ir import Loc
from opforge.errors import Diagnostic, SpecError


class Problem(Exception):
    """One mistake in a spec. It reaches the user only inside a `SpecError`."""

    def __init__(self, loc: Loc, cause: str, fix: str = ""):
        super().__init__(cause)
        self.loc, self.cause, self.fix = loc, cause, fix

    def __str__(self) -> str:
        return str(error_at(self.loc, self.cause, self.fix))

    def as_error(self) -> SpecError:
        return SpecError(str(self), [error_at(self.loc, self.cause, self.fix)])


class Report:
    """The errors found so far. One too many raises `SpecError` at once."""

    def __init__(self) -> None:
        self._errors: dict[tuple[Loc, str], Diagnostic] = {}
        self.count = 0  # Repeats included, so that any failed step moves it.

    def add(self, loc: Loc, cause: str, fix: str = "") -> None:
        self.count += 1
        if (loc, cause) not in self._errors and len(self._errors) == limits.ERRORS:
            raise SpecError(f"{self}\nstopped after {limits.ERRORS} errors", self.errors)
        self._errors.setdefault((loc, cause), error_at(loc, cause, fix))

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            self.add(problem.loc, problem.cause, problem.fix)

    @property
    def errors(self) -> list[Diagnostic]:
        return sorted(self._errors.values(), key=lambda e: (e.file, e.line, e.column))

    def raise_any(self) -> None:
        if self._errors:
            raise SpecError(str(self), self.errors) from None

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def error_at(loc: Loc, message: str, fix: str = "") -> Diagnostic:
    return Diagnostic(loc.file, loc.line, loc.column, "error", message, fix, loc.text)


def warning_at(loc: Loc, message: str, fix: str = "") -> Diagnostic:
    return Diagnostic(loc.file, loc.line, loc.column, "warning", message, fix, loc.text)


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

"""Every exception and warning that opforge raises on purpose, and a spec's diagnostics."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

_WINDOW = 80  # Characters shown on each side of the caret.


@dataclass(frozen=True, order=True)
class Diagnostic:
    """An error or a warning at one place in a spec.

    `line` and `column` count from 1, in characters. `fix` is advice in words, and may be empty.
    `text` is the whole line, which `str` quotes.
    """

    file: str
    line: int
    column: int
    severity: Literal["error", "warning"]
    message: str
    fix: str = ""
    text: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        start, end = max(0, self.column - 1 - _WINDOW), self.column + _WINDOW
        before = ("..." if start else "") + _visible(self.text[start : self.column - 1])
        after = _visible(self.text[self.column - 1 : end]) + ("..." if self.text[end:] else "")
        message = "\n".join(map(_visible, self.message.split("\n")))
        lines = [f"{self.file}:{self.line}:{self.column}: {self.severity}: {message}"]
        if self.text.strip():
            lines += [f"    {before}{after}".rstrip(), f"    {' ' * _width(before)}^"]
        if self.fix:
            lines.append(f"  fix: {_visible(self.fix)}")
        return "\n".join(lines)


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else "    " if c == "\t" else " " for c in text)


def _width(text: str) -> int:
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


class OpforgeError(Exception):
    """Base class of opforge's errors."""


class SpecError(OpforgeError):
    """A spec cannot be read or is wrong. `diagnostics` holds every error, and so does the text."""

    def __init__(self, message: str, diagnostics: Iterable[Diagnostic] = ()):
        super().__init__(message)
        self.diagnostics = tuple(diagnostics)


class VariantError(OpforgeError, ValueError):
    """The requested op, variant or target does not exist, or a rule of the spec refuses it."""


class ArgumentError(OpforgeError, ValueError):
    """An argument has the wrong dtype, shape, strides, device or value."""


class BatchError(OpforgeError, IndexError):
    """A kernel met an id out of range or a bad offset, and skipped the lookup."""

    def __init__(self, message: str, feature: int = -1, position: int = -1, value: int = 0):
        super().__init__(message)
        self.feature, self.position, self.value = feature, position, value


class CheckpointError(OpforgeError):
    """A checkpoint cannot be written or read, or is not one of this group."""


class CompileError(OpforgeError):
    """A compiler is missing, or it refused generated source."""


class MissingKernelError(CompileError):
    """Compiling is off, and no bundle in use has a kernel that a call needs."""


class BundleError(OpforgeError):
    """A bundle is damaged or for another machine, or a module is too large for one."""


class DeviceError(OpforgeError):
    """The device cannot do what was asked."""


class OpforgeWarning(UserWarning):
    """Something works, but probably not as the caller expects."""

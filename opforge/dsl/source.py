"""The text of a spec, however an editor saved it."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

from opforge.dsl import limits
from opforge.dsl.diagnostics import Problem, suggest
from opforge.dsl.ir import Loc

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Source:
    name: str
    lines: tuple[str, ...]


def start_of(name: str) -> Loc:
    return Loc(name, 1, 1, "")


def from_text(text: str, name: str) -> Source:
    if len(text) > limits.FILE_CHARACTERS:
        raise _too_long(name)
    if re.search("[\0-\x08]", text):
        raise Problem(start_of(name), "this is not a text file", "give the path of a `.op` spec")
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return Source(name, tuple(re.split(r"\r{0,2}\n|\r", text)))


def from_file(path: Path, name: str) -> Source:
    most = 4 * (limits.FILE_CHARACTERS + 1)
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except FileNotFoundError:
        fix = suggest(path.name, specs_in(path.parent), "give a path, or a name such as `std.sgd`")
        raise Problem(start_of(name), "no such file", fix) from None
    except IsADirectoryError:
        raise Problem(start_of(name), "this is a directory", "name a `.op` file in it") from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise Problem(start_of(name), f"cannot read the file: {reason}") from None
    if len(data) > most:
        raise _too_long(name)
    return from_text(_decode(data), name)


def specs_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.glob("*.op"))
    except OSError:
        return []


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    even, odd = data[::2].count(0), data[1::2].count(0)
    if abs(even - odd) > len(data) / 16:  # ASCII in UTF-16 has a zero in every other byte.
        return data.decode("utf-16-be" if even > odd else "utf-16-le", "replace")
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _too_long(name: str) -> Problem:
    cause = f"the file is over the limit of {limits.FILE_CHARACTERS} characters"
    return Problem(start_of(name), cause, "split it, and `import` what the parts share")

"""The lines of a spec, from a file or a string."""

import errno
import re
from dataclasses import dataclass
from pathlib import Path

from opforge.dsl import limits
from opforge.dsl.diagnostics import Problem, suggest
from opforge.dsl.ir import Loc
from opforge.paths import read_text


@dataclass(frozen=True)
class SpecText:
    name: str
    lines: tuple[str, ...]


def start_of(name: str) -> Loc:
    return Loc(name, 1, 1, "")


def from_text(text: str, name: str) -> SpecText:
    if len(text) > limits.FILE_CHARACTERS:
        raise _too_long(name)
    if re.search("[\0-\x08]", text):
        raise Problem(start_of(name), "this is not a text file", "give the path of a `.op` spec")
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return SpecText(name, tuple(re.split(r"\r{0,2}\n|\r", text)))


def from_file(path: Path, name: str) -> SpecText:
    try:
        text = read_text(path, 4 * (limits.FILE_CHARACTERS + 1))
    except FileNotFoundError:
        fix = suggest(path.name, specs_in(path.parent), "give a path, or a name such as `std.sgd`")
        raise Problem(start_of(name), "no such file", fix) from None
    except IsADirectoryError:
        raise Problem(start_of(name), "this is a directory", "name a `.op` file in it") from None
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise _too_long(name) from None
        raise Problem(start_of(name), f"cannot read the file: {error.strerror}") from None
    return from_text(text, name)


def specs_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.glob("*.op"))
    except OSError:
        return []


def _too_long(name: str) -> Problem:
    cause = f"the file is over the limit of {limits.FILE_CHARACTERS} characters"
    return Problem(start_of(name), cause, "split it, and `import` what the parts share")

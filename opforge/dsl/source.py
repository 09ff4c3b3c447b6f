"""The lines of a spec, from a file or a string."""

import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path

from opforge.dsl import limits
from opforge.dsl.diagnostics import Problem, suggest
from opforge.dsl.ir import Loc
from opforge.errors import ArgumentError
from opforge.paths import local_path, read_text


@dataclass(frozen=True)
class SpecText:
    name: str
    lines: tuple[str, ...]


def start_of(name: str) -> Loc:
    return Loc(name, 1, 1, "")


def located(spec: str | os.PathLike[str]) -> tuple[str, Path]:
    name = os.path.expanduser(os.fsdecode(spec))
    try:
        return name, local_path(spec)
    except ArgumentError as error:
        raise Problem(start_of(name), str(error)) from None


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


def specs_under(spec: str | os.PathLike[str]) -> list[str | os.PathLike[str]]:
    """The `.op` files at any depth of a folder. Anything else stands for itself.

    Hidden files and folders are left out, and so are virtual environments.
    """
    name, root = located(spec)
    if not name or not os.path.isdir(root):
        return [spec]

    def refuse(error: OSError) -> None:
        raise Problem(start_of(error.filename), f"cannot read the folder: {error.strerror}")

    found: list[Path] = []
    for parent, folders, files in os.walk(root, onerror=refuse):
        folders[:] = [
            folder
            for folder in folders
            if folder[0] != "." and not os.path.exists(Path(parent, folder, "pyvenv.cfg"))
        ]
        found += [Path(parent, file) for file in files if file.endswith(".op") and file[0] != "."]
    if not found:
        raise Problem(start_of(name), "this folder holds no `.op` file", "name one that does")
    return [*sorted(found)]


def _too_long(name: str) -> Problem:
    cause = f"the file is over the limit of {limits.FILE_CHARACTERS} characters"
    return Problem(start_of(name), cause, "split it, and `import` what the parts share")

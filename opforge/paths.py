"""What a user's path names, and the text that it holds. `runtime/files.py` does the writing."""

import errno
import json
import os
import re
from pathlib import Path

from opforge.errors import ArgumentError, OpforgeError

SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:"
_URL = re.compile(rf"(\w+::)*{SCHEME}/")  # `Path` leaves only one of the two slashes.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_PACKAGE = Path(__file__).parent


def local_path(given: str | os.PathLike[str], error: type[OpforgeError] = ArgumentError) -> Path:
    """With `~` expanded. Every path from a caller, a flag or a variable passes through here."""
    name = os.fsdecode(given)
    if _URL.match(name):
        raise error(f"{name} is a URL; opforge reads and writes only local files")
    if "\0" in name:
        raise error(f"cannot read or write {name!r}: a path cannot hold a null character")
    expanded = os.path.expanduser(name)
    first, slash, _ = expanded.partition("/")
    if first.startswith("~") and slash and not os.path.isdir(first):
        raise error(f"{name} starts with {first}, which is no user's home folder")
    return Path(expanded)


def check_regular(path: Path) -> None:
    """Raises `OSError` for a folder, a pipe or a device. The file need not exist."""
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.ESPIPE, "A regular file is needed, not a pipe or a device", str(path))


def read_text(path: Path, most_bytes: int = 2**26) -> str:
    """However an editor saved it. A pipe will do, and the limit stops an endless one."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), str(path))
    return data.decode() if path.is_relative_to(_PACKAGE) and data.isascii() else _decoded(data)


def _decoded(data: bytes) -> str:
    import chardet  # It is slow to load, and the package's own files do without it.

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    # It names none for UTF-16 that is mostly symbols, and ignores a mark that the rest belies.
    encoding = found["encoding"] or json.detect_encoding(data)
    return data.decode(encoding, "replace").removeprefix("\xef\xbb\xbf")

"""Replacing a file so that neither a crash nor a full disk damages the old one."""

import contextlib
import fcntl
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to fill. It takes the place of `path`, or of what that links to, once it is whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name[:40]}."
    for left in path.parent.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 16}.draft"):
        # A living writer holds its draft's lock, so this removes only those of killed ones.
        with contextlib.suppress(OSError), left.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            left.unlink()
    draft = path.with_name(f"{stem}{os.urandom(8).hex()}.draft")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)

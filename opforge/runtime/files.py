"""Writing files so that no crash, full disk or other writer damages or loses one.

An `OSError` from here names the caller's file. `filelock` is slow to load, so it waits for a write.
"""

import errno
import glob
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from opforge.paths import check_regular

_STANDARD = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def write_file(path: Path, data: bytes) -> None:
    """Replaces a file, and writes into a pipe or a device."""
    descriptor = _descriptor(path)
    if descriptor is None and (path.is_file() or not path.exists()):
        with replacing(path) as file:
            file.write(data)
        return
    unread = (BrokenPipeError,) if descriptor in (1, 2) else ()  # As for all that is printed.
    with (
        suppress(*unread),
        naming(path),
        open(path if descriptor is None else os.dup(descriptor), "wb") as stream,
    ):
        stream.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to fill. It takes the place of `path`, or of what that links to, once it is whole."""
    target = _target(path)
    with naming(path):
        _remove_dead_drafts(target)
        with _draft(target) as (draft, file):
            mode = target.stat().st_mode & 0o777 if target.exists() else None
            if mode is not None:
                draft.chmod(mode | 0o600)  # Or a killed writer's draft could not be locked.
            yield file
            file.flush()
            os.fsync(file.fileno())
            if mode is not None:
                draft.chmod(mode)
            os.replace(draft, target)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lets one thread or process at a time read `path` and replace it."""
    import filelock

    target = _target(path)
    marker = target.with_name(f"{_stem(target)}lock")
    with ExitStack() as stack:
        with naming(path):
            try:
                stack.enter_context(filelock.FileLock(marker, mode=0o666, fallback_to_soft=False))
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                soft = marker.with_suffix(".softlock")
                stack.enter_context(filelock.SoftFileLock(soft, timeout=600))
        try:
            yield
        finally:
            # While it is held: filelock tries again if the file that it locked has been removed.
            with suppress(OSError):
                marker.unlink()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write names no file, and a draft's name means nothing to the user."""
    try:
        yield
    except OSError as error:
        hidden = not isinstance(error.filename, str) or error.filename.endswith((".draft", ".lock"))
        if error.errno is None or not hidden:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def _descriptor(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout stands for."""
    found = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", str(path))
    return int(found[1]) if found else _STANDARD.get(str(path))


def _target(path: Path) -> Path:
    """The file that is to be replaced, in a folder that now exists."""
    check_regular(path)
    if _descriptor(path) is not None:
        raise OSError(errno.ESPIPE, "A file's own name is needed, not a stream's", str(path))
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _stem(path: Path) -> str:
    """Of a file's hidden companions. No other file shares it, as locks may not span machines."""
    rest = f"{zlib.crc32(os.fsencode(path.name)):08x}." if path.name[40:] else ""
    return f".{path.name[:40]}.{rest}"


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file beside `path`. It is locked for as long as its writer lives."""
    import filelock

    while True:
        draft = path.with_name(f"{_stem(path)}{os.urandom(8).hex()}.draft")
        try:
            with draft.open("xb") as file:
                with suppress(OSError):  # Some file systems have no locks.
                    filelock.lock_descriptor(file.fileno())
                if draft.exists():  # Until it was locked, another writer could take it for dead.
                    yield draft, file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _remove_dead_drafts(path: Path) -> None:
    import filelock

    for stem in {_stem(path), f".{path.name[:40]}."}:  # Earlier releases only cut the name.
        for draft in path.parent.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 16}.draft"):
            with suppress(OSError), draft.open("r+b") as file:
                if filelock.lock_descriptor(file.fileno(), blocking=False):
                    draft.unlink()

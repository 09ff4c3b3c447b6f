"""The on-disk cache of compiled modules.

An entry is `KEY.json`, which names a binary by the hash of its bytes. Both are published by
renaming, the binary first, so readers need no lock and processes that race all stay right.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from opforge.errors import OpforgeWarning
from opforge.paths import local_path
from opforge.runtime.files import naming

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Key:
    source: str = field(repr=False)
    options: tuple[str, ...]
    compiler: str
    target: str

    @property
    def digest(self) -> str:
        parts = [FORMAT_VERSION, self.source, self.options, self.compiler, self.target]
        return _digest(json.dumps(parts).encode())


@dataclass(frozen=True)
class Binary:
    path: Path
    log: str = field(repr=False)
    cached: bool
    seconds: float | None = None  # That compiling took, whenever that was.
    bundled_by: str | None = None  # Its compiler, if it comes from a bundle.


def directory() -> Path:
    if chosen := os.environ.get("OPFORGE_CACHE_DIR"):
        return local_path(chosen).absolute()
    if home := os.environ.get("XDG_CACHE_HOME"):
        return local_path(home).absolute() / "opforge"
    return Path(os.path.expanduser("~/.cache/opforge")).absolute()  # A container may have no home.


def fetch(key: Key, suffix: str, build: Callable[[], tuple[bytes, str]]) -> Binary:
    """The cached binary for `key`. If it is missing or damaged, `build` gives bytes and a log."""
    folder, digest = directory(), key.digest
    if found := _read(folder, digest, suffix):
        return found
    start = time.perf_counter()
    made = (*build(), round(time.perf_counter() - start, 3))
    try:
        return _publish(folder, digest, suffix, *made)
    except OSError:
        return _publish(_stand_in(folder), digest, suffix, *made)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def _read(folder: Path, digest: str, suffix: str) -> Binary | None:
    try:
        entry = json.loads((folder / f"{digest}.json").read_bytes())
        path = folder / f"{entry['binary']}{suffix}"
        if entry["key"] == digest and _digest(path.read_bytes()) == entry["binary"]:
            return Binary(path, entry["log"], cached=True, seconds=entry.get("seconds"))
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _publish(
    folder: Path, digest: str, suffix: str, data: bytes, log: str, seconds: float
) -> Binary:
    folder.mkdir(parents=True, exist_ok=True)
    entry = {"version": FORMAT_VERSION, "key": digest, "binary": _digest(data), "log": log}
    path = folder / f"{entry['binary']}{suffix}"
    _replace(path, data)
    _replace(folder / f"{digest}.json", json.dumps(entry | {"seconds": seconds}).encode())
    return Binary(path, log, cached=False, seconds=seconds)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        with naming(path):
            draft.write_bytes(data)
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _stand_in(folder: Path) -> Path:
    warnings.warn(
        f"cannot write to the kernel cache {folder}, so new kernels last only for this process; "
        "set OPFORGE_CACHE_DIR to a writable folder",
        OpforgeWarning,
        stacklevel=1,
    )
    temporary, owner = tempfile.mkdtemp(prefix="opforge-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not a forked child.
            shutil.rmtree(temporary, ignore_errors=True)

    return Path(temporary)

"""The bundles that this process takes its programs from, and the one that it records them in."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opforge.errors import ArgumentError, BundleError, CompileError, MissingKernelError
from opforge.lowering.source import Source
from opforge.paths import SCHEME, local_path
from opforge.runtime.bundle_file import Bundle, Compiled, open_bundle
from opforge.runtime.cache import Binary

BUNDLE, NO_COMPILE, RECORD = "OPFORGE_BUNDLE", "OPFORGE_NO_COMPILE", "OPFORGE_RECORD"


@dataclass(frozen=True)
class InUse:
    bundles: tuple[Bundle, ...] = ()
    may_compile: bool = True

    def __str__(self) -> str:
        return "the bundle " + os.pathsep.join(str(bundle.path) for bundle in self.bundles)


_chosen: InUse | None = None


def use_bundle(*paths: str | os.PathLike[str], compile: bool | None = None) -> None:
    """From now on, this process takes kernels from these bundles, whose files are checked here.

    With `compile=False`, a kernel that they lack raises `MissingKernelError`. What is left out is
    taken from OPFORGE_BUNDLE and OPFORGE_NO_COMPILE, so a call with nothing undoes an earlier one.
    """
    global _chosen
    if not paths and compile is None:
        _chosen = None
        return
    bundles = tuple(map(_open, paths)) or _named(os.environ.get(BUNDLE, ""))
    _chosen = InUse(bundles, _may_compile() if compile is None else compile)


def in_use() -> InUse:
    return _chosen or InUse(_named(os.environ.get(BUNDLE, "")), _may_compile())


def recording() -> Path | None:
    path = os.environ.get(RECORD)
    return local_path(path, BundleError) if path else None


def provided(source: Source) -> Binary | None:
    """The binary of a bundle's module. None leaves compiling to the caller, if that is on."""
    if isinstance(source, Compiled):
        return source.binary()
    if not in_use().may_compile:
        raise MissingKernelError(f"compiling is off, and the module {source.name} is in no bundle")
    return None


def compiler_name(platform: str, installed: Callable[[], str]) -> str:
    """Of the compiler that this platform's kernels come from, which need not be installed."""
    for bundle in in_use().bundles:
        for module in bundle.current.modules.values():
            if module["platform"] == platform:
                return str(module["compiler"])
    try:
        return installed()
    except CompileError:
        return "none"


@contextmanager
def loading(binary: Binary) -> Iterator[None]:
    """A driver, or for the emulator the C library, refuses a binary that is too new for it."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        if binary.bundled_by is None:
            raise
        raise BundleError(
            f"this machine cannot load {binary.path}, which {binary.bundled_by} built: {error}. "
            "Build the bundle with a compiler that is no newer than its driver and libraries"
        ) from None


def _open(path: str | os.PathLike[str]) -> Bundle:
    return open_bundle(local_path(path, BundleError).absolute())


@cache
def _named(paths: str) -> tuple[Bundle, ...]:
    """A URL stays in one piece, to be refused as one."""
    return tuple(map(_open, re.findall(rf"(?:{SCHEME}(?=//))?[^{os.pathsep}]+", paths)))


def _may_compile() -> bool:
    if (value := os.environ.get(NO_COMPILE) or "0") not in ("0", "1"):
        raise ArgumentError(f"{NO_COMPILE} is {value!r}; expected 1 or 0")
    return value == "0"

"""The bundles that this process takes its kernels from, and the one that it records them in."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from opforge._version import __version__
from opforge.errors import (
    ArgumentError,
    BundleError,
    CompileError,
    MissingKernelError,
    OpforgeWarning,
)
from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.paths import SCHEME, local_path
from opforge.runtime.bundle_file import (
    Built,
    Bundle,
    Json,
    add_modules,
    code_key,
    generator,
    open_bundle,
)
from opforge.runtime.cache import Binary
from opforge.runtime.compilers import Toolchain, toolchain_for

BUNDLE, NO_COMPILE, RECORD = "OPFORGE_BUNDLE", "OPFORGE_NO_COMPILE", "OPFORGE_RECORD"


@dataclass(frozen=True)
class _InUse:
    bundles: tuple[Bundle, ...]
    may_compile: bool


_chosen: _InUse | None = None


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
    _chosen = _InUse(bundles, _may_compile() if compile is None else compile)


def provided(source: Source, emulated: bool = False) -> Binary | None:
    """The binary that a bundle has or is being given. None leaves compiling to the caller."""
    in_use, toolchain = _in_use(), toolchain_for(source.target, emulated)
    binary = _find(in_use, source, toolchain)
    if recording := os.environ.get(RECORD):
        binary = toolchain.compile(source) if binary is None else binary
        add_modules(local_path(recording, BundleError), [Built(source, toolchain, binary)])
    elif binary is None and in_use.bundles:
        absence = _absence(in_use, source, toolchain)
        warnings.warn(f"{absence}. It is compiled instead", OpforgeWarning, stacklevel=1)
    return binary


def holds(source: Source, emulated: bool) -> bool:
    return _holder(_in_use(), source, toolchain_for(source.target, emulated)) is not None


def compiling_is_on() -> bool:
    return _in_use().may_compile


def earlier_sources(name: str, target: Target, emulated: bool) -> list[str]:
    """Of the modules of this name that another release built. A recording wants none of them."""
    platform = toolchain_for(target, emulated).platform
    return [
        bundle.checked(module["source"]).read_text()
        for bundle in (() if os.environ.get(RECORD) else _in_use().bundles)
        for module in bundle.modules.values()
        if (module["name"], module["platform"]) == (name, platform)
        and module["generator"] != generator()
    ]


def compiler_name(platform: str, installed: Callable[[], str]) -> str:
    """Of the compiler that this platform's kernels come from, which need not be installed."""
    for bundle in _in_use().bundles:
        for module in bundle.modules.values():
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


def _holder(in_use: _InUse, source: Source, toolchain: Toolchain) -> tuple[Bundle, Json] | None:
    """The first bundle that has this code, and its module."""
    slot = toolchain.platform, code_key(toolchain.text(source))
    return next(((b, b.modules[slot]) for b in in_use.bundles if slot in b.modules), None)


def _find(in_use: _InUse, source: Source, toolchain: Toolchain) -> Binary | None:
    if not in_use.bundles and in_use.may_compile:
        return None
    if found := _holder(in_use, source, toolchain):
        bundle, module = found
        path = bundle.checked(module["binary"])
        return Binary(path, "", True, module["seconds"], module["compiler"])
    platforms = sorted({platform for bundle in in_use.bundles for platform, _ in bundle.modules})
    if in_use.bundles and toolchain.platform not in platforms:
        flags = f"--target {source.target.name}"
        flags += " --emulate" * (toolchain.platform != source.target.name)
        raise BundleError(
            f"{_names(in_use)} was built for {', '.join(platforms)}, and this op runs on "
            f"{toolchain.platform}; build it with {flags}"
        )
    if not in_use.may_compile:
        raise MissingKernelError(f"compiling is off, and {_absence(in_use, source, toolchain)}")
    return None


def _absence(in_use: _InUse, source: Source, toolchain: Toolchain) -> str:
    title = source.text.partition("\n")[0].strip("/ .")
    wanted = f"the module {source.name} ({title})"
    if not in_use.bundles:
        return f"no bundle is in use to give {wanted}; name one in {BUNDLE} or `use_bundle`"
    modules = [
        module
        for bundle in in_use.bundles
        for module in bundle.modules.values()
        if module["platform"] == toolchain.platform
    ]
    others = [module for module in modules if module["generator"] != generator()]
    cause = (
        "It was built for other variants, sizes, id types or tuning entries, or the spec has "
        f"changed: add these with `opforge build`, or run the program once with {RECORD} set"
    )
    if len(others) == len(modules):
        cause = (
            f"It comes from another build of opforge ({others[0]['opforge']}) than this one "
            f"({__version__}), whose code may differ: build it again"
        )
    elif alike := [module for module in others if module["name"] == source.name]:
        cause += f". It has one of that name from another build of opforge ({alike[0]['opforge']})"
    return f"{_names(in_use)} lacks {wanted}. {cause}"


def _names(in_use: _InUse) -> str:
    return "the bundle " + os.pathsep.join(str(bundle.path) for bundle in in_use.bundles)


def _in_use() -> _InUse:
    return _chosen or _InUse(_named(os.environ.get(BUNDLE, "")), _may_compile())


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

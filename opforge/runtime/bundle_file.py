"""A bundle on disk: each module's source and binary, and a manifest that vouches for them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from opforge._version import __version__
from opforge.errors import BundleError
from opforge.lowering.source import Kernel, Source
from opforge.runtime.cache import Binary
from opforge.runtime.compilers import Toolchain
from opforge.runtime.files import locked, replacing

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_KIND = "opforge bundle"
_PARTS = ("source", "binary")
# Part of the format: a change here would hide the modules of every bundle that exists.
_REMARKS = re.compile(r'^[ \t]*#line .*|("(?:[^"\\\n]|\\.)*")|//.*', re.MULTILINE)

Json = dict[str, Any]


def code_key(text: str) -> str:
    """The same for sources that differ only in comments, `#line` and blank lines."""
    lines = map(str.strip, _REMARKS.sub(lambda found: found[1] or "", text).splitlines())
    return _sha256("\n".join(filter(None, lines)).encode())


@cache
def generator() -> str:
    """Tells apart two builds of opforge that may write different code, even of one version."""
    root, folders = Path(__file__).parents[1], ("dsl", "lowering", "specs", "runtime/emulator")
    found = (path for folder in folders for path in sorted((root / folder).rglob("*")))
    files = (path for path in found if path.suffix in (".py", ".j2", ".op", ".json", ".h"))
    return _sha256(b"".join(path.read_bytes() for path in files))[:16]


@dataclass(frozen=True)
class Built:
    """A module on its way into a bundle. `launches` are by role."""

    source: Source
    toolchain: Toolchain
    binary: Binary
    variants: Sequence[str] = ()
    launches: Mapping[str, Sequence[Json]] = field(default_factory=dict)


@dataclass(frozen=True)
class Bundle:
    path: Path
    modules: dict[tuple[str, str], Json] = field(repr=False)  # By platform and key.
    commands: tuple[str, ...]

    def checked(self, file: Json) -> Path:
        """Where a module's source or binary is. Raises unless it is as it was written."""
        path, damaged = self.path / str(file["file"]), f"the bundle {self.path} is damaged"
        try:
            data = path.read_bytes()
        except OSError as error:
            raise BundleError(f"{damaged}: cannot read {file['file']}: {error.strerror}") from None
        if len(data) != file["bytes"]:
            raise BundleError(
                f"{damaged}: {file['file']} has {len(data):,} bytes, not {file['bytes']:,}"
            )
        if _sha256(data) != file["sha256"]:
            raise BundleError(f"{damaged}: {file['file']} does not match its checksum")
        return path


def open_bundle(path: Path) -> Bundle:
    """Checks every file."""
    bundle = _read(path)
    for module in bundle.modules.values():
        bundle.checked(module["source"])
        bundle.checked(module["binary"])
    return bundle


def is_bundle(path: Path) -> bool:
    """Sound or not."""
    with contextlib.suppress(OSError):
        return f'"{_KIND}"'.encode() in (path / MANIFEST).read_bytes()
    return False


def prepare(path: Path) -> Bundle:
    """Makes the folder, and gives what it holds. Raises if nothing can be added to that."""
    path.mkdir(parents=True, exist_ok=True)
    return _read(path) if (path / MANIFEST).exists() else Bundle(path, {}, ())


def add_modules(path: Path, built: Iterable[Built], command: str | None = None) -> list[Json]:
    """Gives their entries. The manifest comes last, so a write that fails leaves the old bundle."""
    with locked(path / MANIFEST):  # The ranks of one job may all record into one bundle.
        old = prepare(path)
        entries = (_entry(old, module) for module in built)
        added = {(entry["platform"], entry["key"]): entry for entry in entries}
        modules = sorted(
            (old.modules | added).values(), key=lambda m: (m["platform"], m["name"], m["key"])
        )
        commands = _union(old.commands, [command] if command else [])
        body = {"kind": _KIND, "format": FORMAT_VERSION, "commands": commands, "modules": modules}
        with replacing(path / MANIFEST) as file:
            file.write(json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n")
        for name in _files(old.modules.values()) - _files(modules):
            (path / name).unlink(missing_ok=True)
    return list(added.values())


def _read(path: Path) -> Bundle:
    try:
        body = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
        raise BundleError(
            f"{path} is not a bundle: {cause}. `opforge build --bundle` makes one"
        ) from None
    except OSError as error:
        raise BundleError(f"cannot read the bundle {path}: {error}") from None
    except ValueError as error:
        raise BundleError(
            f"the bundle {path} is damaged: its {MANIFEST} is not JSON ({error})"
        ) from None
    if not isinstance(body, dict) or body.get("kind") != _KIND:
        raise BundleError(f"{path} is not a bundle: its {MANIFEST} is not one of opforge's")
    if body.get("format") != FORMAT_VERSION:
        raise BundleError(
            f"the bundle {path} has format {body.get('format')!r:.20}, and opforge {__version__} "
            f"reads format {FORMAT_VERSION}; use the release that built it, or build a new one"
        )
    if body.pop("checksum", None) != _checksum(body):
        raise BundleError(
            f"the bundle {path} is damaged: its {MANIFEST} does not match its checksum"
        )
    for name in _files(body["modules"]):
        if not re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name):
            raise BundleError(f"the bundle {path} names a file outside its folders: {name}")
    modules = {(module["platform"], module["key"]): module for module in body["modules"]}
    return Bundle(path, modules, tuple(body["commands"]))


def _write(path: Path, built: Built, text: bytes) -> Json:
    """The files are named by their content, so none that the old manifest names changes."""
    binary, toolchain = built.binary.path.read_bytes(), built.toolchain
    stem = f"{toolchain.platform}/{built.source.name[:100]}-{_sha256(text + binary)[:12]}"
    files = {}
    for part, suffix, data in zip(_PARTS, toolchain.suffixes, (text, binary), strict=True):
        with replacing(path / (stem + suffix)) as file:
            file.write(data)
        files[part] = {"file": stem + suffix, "bytes": len(data), "sha256": _sha256(data)}
    return files


def _entry(bundle: Bundle, built: Built) -> Json:
    """Files that are there already stay, if they are sound: a running program may need them."""
    source, toolchain = built.source, built.toolchain
    text, compiler = toolchain.text(source), built.binary.bundled_by or toolchain.identity()
    old, files = bundle.modules.get((toolchain.platform, code_key(text))), None
    if old and old["compiler"] == compiler:
        with contextlib.suppress(BundleError):
            files = {part: old[part] for part in _PARTS if bundle.checked(old[part])}
    files = files or _write(bundle.path, built, text.encode())
    entry = {
        "name": source.name,
        "platform": toolchain.platform,
        "key": code_key(text),
        "variants": list(built.variants),
        "opforge": __version__,
        "generator": generator(),
        "compiler": compiler,
        "seconds": built.binary.seconds,
        **files,
        "compile": [*toolchain.command, files["source"]["file"]] if toolchain.command else None,
        "kernels": [_kernel(role, k, built.launches.get(role, ())) for role, k in source.kernels],
    }
    return _merged(old, entry) if old else entry


def _kernel(role: str, kernel: Kernel, launches: Sequence[Json]) -> Json:
    record = kernel.arguments
    fields = [
        {"name": f.name, "type": f.type, "offset": offset, "bytes": size}
        | ({"note": f.note} if f.note else {})
        for f, (offset, size) in zip(record.fields, record.places, strict=True)
    ]
    return {
        "name": kernel.name,
        "role": role,
        "threads": kernel.threads,
        "shared_bytes": kernel.shared_bytes,
        "dependent_launch": kernel.overlaps,
        "arguments": {"struct": record.name, "bytes": record.size, "fields": fields},
        "launches": list(launches),
    }


def _merged(old: Json, new: Json) -> Json:
    known = {kernel["name"]: kernel["launches"] for kernel in old["kernels"]}
    kernels = [
        kernel | {"launches": _union(known.get(kernel["name"], ()), kernel["launches"])}
        for kernel in new["kernels"]
    ]
    return new | {"variants": _union(old["variants"], new["variants"]), "kernels": kernels}


def _union(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    return [*old, *(item for item in new if item not in old)]


def _files(modules: Iterable[Json]) -> set[str]:
    return {module[part]["file"] for module in modules for part in _PARTS}


def _checksum(body: Json) -> str:
    return _sha256(json.dumps(body, sort_keys=True).encode())


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

"""A bundle on disk: each module's source and binary, and a manifest with the programs."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from opforge._version import __version__
from opforge.errors import BundleError
from opforge.lowering.program import Program
from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.runtime.cache import Binary
from opforge.runtime.compilers import Toolchain
from opforge.runtime.files import locked, replacing
from opforge.runtime.program_json import Json, body_json, kernel_from, kernel_json, program_from

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_BESIDE = f"manifest-{FORMAT_VERSION}.json"  # Its name where an earlier format's has that one.
_KIND = "opforge bundle"
_PARTS = ("source", "binary")
_REMARKS = re.compile(r'^[ \t]*#line .*|("(?:[^"\\\n]|\\.)*")|//.*', re.MULTILINE)


def module_key(source: Source, toolchain: Toolchain) -> str:
    """The same for sources that differ only in comments, `#line` and blank lines."""
    code = _REMARKS.sub(lambda found: found[1] or "", toolchain.text(source))
    kernels = [f"{r} {k.name} {k.threads} {k.shared_bytes} {k.overlaps}" for r, k in source.kernels]
    return digest("\n".join([*filter(None, map(str.strip, code.splitlines())), *kernels]))


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


@dataclass(frozen=True)
class Compiled(Source):
    """A module that needs no compiler. Its `text` is all that its compiler read."""

    binary: Callable[[], Binary] = field(kw_only=True, repr=False, compare=False)


@dataclass(frozen=True)
class Built:
    """A module on its way into a bundle. `launches` are by role."""

    source: Source
    toolchain: Toolchain
    binary: Binary
    variants: Sequence[str] = ()
    launches: Mapping[str, Sequence[Json]] = field(default_factory=dict)


class Stored(NamedTuple):
    """What a manifest says of a program."""

    # These three find it.
    platform: str
    op: str  # The digest of its op's canonical form.
    form: str
    # These tell whether it may be run, and which of several is best.
    family: str
    revision: int
    layout: int
    schedule: str  # That of the spec that it was built from.
    size_key: str
    knobs: Sequence[Mapping[str, int]]  # For each kernel that has some.
    tuning: Mapping[str, int]  # A table group's.
    card: str  # It is for any card, but was planned with this one's tuning entries.
    recorded: bool
    opforge: str
    # The program itself.
    name: str
    note: str
    body: str
    modules: Sequence[str]


@dataclass(frozen=True)
class Manifest:
    modules: dict[tuple[str, str], Json] = field(default_factory=dict)  # By platform and key.
    commands: tuple[str, ...] = ()
    programs: tuple[Stored, ...] = ()  # The last added comes first.
    bodies: dict[str, Json] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Bundle:
    """`earlier` is a manifest of format 1. It has no programs, so its modules are only listed."""

    path: Path
    current: Manifest = field(repr=False)
    earlier: Manifest | None = field(default=None, repr=False)

    @property
    def manifests(self) -> list[Manifest]:
        return [self.earlier, self.current] if self.earlier else [self.current]

    @property
    def modules(self) -> list[Json]:
        return [module for manifest in self.manifests for module in manifest.modules.values()]

    @property
    def commands(self) -> list[str]:
        return list(dict.fromkeys(line for each in self.manifests for line in each.commands))

    @property
    def needs_upgrade(self) -> bool:
        if self.earlier is None:
            return False
        return not (self.current.programs and {*self.earlier.commands} <= {*self.current.commands})

    def programs_of(self, platform: str, op: str) -> list[Stored]:
        return self._by_op.get((platform, op), [])

    @cached_property
    def _by_op(self) -> dict[tuple[str, str], list[Stored]]:
        found: dict[tuple[str, str], list[Stored]] = {}
        for stored in self.current.programs:
            found.setdefault((stored.platform, stored.op), []).append(stored)
        return found

    def program(self, stored: Stored, target: Target) -> Program:
        with self.reading(stored):
            entries = [self.current.modules[stored.platform, key] for key in stored.modules]
            modules = [self._module(entry, target) for entry in entries]
            return program_from(self.current.bodies[stored.body], stored.name, stored.note, modules)

    @contextlib.contextmanager
    def reading(self, stored: Stored) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, NameError, AttributeError) as error:
            raise BundleError(
                f"the bundle {self.path} has a program for {stored.name} that opforge "
                f"{__version__} cannot read ({error}); opforge {stored.opforge} built it"
            ) from None

    def _module(self, entry: Json, target: Target) -> Compiled:
        def binary() -> Binary:
            self.read(entry["binary"])
            path = self.path / entry["binary"]["file"]
            return Binary(path, "", True, entry["seconds"], entry["compiler"])

        kernels, text = tuple(map(kernel_from, entry["kernels"])), self.read(entry["source"])
        return Compiled(entry["name"], target, kernels, text.decode(), binary=binary)

    def read(self, file: Json) -> bytes:
        """A module's source or binary. Raises unless it is as it was written."""
        damaged = f"the bundle {self.path} is damaged"
        try:
            data = (self.path / str(file["file"])).read_bytes()
        except OSError as error:
            raise BundleError(f"{damaged}: cannot read {file['file']}: {error.strerror}") from None
        if len(data) != file["bytes"]:
            raise BundleError(
                f"{damaged}: {file['file']} has {len(data):,} bytes, not {file['bytes']:,}"
            )
        if digest(data) != file["sha256"]:
            raise BundleError(f"{damaged}: {file['file']} does not match its checksum")
        return data


def open_bundle(path: Path) -> Bundle:
    """Checks every file."""
    bundle = _read(path)
    for module in bundle.modules:
        for part in _PARTS:
            bundle.read(module[part])
    return bundle


def is_bundle(path: Path) -> bool:
    """Sound or not."""
    with contextlib.suppress(OSError):
        return (path / _BESIDE).exists() or f'"{_KIND}"'.encode() in (path / MANIFEST).read_bytes()
    return False


def prepare(path: Path) -> Bundle:
    """Makes the folder, and gives what it holds. Raises if nothing can be added to that."""
    path.mkdir(parents=True, exist_ok=True)
    used = (path / MANIFEST).exists() or (path / _BESIDE).exists()
    return _read(path) if used else Bundle(path, Manifest())


def body_of(program: Program) -> tuple[str, Json]:
    """And the name that a `Stored` knows it by."""
    body = body_json(program)
    return _checksum(body)[:16], body


def add(
    path: Path,
    built: Iterable[Built],
    programs: Sequence[tuple[Stored, Json]],
    command: str | None = None,
) -> list[Json]:
    """Adds modules, and programs with their bodies. Gives the modules' entries.

    The manifest comes last, so a write that fails leaves the old bundle.
    """
    with locked(path / MANIFEST):  # The ranks of one job may all record into one bundle.
        bundle = prepare(path)
        old, entries = bundle.current, (_entry(bundle, module) for module in built)
        added = {(entry["platform"], entry["key"]): entry for entry in entries}
        bodies = old.bodies | {stored.body: body for stored, body in programs}
        kept = _newest([stored for stored, _ in programs], old.programs, bodies)
        new = Manifest(
            old.modules | added,
            tuple(_union(old.commands, [command] if command else [])),
            kept,
            {stored.body: bodies[stored.body] for stored in kept},
        )
        beside = bundle.earlier or (path / _BESIDE).exists()
        if new != old:
            _write_manifest(path / (_BESIDE if beside else MANIFEST), new)
        for name in _files(old.modules.values()) - _files(new.modules.values()):
            (path / name).unlink(missing_ok=True)
    return list(added.values())


def _newest(
    new: Sequence[Stored], old: Sequence[Stored], bodies: Mapping[str, Json]
) -> tuple[Stored, ...]:
    """A build replaces every card's programs for its calls, and a recording its own card's.

    Those of another layout or revision stay, for the release that runs them.
    """

    def calls(s: Stored) -> str:
        chosen_by = s.schedule, s.size_key, s.tuning, bodies[s.body]["guards"]
        return json.dumps(
            [s.platform, s.op, s.form, s.layout, s.revision, *chosen_by], sort_keys=True
        )

    replaced = {(calls(s), s.card if s.recorded else None) for s in new}
    if all(stored.recorded and stored in old for stored in new):
        return tuple(old)
    return (*new, *(s for s in old if not replaced & {(calls(s), s.card), (calls(s), None)}))


def _read(path: Path) -> Bundle:
    if (path / _BESIDE).is_file() and not (path / MANIFEST).exists():
        return Bundle(path, _manifest(path, _BESIDE)[1])
    version, first = _manifest(path, MANIFEST)
    if version == FORMAT_VERSION:
        return Bundle(path, first)
    current = _manifest(path, _BESIDE)[1] if (path / _BESIDE).exists() else Manifest()
    return Bundle(path, current, first)


def _manifest(path: Path, name: str) -> tuple[int, Manifest]:
    """And its format."""
    damaged = f"the bundle {path} is damaged: its {name}"
    try:
        body = json.loads((path / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {name}" if path.is_dir() else "there is no such folder"
        raise BundleError(
            f"{path} is not a bundle: {cause}. `opforge build --bundle` makes one"
        ) from None
    except OSError as error:
        raise BundleError(f"cannot read the bundle {path}: {error}") from None
    except ValueError as error:
        raise BundleError(f"{damaged} is not JSON ({error})") from None
    if not isinstance(body, dict) or body.get("kind") != _KIND:
        raise BundleError(f"{path} is not a bundle: its {name} is not one of opforge's")
    if body.get("format") not in range(1, FORMAT_VERSION + 1):
        raise BundleError(
            f"the bundle {path} has format {body.get('format')!r:.20}, and opforge {__version__} "
            f"reads up to format {FORMAT_VERSION}; use the release that built it, or build another"
        )
    if body.pop("checksum", None) != _checksum(body):
        raise BundleError(f"{damaged} does not match its checksum")
    try:
        files = _files(body["modules"])
        manifest = Manifest(
            {(module["platform"], module["key"]): module for module in body["modules"]},
            tuple(body["commands"]),
            tuple(Stored._make(p[key] for key in Stored._fields) for p in body.get("programs", ())),
            body.get("bodies", {}),
        )
    except (KeyError, TypeError) as error:
        raise BundleError(f"{damaged} has an entry that is not whole ({error})") from None
    for file in files:
        if not re.fullmatch(r"\w[\w-]*/\w[\w.-]*", file):
            raise BundleError(f"the bundle {path} names a file outside its folders: {file}")
    return body["format"], manifest


def _write_manifest(path: Path, manifest: Manifest) -> None:
    modules = sorted(manifest.modules.values(), key=lambda m: (m["platform"], m["name"], m["key"]))
    body = {
        "kind": _KIND,
        "format": FORMAT_VERSION,
        "commands": manifest.commands,
        "modules": modules,
        "programs": [stored._asdict() for stored in manifest.programs],
        "bodies": manifest.bodies,
    }
    with replacing(path) as file:
        file.write(json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n")


def _write(path: Path, built: Built, text: bytes) -> Json:
    """The files are named by their content and format, so none that a manifest names changes."""
    binary, toolchain = built.binary.path.read_bytes(), built.toolchain
    content = digest(b"%d" % FORMAT_VERSION + text + binary)
    stem, files = f"{toolchain.platform}/{built.source.name[:100]}-{content[:12]}", {}
    for part, suffix, data in zip(_PARTS, toolchain.suffixes, (text, binary), strict=True):
        with replacing(path / (stem + suffix)) as file:
            file.write(data)
        files[part] = {"file": stem + suffix, "bytes": len(data), "sha256": digest(data)}
    return files


def _entry(bundle: Bundle, built: Built) -> Json:
    """Files that are there already stay, if they are sound: a running program may need them."""
    source, toolchain, key = (
        built.source,
        built.toolchain,
        module_key(built.source, built.toolchain),
    )
    compiler = built.binary.bundled_by or toolchain.identity()
    old, files = bundle.current.modules.get((toolchain.platform, key)), None
    if old and old["compiler"] == compiler:
        with contextlib.suppress(BundleError):
            files = {part: old[part] for part in _PARTS if bundle.read(old[part])}
    files = files or _write(bundle.path, built, toolchain.text(source).encode())
    entry = {
        "name": source.name,
        "platform": toolchain.platform,
        "key": key,
        "variants": list(built.variants),
        "opforge": __version__,
        "compiler": compiler,
        "seconds": built.binary.seconds,
        **files,
        "compile": [*toolchain.command, files["source"]["file"]] if toolchain.command else None,
        "kernels": [
            kernel_json(role, kernel) | {"launches": list(built.launches.get(role, ()))}
            for role, kernel in source.kernels
        ],
    }
    return _merged(old, entry) if old else entry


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
    return digest(json.dumps(body, sort_keys=True))

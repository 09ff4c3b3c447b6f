"""The page: a spec beside its CUDA, HIP and assembly, with each line tied to the spec's."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2

from opforge.errors import OpforgeError
from opforge.inspection.colours import for_page
from opforge.inspection.subject import Subject, subject_of
from opforge.inspection.text import printable, statement_lines
from opforge.lowering.marks import Origin
from opforge.lowering.printer import identifier
from opforge.lowering.source import Source
from opforge.runtime.assembly import assembly

_OTHER = {"cuda": "sm_90", "hip": "gfx942"}  # For the vendor that was not asked for.
_FOLDER = Path(__file__).parent
_BLOCK = re.compile(r"\s*(?:embedding|optimizer|gemm|quantizer)\s+(\w+)")
_STORAGE = re.compile(r"\s*(?:input|output|state|table)\s([^:#]*):")
_DEFINITION = re.compile(r"\s*(?:fn\s+(\w+)|import\s[^(]*\(([^)#]*))")


@dataclass(frozen=True)
class _Line:
    pieces: list[tuple[str, str]]
    marks: str  # The keys of the lines that it came from; in a spec, its own.


@dataclass(frozen=True)
class _Pane:
    name: str
    title: str
    files: dict[str, list[_Line]]
    note: str = ""  # Why there are no files.


def page(subject: Subject, explanation: str) -> str:
    """A vendor whose compiler is missing, or that cannot run the op, gets a note in its place."""
    sides = {vendor: _side(subject, vendor) for vendor in _OTHER}
    sources = [source for _, found, _ in sides.values() for source in found]
    specs = _Specs(subject, [origin for source in sources for _, origin in source.origins])
    code, machine = [], []
    for vendor, (target, found, note) in sides.items():
        code.append(_pane(vendor, f"{vendor.upper()} for {target}", found, note, specs.code))
        machine.append(_pane(f"{vendor}-asm", target, found, note, specs.machine))
    if subject.target.cdna:
        machine.reverse()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    script = (_FOLDER / "page.js").read_text("utf-8")
    return environment.get_template("page.html").render(
        title=printable(subject.title),
        explanation=explanation,
        spec=_Pane("spec", "Spec", specs.files()),
        code=code,
        machine=machine,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _side(subject: Subject, vendor: str) -> tuple[str, tuple[Source, ...], str]:
    """The target, and its modules or why it has none."""
    if subject.target.vendor == vendor:
        return subject.target.name, subject.account.sources, ""
    try:
        sizes = subject.account.sizes
        other = subject_of(subject.op, _OTHER[vendor], sizes, subject.placement, real=True)
    except OpforgeError as error:
        return _OTHER[vendor], (), str(error)
    return _OTHER[vendor], other.account.sources, ""


def _pane(
    name: str,
    title: str,
    sources: tuple[Source, ...],
    note: str,
    lines: Callable[[Source], tuple[str, list[_Line]]],
) -> _Pane:
    try:
        with ThreadPoolExecutor() as pool:
            return _Pane(name, title, dict(pool.map(lines, sources)), printable(note))
    except OpforgeError as error:
        return _Pane(name, title, {}, printable(str(error)))


class _Specs:
    """The op's own file and those that it cites. A statement's key is `FILE-LINE`, in numbers."""

    def __init__(self, subject: Subject, origins: list[Origin]) -> None:
        self._texts = subject.specs(origins)
        self._spans = {file: statement_lines(lines) for file, lines in self._texts.items()}
        self._numbers = {file: at for at, file in enumerate(self._texts)}
        # Inlining leaves no trace of a fn, and a declaration is no statement. Both go by name.
        self._stored: dict[str, str] = {}
        self._functions: dict[tuple[str, str], tuple[str, str]] = {}
        # Other blocks of a file may use the same names.
        own = {self._block(origin.file, origin.line) for origin in origins}
        own |= {(file, subject.ir.name) for file in self._texts}
        for file, number, text in self._lines():
            if (found := _STORAGE.match(text)) and self._block(file, number) in own:
                for name in re.findall(r"\w+", re.sub(r"\[.*?\]", "", found[1])):
                    self._stored.setdefault(f"{identifier(name)}_", self._key(file, number))
            elif found := _DEFINITION.match(text):
                body = text[found.end() :] if found[1] else ""
                for name in re.findall(r"\w+", found[1] or found[2]):
                    self._functions[file, name] = self._key(file, number), body

    def files(self) -> dict[str, list[_Line]]:
        return {
            printable(file): _coloured(text, "spec", partial(self._own, file))
            for file, text in self._texts.items()
        }

    def code(self, source: Source) -> tuple[str, list[_Line]]:
        origins = dict(source.origins)

        def keys(number: int, text: str) -> list[str]:
            names = re.findall(r"\b\w+?_(?=map|held|scratch|\b)", text.partition("//")[0])
            stored = [self._stored[name] for name in names if name in self._stored]
            return self._keys(origins.get(number)) + stored

        name = source.name + source.target.source_suffix
        return name, _coloured(source.text.rstrip("\n").split("\n"), "cuda", keys)

    def machine(self, source: Source) -> tuple[str, list[_Line]]:
        lines = assembly(source)
        name = source.name + source.target.binary_suffix
        return name, [_Line([("", text)], " ".join(self._keys(at))) for text, at in lines]

    def _block(self, file: str, line: int) -> tuple[str, str]:
        """The file, and the name of the last block that opens by this line."""
        opened = filter(None, map(_BLOCK.match, reversed(self._texts[file][:line])))
        return file, next((found[1] for found in opened), "")

    def _key(self, file: str, line: int) -> str:
        return f"{self._numbers[file]}-{self._span(file, line)[0]}"

    def _span(self, file: str, line: int) -> range:
        return self._spans[file].get(line, range(line, line + 1))

    def _statement(self, file: str, line: int) -> str:
        return " ".join(self._texts[file][n - 1].partition("#")[0] for n in self._span(file, line))

    def _own(self, file: str, line: int, _: str) -> list[str]:
        return [self._key(file, line)]

    def _keys(self, origin: Origin | None) -> list[str]:
        """Its own, and those of the functions that it calls."""
        if origin is None:
            return []
        file, line, _ = origin
        keys, texts = [self._key(file, line)], [self._statement(file, line)]
        for text in texts:
            for name in re.findall(r"(\w+)\s*\(", text):
                key, body = self._functions.get((file, name), (keys[0], ""))
                if key not in keys:
                    keys.append(key)
                    texts.append(body)
        return keys

    def _lines(self) -> Iterator[tuple[str, int, str]]:
        for file, lines in self._texts.items():
            yield from ((file, n + 1, self._statement(file, n + 1)) for n in range(len(lines)))


def _coloured(
    lines: list[str], language: str, keys: Callable[[int, str], Iterable[str]]
) -> list[_Line]:
    pieces = for_page(printable("".join(f"{line}\n" for line in lines)), language)
    return [
        _Line(coloured, " ".join(dict.fromkeys(keys(number, text))))
        for number, (text, coloured) in enumerate(zip(lines, pieces, strict=False), 1)
    ]

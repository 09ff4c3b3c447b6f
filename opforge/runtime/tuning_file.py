"""Tuning files: JSON with one entry to a line, in a fixed order, for the sake of diffs."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_args

from opforge.errors import ArgumentError
from opforge.paths import read_text
from opforge.runtime.files import locked, replacing

FORMAT_VERSION = 1
_OPTIONAL = ("unmeasured", "machine_code")
_MEASUREMENT = ("card", "ms", "driver", "compiler", "kernel")

Json = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """The best schedule for one shape. `kernel` is a hash of the source that was timed.

    One that was never timed says in `unmeasured` where it comes from, and has no measurement.
    """

    op: str
    variant: dict[str, str]
    target: str
    card: str
    shape: dict[str, int]
    schedule: dict[str, int]
    ms: float
    driver: str
    compiler: str
    kernel: str
    unmeasured: str = ""
    machine_code: str = ""  # A hash of what `compiler` made of that source, if opforge can read it.

    @property
    def key(self) -> tuple[Any, ...]:
        """A file has one entry for each."""
        variant, shape = (tuple(sorted(part.items())) for part in (self.variant, self.shape))
        return self.op, variant, self.target, self.card, shape

    def __hash__(self) -> int:
        return hash(self.key)


def read_entries(path: Path) -> tuple[Entry, ...]:
    return _read(path, dict)[1]


def _read(path: Path, as_object: Callable[[Any], Json]) -> tuple[Json, tuple[Entry, ...]]:
    """The file as it is written, and its entries."""
    try:
        data = json.loads(read_text(path), object_pairs_hook=as_object)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read the tuning file {path}: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("entries"), list):
        raise ArgumentError(f'{path} is no tuning file: it has no list of "entries"')
    if data.get("format") != FORMAT_VERSION:
        raise ArgumentError(
            f"{path} has format {data.get('format')!r}, and this opforge reads {FORMAT_VERSION}"
        )
    numbered = enumerate(data["entries"], 1)
    return data, tuple(_entry(raw, f"{path}: entry {at}") for at, raw in numbered)


def _entry(raw: Any, where: str) -> Entry:
    raw = dict.fromkeys(_OPTIONAL, "") | (raw if isinstance(raw, dict) else {})
    if raw["unmeasured"]:
        raw |= dict.fromkeys(_MEASUREMENT, "") | {"ms": 0}
    for field in fields(Entry):
        value = raw.get(field.name)
        if kinds := get_args(field.type):
            valid = isinstance(value, dict) and all(type(x) is kinds[1] for x in value.values())
        else:
            valid = type(value) in ((int, float) if field.type is float else (str,))
        if not valid:
            raise ArgumentError(f'{where} has no valid "{field.name}"; correct or remove it')
    if min(raw["shape"].values(), default=0) < 1:
        raise ArgumentError(f'{where} has no valid "shape"; correct or remove it')
    return Entry(**{field.name: raw[field.name] for field in fields(Entry)})


def add_entries(
    path: Path, new: Iterable[Entry], slot: Callable[[Entry], Hashable] = lambda entry: entry.key
) -> None:
    """A new entry replaces those in its `slot`, and inherits the keys that the user gave them.

    All else in the file is kept. A reader sees the whole of the old file or of the new.
    """
    added = {slot(entry): (entry, _written(entry)) for entry in new}
    with locked(path):
        empty: Json = {"format": FORMAT_VERSION, "entries": []}
        data, old = _read(path, _without_repeats) if path.exists() else (empty, ())
        kept = []
        for entry, raw in zip(old, data.pop("entries"), strict=True):
            if successor := added.get(slot(entry)):
                successor[1].update({k: v for k, v in raw.items() if k not in Entry.__match_args__})
            else:
                kept.append((entry, raw))
        ordered = sorted([*kept, *added.values()], key=lambda pair: pair[0].key)
        lines = ",\n".join(json.dumps(raw, ensure_ascii=False) for _, raw in ordered)
        text = f'{json.dumps(data, ensure_ascii=False)[:-1]}, "entries": [\n{lines}\n]}}\n'
        with replacing(path) as file:
            file.write(text.encode(errors="backslashreplace"))  # JSON's form of a lone surrogate.


def _written(entry: Entry) -> Json:
    absent = [key for key in _OPTIONAL if not getattr(entry, key)]
    absent += _MEASUREMENT if entry.unmeasured else ()
    return {key: value for key, value in asdict(entry).items() if key not in absent}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'an object has "{key}" twice, and a rewrite would lose one; rename it')
    return found

"""Tuning files: JSON with one entry to a line, in a fixed order, for the sake of diffs."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_args

from opforge.errors import ArgumentError
from opforge.runtime.files import replacing

FORMAT_VERSION = 1
_MEASUREMENT = ("card", "ms", "driver", "compiler", "kernel")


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

    @property
    def key(self) -> tuple[Any, ...]:
        """A file has one entry for each."""
        variant, shape = (tuple(sorted(part.items())) for part in (self.variant, self.shape))
        return self.op, variant, self.target, self.card, shape


def read_entries(path: Path) -> tuple[Entry, ...]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read the tuning file {path}: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("entries"), list):
        raise ArgumentError(f'{path} is no tuning file: it has no list of "entries"')
    if data.get("format") != FORMAT_VERSION:
        raise ArgumentError(
            f"{path} has format {data.get('format')!r}, and this opforge reads {FORMAT_VERSION}"
        )
    return tuple(_entry(raw, f"{path}: entry {at}") for at, raw in enumerate(data["entries"], 1))


def _entry(raw: Any, where: str) -> Entry:
    raw = {"unmeasured": ""} | (raw if isinstance(raw, dict) else {})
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


def _line(entry: Entry) -> str:
    absent = _MEASUREMENT if entry.unmeasured else ("unmeasured",)
    return json.dumps({key: value for key, value in asdict(entry).items() if key not in absent})


def add_entries(
    path: Path, new: Iterable[Entry], drop: Callable[[Entry], bool] = lambda _: False
) -> None:
    """Old entries go if `drop` says so. A reader sees the whole of the old file or of the new."""
    kept = [entry for entry in read_entries(path) if not drop(entry)] if path.exists() else []
    entries = {entry.key: entry for entry in (*kept, *new)}
    lines = ",\n".join(_line(entries[key]) for key in sorted(entries))
    with replacing(path) as file:
        file.write(f'{{"format": {FORMAT_VERSION}, "entries": [\n{lines}\n]}}\n'.encode())

"""The shapes to tune: from Python, from JSON, or from CSV as a spreadsheet saves it."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from opforge.dsl.shapes import LARGEST_SIZE
from opforge.errors import ArgumentError
from opforge.paths import local_path, read_text
from opforge.runtime.arguments import whole_number
from opforge.tune.trials import Shape

_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "average"}
_DELIMITERS = ",;\t| "


def shapes_from(given: Any, names: tuple[str, ...]) -> list[Shape]:
    """A shape is a mapping from `names`, in any case, or their values in order."""
    if isinstance(given, str | os.PathLike):
        shapes = _read(local_path(given), names)
    elif isinstance(given, Iterable):
        shapes = [_shape(shape, names, f"shapes[{at}]") for at, shape in enumerate(given)]
    else:
        raise ArgumentError(f"shapes is {given!r:.60}; expected a file or a list")
    if not shapes:
        raise ArgumentError(f"there are no shapes in {given!s:.200}")
    return shapes


def _shape(shape: Any, names: tuple[str, ...], where: str) -> Shape:
    if isinstance(shape, Mapping):
        named = {str(name).strip().lower(): value for name, value in shape.items()}
        values = [named[name] for name in names if name in named]
    else:
        values = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else []
    if len(values) != len(names):
        raise ArgumentError(f"{where} is {shape!r:.80}; expected the sizes {', '.join(names)}")
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return {
        name: whole_number(f"{where}: {name}", value, 1, LARGEST_SIZE)
        for name, value in zip(names, values, strict=True)
    }


def _read(path: Path, names: tuple[str, ...]) -> list[Shape]:
    try:
        if (text := read_text(path)).startswith("PK\x03\x04"):
            raise csv.Error("it is a workbook; save it as CSV")
        if not text.lstrip().startswith(("[", "{")):
            return _table(text, names, path)
        data = json.loads(text)
    except (OSError, json.JSONDecodeError, csv.Error) as error:
        raise ArgumentError(f"cannot read shapes from {path}: {error}") from None
    if isinstance(data, dict):  # Named lists, as in a file of benchmark workloads.
        lists = data.get("gemm", data)
        if not (isinstance(lists, dict) and all(isinstance(x, list) for x in lists.values())):
            raise ArgumentError(f"{path} must hold a list of shapes, or an object of such lists")
        data = [shape for listed in lists.values() for shape in listed]
    return [_shape(shape, names, f"{path}: shape {at}") for at, shape in enumerate(data, 1)]


def _table(text: str, names: tuple[str, ...], path: Path) -> list[Shape]:
    """Rows above the header, empty rows, totals and other columns are passed over."""
    tables = {delimiter: _rows(text, delimiter) for delimiter in _DELIMITERS}
    for delimiter, rows in tables.items():
        for at, (line, header) in enumerate(rows):
            titles = [cell.lower() for cell in header]
            if set(names) <= set(titles):
                if twice := [name for name in names if titles.count(name) > 1]:
                    raise ArgumentError(f"{path}:{line}: two columns are called {twice[0]}")
                body = [row for row in rows[at + 1 :] if row[1] != header]
                return _body(
                    body, {n: titles.index(n) for n in names}, len(header), delimiter, path
                )
    for delimiter, rows in tables.items():
        if rows and len(rows[0][1]) == len(names) and all(c[:1].isdigit() for c in rows[0][1]):
            return _body(rows, {n: at for at, n in enumerate(names)}, len(names), delimiter, path)
    raise ArgumentError(f"{path} needs a header row with the columns {', '.join(names)}")


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each with its line's number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _body(
    rows: list[tuple[int, list[str]]],
    columns: dict[str, int],
    width: int,
    delimiter: str,
    path: Path,
) -> list[Shape]:
    shapes = []
    for line, row in rows:
        if any(row[width:]):
            raise ArgumentError(f"{path}:{line}: this row has more than the {width} columns above")
        cells = {name: row[at] if at < len(row) else "" for name, at in columns.items()}
        if any(cells.values()) and not _SUMMARIES & {cell.lower().rstrip(":") for cell in row}:
            sizes = {n: _size(cell, delimiter, f"{path}:{line}: {n}") for n, cell in cells.items()}
            shapes.append(_shape(sizes, tuple(columns), f"{path}:{line}"))
    return shapes


def _size(cell: str, delimiter: str, where: str) -> int:
    plain = re.fullmatch(r"\+?(\d{1,20})([.,]0+)?", cell)
    # The two letters are the no-break spaces of a spreadsheet's Macintosh and MS-DOS CSV.
    grouped = re.fullmatch(
        r"[1-9]\d{0,2}([^\w+-]|[\xca\xff])\d{3}(\1\d{3}){0,5}(?P<zeros>(?!\1)[.,]0+)?", cell
    )
    if plain and grouped and not grouped[1] == delimiter == ",":
        raise ArgumentError(
            f"{where} is {cell}, which could be {plain[1]} or {plain[1]}000; write it plainly"
        )
    if grouped:
        return int(re.sub(r"\D", "", cell.removesuffix(grouped["zeros"] or "")))
    if plain:
        return int(plain[1])
    exponential = re.fullmatch(r"\d([.,]\d+)?[eE]\+?\d\d?", cell)
    if exponential and (size := Decimal(cell.replace(",", "."))) == int(size):
        return int(size)
    raise ArgumentError(f"{where} is {cell!r:.60}; expected a whole number")

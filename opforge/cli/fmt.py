"""`opforge fmt`: specs rewritten in the one layout."""

import argparse
import errno
import os
from pathlib import Path

from opforge import SpecError
from opforge.cli.common import Commands, command, complain, say
from opforge.dsl.diagnostics import Problem
from opforge.dsl.formatting import formatted
from opforge.dsl.loader import locate
from opforge.dsl.source import from_file, specs_under, start_of
from opforge.paths import check_regular, read_text
from opforge.runtime.files import write_file

_ENCODINGS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")


def register(commands: Commands) -> None:
    parser = command(commands, "fmt", _fmt, "lay specs out in the standard way", specs=0)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a .op file, or a folder of them")
    parser.add_argument("--check", action="store_true", help="change nothing; fail if any would")


def _fmt(arguments: argparse.Namespace) -> int:
    failed = False
    for given in arguments.paths:
        try:
            specs = specs_under(given)
        except Problem as problem:
            specs, failed = [], True
            complain(problem.as_error())
        for spec in specs:
            try:
                failed |= _reformat(*locate(spec), arguments.check) and arguments.check
            except (Problem, SpecError, OSError) as error:
                failed = True
                complain(error.as_error() if isinstance(error, Problem) else error)
    return int(failed)


def _reformat(name: str, path: Path, dry: bool) -> bool:
    """Whether the layout was another."""
    check_regular(path)
    source = from_file(path, name)
    text = formatted(source)
    if text == "\n".join(source.lines):
        return False
    if not dry:
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), name)
        write_file(path, _saved_like(text, path, name))
    say(f"{'would reformat' if dry else 'reformatted'} {name}")
    return True


def _saved_like(text: str, path: Path, name: str) -> bytes:
    """With the encoding, byte-order mark and line ends that the file has."""
    data, old = path.read_bytes(), read_text(path).lstrip("\ufeff")
    if old.partition("\n")[0].endswith("\r"):
        text = text.replace("\n", "\r\n")
    for encoding in _ENCODINGS:
        for mark in (b"", "\ufeff".encode(encoding, "ignore"), "\ufeff".encode()):
            if data == mark + old.encode(encoding, "replace"):
                return mark + text.encode(encoding)
    cause = "some bytes of this file are no text in its encoding, and would be lost"
    raise Problem(start_of(name), cause, "save it as UTF-8")

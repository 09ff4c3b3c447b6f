"""The `opforge` command. It exits with 1 on an error or a mismatch, and 2 on wrong usage."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from opforge import OpforgeError, __version__
from opforge.cli import (
    bench,
    build,
    check,
    diff,
    doctor,
    emit,
    explain,
    fmt,
    listing,
    lsp,
    run,
    timing,
    tune,
)
from opforge.cli.common import complain, say
from opforge.cli.streams import outliving_readers

_COMMANDS = (check, fmt, listing, explain, emit, diff, build, run, timing, tune, bench, doctor, lsp)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opforge", description="Compiles .op specs to GPU kernels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"opforge {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    with outliving_readers():
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        except (OpforgeError, OSError) as error:
            complain(error)
            return 1
        except KeyboardInterrupt:
            return 130


def _run(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv, argparse.Namespace(argv=argv))
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: say(f"warning: {text}", "yellow", stderr=True)
        status: int = arguments.action(arguments)
    return status

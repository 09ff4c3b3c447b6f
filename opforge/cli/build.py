"""`opforge build`: an op's source and binaries."""

import argparse
from pathlib import Path

from opforge.cli.common import Commands, chosen_op, command, say


def register(commands: Commands) -> None:
    build = command(commands, "build", _build, "write an op's source and binaries")
    build.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")


def _build(arguments: argparse.Namespace) -> int:
    for path in chosen_op(arguments, emulate=True).build(arguments.output):
        say(f"{path} ({path.stat().st_size:,} bytes)")
    return 0

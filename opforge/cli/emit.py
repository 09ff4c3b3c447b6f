"""`opforge emit`: what an op becomes."""

import argparse
import sys

from rich.syntax import Syntax

from opforge.cli.common import Commands, chosen_op, command, console


def register(commands: Commands) -> None:
    command(commands, "emit", _emit, "print the source that an op becomes")


def _emit(arguments: argparse.Namespace) -> int:
    source = chosen_op(arguments, emulate=True).source()
    if sys.stdout.isatty():
        console().print(Syntax(source, "cuda", theme="ansi_dark", word_wrap=True))
    else:
        sys.stdout.write(source)
    return 0

"""`opforge check`: every error of each spec."""

import argparse

from opforge import OpforgeError, load
from opforge.cli.common import Commands, command, complain, say


def register(commands: Commands) -> None:
    command(commands, "check", _check, "report every error in specs", specs=2)


def _check(arguments: argparse.Namespace) -> int:
    failed = False
    for name in arguments.specs:
        try:
            spec = load(name, target=arguments.target)
            chosen = [arguments.op] if arguments.op or arguments.set else spec.ops
            ops = [spec.op(op, **dict(arguments.set)).name for op in chosen]
            say(f"{name}: ok ({', '.join(ops) or 'no op'})", "green")
        except OpforgeError as error:
            failed = True
            complain(error)
    return int(failed)

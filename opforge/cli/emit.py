"""`opforge emit`: what an op becomes, at one stage."""

import argparse

from opforge import ArgumentError, emit, write_source
from opforge.cli import flags
from opforge.cli.common import (
    Commands,
    add_call,
    add_edits,
    add_stage,
    call,
    chosen_op,
    command,
    say,
    show,
    with_edits,
)

_LANGUAGES = {"ir": "spec", "plan": "spec", "source": "cuda", "ptx": "asm", "asm": "asm"}


def register(commands: Commands) -> None:
    parser = command(commands, "emit", _emit, "print an op's IR, plan, source, PTX or assembly")
    add_stage(parser)
    add_call(parser)
    add_edits(parser)
    parser.add_argument(
        "--into", type=flags.path, metavar="FOLDER", help="write the source there, to be edited"
    )


def _emit(arguments: argparse.Namespace) -> int:
    if arguments.into:
        return _write(arguments)
    op = with_edits(chosen_op(arguments, emulate=None if arguments.size else True), arguments)
    show(emit(op, arguments.stage, **call(arguments)), _LANGUAGES[arguments.stage])
    return 0


def _write(arguments: argparse.Namespace) -> int:
    if arguments.stage != "source" or arguments.edits:
        raise ArgumentError("--into writes generated source; leave --stage and --edits out")
    for path in write_source(chosen_op(arguments), arguments.into, **call(arguments)):
        say(str(path))
    return 0

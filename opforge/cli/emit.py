"""`opforge emit`: what an op becomes, at one stage."""

import argparse

from opforge import emit
from opforge.cli.common import Commands, add_call, add_stage, call, chosen_op, command, show

_LANGUAGES = {"ir": "spec", "plan": "spec", "source": "cuda", "ptx": "asm", "asm": "asm"}


def register(commands: Commands) -> None:
    parser = command(commands, "emit", _emit, "print an op's IR, plan, source, PTX or assembly")
    add_stage(parser)
    add_call(parser)


def _emit(arguments: argparse.Namespace) -> int:
    op = chosen_op(arguments, emulate=None if arguments.size else True)
    show(emit(op, arguments.stage, **call(arguments)), _LANGUAGES[arguments.stage])
    return 0

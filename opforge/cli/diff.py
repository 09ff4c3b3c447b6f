"""`opforge diff`: what changes with the target, the variant or the spec."""

import argparse

from opforge import ArgumentError, diff, load
from opforge.cli.common import Commands, add_call, add_stage, call, command, say, setting, show


def register(commands: Commands) -> None:
    parser = command(commands, "diff", _diff, "compare two targets, variants or specs")
    parser.add_argument("other", nargs="?", metavar="OTHER", help="the second side's spec")
    parser.add_argument(
        "--to",
        action="append",
        default=[],
        type=lambda text: setting(text) if "=" in text else (None, text),
        metavar="TARGET|AXIS=VALUE",
        help="what the second side changes",
    )
    parser.add_argument("--to-op", metavar="NAME", help="the second side's op")
    add_stage(parser)
    add_call(parser)


def _diff(arguments: argparse.Namespace) -> int:
    if not (arguments.other or arguments.to or arguments.to_op):
        raise ArgumentError(
            "there is nothing to compare with; add --to TARGET, --to AXIS=VALUE or a second spec"
        )
    variant, changes = dict(arguments.set), dict(arguments.to)
    target, emulate = changes.pop(None, arguments.target), None if arguments.size else True
    old = load(arguments.spec, target=arguments.target, emulate=emulate)
    new = load(arguments.other or arguments.spec, target=target, emulate=emulate)
    text = diff(
        old.op(arguments.op, **variant),
        new.op(arguments.to_op or arguments.op, **variant | changes),
        arguments.stage,
        **call(arguments),
    )
    show(text, "diff")
    if not text:
        say(f"no difference at the stage {arguments.stage}", "dim", stderr=True)
    return 0

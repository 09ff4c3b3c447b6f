"""`opforge diff`: what changes with the target, the variant or the spec."""

import argparse

from opforge import ArgumentError, diff, load
from opforge.cli.common import (
    Commands,
    add_call,
    add_edits,
    add_stage,
    call,
    command,
    configured,
    say,
    setting,
    show,
    with_edits,
)
from opforge.dsl.knobs import KNOBS

_KNOBS = {knob for family in KNOBS.values() for knob in family}


def register(commands: Commands) -> None:
    parser = command(commands, "diff", _diff, "compare two targets, variants or specs")
    parser.add_argument("other", nargs="?", metavar="OTHER", help="the second side's spec")
    parser.add_argument(
        "--to",
        action="append",
        default=[],
        type=lambda text: setting(text) if "=" in text else (None, text),
        metavar="TARGET|AXIS=VALUE|KNOB=N",
        help="what the second side changes",
    )
    parser.add_argument("--to-op", metavar="NAME", help="the second side's op")
    add_stage(parser)
    add_call(parser)
    add_edits(parser)


def _diff(arguments: argparse.Namespace) -> int:
    if not (arguments.other or arguments.to or arguments.to_op or arguments.edits):
        raise ArgumentError(
            "there is nothing to compare with; add --to TARGET, --to AXIS=VALUE or a second spec"
        )
    variant, changes = dict(arguments.set), dict(arguments.to)
    target, emulate = changes.pop(None, arguments.target), None if arguments.size else True
    old = load(arguments.spec, target=arguments.target, emulate=emulate)
    new = load(arguments.other or arguments.spec, target=target, emulate=emulate)
    name = arguments.to_op or arguments.op
    unchanged = new.op(name, **variant) if changes.keys() & _KNOBS else None
    knobs = {
        knob: _number(knob, changes.pop(knob))
        for knob in list(changes)
        if unchanged and knob in _KNOBS and knob not in unchanged.variant
    }
    second = new.op(name, **variant | changes)
    first = configured(old.op(arguments.op, **variant), arguments)
    second = with_edits(configured(second, arguments).with_schedule(**knobs), arguments)
    text = diff(first, second, arguments.stage, **call(arguments))
    show(text, "diff")
    if not text:
        say(f"no difference at the stage {arguments.stage}", "dim", stderr=True)
    return 0


def _number(knob: str, text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ArgumentError(f"{knob} is {text!r:.60}; expected a whole number")
    return int(text)

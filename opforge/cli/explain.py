"""`opforge explain`: why an op is as it is, and what its kernels take."""

import argparse
import os

from opforge import ArgumentError, explain, load
from opforge.cli import flags
from opforge.cli.common import (
    Commands,
    add_call,
    add_edits,
    call,
    command,
    configured,
    say,
    with_edits,
)
from opforge.runtime.files import write_file


def register(commands: Commands) -> None:
    summary = "show an op's variant, rules, kernels, schedule, resources and work"
    parser = command(commands, "explain", _explain, summary)
    add_call(parser)
    add_edits(parser)
    parser.add_argument(
        "--html",
        type=flags.path,
        metavar="FILE",
        help="also write spec, source and assembly as a page",
    )


def _explain(arguments: argparse.Namespace) -> int:
    page, own = arguments.html, os.path.realpath(os.path.expanduser(arguments.spec))
    if page and (page.suffix == ".op" or os.path.realpath(page) == own):
        raise ArgumentError(f"--html would overwrite the spec {page}; name an .html file")
    op = load(arguments.spec, target=arguments.target).op(arguments.op, **dict(arguments.set))
    explanation = explain(with_edits(configured(op, arguments), arguments), **call(arguments))
    for line in str(explanation).split("\n"):
        say(line, None if line.startswith(" ") else "bold")
    if page:
        write_file(page, explanation.html().encode())
        say(f"\nwrote {page}", "green", stderr=True)
    return 0

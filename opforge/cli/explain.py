"""`opforge explain`: why an op is as it is, and what its kernels take."""

import argparse
from pathlib import Path

from opforge import ArgumentError, explain, load
from opforge.cli.common import Commands, add_call, call, command, say


def register(commands: Commands) -> None:
    summary = "show an op's variant, rules, kernels, schedule, resources and work"
    parser = command(commands, "explain", _explain, summary)
    add_call(parser)
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write spec, source and assembly as a page"
    )


def _explain(arguments: argparse.Namespace) -> int:
    own = Path(arguments.spec).resolve()
    if arguments.html and (arguments.html.suffix == ".op" or arguments.html.resolve() == own):
        raise ArgumentError(f"--html would overwrite the spec {arguments.html}; name an .html file")
    op = load(arguments.spec, target=arguments.target).op(arguments.op, **dict(arguments.set))
    explanation = explain(op, **call(arguments))
    for line in str(explanation).split("\n"):
        say(line, None if line.startswith(" ") else "bold")
    if arguments.html:
        page = explanation.html()
        arguments.html.parent.mkdir(parents=True, exist_ok=True)
        arguments.html.write_text(page, "utf-8")
        say(f"\nwrote {arguments.html}", "green", stderr=True)
    return 0

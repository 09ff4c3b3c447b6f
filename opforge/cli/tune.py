"""`opforge tune`: the best schedule for each shape."""

import argparse
import os

from opforge.api.tuned import VARIABLE
from opforge.cli import flags
from opforge.cli.common import Commands, chosen_op, command, say
from opforge.tune import progress
from opforge.tune.session import Session


def register(commands: Commands) -> None:
    tune = command(
        commands, "tune", _tune, "time an op's schedules, and record the best for each shape"
    )
    tune.add_argument(
        "--shapes", type=flags.path, required=True, metavar="FILE", help="JSON or CSV"
    )
    tune.add_argument("--budget", type=float, default=60, metavar="SECONDS", help="for all shapes")
    tune.add_argument("--retune", action="store_true", help="also shapes that have an entry")
    tune.add_argument(
        "-o",
        "--output",
        type=flags.path,
        default=os.environ.get(VARIABLE) or "opforge-tuning.json",
        metavar="FILE",
        help="the tuning file to add to (%(default)s)",
    )


def _tune(arguments: argparse.Namespace) -> int:
    session = Session(chosen_op(arguments), arguments.shapes, arguments.output)
    try:
        results = progress.run(session, arguments.budget, arguments.retune, stderr=False)
    except KeyboardInterrupt:
        say(f"interrupted; the shapes above are saved in {arguments.output}", stderr=True)
        raise
    if any(result.status == "skipped" for result in results):
        say("the budget did not cover every shape; without --retune, a new run does the rest")
    say(f"saved in {arguments.output}; use it with load(..., tuning=) or {VARIABLE}", "green")
    return 0

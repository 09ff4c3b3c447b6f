"""`opforge doctor`: what works on this machine."""

import argparse
from functools import partial

from opforge.cli.common import Commands, command, say
from opforge.errors import ArgumentError
from opforge.inspection.checkup import check_up
from opforge.inspection.doctor import examine

_STYLES = {"ok": None, "missing": "yellow", "broken": "red"}


def register(commands: Commands) -> None:
    summary = "say what is installed, what works, and how to mend the rest"
    add = command(commands, "doctor", _doctor, summary, specs=0).add_argument
    add("--check", action="store_true", help="hold each family of kernels against the reference")
    add("--emulate", action="store_true", help="with --check: on the CPU, and not on the GPU")
    add("--target", help="with --check: whose kernels, if not the GPU's own")


def _doctor(arguments: argparse.Namespace) -> int:
    if arguments.check:
        write = partial(print, end="", flush=True)
        return int(not check_up(write, arguments.target, arguments.emulate))
    if arguments.emulate or arguments.target:
        raise ArgumentError("--emulate and --target go with --check")
    broken = False
    for finding in examine():
        say(f"{finding.state:<9}{finding.name:<15}{finding.detail}", _STYLES[finding.state])
        if finding.mend:
            say(f"{'':<9}{'  to mend:':<15}{finding.mend}", "bold")
        broken |= finding.state == "broken"
    return int(broken)

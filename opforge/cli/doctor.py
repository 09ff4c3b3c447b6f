"""`opforge doctor`: what works on this machine."""

import argparse

from opforge.cli.common import Commands, command, say
from opforge.inspection.doctor import examine

_STYLES = {"ok": None, "missing": "yellow", "broken": "red"}


def register(commands: Commands) -> None:
    summary = "say what is installed, what works, and how to mend the rest"
    command(commands, "doctor", _doctor, summary, specs=0)


def _doctor(arguments: argparse.Namespace) -> int:
    broken = False
    for finding in examine():
        say(f"{finding.state:<9}{finding.name:<15}{finding.detail}", _STYLES[finding.state])
        if finding.mend:
            say(f"{'':<9}{'  to mend:':<15}{finding.mend}", "bold")
        broken |= finding.state == "broken"
    return int(broken)

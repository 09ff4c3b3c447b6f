"""`opforge check`: every error and warning of each spec."""

import argparse
import json
from collections.abc import Iterable
from urllib.parse import quote

from opforge import Diagnostic
from opforge.cli.common import Commands, command, say
from opforge.inspection.checking import check_specs
from opforge.inspection.text import printable
from opforge.runtime.choose import expected_target

_FIELDS = ("file", "line", "column", "severity", "message", "fix")


def register(commands: Commands) -> None:
    summary = "report the errors and warnings of specs, or of folders of them"
    parser = command(commands, "check", _check, summary, specs=2)
    parser.add_argument(
        "--format",
        choices=("text", "json", "github"),
        default="text",
        help="%(default)s if left out; github annotates a pull request",
    )
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")


def _check(arguments: argparse.Namespace) -> int:
    target, op = expected_target(arguments.target, None), arguments.op
    seen: dict[Diagnostic, None] = {}  # Many specs may import one that is wrong.
    for path in arguments.specs:
        for findings in check_specs(path, target, op, dict(arguments.set)):
            if arguments.format == "text":
                tell(each for each in findings.diagnostics if each not in seen)
                if (file := findings.file) and not findings.failed:
                    say(f"{file.text.name}: ok ({op or ', '.join(file.ops) or 'no op'})", "green")
            seen |= dict.fromkeys(findings.diagnostics)
    if arguments.format == "json":
        print(json.dumps([{key: getattr(each, key) for key in _FIELDS} for each in seen], indent=2))
    elif arguments.format == "github":
        for each in seen:
            print(_annotation(each))
    return int(any(arguments.strict or each.severity == "error" for each in seen))


def tell(diagnostics: Iterable[Diagnostic]) -> None:
    for each in diagnostics:
        say(str(each), "red" if each.severity == "error" else "yellow", stderr=True)


def _annotation(found: Diagnostic) -> str:
    """A workflow command of GitHub Actions."""
    place = f"file={_escaped(found.file, ':,')},line={found.line},col={found.column}"
    text = found.message + (f"\nfix: {found.fix}" if found.fix else "")
    return printable(f"::{found.severity} {place},title=opforge::{_escaped(text)}")


def _escaped(text: str, separators: str = "") -> str:
    return "".join(quote(c) if c in "%\r\n" + separators else c for c in text)

"""What the commands share: their output, and the flags that choose an op."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from rich.console import Console

from opforge import SpecError, edited, load
from opforge.cli import flags
from opforge.inspection.stages import STAGES
from opforge.inspection.text import printable
from opforge.lowering.embedding.plan import PLACEMENTS
from opforge.lowering.targets import TARGETS

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_PAIR = r"[^\s,=]*\s*=\s*[^\s,]*|[^\s,]+"  # Commas part them, or spaces, as `explain` prints them.


def console(stderr: bool = False) -> Console:
    """A user's text stays text: no markup, and no folding of long lines."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str, style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(printable(text), style=style)


def show(text: str, language: str) -> None:
    """Highlighted on a terminal, and plain in a pipe."""
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and text:
        from opforge.inspection.colours import for_terminal

        text = for_terminal(text, language)
    sys.stdout.write(text)


def complain(error: Exception) -> None:
    say(str(error) if isinstance(error, SpecError) else f"error: {error}", "red", stderr=True)


def chosen_op(arguments: argparse.Namespace, emulate: bool | None = None) -> Any:
    """With `emulate`, the machine's GPU has no say in the variant."""
    spec = load(arguments.spec, target=arguments.target, emulate=emulate)
    op = configured(spec.op(arguments.op, **dict(arguments.set)), arguments)
    for reason in op._expected.variant.reasons:
        say(f"note: {reason}", "dim", stderr=True)
    return op


def configured(op: Any, arguments: argparse.Namespace) -> Any:
    """With the knobs of `--schedule` pinned."""
    return op.with_schedule(**dict(arguments.schedule))


def setting(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def add_stage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stage", choices=STAGES, default="source", help="%(default)s if left out")


def add_schedule(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schedule",
        action="extend",
        default=[],
        type=lambda text: [_knob(part) for part in re.findall(_PAIR, text) or [text]],
        metavar="KNOB=N,...",
        help="pin knobs of the schedule",
    )


def add_edits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--edits",
        type=flags.path,
        metavar="FOLDER",
        help="use the files that `emit --into` wrote, in place of generated code",
    )


def with_edits(op: Any, arguments: argparse.Namespace) -> Any:
    if not arguments.edits:
        return op
    op = edited(op, arguments.edits)
    paths = [file.path for file in op._expected.schedule.edited]
    used = f"using your edit of {', '.join(paths)}"
    say(f"note: {used if paths else f'nothing in {arguments.edits} is edited'}", "dim", stderr=True)
    return op


def _knob(text: str) -> tuple[str, int]:
    name, value = setting(text)
    if not re.fullmatch(r"[0-9]{1,9}", value):
        raise argparse.ArgumentTypeError(f"{name} is {value!r}; expected a whole number")
    return name, int(value)


def add_call(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--placement", choices=PLACEMENTS, default="device", help="of the tables")
    add_size(parser)


def add_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        action="extend",
        default=[],
        type=lambda text: [_size(part) for part in text.split(",")],
        metavar="NAME=N,...",
        help="m, n, k and g; or tables, rows, dim, batch and bag",
    )


def call(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_call`, as the keywords of `explain`, `emit` and `diff`."""
    return {"sizes": dict(arguments.size) or None, "placement": arguments.placement}


def _size(text: str) -> tuple[str, int]:
    name, value = setting(text)
    return name.lower(), flags.size(value)


def command(
    commands: Commands,
    name: str,
    action: Callable[[argparse.Namespace], int],
    summary: str,
    specs: int = 1,
) -> argparse.ArgumentParser:
    """Adds a command that takes no spec, one, or (`specs=2`) several."""
    sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    sub.set_defaults(action=action)
    if specs:
        where: dict[str, Any] = {"dest": "specs", "nargs": "+"} if specs > 1 else {"dest": "spec"}
        sub.add_argument(metavar="SPEC", help="a .op file, or a name such as std.adam", **where)
        sub.add_argument("--op", metavar="NAME", help="needed if the file has several ops")
        sub.add_argument(
            "--set",
            action="append",
            default=[],
            type=setting,
            metavar="AXIS=VALUE",
            help="choose a variant",
        )
        sub.add_argument("--target", help=f"one of {', '.join(TARGETS)}")
    if specs == 1:
        add_schedule(sub)
    return sub

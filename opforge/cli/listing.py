"""`opforge list`: specs, their ops, and the axes and parameters of each."""

import argparse
from itertools import takewhile

from opforge import load, standard_specs
from opforge.cli.common import Commands, command, say
from opforge.lowering.marks import spec_path


def register(commands: Commands) -> None:
    parser = command(commands, "list", _list, "list the standard specs and their axes", specs=0)
    parser.add_argument("specs", nargs="*", metavar="SPEC", help="only these; a file will do")


def _list(arguments: argparse.Namespace) -> int:
    for at, name in enumerate(arguments.specs or standard_specs()):
        module = load(name)._module
        say("\n" * bool(at) + name, "bold")
        if name in standard_specs() and (about := _about(name)):
            say(f"  {about}", "dim")
        for info in module.infos:
            names = ", ".join(param.name for param in info.definition.interface.params)
            say(f"  {info.family} {info.name}" + f"({names})" * bool(names))
            for axis, values in info.axes.items():
                say(f"    {axis} in {{{', '.join(values)}}}")
    return 0


def _about(name: str) -> str:
    """The comment that opens the file."""
    lines = spec_path(name).read_text("utf-8").splitlines()
    return " ".join(line[2:] for line in takewhile(lambda line: line.startswith("# "), lines))

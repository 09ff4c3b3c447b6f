"""`opforge time`: one call on the GPU, and its edited kernels beside the generated ones."""

import argparse

from opforge import explain, measure
from opforge.api.tuned import spell
from opforge.cli.common import Commands, add_edits, add_size, chosen_op, command, say, with_edits


def register(commands: Commands) -> None:
    parser = command(commands, "time", _time, "time one call or training step on the GPU")
    add_size(parser)
    add_edits(parser)


def _time(arguments: argparse.Namespace) -> int:
    plain = chosen_op(arguments)
    ops = {"edited": with_edits(plain, arguments)} if arguments.edits else {}
    ops["generated"] = plain
    sizes = explain(next(iter(ops.values())), sizes=dict(arguments.size)).sizes
    times = dict(zip(ops, measure(*ops.values(), sizes=sizes), strict=True))
    say(f"{plain._ir.variant.of(plain.name)} on {plain._device.name}, at {spell(sizes)}", "bold")
    for name, ms in times.items():
        share = f"  {ms / times['generated']:.3f}x the time" if name == "edited" else ""
        say(f"  {name:<10}{ms:10.4f} ms{share}")
    return 0

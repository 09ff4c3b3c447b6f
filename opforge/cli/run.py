"""`opforge run`: an op beside the NumPy reference."""

import argparse
from typing import Any

from opforge import EmbeddingOp, GemmOp, QuantizerOp
from opforge.api.parameters import placeholders
from opforge.cli import flags
from opforge.cli.common import Commands, chosen_op, command, say, setting
from opforge.verify import embedding, gemm, quantizer
from opforge.verify.inputs import read_arrays

_VERIFIERS: dict[type, Any] = {
    EmbeddingOp: embedding.verify,
    GemmOp: gemm.verify,
    QuantizerOp: quantizer.verify,
}


def register(commands: Commands) -> None:
    run = command(commands, "run", _run, "run an op and compare it with the NumPy reference")
    run.add_argument("--emulate", action="store_true", help="on the CPU, even if there is a GPU")
    run.add_argument(
        "--inputs", type=flags.path, metavar="FILE.npz", help="in place of random inputs"
    )
    run.add_argument(
        "--param",
        action="append",
        default=[],
        type=_parameter,
        metavar="NAME=VALUE",
        help="set a parameter",
    )
    run.add_argument("--seed", type=_seed, default=0, help="of the random inputs")


def _run(arguments: argparse.Namespace) -> int:
    op = chosen_op(arguments, arguments.emulate or None)
    arrays = read_arrays(arguments.inputs) if arguments.inputs else None
    parameters = dict(arguments.param)
    for name, value in placeholders(op._expected, parameters).items():
        parameters[name] = value
        say(f"note: using {name}={value:g}; --param sets it", "dim", stderr=True)
    results = _VERIFIERS[type(op)](op, arrays, parameters, arguments.seed)
    device = op._device
    say(f"{op._expected.variant.of(op.name)} on {device.name} ({device.target.name})", "bold")
    for result in results:
        verdict = "ok" if result.ok else f"MISMATCH in {result.wrong} of {result.size} values"
        line = f"  {result.name:<32} largest difference {result.error:8.1e}  {verdict}"
        say(line, None if result.ok else "red")
    if all(result.ok for result in results):
        say("matches the reference", "green")
        return 0
    say("does not match the reference", "red")
    return 1


def _parameter(text: str) -> tuple[str, float]:
    name, value = setting(text)
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is not a number") from None


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)

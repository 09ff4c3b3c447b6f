"""`opforge run`: an op beside the NumPy reference."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opforge import ArgumentError, EmbeddingOp
from opforge.api.parameters import placeholders
from opforge.cli import flags
from opforge.cli.common import (
    Commands,
    add_edits,
    add_size,
    chosen_op,
    command,
    say,
    setting,
    with_edits,
)
from opforge.inspection.editing import shaping_sizes
from opforge.verify import embedding, tensors
from opforge.verify.compare import Comparison
from opforge.verify.inputs import read_arrays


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
    add_size(run)
    add_edits(run)
    run.add_argument(
        "--steps", type=flags.size, metavar="N", help="of training (3, or 1 with --inputs)"
    )
    run.add_argument("--trace", action="store_true", help="show the range of each equation")


def _run(arguments: argparse.Namespace) -> int:
    if arguments.inputs and arguments.size:
        raise ArgumentError("the arrays of --inputs set the sizes; leave --size out")
    op = with_edits(chosen_op(arguments, arguments.emulate or None), arguments)
    sizes = {} if arguments.inputs else shaping_sizes(op) | dict(arguments.size)
    arrays = read_arrays(arguments.inputs) if arguments.inputs else None
    parameters = dict(arguments.param)
    for name, value in placeholders(op._expected, parameters).items():
        parameters[name] = value
        say(f"note: using {name}={value:g}; --param sets it", "dim", stderr=True)
    trials: Any = embedding.trials if isinstance(op, EmbeddingOp) else tensors.trials
    device, results, failed = op._device, dict[str, Comparison](), ""
    for trial in trials(op, arrays, parameters, arguments.seed, sizes, arguments.steps):
        if not results:
            say(
                f"{op._expected.variant.of(op.name)} on {device.name} ({device.target.name})",
                "bold",
            )
        if arguments.trace:
            _show_trace(trial.name, trial.trace())
        for new in trial.comparisons:
            worst = max(new.error, results.get(new.name, new).error)
            results[new.name] = replace(new, error=worst) if new.ok else new
        if trial.fault or not all(result.ok for result in trial.comparisons):
            failed = "a result is not finite" if trial.fault else "does not match the reference"
            failed += f" at {trial.name}" * bool(trial.name)
            break
    for result in results.values():
        _show_result(result, faulty=bool(trial.fault))
    if trial.fault:
        say(trial.fault)
    say(failed or "matches the reference", "red" if failed else "green")
    return int(bool(failed))


def _show_result(result: Comparison, faulty: bool) -> None:
    counted = f"of {result.size} values"
    verdict = "ok" if result.ok else f"MISMATCH in {result.wrong} {counted}"
    if result.not_finite and faulty:
        verdict = f"NOT FINITE in {result.not_finite} {counted}"
    elif result.not_finite and result.ok:
        verdict += f", with {result.not_finite} not finite as an input or the spec asks"
    line = f"  {result.name:<32} largest difference {result.error:8.1e}  {verdict}"
    say(line, None if verdict.startswith("ok") else "red")


def _show_trace(title: str, trace: Mapping[str, Any]) -> None:
    """The figures are of the finite values, of all tables together."""
    say(f"  {title or 'equation':<20}{'least':>12}{'greatest':>12}{'mean |x|':>12}", "bold")
    for name, value in trace.items():
        parts = [x for x in (value if isinstance(value, tuple) else [value]) if x is not None]
        values = np.concatenate([np.zeros(0), *(np.ravel(x).astype(np.float64) for x in parts)])
        finite = values[np.isfinite(values)]
        figures = (finite.min(), finite.max(), np.abs(finite).mean()) if finite.size else ()
        line = "".join(f"{figure:12.4g}" for figure in figures) or f"{'-':>12}" * 3
        counts = {"NaN": np.isnan(values).sum(), "infinite": np.isinf(values).sum()}
        odd = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        say(f"  {name:<20}{line}" + f"  {odd} of {values.size}" * bool(odd), "red" if odd else None)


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

"""The `opforge` command. It exits with 1 on an error or a mismatch, and 2 on wrong usage."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.syntax import Syntax

from opforge import EmbeddingOp, GemmOp, OpforgeError, QuantizerOp, SpecError, __version__, load
from opforge.api.tuned import VARIABLE
from opforge.bench import report, suite
from opforge.bench.gemm import MODES
from opforge.bench.workloads import SHIPPED, read_workloads
from opforge.lowering.targets import TARGETS
from opforge.tune import progress
from opforge.tune.session import Session
from opforge.verify import embedding, gemm, quantizer
from opforge.verify.inputs import read_arrays

_VERIFIERS: dict[type, Any] = {
    EmbeddingOp: embedding.verify,
    GemmOp: gemm.verify,
    QuantizerOp: quantizer.verify,
}


def _console(stderr: bool = False) -> Console:
    """A user's text stays text: no markup, and no folding of long lines."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _say(text: str, style: str | None = None, stderr: bool = False) -> None:
    _console(stderr).print(text, style=style)


def _op(arguments: argparse.Namespace, emulate: bool | None = None) -> Any:
    """With `emulate`, the machine's GPU has no say in the variant."""
    spec = load(arguments.spec, target=arguments.target, emulate=emulate)
    op = spec.op(arguments.op, **dict(arguments.set))
    for reason in op._expected.variant.reasons:
        _say(f"note: {reason}", "dim", stderr=True)
    return op


def _check(arguments: argparse.Namespace) -> int:
    failed = False
    for name in arguments.specs:
        try:
            spec = load(name, target=arguments.target)
            chosen = [arguments.op] if arguments.op or arguments.set else spec.ops
            ops = [spec.op(op, **dict(arguments.set)).name for op in chosen]
            _say(f"{name}: ok ({', '.join(ops) or 'no op'})", "green")
        except OpforgeError as error:
            failed = True
            _complain(error)
    return int(failed)


def _emit(arguments: argparse.Namespace) -> int:
    source = _op(arguments, emulate=True).source()
    if sys.stdout.isatty():
        _console().print(Syntax(source, "cuda", theme="ansi_dark", word_wrap=True))
    else:
        sys.stdout.write(source)
    return 0


def _build(arguments: argparse.Namespace) -> int:
    for path in _op(arguments, emulate=True).build(arguments.output):
        _say(f"{path} ({path.stat().st_size:,} bytes)")
    return 0


def _run(arguments: argparse.Namespace) -> int:
    op = _op(arguments, arguments.emulate or None)
    arrays = read_arrays(arguments.inputs) if arguments.inputs else None
    parameters = dict(arguments.param)
    for name, default in op.parameters.items():
        if default is None and name not in parameters:
            parameters[name] = 0.1
            _say(f"note: using {name}=0.1; --param sets it", "dim", stderr=True)
    results = _VERIFIERS[type(op)](op, arrays, parameters, arguments.seed)
    device = op._device
    _say(f"{op._expected.variant.of(op.name)} on {device.name} ({device.target.name})", "bold")
    for result in results:
        verdict = "ok" if result.ok else f"MISMATCH in {result.wrong} of {result.size} values"
        line = f"  {result.name:<32} largest difference {result.error:8.1e}  {verdict}"
        _say(line, None if result.ok else "red")
    if all(result.ok for result in results):
        _say("matches the reference", "green")
        return 0
    _say("does not match the reference", "red")
    return 1


def _bench(arguments: argparse.Namespace) -> int:
    workloads = read_workloads(arguments.workloads)
    modes = arguments.mode or ["row-fast"]
    jobs, skipped = suite.jobs(workloads, arguments.family, arguments.only, modes)
    rows: list[dict[str, Any]] = []
    record = suite.setting() | {"results": rows, "skipped": skipped}
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    errors = _console(stderr=True)
    # No thread redraws the bar, since it would take time from the launches that are measured.
    hidden = not errors.is_terminal
    tracked = track(jobs, "measuring", auto_refresh=False, console=errors, disable=hidden)
    try:
        for family, group, measure in tracked:
            rows.append(measure().as_json() | {"family": family, "group": group})
    finally:
        _say(f"{record['card']}; embeddings by {record['embedding_clock']}", "bold")
        for table in report.tables(rows):
            _console().print(table, soft_wrap=False)
        if arguments.json and (rows or not jobs):
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    for name, reason in skipped.items():
        _say(f"skipped {name}: {reason}")
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    session = Session(_op(arguments), arguments.shapes, arguments.output)
    try:
        results = progress.run(session, arguments.budget, arguments.retune, stderr=False)
    except KeyboardInterrupt:
        _say(f"interrupted; the shapes above are saved in {arguments.output}", stderr=True)
        raise
    if any(result.status == "skipped" for result in results):
        _say("the budget did not cover every shape; without --retune, a new run does the rest")
    _say(f"saved in {arguments.output}; use it with load(..., tuning=) or {VARIABLE}", "green")
    return 0


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _parameter(text: str) -> tuple[str, float]:
    name, value = _setting(text)
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is not a number") from None


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opforge", description="Compiles .op specs to GPU kernels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"opforge {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, summary: str, specs: int = 1) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(action=action)
        if specs:
            where: dict[str, Any] = (
                {"dest": "specs", "nargs": "+"} if specs > 1 else {"dest": "spec"}
            )
            sub.add_argument(metavar="SPEC", help="a .op file, or a name such as std.adam", **where)
            sub.add_argument("--op", metavar="NAME", help="needed if the file has several ops")
            sub.add_argument(
                "--set",
                action="append",
                default=[],
                type=_setting,
                metavar="AXIS=VALUE",
                help="choose a variant",
            )
            sub.add_argument("--target", help=f"one of {', '.join(TARGETS)}")
        return sub

    command("check", _check, "report every error in specs", specs=2)
    command("emit", _emit, "print the source that an op becomes")
    build = command("build", _build, "write an op's source and binaries")
    build.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    run = command("run", _run, "run an op and compare it with the NumPy reference")
    run.add_argument("--emulate", action="store_true", help="on the CPU, even if there is a GPU")
    run.add_argument("--inputs", type=Path, metavar="FILE.npz", help="in place of random inputs")
    run.add_argument(
        "--param",
        action="append",
        default=[],
        type=_parameter,
        metavar="NAME=VALUE",
        help="set a parameter",
    )
    run.add_argument("--seed", type=_seed, default=0, help="of the random inputs")
    tune = command("tune", _tune, "time an op's schedules, and record the best for each shape")
    tune.add_argument("--shapes", type=Path, required=True, metavar="FILE", help="JSON or CSV")
    tune.add_argument("--budget", type=float, default=60, metavar="SECONDS", help="for all shapes")
    tune.add_argument("--retune", action="store_true", help="also shapes that have an entry")
    tune.add_argument(
        "-o",
        "--output",
        type=Path,
        default=os.environ.get(VARIABLE) or "opforge-tuning.json",
        metavar="FILE",
        help="the tuning file to add to (%(default)s)",
    )
    bench = command("bench", _bench, "time workloads beside each installed peer", specs=0)
    bench.add_argument("family", nargs="?", choices=suite.FAMILIES)
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    bench.add_argument("--workloads", type=Path, default=SHIPPED, metavar="FILE")
    bench.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="a workload, or a list of shapes",
    )
    bench.add_argument(
        "--mode", action="append", choices=MODES, help="of GEMM; row-fast if left out"
    )
    return parser


def _complain(error: Exception) -> None:
    _say(str(error) if isinstance(error, SpecError) else f"error: {error}", "red", stderr=True)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: _say(f"warning: {text}", "yellow", stderr=True)
            status: int = arguments.action(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OpforgeError, OSError) as error:
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130

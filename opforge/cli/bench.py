"""`opforge bench`: workloads timed beside each installed peer."""

import argparse
import json
from pathlib import Path
from typing import Any

from rich.progress import track

from opforge.bench import report, suite
from opforge.bench.gemm import MODES
from opforge.bench.workloads import SHIPPED, read_workloads
from opforge.cli.common import Commands, command, console, say


def register(commands: Commands) -> None:
    bench = command(commands, "bench", _bench, "time workloads beside each installed peer", specs=0)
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


def _bench(arguments: argparse.Namespace) -> int:
    workloads = read_workloads(arguments.workloads)
    modes = arguments.mode or ["row-fast"]
    jobs, skipped = suite.jobs(workloads, arguments.family, arguments.only, modes)
    rows: list[dict[str, Any]] = []
    record = suite.setting() | {"results": rows, "skipped": skipped}
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    errors = console(stderr=True)
    # No thread redraws the bar, since it would take time from the launches that are measured.
    hidden = not errors.is_terminal
    tracked = track(jobs, "measuring", auto_refresh=False, console=errors, disable=hidden)
    try:
        for family, group, measure in tracked:
            rows.append(measure().as_json() | {"family": family, "group": group})
    finally:
        say(f"{record['card']}; embeddings by {record['embedding_clock']}", "bold")
        for table in report.tables(rows):
            console().print(table, soft_wrap=False)
        if arguments.json and (rows or not jobs):
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    for name, reason in skipped.items():
        say(f"skipped {name}: {reason}")
    return 0

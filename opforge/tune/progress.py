"""The tuner as its users see it: a progress bar, and a few lines for each shape."""

import os
from typing import Any

from rich.console import Console
from rich.progress import track

from opforge.api.tuned import spell
from opforge.paths import local_path
from opforge.tune.session import Session, TuningResult


def autotune(
    op: Any, shapes: Any, path: str | os.PathLike[str], *, budget: float = 60, retune: bool = False
) -> list[TuningResult]:
    """Times the schedules of a GEMM or an embedding, and adds each shape's best to the file `path`.

    `shapes` is a JSON or CSV file, or a list of shapes. `budget` is in seconds, for all of them. A
    shape that has an entry is measured only with `retune`. Progress goes to standard error.
    """
    return run(Session(op, shapes, local_path(path)), budget, retune, stderr=True)


def run(session: Session, budget: float, retune: bool, stderr: bool) -> list[TuningResult]:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    results = []
    # No thread redraws the bar, since it would take time from the launches that are measured.
    for result in track(
        session.run(budget, retune),
        "tuning",
        len(session.shapes),
        auto_refresh=False,
        console=console,
        disable=not console.is_terminal,
    ):
        console.print(_describe(result))
        results.append(result)
    return results


def _describe(result: TuningResult) -> str:
    lines = [f"{spell(result.shape)}: {result.status}"]
    if result.schedule and result.old_schedule and result.ms and result.old_ms:
        lines[0] += f", {result.old_ms / result.ms:.2f}x"
        lines.append(f"old {result.old_ms:.4f} ms  {spell(result.old_schedule)}")
        lines.append(f"new {result.ms:.4f} ms  {spell(result.schedule)}")
    return "\n  ".join([*lines, *result.notes])

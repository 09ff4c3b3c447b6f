"""Benchmark rows as tables for a terminal."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

Row = dict[str, Any]
# For each family: the title of each thing that is timed, and the keys of our time and the peer's.
_TIMED = {
    "embedding": (
        ("backward", "ms", "peer_ms"),
        ("forward", "forward_ms", "peer_forward_ms"),
        ("step", "step_elapsed_ms", "peer_step_elapsed_ms"),
    ),
}
_ONE_CALL = (("ours", "ms", "peer_ms"),)


def tables(rows: Sequence[Row]) -> Iterator[Table]:
    """One for each group. Times are in ms, each followed by how many times faster than the peer."""
    for (family, group), members in groupby(rows, lambda row: (row["family"], row["group"])):
        listed, timed = list(members), _TIMED.get(family, _ONE_CALL)
        table = Table(title=Text(f"{group} (ms)"), box=box.SIMPLE_HEAD, show_footer=True, padding=0)
        table.add_column("", "geomean")
        table.add_column("floor", justify="right")
        table.add_column("peer", justify="right")
        for title, ours, theirs in timed:
            ratios = [row[theirs] / row[ours] for row in listed if row.get(theirs)]
            mean = f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""
            table.add_column(title, justify="right")
            table.add_column("gain", mean, justify="right")
        for row in listed:
            cells = [row["name"], _ms(row["floor_ms"]), _ms(row["peer_ms"])]
            for _, ours, theirs in timed:
                gain = f"{row[theirs] / row[ours]:.2f}x" if row.get(theirs) else "-"
                cells += [_ms(row[ours]), gain]
            table.add_row(*(Text(f" {cell}") for cell in cells))
        yield table


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if value < 0.1 else f"{value:.3f}"

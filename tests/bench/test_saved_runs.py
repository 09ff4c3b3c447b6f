"""`bench show` and `bench compare`. The fixture holds rows that were measured on an H100."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from opforge.bench import chart, saved
from opforge.cli import main
from tests.needs import need

FIXTURE = Path(__file__).parents[1] / "data" / "bench-1.json"


@pytest.fixture
def bench(capsys):
    def run(*arguments):
        return main(["bench", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def edited(tmp_path):
    """The fixture with keys of its row `uniform` changed, and those of `run`."""

    def edit(run=None, **changes):
        data = json.loads(FIXTURE.read_text()) | (run or {})
        for row in data["results"]:
            if row["name"] == "uniform":
                row |= {k: v(row[k]) if callable(v) else v for k, v in changes.items()}
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(data))
        return path

    return edit


def by(factor):
    return lambda ms: ms * factor


def test_a_file_of_the_first_release_is_shown(bench):
    status, out, _ = bench("show", FIXTURE)
    assert status == 0 and re.search(r"uniform +2\.167 +- +3\.831 +- +1\.77x +1\.711", out)
    assert "skipped host-cache32" in out and max(map(len, out.splitlines())) <= 80


def test_a_cached_step_is_kept_apart_from_the_backward_times(bench, edited):
    cached = {"group": "embedding, cached step", "forward_ms": None, "step_elapsed_ms": None}
    path = edited(**cached, pipelined_ms=1.5, hit_rate=0.9, bus_share=None)
    out = bench("show", path)[1]
    assert re.search(r"(?s)cached step with prefetch.*uniform +1\.500.*90.0% of lookups hit", out)
    assert "uniform" not in bench("show", path, "--only", "backward")[1]


def test_markdown_keeps_a_name_as_text(bench, edited):
    path = edited(name="a|b <i>", spread=0.0123)
    out = bench("show", "--markdown", path, "--only", "embedding")[1]
    assert "\n| a\\|b \\<i\\> | 2.167 | 1.2% | 3.831 | - | 1.77x | 1.711 |\n" in out
    assert "|---|--:|" in out and "gemm" not in out


@pytest.mark.parametrize(
    ("changes", "slower"),
    [
        ({}, None),
        ({"ms": by(0.5)}, None),
        ({"ms": by(1.04)}, None),
        ({"ms": by(1.07)}, "uniform backward"),
        ({"forward_ms": by(1.07)}, "uniform forward"),
        ({"step_elapsed_ms": by(1.07)}, "uniform step"),
        ({"ms": by(1.07), "spread": 0.1}, None),
        ({"ms": by(1.12), "spread": 0.1}, "uniform backward"),
        ({"ms": by(1.12), "peer_ms": by(1.1)}, None),  # The card was slower.
        ({"ms": by(1.12), "peer_ms": by(1.1), "peer": "another"}, "uniform backward"),
        ({"ms": by(1.5), "peer_ms": by(1.5)}, "uniform backward"),
        ({"peer_ms": by(0.5)}, None),
    ],
)
def test_only_a_slowdown_beyond_the_noise_fails(bench, edited, changes, slower):
    status, out, _ = bench("compare", FIXTURE, edited(**changes))
    assert status == bool(slower) == out.count("SLOWER")
    assert out.endswith(f"beyond the noise{f': {slower}' if slower else ''}\n")


def test_the_tolerance_is_a_flag(bench, edited):
    slower = edited(ms=by(1.07))
    assert bench("compare", "--tolerance", "10%", FIXTURE, slower)[0] == 0
    status, out, _ = bench("compare", FIXTURE, slower, "--markdown")
    assert status == 1 and "| uniform backward | 2.167 | 2.319 | +7.0% | 5.0% | SLOWER |" in out


def test_unlike_rows_are_named_and_not_compared(bench, edited):
    old, new = edited(settings={"batch": 8}), edited(settings={"batch": 16}, ms=by(2))
    status, out, _ = bench("compare", old, new)
    assert status == 0 and "uniform has another batch" in out
    out = bench("compare", FIXTURE, edited(name="mine"))[1]
    assert "mine is new" in out and "the new run lacks uniform" in out
    status, out, _ = bench("compare", FIXTURE, edited({"embedding_clock": "elapsed"}, ms=by(2)))
    assert status == 0 and "uniform was timed with another clock" in out


@pytest.mark.parametrize(
    ("run", "row", "message"),
    [
        ({"card": "AMD Instinct MI300X"}, {}, "H100 80GB HBM3 and .* on AMD Instinct MI300X"),
        ({"format": 2}, {}, "has format 2"),
        ({"results": []}, {}, "no time that can be compared"),
        ({"versions": None}, {}, 'no valid "versions"'),
        ({}, {"settings": None}, 'result 2 has no valid "settings"'),
        ({}, {"hit_rate": "most"}, 'result 2 has no valid "hit_rate"'),
        ({}, {"ms": "fast"}, 'result 2 has no valid "ms"'),
        ({}, {"forward_ms": float("nan")}, 'result 2 has no valid "forward_ms"'),
    ],
)
def test_what_cannot_be_compared_is_refused(bench, edited, run, row, message):
    status, _, err = bench("compare", FIXTURE, edited(run, **row))
    assert status == 1 and re.search(message, err), err


def test_the_chart_has_ours_the_peer_and_the_floor():
    need("matplotlib")
    run = saved.read_run(FIXTURE)
    embedding, gemm, quantizer = chart.figure(run).axes
    rows = run["results"][:3]
    peers, ours = ([bar.get_width() for bar in bars] for bars in embedding.containers)
    floors = [line[0, 0] for line in embedding.collections[0].get_segments()]
    assert peers == [1, 1, 1] and ours == pytest.approx([r["ms"] / r["peer_ms"] for r in rows])
    assert floors == pytest.approx([row["floor_ms"] / row["peer_ms"] for row in rows])
    win, loss = gemm.containers[1]
    assert win.get_facecolor() != loss.get_facecolor() and gemm.get_xlim()[1] > loss.get_width() > 1
    assert quantizer.containers[0][0].get_width() == 0  # It has no peer.


def test_a_chart_is_drawn_from_a_saved_run(bench, edited, tmp_path, monkeypatch):
    need("matplotlib")
    image = tmp_path / "new" / "chart.svg"
    assert bench("show", edited(name=r"$\oops$ <--"), "--chart", image)[0] == 0
    assert ElementTree.parse(image).getroot().tag.endswith("svg")
    assert "must end in one of" in bench("show", FIXTURE, "--chart", tmp_path / "a.txt")[2]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "plot extra" in bench("--chart", image)[2]  # Before anything is measured.

"""Tuning from end to end. On the emulator, real kernels run and the clock is made up."""

import itertools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

from opforge import ArgumentError, DeviceError, OpforgeWarning, autotune, load, loads
from opforge.api.gemm import GemmOp
from opforge.api.gemm_planner import Planner
from opforge.api.tuned import SHIPPED
from opforge.cli import main
from opforge.dsl.knobs import OPTIONS
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.lowering.tunable import narrowed, sources_at
from opforge.runtime import nvrtc, tuning_file
from opforge.runtime.tuning_file import Entry, add_entries, read_entries
from opforge.tune import gemm, progress
from opforge.tune.search import Clock
from opforge.tune.session import Session
from tests.gemm.support import product, whole

SPEC = """gemm g {
  input a[m, k], w[n, k]: e4m3
  output y[m, n]: f32
  y[m, n] = sum(k: a[m, k] * w[n, k])
}
schedule g { tune tile_m in {64}; tune tile_n in {16, 32}; tune stages in {2} }"""
SHAPE = (40, 48, 64)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def op(text=SPEC, **options):
    return loads(text, target="sm_89", emulate=True, **options).op()


def tune(path, ms, shapes=(SHAPE,), retune=False, budget=1000, tuned=None):
    """`ms` gives a schedule's time. A second passes at each look at the clock."""

    def race(trials, rounds):
        return [[ms(**trial.knobs)] * rounds for trial in trials]

    session = Session(tuned or op(), shapes, path, Clock(itertools.count().__next__, race))
    return progress.run(session, budget, retune, stderr=False)


def wide_wins(tile_n, **_):
    return 1 if tile_n == 32 else 2


def narrow_wins(tile_n, **_):
    return 1 if tile_n == 16 else 2


def width(op, sizes=SHAPE):
    return op._planner.plan(Sizes(*sizes)).layouts[0].tiling.tile_n


def edit(path, **changes):
    data = json.loads(path.read_text())
    data["entries"][0] |= changes
    path.write_text(json.dumps(data))


@pytest.mark.filterwarnings("error")
def test_the_winner_is_saved_and_used_for_its_bucket(path, monkeypatch):
    assert width(op()) == 16
    (result,) = tune(path, wide_wins)
    assert (result.status, result.old_ms, result.ms) == ("tuned", 2, 1)
    tuned, a, w = (
        op("# A new comment.\n" + SPEC, tuning=path),
        whole(0, (60, 64)),
        whole(1, (48, 64)),
    )
    assert (width(tuned, (60, 48, 64)), width(tuned, (65, 48, 64))) == (32, 16)
    np.testing.assert_array_equal(tuned(a, w), product(a, w))
    monkeypatch.setenv("OPFORGE_TUNING", str(path))
    assert width(op()) == 32


def test_retune_replaces_only_a_clear_loser(path, capsys):
    tune(path, wide_wins)
    saved = path.read_text()
    assert tune(path, narrow_wins)[0].status == "known" and path.read_text() == saved
    assert tune(path, lambda tile_n, **_: 1 + tile_n / 1e4, retune=True)[0].status == "kept"
    assert tune(path, narrow_wins, [(50, 48, 64)], retune=True)[0].status == "replaced"
    assert "old 2.0000 ms  tile_m=64 tile_n=32" in capsys.readouterr().out
    assert width(op(tuning=path)) == 16 and len(path.read_text().splitlines()) == 3


@pytest.mark.parametrize("what", ["card", "driver", "compiler", "kernel"])
def test_a_stale_entry_is_used_and_reported(path, what):
    tune(path, wide_wins)
    edit(path, **{what: "older"})
    with pytest.warns(OpforgeWarning, match=f"stale but still used: the {what} was older"):
        assert width(op(tuning=path)) == 32
    assert "stale" in tune(path, wide_wins, retune=True)[0].notes[0]
    assert not tune(path, wide_wins)[0].notes


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """A shipped entry for std.gemm with a tile that the cost model would not pick."""
    monkeypatch.setattr("opforge.api.tuned.SHIPPED", tmp_path)
    entry = {"op": "gemm", "variant": {}, "target": "sm_89", "card": op()._device.name, "ms": 1}
    entry |= {"shape": dict(zip("mnk", SHAPE, strict=True)), "driver": "older", "compiler": ""}
    entry |= {"schedule": {"tile_m": 64, "tile_n": 80, "stages": 2}, "kernel": ""}
    (file := tmp_path / "sm_89.json").write_text(json.dumps({"format": 1, "entries": [entry]}))
    return file


def standard(**options):
    return load("std.gemm", target="sm_89", emulate=True, **options).op()


@pytest.mark.filterwarnings("error")
def test_a_shipped_entry_applies_quietly_and_only_to_the_standard_op(shipped):
    assert width(standard()) == 80
    assert "shipped entry for m=40 n=48 k=64 is stale" in standard().schedule(*SHAPE)
    assert "cost model" in standard().schedule(40, 48, 65)
    text = (files("opforge") / "specs" / "gemm.op").read_text()
    assert width(op(text)) == 80
    assert width(op(text.replace("+ bias[n] else", "+ bias[n] else 2 *"))) != 80
    assert width(op(SPEC.replace(" g ", " gemm ").replace("16, 32", "16, 80"))) == 16


@pytest.mark.parametrize(
    ("edits", "applies"),
    [
        ({"a split of k reorders each sum": "sums must not move", "# FP8": "\n\n# My"}, True),
        ({"accumulation in": "mode in", "accumulate accumulation": "accumulate mode"}, True),
        ({"variant accumulation in {precise, fast}": "", "accumulate accumulation": ""}, True),
        ({"accumulate accumulation": "accumulate fast"}, False),
        ({"or not batch_invariant": "or batch_invariant"}, False),
        ({"  require": "  key m, n, k\n  require"}, False),
    ],
)
def test_a_copy_of_a_standard_spec_finds_shipped_entries_by_meaning(shipped, edits, applies):
    edit(shipped, variant={"accumulation": "precise", "batch_invariant": "false"})
    text = (files("opforge") / "specs" / "gemm.op").read_text()
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    assert (width(op(text)) == 80) == applies


def test_an_option_that_an_entry_leaves_out_is_off():
    free, sizes = load("std.gemm").op()._resolve("sm_90"), Sizes(16, 12288, 8192)
    chosen = plan(free, TARGETS["sm_90"], sizes).layouts[0].tiling
    older = {knob: value for knob, value in vars(chosen).items() if knob not in OPTIONS}
    stored = plan(narrowed(free, older), TARGETS["sm_90"], sizes).layouts[0].tiling
    assert chosen.streaming and stored.knobs == chosen.knobs | dict.fromkeys(OPTIONS, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unmeasured", ["", "from a table"])
def test_retune_puts_a_users_entry_over_a_shipped_one(shipped, path, monkeypatch, unmeasured):
    edit(shipped, unmeasured=unmeasured)
    before, narrow = shipped.read_text(), {"tile_m": 64, "tile_n": 16, "stages": 2}
    monkeypatch.setattr(gemm._GemmTrials, "candidates", lambda _: [narrow])
    if not unmeasured:
        assert tune(path, narrow_wins, tuned=standard())[0].status == "known"
    (result,) = tune(path, narrow_wins, retune=True, tuned=standard())
    assert (result.status, result.old_schedule["tile_n"]) == ("replaced", 80)
    assert "shipped" in result.notes[0] and (unmeasured or "stale") in result.notes[0]
    assert width(standard(tuning=path)) == 16 and shipped.read_text() == before


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.json")), ids=lambda file: file.stem)
def test_shipped_entries_are_legal(file):
    for entry in read_entries(file):
        chosen = load(f"std.{entry.op}", target=file.stem, emulate=True).op(**entry.variant)
        assert entry in chosen._tuned.of(chosen._ir, chosen._device)
        assert sources_at(narrowed(chosen._ir, entry.schedule), chosen._device.target, entry.shape)


def test_an_entry_outlives_a_change_to_the_templates(path, monkeypatch):
    tune(path, wide_wins)
    sources = emit.sources
    monkeypatch.setattr(
        emit, "sources", lambda plan: tuple(replace(s, text=f"{s};") for s in sources(plan))
    )
    tuned = op(tuning=path)
    with pytest.warns(OpforgeWarning, match="stale but still used: the kernel was"):
        assert width(tuned) == 32
    assert "is stale: the kernel was" in tuned.schedule(*SHAPE)


@pytest.mark.filterwarnings("error")
def test_an_entry_goes_stale_with_its_machine_code_and_not_with_its_wording(path, monkeypatch):
    versions = {"driver": "none", "compiler": nvrtc.identity()}
    monkeypatch.setattr(type(op()._device), "versions", lambda _: versions)
    tune(path, wide_wins)
    renamed = op(SPEC.replace("y[", "result["), tuning=path)
    assert width(renamed) == 32 and "took 1.0 ms" in renamed.schedule(*SHAPE)
    with pytest.warns(OpforgeWarning, match="the kernel was"):
        assert width(op(SPEC.replace("= sum", "= 2 * sum"), tuning=path)) == 32


def test_pinned_knobs_displace_an_entry_only_with_retune(path):
    tune(path, wide_wins)
    saved, pinned = path.read_text(), op().with_schedule(tile_n=16)
    (result,) = tune(path, wide_wins, tuned=pinned)
    assert result.status == "known" and "pinned" in result.notes[0] and path.read_text() == saved
    assert tune(path, wide_wins, retune=True, tuned=pinned)[0].schedule["tile_n"] == 16


def test_a_changed_spec_is_noticed(path):
    tune(path, wide_wins)
    with pytest.warns(OpforgeWarning, match="the kernel was"):
        assert width(op(SPEC.replace("= sum", "= 2 * sum"), tuning=path)) == 32
    with pytest.warns(OpforgeWarning, match="no longer legal.*tile_n=32"):
        assert width(op(SPEC.replace("16, 32", "16"), tuning=path)) == 16


def test_an_interrupt_or_a_spent_budget_keeps_finished_shapes(path):
    def interrupted(**knobs):
        if "shape" in path.read_text():
            raise KeyboardInterrupt
        return wide_wins(**knobs)

    shapes = [SHAPE, (40, 48, 32), (40, 48, 16)]
    with pytest.raises(KeyboardInterrupt):
        tune(path, interrupted, shapes)
    statuses = [result.status for result in tune(path, wide_wins, shapes, budget=2.5)]
    assert statuses == ["known", "tuned", "skipped"]


def test_resuming_is_linear_in_the_shapes(path, monkeypatch):
    known, calls = op(), Counter()
    schedule = {"tile_m": 64, "tile_n": 16, "stages": 2}
    first = Entry("g", {}, "sm_89", known._device.name, {}, schedule, 1, "", "", "")

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.update([name]) or real(*given))

    count(tuning_file, "_entry"), count(Entry, "__eq__"), count(Session, "_class")
    monkeypatch.setattr("opforge.api.tuned.sources_at", lambda *_: ())
    shapes = [{"m": 40, "n": 16 * n, "k": 64} for n in range(1, 61)]
    add_entries(path, [replace(first, shape=shape) for shape in shapes])
    assert {result.status for result in tune(path, None, shapes, tuned=known)} == {"known"}
    assert len(shapes) < calls.total() < 10 * len(shapes)


def test_a_shape_that_another_tuner_has_finished_is_known(path):
    def with_a_rival(**knobs):
        if not read_entries(path):
            tune(path, narrow_wins, [(40, 48, 32)])
        return wide_wins(**knobs)

    results = tune(path, with_a_rival, [SHAPE, (40, 48, 32)])
    assert [(r.status, r.schedule["tile_n"]) for r in results] == [("tuned", 32), ("known", 16)]
    assert len(read_entries(path)) == 2


def test_writers_to_one_file_lose_nothing(path):
    first = read_entries(SHIPPED / "sm_90.json")[0]
    entries = [replace(first, shape={"m": 1, "n": n, "k": 1}) for n in range(1, 25)]
    (link := path.with_name("link")).symlink_to(path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_entries, itertools.cycle([path, link]), zip(entries)))
    assert list(read_entries(path)) == entries and set(path.parent.iterdir()) == {path, link}


def test_a_rewrite_keeps_what_the_user_added(path):
    tune(path, wide_wins)
    (entry,), notes = json.loads(path.read_text())["entries"], {"why": {"Gr\xf6\xdfe": [1, None]}}
    others = [
        entry | notes | {"card": "another", "unmeasured": "a guess"},
        entry | {"shape": entry["shape"] | {"layer": 3}},
    ]
    data = {"entries": [entry | notes, *others], "format": 1, "owner": notes}
    path.write_text(json.dumps(data, ensure_ascii=False), "cp1252")
    assert tune(path, narrow_wins, [(50, 48, 64)], retune=True)[0].status == "replaced"
    after = json.loads(path.read_bytes())
    (new,) = (found for found in after["entries"] if found not in others)
    assert (len(after["entries"]), after["owner"], new["why"]) == (3, notes, notes["why"])
    assert (new["shape"]["m"], new["schedule"]["tile_n"]) == (50, 16)


def test_a_rewrite_that_would_lose_a_repeated_key_is_refused(path):
    path.write_text(text := '{"//": "one", "//": "two", "format": 1, "entries": []}')
    with pytest.raises(ArgumentError, match='has "//" twice'):
        tune(path, wide_wins)
    assert path.read_text() == text and read_entries(path) == ()


@pytest.mark.parametrize(("m", "reason"), [(150, "match the reference"), (40, "at full size")])
def test_a_wrong_candidate_cannot_win(path, monkeypatch, m, reason):
    def run(self, stream, sizes, *rest, strided=(), run=GemmOp._run):
        if sizes[0] != m or self._planner.plan(Sizes(*sizes)).layouts[0].tiling.tile_n != 32:
            run(self, stream, sizes, *rest, strided=strided)

    monkeypatch.setattr(GemmOp, "_run", run)
    (result,) = tune(path, wide_wins)
    assert result.schedule["tile_n"] == 16 and reason in result.notes[0]


@pytest.mark.filterwarnings("error")
def test_embeddings(path):
    text = """optimizer o(lr) { w'[d] = w[d] - lr * g[d] }
    schedule o { tune threads in {128}; tune per_lane in {8}; tune unroll in {2, 4} }"""
    (result,) = tune(path, lambda unroll, **_: unroll, [(2, 100, 16, 8, 3)], tuned=op(text))
    assert (result.old_schedule["unroll"], result.schedule["unroll"]) == (4, 2)
    assert op(text, tuning=path).tables([(90, 16)] * 2, lr=1)._plan.tuning.unroll == 2


def test_mistakes(path, capsys):
    with pytest.raises(DeviceError, match="needs a GPU"):
        autotune(op(), [SHAPE], path)
    with pytest.raises(ArgumentError, match="cannot read the tuning file"):
        op(tuning=path)
    with pytest.raises(ArgumentError, match="budget is -1"):
        tune(path, wide_wins, budget=-1)
    tune(path, wide_wins)
    edit(path, schedule={"tile_n": "wide"})
    with pytest.raises(ArgumentError, match='entry 1 has no valid "schedule"'):
        op(tuning=path)
    path.write_text(newer := '{"format": 2, "entries": []}')
    with pytest.raises(ArgumentError, match="has format 2"):
        tune(path, wide_wins)
    assert path.read_text() == newer
    assert main(["tune", "std.quantize_row", "--shapes", str(path)]) == 1
    assert "no schedule to tune" in capsys.readouterr().err


def test_amds_knobs_are_tuned(path):
    text = SPEC.replace("16, 32}", "64}; tune waves in {2, 4}; tune split_k in {1}")

    def on_amd(**options):
        return loads(text, target="gfx942", emulate=True, **options).op()

    (result,) = tune(path, lambda waves, **_: waves, tuned=on_amd())
    assert (result.old_schedule["waves"], result.schedule["waves"]) == (4, 2)
    assert "waves=2" in on_amd(tuning=path).schedule(*SHAPE)


def test_the_first_candidate_is_the_untuned_schedule():
    grouped, sizes = load("std.gemm_grouped", emulate=True).op(), Sizes(3000, 4096, 1024, 8)
    first = gemm.gemm_trials(grouped)(sizes._asdict()).candidates()[0]
    untuned = Planner(grouped._ir, grouped._device, portable=False).plan(sizes)
    assert first == vars(untuned.layouts[0].tiling)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("std.gemm_grouped", "m,n,k,g\n500,1024,1024,4"),
        ("std.sgd", "tables,rows,dim,batch,bag\n4,100000,64,1024,10"),
    ],
    ids=["gemm", "embedding"],
)
def test_the_command_on_a_gpu(path, tmp_path, capsys, spec, shapes):
    (listed := tmp_path / "shapes.csv").write_text(shapes)
    assert main(["tune", spec, "--shapes", str(listed), "--budget", "0.5", "-o", str(path)]) == 0
    out = capsys.readouterr().out
    assert ": tuned" in out and "dropped" not in out
    (result,) = autotune(load(spec).op(), listed, path)
    assert (result.status, result.notes) == ("known", ())

"""Which of a bundle's programs an op gets: by its schedule, its card and the release's numbers."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge import MissingKernelError, OpforgeWarning
from opforge.api.embedding import EmbeddingOp
from opforge.api.gemm import GemmOp
from opforge.bundle import builder
from opforge.bundle.usage import Usage
from opforge.cli import main
from opforge.inspection.subject import AbsentCard
from opforge.lowering import revisions
from opforge.lowering.embedding import tuning
from opforge.lowering.targets import TARGETS
from opforge.lowering.tunable import narrowed
from opforge.runtime import bundles
from opforge.runtime.bundle_file import Bundle, Manifest
from opforge.runtime.calls import Call
from opforge.runtime.programs import bundled
from tests.bundle.support import break_lowering

SGD = "std.sgd --tables 50x8 --id-type int64 --calls train --emulate"
GEMM = (Path(opforge.__file__).parent / "specs" / "gemm.op").read_text().partition("schedule")[0]
SIZES = 16, 256, 8192, 1


def sgd_step(op=None):
    op = op or opforge.load("std.sgd", emulate=True).op()
    group = op.tables([opforge.Table(50, 8, init=0)], lr=1)
    group.backward(np.ones_like(group.forward(np.array([1, 1]), np.array([0, 2]))))
    assert group.read(0).sum() == -16
    return group._plan.tuning


def gemm(schedule="", **options):
    return opforge.loads(f"{GEMM}schedule gemm {{ {schedule} }}", emulate=True, **options).op()


def use_programs_of(monkeypatch, *ops):
    """A bundle for an H100, but for its files."""
    shape = tuple(range(size, size + 1) for size in SIZES[:3])
    programs = builder.plan_contents(ops, Usage(shapes=[shape])).programs
    manifest = Manifest({}, (), tuple(p for p, _ in programs), {p.body: b for p, b in programs})
    monkeypatch.setattr(bundles, "_chosen", bundles.InUse((Bundle(Path(), manifest),)))


def knobs_for(op, card=""):
    device = AbsentCard(TARGETS["sm_90"], card)
    device.takes_bundles, device.gpu = True, 0
    found = bundled(device, Call(op._ir), op._inputs_at(SIZES))
    return found and found.stored.knobs[0]


def tuning_file(path, op, shape, schedules):
    entry = {"op": op, "variant": {}, "target": "sm_90", "shape": shape, "ms": 1}
    entry |= {"driver": "", "compiler": "", "kernel": ""}
    entries = [entry | {"card": card, "schedule": knobs} for card, knobs in schedules.items()]
    path.write_text(json.dumps({"format": 1, "entries": entries}))
    return path


def test_a_pooling_runs_from_a_bundle_that_serves_no_other_op(build, monkeypatch):
    assert build(f"{SGD} --set pooling=max")[0] == 0
    break_lowering(monkeypatch)
    opforge.use_bundle(build.folder, compile=False)
    op = opforge.load("std.sgd", emulate=True).op(pooling="max")
    group = op.tables([opforge.Table(50, 8, init=0)], lr=1)
    group.backward(np.ones_like(group.forward(np.array([2, 1]), np.array([0, 2]))))
    assert group.read(0).sum(axis=1)[:3].tolist() == [0, 0, -8]
    monkeypatch.undo()
    with pytest.raises(MissingKernelError):
        op.tables([opforge.Table(50, 8, init=0)], lr=[1])


def test_a_gemm_gets_no_program_that_its_schedule_forbids(monkeypatch):
    use_programs_of(monkeypatch, gemm("tune split_k in {4}"))
    knobs = knobs_for(gemm())
    assert knobs["split_k"] == 4 and knobs == knobs_for(gemm("tune split_k in {2, 4}"))
    assert knobs == knobs_for(gemm('require smem <= smem_limit because "it must fit"'))
    for schedule in ("tune split_k in {1}", 'require smem < 1000 because "so"', "key n, k"):
        assert knobs_for(gemm(schedule)) is None
    standard = opforge.load("std.gemm", emulate=True)
    assert knobs_for(standard.op()) and not knobs_for(standard.op(batch_invariant=True))

    def pinned(**change):
        own = {knob: value for knob, value in knobs.items() if "smem" not in knob}
        return GemmOp(lambda _: narrowed(gemm()._ir, own | change), None, True)

    assert knobs_for(pinned()) == knobs and not knobs_for(pinned(stages=knobs["stages"] - 1))


def test_a_program_of_the_ops_own_schedule_comes_first(monkeypatch):
    ops = [gemm("tune split_k in {1}"), gemm("tune split_k in {1, 4}")]
    for order in (ops, ops[::-1]):
        use_programs_of(monkeypatch, *order)
        assert [knobs_for(op)["split_k"] for op in ops] == [1, 4]


def test_a_card_gets_the_program_of_its_own_tuning_entry(monkeypatch, tmp_path):
    schedules = {"one": {"tile_n": 64}, "other": {"tile_n": 128}}
    file = tuning_file(
        tmp_path / "t.json", "gemm", dict(zip("mnk", SIZES, strict=False)), schedules
    )
    use_programs_of(monkeypatch, gemm(tuning=file))
    widths = [knobs_for(gemm(), card)["tile_n"] for card in ("one", "other", "a third")]
    assert widths == [64, 128, 64]


def test_schedule_tells_of_the_bundles_kernel_and_a_later_build_replaces_it(build, tmp_path):
    op = opforge.load("std.gemm", emulate=True).op()
    for height in (32, 64):
        shape = dict.fromkeys("mnk", 16)
        file = tuning_file(tmp_path / "t.json", "gemm", shape, {"one": {"tile_m": height}})
        assert build(f"std.gemm --shape 16x16x16 --emulate --tuning {file}")[0] == 0
        opforge.use_bundle(build.folder, compile=False)
        told = op.schedule(9, 16, 16)
        assert f"tile_m={height} " in told and f"the bundle {build.folder}" in told
    assert "the call would raise" in op.schedule(17, 16, 16)


def test_a_group_is_planned_as_its_bundle_was(build, monkeypatch, tmp_path):
    shape = {"tables": 1, "rows": 50, "dim": 8, "batch": 1, "bag": 1}
    file = tuning_file(tmp_path / "t.json", "sgd", shape, {"one": {"per_lane": 4}})
    with monkeypatch.context() as patch:  # An earlier release had other defaults.
        earlier = replace(tuning.Tuning(), lookup_threads=64, most_tile=256)
        patch.setattr(tuning, "Tuning", lambda: earlier)
        assert build(f"{SGD} --tuning {file}")[0] == 0 == build(SGD)[0]
    opforge.use_bundle(build.folder, compile=False)
    break_lowering(monkeypatch)
    assert sgd_step() == earlier
    tuned = opforge.load("std.sgd", emulate=True, tuning=file).op()
    assert sgd_step(tuned) == replace(earlier, per_lane=4)
    monkeypatch.undo()
    with pytest.raises(MissingKernelError, match="a schedule that this op forbids"):
        sgd_step(EmbeddingOp(lambda _: narrowed(tuned._ir, {"unroll": 2}), None, True))


def test_a_group_is_not_planned_for_a_part_of_its_programs(build, monkeypatch):
    build(SGD)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "Tuning", partial(tuning.Tuning, most_tile=256))
        patch.setenv("OPFORGE_RECORD", str(build.folder))
        opforge.load("std.sgd", emulate=True).op().tables([(50, 8)], lr=1)
    opforge.use_bundle(build.folder, compile=False)
    assert sgd_step().most_tile != 256


def test_a_parameter_that_moves_is_not_read_from_its_old_place(build, tmp_path):
    text = "optimizer sgd({}) {{ w'[d] = w[d] - lr * g[d] }}"
    (tmp_path / "a.op").write_text(text.format("lr"))
    assert build(SGD.replace("std.sgd", str(tmp_path / "a.op")))[0] == 0
    opforge.use_bundle(build.folder, compile=False)
    sgd_step(opforge.loads(text.format("lr, spare = 3"), emulate=True).op())
    with pytest.raises(MissingKernelError):
        sgd_step(opforge.loads(text.format("spare = 3, lr = 1"), emulate=True).op())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"LAYOUTS": 1000}, "for another layout"),
        ({"REVISIONS": 1000, "WITHDRAWN": "it lost rows"}, "was withdrawn: it lost rows"),
    ],
)
def test_a_release_refuses_what_it_cannot_trust_until_an_upgrade(
    build, monkeypatch, capsys, changes, message
):
    build(SGD)
    built = "embedding", revisions.REVISIONS["embedding"]
    for name, value in changes.items():
        key = built if name == "WITHDRAWN" else "embedding"
        monkeypatch.setitem(getattr(revisions, name), key, value)
    opforge.use_bundle(build.folder, compile=False)
    with pytest.raises(MissingKernelError, match=f"{message}.* `opforge bundle .* --upgrade`"):
        sgd_step()
    opforge.use_bundle(build.folder)
    with pytest.warns(OpforgeWarning, match=message):
        sgd_step()
    assert main(["bundle", str(build.folder)]) == 0 and message in capsys.readouterr().out
    assert main(["bundle", str(build.folder), "--upgrade"]) == 0
    assert main(["bundle", str(build.folder)]) == 0 and message not in capsys.readouterr().out
    opforge.use_bundle(build.folder, compile=False)
    sgd_step()
    monkeypatch.undo()  # The earlier release still has its own.
    sgd_step()


def test_an_earlier_revision_runs_and_a_later_one_does_not(build, monkeypatch):
    build(SGD)
    opforge.use_bundle(build.folder, compile=False)
    monkeypatch.setitem(revisions.REVISIONS, "embedding", 1000)
    sgd_step()
    monkeypatch.setitem(revisions.REVISIONS, "embedding", 0)
    with pytest.raises(MissingKernelError, match="later than opforge"):
        sgd_step()

"""`with_schedule` and `--schedule`."""

import pickle
import warnings

import numpy as np
import pytest

import opforge
from opforge import MissingKernelError, VariantError, load, loads
from opforge.runtime.tuning_file import Entry, add_entries
from tests.gemm.support import SWIGLU, call, product, whole
from tests.needs import need_installed

TILE = {"tile_m": 64, "tile_n": 64, "stages": 3}


@pytest.fixture
def gemm():
    return load("std.gemm", emulate=True).op()


def test_pins_hold_at_every_size_and_leave_the_op_alone(gemm):
    pinned = pickle.loads(pickle.dumps(gemm.with_schedule(tile_m=128).with_schedule(**TILE)))
    for sizes in ((1, 8192, 8192), (4096, 3584, 9728)):
        assert "tile_m=64 tile_n=64 stages=3" in pinned.schedule(*sizes)
        assert "tile_m=64 tile_n=64 stages=3" not in gemm.schedule(*sizes)
    assert repr(pinned).endswith("tile_m=64 tile_n=64 stages=3>")
    assert pinned.source() != gemm.source()


def test_a_pinned_gemm_multiplies(emulate):
    op = load("std.gemm", emulate=emulate).op(y_format="f32").with_schedule(**TILE)
    a, w = whole(0, (70, 160)), whole(1, (80, 160))
    y = call(op, a, w, np.ones(70, np.float32), np.ones(80, np.float32))
    np.testing.assert_array_equal(y, product(a, w))


@pytest.mark.parametrize(
    ("spec", "knobs", "message"),
    [
        ("std.gemm", {"tilem": 64}, r"no knob tilem \(did you mean tile_m\?\)"),
        ("std.gemm", {"tile_m": 100}, "cannot be 100; use 16, 32"),
        ("std.gemm", {"tile_m": "64"}, "cannot be '64'"),
        ("std.sgd", {"tile_m": 64}, "Its knobs: threads, per_lane, unroll"),
        ("std.quantize_row", {"threads": 64}, "quantizer, which has no knobs"),
        (
            "std.gemm",
            {"stages": 3, "tile_m": 256, "pingpong": 1},
            "for sm_90 with tile_m=256 pingpong=1. With tile_m=256, pingpong can be 0",
        ),
    ],
)
def test_a_wrong_pin_is_named(spec, knobs, message):
    with pytest.raises(VariantError, match=message):
        load(spec).op().with_schedule(**knobs)


def test_the_schedule_of_the_spec_still_holds():
    with pytest.raises(VariantError, match="does not allow tile_m=256; its `tune` lists 64, 128"):
        loads(SWIGLU).op().with_schedule(tile_m=256)
    with pytest.raises(VariantError, match="a split of k reorders each sum"):
        load("std.gemm").op(batch_invariant=True).with_schedule(tile_m=16, split_k=2)


def test_a_tuning_entry_serves_only_if_it_agrees(tmp_path):
    shape, knobs = {"m": 16, "n": 256, "k": 512}, {"tile_m": 64, "tile_n": 48, "stages": 5}
    entry = Entry("gemm", {}, "sm_90", "", shape, knobs, 0, "", "", "", unmeasured="by hand")
    add_entries(tmp_path / "tuning.json", [entry])
    op = load("std.gemm", emulate=True, tuning=tmp_path / "tuning.json").op()
    with warnings.catch_warnings(action="error"):
        other = op.with_schedule(tile_m=128)
        assert "tile_m=128" in other.schedule(**shape) and "no tuning" in other.schedule(**shape)
        assert "tile_m=64 tile_n=48 stages=5" in other.with_schedule(tile_m=64).schedule(**shape)


def test_a_bundle_serves_only_the_pins_that_it_has(cli, tmp_path):
    flags = ["std.sgd", "--tables=50x8", "--id-type=int64", "--calls=train", "--emulate"]
    status, _, err = cli("build", *flags, "--schedule", "tile_m=64", "-o", tmp_path / "b")
    assert status == 1 and "has no knob tile_m" in err
    assert cli("build", *flags, "--schedule", "unroll=2", "-o", tmp_path / "b")[0] == 0

    def step(unroll):
        op = load("std.sgd", emulate=True).op().with_schedule(unroll=unroll)
        group = op.tables([opforge.Table(50, 8, init=0)], lr=1)
        group.backward(np.ones_like(group.forward(np.array([1, 1]), np.array([0, 2]))))
        return group._plan.tuning.unroll, group.read(0).sum()

    try:
        opforge.use_bundle(tmp_path / "b", compile=False)
        assert step(2) == (2, -16)
        with pytest.raises(MissingKernelError):
            step(8)
    finally:
        opforge.use_bundle()


def test_each_set_of_pins_is_a_custom_op_of_its_own(gemm):
    need_installed("torch")
    from opforge.torch import function

    one, same = gemm.with_schedule(tile_m=64, stages=3), gemm.with_schedule(stages=3, tile_m=64)
    assert function(one).op is function(same).op is not function(gemm).op


@pytest.mark.parametrize(
    "text", ["tile_m=64,tile_n=48", " tile_m = 64, tile_n=48,", "tile_m=64 tile_n=48"]
)
def test_the_flag(cli, text):
    status, out, _ = cli("emit", "std.gemm", "--stage", "plan", "--schedule", text)
    assert status == 0 and "tile_m=64 tile_n=48" in out


@pytest.mark.parametrize("text", ["tile_m", "tile_m=big", "tile_m=64,128", ""])
def test_a_malformed_flag_is_wrong_usage(cli, text):
    with pytest.raises(SystemExit, match="2"):
        cli("emit", "std.gemm", "--schedule", text)

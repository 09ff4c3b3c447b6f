"""A GEMM's bundle serves later releases, whatever schedules they prefer."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import opforge
from opforge import MissingKernelError, OpforgeWarning
from opforge.api.gemm_bundled import bundled_plan
from opforge.api.gemm_runner import Runner
from opforge.lowering.gemm import cost, emit
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.lowering.tunable import narrowed
from opforge.runtime import bundles
from opforge.runtime.bundle_file import code_key
from tests.gemm.support import RESIDUAL, gemm, normal, product, scales, whole, wide

FIXTURE = Path(__file__).parents[1] / "data" / "bundle-1-gemm"  # Never build it again.
BUILT = {  # The shapes that it was built for, and the knobs that they got.
    (16, 1280, 8192): "tile_m=64 tile_n=128 stages=4 cluster_m=1 cluster_n=1 split_k=2",
    (4096, 3584, 9728): "tile_m=128 tile_n=128 stages=4 cluster_m=2 cluster_n=1 split_k=1",
    (24, 640, 512): "tile_m=64 tile_n=128 stages=5 cluster_m=2 cluster_n=1 split_k=1",
}


def hopper_runner(**variant):
    op = opforge.load("std.swiglu").op(accumulation="fast", **variant)._resolve("sm_90")
    card = SimpleNamespace(target=TARGETS["sm_90"], name="", gpu=0, takes_bundles=True)
    card.versions = dict
    return Runner(op, card, portable=False)


def test_released_editions_keep_their_code():
    for case in json.loads((FIXTURE.parent / "gemm-editions.json").read_text()):
        op = opforge.load(case["spec"]).op(**case["variant"])._resolve(case["target"])
        chosen = plan(narrowed(op, case["knobs"]), TARGETS[case["target"]], edition=case["edition"])
        assert code_key(emit.sources(chosen)[0].text).startswith(case["key"]), case


@pytest.mark.parametrize(("edition", "key"), [(2, "2a361b2d37cb97b3"), (3, "6a0f0ab8d5fc33a7")])
def test_a_residual_keeps_its_code_too(edition, key):
    op = opforge.loads(RESIDUAL).op()._resolve("sm_90")
    knobs = {
        "tile_m": 128,
        "tile_n": 128,
        "stages": 4,
        "cluster_m": 1,
        "cluster_n": 2,
        "split_k": 1,
        "pingpong": 1,
    }
    chosen = plan(narrowed(op, knobs), TARGETS["sm_90"], edition=edition)
    assert code_key(emit.sources(chosen)[0].text).startswith(key)


@pytest.mark.parametrize("shape", BUILT)
@pytest.mark.parametrize("compile", [False, True])
def test_each_shape_of_the_first_edition_finds_its_module(shape, compile):
    opforge.use_bundle(FIXTURE, compile=compile)
    runner = hopper_runner()
    with pytest.warns(OpforgeWarning, match="bundle from another release. Build it again"):
        chosen = runner.plan(Sizes(*shape))
    assert BUILT[shape] in str(chosen) and "bundle" in runner.origin(Sizes(*shape))
    assert bundles.provided(*emit.sources(chosen)).path.parent == FIXTURE / "sm_90"


def test_a_tuned_schedule_in_earlier_code_goes_before_the_cost_models_choice():
    opforge.use_bundle(FIXTURE, compile=True)
    op, sizes = hopper_runner()._op, Sizes(16, 1280, 8192)
    poor = {"tile_m": 128, "tile_n": 128, "stages": 4, "cluster_m": 2, "cluster_n": 1, "split_k": 1}
    wanted = plan(narrowed(op, poor), TARGETS["sm_90"], sizes)
    chosen = bundled_plan(op, wanted, hopper_runner()._device, sizes, True, False)
    assert str(chosen) == str(wanted) and emit.sources(chosen) != emit.sources(wanted)
    assert bundles.provided(*emit.sources(chosen)).path.parent == FIXTURE / "sm_90"


def test_a_bundle_does_not_override_the_spec_or_a_recording(monkeypatch, tmp_path):
    opforge.use_bundle(FIXTURE, compile=False)
    sizes = Sizes(16, 1280, 8192)
    with pytest.warns(OpforgeWarning, match="another release"):
        assert "split_k=1" in str(hopper_runner(batch_invariant=True).plan(sizes))
    with pytest.raises(MissingKernelError, match="y_format=e5m2"):
        bundles.provided(*emit.sources(hopper_runner(y_format="e5m2").plan(sizes)))
    monkeypatch.setenv("OPFORGE_RECORD", str(tmp_path))
    assert BUILT[sizes[:3]] not in str(hopper_runner().plan(sizes))


def test_only_another_release_stands_in_and_a_poor_one_only_if_it_must(tmp_path, monkeypatch):
    body = "output y[m, n]: f32\ny[m, n] = sum(k: a[m, k] * w[n, k])"
    a, w = whole(0, (9, 48)), whole(1, (24, 48))
    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_RECORD", str(tmp_path))
        gemm(body, tile_m=16, tile_n=64, stages=7)(a, w)
    opforge.use_bundle(tmp_path, compile=False)
    assert "stages=7" not in gemm(body).schedule(9, 24, 48)
    monkeypatch.setattr(bundles, "generator", lambda: "later")
    with pytest.warns(OpforgeWarning, match="another release"):
        op = gemm(body)
        np.testing.assert_array_equal(op(a, w), product(a, w))
    assert "stages=7" in op.schedule(9, 24, 48)
    with pytest.warns(OpforgeWarning, match="another release"):
        assert "tile_m=16" in op.schedule(4096, 4096, 4096)
    opforge.use_bundle(tmp_path, compile=True)
    assert "tile_m=16" not in gemm(body).schedule(4096, 4096, 4096)


def test_each_pass_finds_its_own_tile(tmp_path, monkeypatch):
    """The earlier release's cost model likes the widest tile, which four products keep narrow."""
    body = "input " + ", ".join(f"w{at}[n, k]" for at in range(4)) + ": e4m3\n"
    body += "output y[m, n]: f32\ny[m, n] = sum(k: a[m, k] * w[n, k])"
    body += "".join(f" + sum(k: a[m, k] * w{at}[n, k])" for at in range(4))
    a, weights = whole(0, (9, 48)), [whole(seed, (24, 48)) for seed in range(1, 6)]
    knobs = {"tile_m": 64, "tile_n": "16, 32, 128", "stages": 2}
    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_RECORD", str(tmp_path))
        patch.setattr(cost, "cycles", lambda layout, *_: -layout.tiling.tile_n)
        gemm(body, **knobs)(a, *weights)
    opforge.use_bundle(tmp_path, compile=False)
    monkeypatch.setattr(bundles, "generator", lambda: "later")
    op = gemm(body, **knobs)
    with pytest.warns(OpforgeWarning, match="another release"):
        np.testing.assert_array_equal(op(a, *weights), sum(product(a, w) for w in weights))
    assert "tile_n=32" in op.schedule(9, 24, 48) and "tile_n=128" in op.schedule(9, 24, 48)


@pytest.mark.gpu
def test_a_module_of_the_first_edition_runs():
    op = opforge.load("std.swiglu", emulate=False).op(accumulation="fast")
    if not op._device.target.has_wgmma:
        pytest.skip("the bundle is for Hopper")
    opforge.use_bundle(FIXTURE, compile=False)
    a, wg, wu = normal(0, (16, 8192)), normal(1, (1280, 8192)), normal(2, (1280, 8192))
    sa, sg, su = scales(3, 16), scales(4, 1280), scales(5, 1280)
    with pytest.warns(OpforgeWarning, match="another release"):
        y, sy = wide(*op(a, wg, wu, sa, sg, su))
    gate, up = product(a, wg) * np.outer(sa, sg), product(a, wu) * np.outer(sa, su)
    z = gate / (1 + np.exp(-gate)) * up
    assert np.linalg.norm(y * sy.repeat(128, 1) - z) < 0.04 * np.linalg.norm(z)

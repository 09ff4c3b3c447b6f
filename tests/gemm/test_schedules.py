"""The schedules that the tuner can pick, each against float64 with poisoned outputs."""

import random
from dataclasses import asdict

import pytest

from opforge import GemmOp, load, loads
from opforge.lowering.gemm.plan import legal_layouts
from opforge.lowering.tunable import narrowed
from opforge.verify.tensors import checker

from .support import RESIDUAL

MODES = {
    "fast": ("std.gemm", {"accumulation": "fast"}),
    "precise": ("std.gemm", {}),
    "block": ("std.gemm_block", {}),
    "tensor": ("std.gemm_tensor", {}),
    "grouped": ("std.gemm_grouped", {"accumulation": "fast"}),
    "grouped-block": ("std.gemm_grouped_block", {}),
    "swiglu": ("std.swiglu", {}),
    "swiglu-fast": ("std.swiglu", {"accumulation": "fast"}),
    "residual": (RESIDUAL, {}),
}
PARTS = 8  # Of each mode, so that they run side by side.


def wrong_schedules(mode, emulate, choose):
    spec, variant = MODES[mode]
    op = (load if spec.startswith("std.") else loads)(spec, emulate=emulate).op(**variant)
    (layouts,) = legal_layouts(op._ir, op._device.target, aligned=True)[1]
    usual, wrong = checker(op._ir, None, {}, seed=0), []
    long = checker(op._ir, None, {}, 0, {"k": 2200})  # A last wave with less is not split.
    chosen = choose(layouts)
    assert chosen
    for layout in chosen:
        pinned = narrowed(op._ir, asdict(layout.tiling))
        check = long if getattr(layout.tiling, "split_last", 0) else usual
        if not all(result.ok for result in check(GemmOp(lambda _, ir=pinned: ir, None, emulate))):
            wrong.append(layout.tiling)
    return wrong


@pytest.mark.parametrize("mode", ["block", "grouped"])
def test_a_sample_of_schedules(emulate, mode):
    assert wrong_schedules(mode, emulate, lambda all: random.Random(0).sample(all, 2)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("part", range(PARTS))
def test_every_schedule(request, mode, part):
    if not request.config.getoption("--every-schedule"):
        pytest.skip("pass --every-schedule to compile thousands of kernels")
    assert wrong_schedules(mode, False, lambda all: all[part::PARTS]) == []


def test_a_kernel_that_writes_nothing_is_wrong_whatever_memory_held(monkeypatch):
    op = load("std.gemm", emulate=True).op()
    check, reused = checker(op._ir, None, {}, seed=0), {}
    empty = op._device.empty
    monkeypatch.setattr(
        op._device, "empty", lambda *form: reused.setdefault(form, empty(*form))
    )  # As a GPU's memory pool may.
    assert all(result.ok for result in check(op))
    monkeypatch.setattr(GemmOp, "_run", lambda *_, **__: None)
    assert not any(result.ok for result in check(op))

"""A spec's ranges are enforced, and within them every standard optimizer stays finite."""

import itertools

import numpy as np
import pytest

import opforge
from opforge import ArgumentError, CheckpointError, Table
from opforge.api.parameters import placeholders
from opforge.dsl.reference import evaluator
from tests.dsl.test_optimizers import VARIANTS
from tests.embedding.helpers import make

RANGED = """
optimizer ranged(lr, wd = 0) {
  require lr >= 0 because "it is a rate"
  require lr * wd <= 1 because "weights would change sign"
  w'[d] = (1 - lr * wd) * w[d] - lr * g[d]
}"""
BELOW_1, LARGEST = 1 - 2.0**-24, float(np.finfo(np.float32).max)
VALUES = (-LARGEST, -2, -1, 0, 1e-38, 2e-20, 1e-6, 0.5, BELOW_1, 1, 1e6, 1e9, LARGEST)
WEIGHTS, GRADIENTS = (0, 1e-30, -1, 100), (0, 1e-30, 1e-10, 1, -100)


def test_a_value_out_of_range_is_refused_and_changes_nothing():
    with pytest.raises(ArgumentError, match=r"ranged refuses lr=-1\.0: it is a rate"):
        make(True, [(4, 8)], RANGED, lr=-1)
    group = make(True, [Table(4, 8, init=np.ones((4, 8)))], RANGED, lr=0.5, wd=1)
    for wrong in ({"lr": 2}, {"wd": 3}, {"lr": 0.25, "wd": 5}):
        with pytest.raises(ArgumentError, match="weights would change sign"):
            group.set(**wrong)
    assert group.parameters == {"lr": 0.5, "wd": 1}
    group.backward(np.zeros((1, 8), np.float32), np.array([0]), np.array([0, 1]))
    assert (group.read(0)[0] == 0.5).all()
    group.set(lr=2, wd=0.5)  # Legal only together.
    assert group.parameters == {"lr": 2, "wd": 0.5}


def test_a_range_is_judged_as_the_kernel_sees_the_value():
    with pytest.raises(ArgumentError, match="under 1"):
        make(True, [(4, 8)], "std.adam", b2=1 - 1e-9)


def test_a_checkpoint_brings_in_no_illegal_value(tmp_path):
    make(True, [(4, 8)], RANGED.replace("<= 1", "<= 9"), lr=2, wd=2).save(tmp_path / "file")
    group = make(True, [Table(4, 8, init=0)], RANGED, lr=0.5)
    with pytest.raises(
        CheckpointError, match=r"cannot load .*refuses lr=2\.0, wd=2\.0: weights would"
    ):
        group.load(tmp_path / "file")
    assert group.parameters["lr"] == 0.5 and not group.read(0).any()


@pytest.mark.parametrize("rule", ["lr > 20 and lr < 30", "lr < 0", "lr == 7", "lr > 1e4"])
def test_trials_get_a_value_in_range(rule):
    op = opforge.loads(RANGED.replace("lr >= 0", rule), emulate=True).op()
    assert eval(rule, placeholders(op._ir))


def edges(op, count):
    """Each parameter's values in `count` legal combinations of the extremes."""
    rng, used = np.random.default_rng(0), [p.name for p in op.params if p.used]
    values = {p.name: np.full(count, p.default or 0, np.float32) for p in op.params}
    for name in used * 6:
        tried = values | {name: rng.choice(VALUES, count).astype(np.float32)}
        legal = np.ones(count, bool)
        for rule in op.constraints:
            legal &= evaluator.Grid().value(rule.condition, tried)
        values[name] = np.where(legal, tried[name], values[name])
    return {name: values[name] for name in used}


def rows_and_gradients(dim):
    pairs = np.array(list(itertools.product(WEIGHTS, GRADIENTS)), np.float32)
    return (np.repeat(column[:, None], dim, axis=1) for column in pairs.T)


@pytest.mark.parametrize(("name", "choices"), [v for v in VARIANTS if "bf16" not in v.id])
def test_every_variant_stays_finite_in_f32(name, choices, monkeypatch):
    monkeypatch.setitem(evaluator._NUMPY, "real", np.float32)
    op = opforge.load(f"std.{name}", emulate=True).op(**choices)._ir
    weights, grad = rows_and_gradients(1)
    params = {name: x[:, None, None] for name, x in edges(op, 500).items()}
    grid, optimizer = evaluator.Grid(("case", "row", "d"), (500, *grad.shape)), op.optimizer
    stored = {"w": weights} | {s.name: grid.formula(s.initial, params) for s in optimizer.states}
    for step, total in ((1, 0), (1000, 999)):
        given = params | {"g": grad, "step": step} | {a.name: total for a in optimizer.aggregates}
        values = grid.define(optimizer.equations, given | stored)
        stored = {name: values[f"{name}'"] for name in stored}
        for name, array in stored.items():
            wrong = np.argwhere(~np.isfinite(np.broadcast_to(array, grid.shape)))
            assert not len(wrong), (name, {k: x.item(wrong[0, 0]) for k, x in params.items()})


@pytest.mark.parametrize("name", dict.fromkeys(variant.values[0] for variant in VARIANTS))
def test_every_kernel_stays_finite(emulate, name):
    weights, grad = rows_and_gradients(8)
    group = make(emulate, [Table(*weights.shape, init=weights)], f"std.{name}")
    fresh = {state: group.read(0, state) for state in (None, *group.state)}
    cases = edges(group._plan.op, 20)
    for case in range(20):
        group.set(params := {name: values.item(case) for name, values in cases.items()})
        for state, values in fresh.items():
            group.write(0, values, state)
        for group.step in (0, 999):
            group.backward(grad, np.arange(len(grad)), np.arange(len(grad) + 1))
        assert all(np.isfinite(group.read(0, state)).all() for state in fresh), params

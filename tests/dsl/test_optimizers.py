"""Every variant of every standard optimizer against formulas written a row at a time."""

import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.linalg import norm

from opforge.dsl import reference
from opforge.dsl.loader import load_module, standard_specs
from opforge.dsl.resolve import resolve
from tests.dsl.helpers import initial_states

ROWS, DIM, STEPS = 6, 5, 7
PARAMS = {
    **{"lr": 0.125, "eps": 2**-10, "wd": 0.25, "b1": 0.75, "b2": 0.875, "momentum": 0.5},
    **{"eta": 0.5, "max_norm": 2.0, "start_step": 2, "lower_bound": 0.9375, "alpha": 2.0},
    **{"min_shrinkage": 0.375, "l1": 0.5, "l2": 0.25, "beta": 0.5, "norm_coef": 0.5},
    **{"halflife": 4, "adjustment_step": 2, "adjustment_ub": 0.5, "tail_threshold": 1.25},
    "max_count_period": 3,
}

# Each formula takes the row, its gradient, its state, the step and the settings.


def sgd(w, g, s, t, p):
    return w - p.lr * g


def momentum_sgd(w, g, s, t, p):
    g = g + p.wd * w
    s["m"] = p.momentum * s["m"] + g
    return w - p.lr * (g + p.momentum * s["m"] if p.nesterov == "true" else s["m"])


def adagrad(w, g, s, t, p):
    s["v"] = s["v"] + g * g
    return w - p.lr * g / (np.sqrt(s["v"]) + p.eps)


def _adagrad_rate(w, g, s, p):
    s["v"] += np.mean(np.square(g + p.wd * w if p.decay == "l2" else g))
    return p.lr / (np.sqrt(s["v"]) + p.eps)


def _gap(s, t):
    gap = t - s["last"] if s["last"] else 1
    s["last"] = t
    return gap


def rowwise_adagrad(w, g, s, t, p):
    a = _adagrad_rate(w, g, s, p)
    k = {"none": 1, "l2": 1 - a * p.wd}.get(p.decay, 1 - p.lr * p.wd)
    if p.decay == "global" and t >= p.start_step:
        k *= max(p.lower_bound, (1 - p.lr * p.wd) ** (_gap(s, t) - 1))
    w = k * w - a * g
    return w * min(1, p.max_norm / norm(w)) if p.cap_norm == "true" else w


def _count(s, gap, halflife):
    kept = 0.5 ** (gap / halflife) if halflife > 0 else float(halflife < 0)
    s["count"] = 1 + kept * s["count"]
    return s["count"]


def rowwise_adagrad_counter(w, g, s, t, p):
    gap = _gap(s, t)
    c = _count(s, gap, p.halflife)
    a = a0 = _adagrad_rate(w, g, s, p)
    k, ub = 1, p.adjustment_ub
    if 0 < t <= p.adjustment_step:
        return w - a * g
    if c > (np.floor(p.tail_threshold * p.top) if p.tail == "ratio" else p.tail_threshold):
        a = {
            "equal": a0,
            "tail_increase": a0 * np.clip((p.top / (c + 1)) ** ub, 1, 10),
            "tail_decrease": a0 * np.clip(((c + 1) / p.top) ** ub, 0.1, 1),
            "counter_sgd": p.lr / (np.sqrt(ub * c) + p.eps),
        }[p.lr_mode]
    if p.decay in ("l2", "decoupled"):
        rarity = p.halflife / c if p.halflife >= 0 else 1
        k = 1 - rarity * p.wd * (a0 if p.decay == "l2" else p.lr)
    if p.decay == "adagradw":
        a = {-1: a0 * np.sqrt(c), -2: min(p.lr * c, ub) * a0 / p.lr}.get(p.halflife, a)
        q = 1 - p.wd * p.lr
        z = q ** (min(gap, t - p.adjustment_step) - 1)
        a, k = a * z, q * z
    return k * w - a * g


def rowwise_adagrad_cowclip(w, g, s, t, p):
    c = _count(s, _gap(s, t), p.halflife)
    size = norm(g + p.wd * w if p.decay == "l2" else g)
    a = _adagrad_rate(w, g, s, p) * min(1, c * max(p.norm_coef * norm(w), p.lower_bound) / size)
    return {"none": 1, "l2": 1 - p.wd * a, "decoupled": 1 - p.wd * p.lr}[p.decay] * w - a * g


def _adam_direction(w, g, square, s, t, p):
    s["m"] = p.b1 * s["m"] + (1 - p.b1) * g
    s["v"] = p.b2 * s["v"] + (1 - p.b2) * square
    return s["m"] / (1 - p.b1**t) / (np.sqrt(s["v"] / (1 - p.b2**t)) + p.eps) + p.wd * w


def adam(w, g, s, t, p):
    if p.bias_correction == "rowwise":
        t = s["count"] = s["count"] + 1
    return w - p.lr * _adam_direction(w, g, g * g, s, t, p)


def partial_rowwise_adam(w, g, s, t, p):
    return w - p.lr * _adam_direction(w, g, np.mean(g * g), s, t, p)


def lamb(w, g, s, t, p):
    u = _adam_direction(w, g, g * g, s, t, p)
    return w - p.lr * norm(w) / norm(u) * u


def partial_rowwise_lamb(w, g, s, t, p):
    u = _adam_direction(w, g, np.mean(g * g), s, t, p)
    return w - p.lr * norm(w) / norm(u) * u


def lars(w, g, s, t, p):
    rate = p.lr * p.eta * norm(w) / (norm(g) + p.wd * norm(w))
    s["m"] = p.momentum * s["m"] + rate * (g + p.wd * w)
    return w - s["m"]


def rowwise_rmsprop(w, g, s, t, p):
    s["v"] = p.b2 * s["v"] + (1 - p.b2) * np.mean(g * g)
    keep = max(p.min_shrinkage, 1 - min(p.lr * p.alpha * _gap(s, t), 1))
    return keep * w - p.lr * g / (np.sqrt(s["v"]) + p.eps)


def ftrl(w, g, s, t, p):
    """As published, from the z whose solution is the first weights."""
    before = s.get("v", 0.1)
    s.setdefault("z", -np.sign(w) * p.l1 - w * ((p.beta + np.sqrt(before)) / p.lr + p.l2))
    s["v"] = before + g * g
    z = s["z"] = s["z"] + g - (np.sqrt(s["v"]) - np.sqrt(before)) / p.lr * w
    shrunk = np.sign(z) * np.maximum(abs(z) - p.l1, 0)
    return -shrunk / ((p.beta + np.sqrt(s["v"])) / p.lr + p.l2)


def lion(w, g, s, t, p):
    direction = np.sign(p.b1 * s["m"] + (1 - p.b1) * g)
    s["m"] = p.b2 * s["m"] + (1 - p.b2) * g
    return w * (1 - p.lr * p.wd) - p.lr * direction


def adam8(w, g, s, t, p):
    """Before rounding, over one block."""
    m = p.b1 * s["m"] * s["m_scale"] + (1 - p.b1) * g
    v = p.b2 * (s["r"] * s["r_scale"]) ** 2 + (1 - p.b2) * g * g
    s["m_scale"], s["r_scale"] = (abs(x).max(keepdims=True) / 448 for x in (m, np.sqrt(v)))
    s["m"], s["r"] = m / s["m_scale"], np.sqrt(v) / s["r_scale"]
    return w - p.lr * (m / (1 - p.b1**t) / (np.sqrt(v / (1 - p.b2**t)) + p.eps) + p.wd * w)


def _variants():
    table_axes = load_module("std.tables").ops["tables"].axes
    for spec in standard_specs():
        for info in load_module(spec).ops.values():
            if info.family == "embedding" and spec != "std.tables":
                axes = {k: v for k, v in info.axes.items() if k not in table_axes}
                for values in itertools.product(*axes.values()):
                    choices = dict(zip(axes, values, strict=True))
                    yield pytest.param(info.name, choices, id="-".join((info.name, *values)))


VARIANTS = list(_variants())


def _one_id_per_bag(rows):
    return reference.Batch(rows, np.arange(len(rows) + 1), [0], [len(rows)])


def _compare(name, choices, settings):
    op = resolve(load_module(f"std.{name}"), None, "sm_90", choices)
    params = {p.name: settings[p.name] for p in op.params if p.name in settings}
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(ROWS, DIM))
    rows_state = [defaultdict(float) for _ in range(ROWS)]
    tables, aggregates = [expected.copy()], {}
    states = initial_states(op, tables)
    p = SimpleNamespace(**settings, **choices, top=1)
    for step in range(1, STEPS + 1):
        rows = np.arange(ROWS) if step == 1 else rng.choice(ROWS, 3, replace=False)
        grad = rng.normal(size=(len(rows), DIM))
        if step % p.max_count_period == 0:
            p.top = 1 + max(state.get("count", 0) for state in rows_state)
        for row, g in zip(rows, grad, strict=True):
            expected[row] = globals()[name](expected[row], g, rows_state[row], step, p)
        tables, states, aggregates = reference.update(
            op, tables, states, _one_id_per_bag(rows), [grad], params, step, aggregates
        )
    np.testing.assert_allclose(tables[0], expected, rtol=1e-6, atol=1e-7)
    assert set(states) == set().union(*rows_state)
    for state, (values,) in states.items():
        np.testing.assert_allclose(values, [s[state] for s in rows_state], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("name", "choices"), VARIANTS)
def test_matches_the_formula(name, choices):
    _compare(name, choices, PARAMS)
    if "counter" in name or "cowclip" in name:
        for halflife in (0, -1, -2):
            other = {"halflife": halflife, "adjustment_step": -1, "tail_threshold": 0.75}
            _compare(name, choices, PARAMS | other)


@pytest.mark.parametrize(("name", "choices"), VARIANTS)
def test_zero_rows_and_gradients_stay_finite(name, choices):
    op = resolve(load_module(f"std.{name}"), None, "sm_90", choices)
    tables = [np.outer([0, 0, 1], np.ones(DIM))]
    grads = [np.outer([0, 1, 0], np.ones(DIM))]
    states, batch = initial_states(op, tables), _one_id_per_bag(np.arange(3))
    tables, states, _ = reference.update(op, tables, states, batch, grads, {"lr": 0.1}, 1, {})
    assert all(np.isfinite(arrays[0]).all() for arrays in (tables, *states.values()))


def test_lookups_see_global_decay():
    op = resolve(load_module("std.rowwise_adagrad"), None, "sm_90", {"decay": "global"})
    states = {"v": [np.zeros(4)], "last": [np.array([0, 9, 7, 1])]}
    params = {"lr": 0.5, "wd": 1, "lower_bound": 0.125}
    batch = _one_id_per_bag(np.arange(4))
    (output,) = reference.forward(op, [np.ones((4, 1))], states, batch, params, 10, {})
    assert output.ravel().tolist() == [1, 1, 0.25, 0.125]

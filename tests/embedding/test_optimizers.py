"""Optimizers that the recordings lack, and the corners of the language, as kernels."""

from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge import Table
from tests.embedding.helpers import make, native, ragged, train

EXAMPLES = Path(__file__).parents[2] / "examples"
TABLES = [(50, 24), (9, 8)]


@pytest.mark.parametrize(
    ("spec", "variant", "params"),
    [
        (EXAMPLES / "norm_lion.op", {}, {}),
        (EXAMPLES / "rowwise_adagrad.op", {"wt": "bf16", "pooling": "mean", "weighted": True}, {}),
        ("std.ftrl", {}, {}),
        ("std.lion", {"state_type": "bf16"}, {"wd": 0.1}),
        ("std.momentum_sgd", {"wt": "f16", "output_type": "bf16"}, {}),
        ("std.rowwise_rmsprop", {"pooling": "sqrt"}, {}),
        ("std.adam", {"bias_correction": "rowwise", "wt": "fp8"}, {}),
        ("std.sgd", {"wt": "e5m2", "rounding": "nearest"}, {}),
        ("std.rowwise_adagrad", {"decay": "global", "cap_norm": True}, {"wd": 0.5}),
        (
            "std.rowwise_adagrad_counter",
            {"decay": "adagradw", "tail": "ratio", "lr_mode": "tail_increase"},
            {"wd": 0.1, "halflife": 3, "tail_threshold": 0.5, "max_count_period": 2},
        ),
    ],
)
def test_against_reference(emulate, spec, variant, params):
    train(make(emulate, TABLES, spec, variant, **params), ragged(2, bags=6), steps=5)


def one_step(group, grad):
    """For every row of the one table."""
    group.backward(np.float32(grad), np.arange(len(grad)), np.arange(len(grad) + 1))


def test_ftrl_keeps_trained_weights_through_a_warm_up(emulate):
    group, ones = make(emulate, [(4, 8)], "std.ftrl", lr=0), np.ones((4, 8))
    group.write(0, trained := np.float32(np.sin(np.arange(32)).reshape(4, 8)))
    one_step(group, ones)
    np.testing.assert_array_equal(group.read(0), trained)
    group.set(lr=0.01)
    one_step(group, ones)
    np.testing.assert_allclose(group.read(0), trained - 0.01 / 2.1**0.5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "parameters", "step"),
    [
        ("adagrad", {"initial_accumulator_value": 3}, 0.05),
        ("rowwise_adagrad", {"initial_accumulator_value": 3}, 0.05),
        ("rowwise_adagrad_cowclip", {}, 0.1),
    ],
)
def test_a_first_step(emulate, name, parameters, step):
    group = make(emulate, [(4, 8)], f"std.{name}", **parameters)
    before = group.read(0)
    one_step(group, np.ones((4, 8)))
    np.testing.assert_allclose(group.read(0), before - step, atol=1e-6)


def test_state_starts_from_the_row_as_its_first_update_finds_it(where):
    spec = """
    optimizer anchored(gain = 1) {
      state home[d]: f32 = gain * w[d]
      state size: f32 = sum(d: w[d])
      size' = size + 1
      w'[d] = home[d] + g[d]
    }"""
    group = make(where.get("target", where["emulate"]), [(4, 8)], spec, gain=2)
    group.write(0, np.ones((4, 8)) * [[0], [1], [2], [3]])
    group.write(0, np.array([0.0, 0, 50, 0]), "size")
    one_step(group, np.ones((3, 8)))
    group.set(gain=3)
    one_step(group, np.ones((4, 8)))
    assert group.read(0, "home").tolist() == [[x] * 8 for x in (0, 2, 4, 9)]
    assert group.read(0, "size").tolist() == [2, 10, 52, 25]
    assert group.read(0)[:, 0].tolist() == [1, 3, 5, 10]


def test_a_first_value_that_its_dtype_lacks_is_refused():
    spec = "optimizer o(first) {\nstate v: f16 = first\nw'[d] = v\n}"
    with pytest.raises(opforge.ArgumentError, match="v would start at 1000000"):
        make(True, [(4, 8)], spec, first=1e6)


def test_state_of_every_dtype_and_initial_value(emulate):
    spec = """
    optimizer kinds(lr) {
      state a[d]: i8 = 120
      state b[d]: i64 = -5000000000
      state c: i16 = -7
      state e[d]: e4m3 = 0.5
      state f: f16 round stochastic = 2
      state h: bf16 = 3
      a'[d] = a[d] + 5
      b'[d] = b[d] * 3 + c // 2 + c % 3
      c' = c - 20000
      e'[d] = e[d] * 100
      f' = f + max(d: g[d]) - min(d: g[d])
      h' = h + sum(d: 1)
      w'[d] = w[d] - lr * g[d] * e[d] / f
    }"""
    group = make(emulate, [(5, 12), (4, 3)], spec)
    assert (group.read(0, "b") == -5000000000).all()
    assert (group.read(1, "h") == 3).all()
    train(group, [[30, 30], [30, 30]])
    assert (group.read(0, "a") == 127).all()
    assert (group.read(0, "c") == -32768).all()
    assert (group.read(1, "e").astype(float) == native(emulate, "e4m3").largest).all()


def test_table_wide_values(emulate):
    spec = """
    optimizer wide(lr, period = 2) {
      state n: f32 = 1
      global average = mean(row: n) every period
      global least = min(row: -n) every 1
      global total = sum(row: n * lr) every 3
      n' = n + 1
      w'[d] = w[d] - lr * g[d] * (average + least + total)
    }"""
    train(make(emulate, [(700, 8), Table(9, 8, frozen=True), (30, 8)], spec), ragged(3), steps=4)


def test_names_that_mean_something_in_cpp(emulate):
    spec = """
    optimizer __global__(float, threadIdx = 0.5, a = 1, values = 2, HELD = 3) {
      state int[d]: f32 = 0
      state team: f32 = 1  # ends in a backslash \\
      state team_: i32 = 0
      e[d] = g[d] * threadIdx + a
      team_next = values * HELD
      NULL = mean(d: e[d]^2)
      __syncthreads = sqrt(NULL) + team_next
      int'[d] = int[d] + e[d]
      team' = team + __syncthreads
      team_' = team_ + 1
      _ = 2 * team'
      w'[d] = w[d] - float * int'[d] / _
    }
    embedding class(errno = 2) {
      table w[d]: f32
      coef = errno / bag_len
      update __global__
    }"""
    train(make(emulate, TABLES, spec), ragged(2))
    assert "threadIdx_" in opforge.loads(spec).op().source()


def test_parameters_and_step_change_without_compiling(emulate):
    group = make(emulate, [(23, 8), (7, 20)], "std.adam")
    train(group, ragged(2), steps=1)
    modules = len(group._device._modules)
    group.set(lr=0.5, b1=0.3)
    group.step = 40
    train(group, ragged(2, bags=7), steps=1)
    assert (group.step, group.parameters["lr"]) == (41, 0.5)
    assert len(group._device._modules) == modules


def test_schedule_changes_the_kernel_but_not_the_result(emulate):
    spec = """
    import std.sgd (sgd)
    embedding e {
      table w[d]: f16
      update sgd
    }
    schedule e {
      tune threads in {64, 256}
      tune per_lane in {16}
      tune unroll in {1}
      require threads > 64 because "a reason"
    }"""
    source = opforge.loads(spec).op().source()
    assert all(f"int {line};" in source for line in ("THREADS = 256", "PIECES = 2", "UNROLL = 1"))
    train(make(emulate, [(40, 128)], spec), ragged(1, bags=200), skew=True)


@pytest.mark.parametrize(
    ("rules", "threads", "per_lane"),
    [
        ("require threads <= 128", 128, 8),
        ("require smem <= 10000", 64, 8),
        ("tune per_lane in {4, 8}; require threads * per_lane <= 1024", 256, 4),
    ],
)
def test_a_knob_that_is_not_tuned_moves_only_if_it_must(emulate, rules, threads, per_lane):
    spec = "import std.sgd (sgd)\nembedding e {\ntable w[d]: f32\nupdate sgd\n}"
    group = make(emulate, [(40, 128)], spec + f'\nschedule e {{\n{rules} because "a reason"\n}}')
    assert (group._plan.tuning.threads, group._plan.tuning.per_lane) == (threads, per_lane)
    train(group, ragged(1, bags=200), steps=1, skew=True)

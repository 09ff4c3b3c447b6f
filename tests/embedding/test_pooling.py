"""Pooling by equations, against the reference. `tests/pytorch` holds that against autograd."""

import numpy as np
import pytest

import opforge
from opforge import Table
from tests.embedding.helpers import arrays, draw, everything, make, ragged, train

MAX = {"spec": "std.sgd", "variant": {"pooling": "max"}}
# Reductions over both indices, in stages; a position, the dim, a length, a clip and a `read`.
ATTENDING = """
optimizer lazy(lr) {
  state last: i64 = 0
  gamma = 0.9^(step - last - 1)
  read gamma * w[d]
  last' = step
  w'[d] = gamma * w[d] - lr * g[d]
}
embedding attending(fade = 0.99) {
  table e[c]: f32
  output out[c]: f32
  score[i] = sample_weight[i] * max(c: e[i, c]) + sum(c: e[i, c]^2) / dim
  p[i] = fade^(bag_len - 1 - i) * exp(score[i] - max(i: score[i]))
  out[c] = sum(i: p[i] * e[i, c]) / sum(i: p[i]) + (c % 2) * mean(i: tanh(e[i, c]))
  dy'[c] = clamp(dy[c], -1, 1)
  update lazy
}
"""
LONG = [[3, 0, 1, 1, 257, 2100], [0, 0, 5, 300, 2, 9]]


def pooling(equation, more=""):
    return f"embedding pooled(fade = 0.9) {{\n  table w[d]: f32\n  {equation}\n  {more}\n}}"


def take_steps(emulate, options):
    group = make(emulate, [Table(9, 20, init=1, padding_id=2), Table(300, 64, init=1)], **options)
    train(group, ragged(2, bags=12))
    train(group, LONG, steps=1, skew=True)
    train(group, [[2, 5, 1], [4]], steps=1)


@pytest.mark.parametrize("options", [MAX, {"spec": ATTENDING}], ids=["max", "attending"])
def test_steps_match_the_reference(emulate, options):
    take_steps(emulate, options)


@pytest.mark.parametrize("options", [MAX, {"spec": ATTENDING}], ids=["max", "attending"])
def test_steps_match_the_reference_on_amd(options):
    take_steps("gfx950", options)


# Where no lookup has won, the first changes nothing, and the others only the state or only the row.
@pytest.mark.parametrize(
    "update",
    [
        "v'[d] = v[d] + g[d]^2\n w'[d] = w[d] - lr * g[d] / sqrt(v'[d])",
        "v'[d] = 0.5 * v[d] + g[d]^2\n w'[d] = w[d] - lr * g[d]",
        "v'[d] = v[d] + g[d]^2\n w'[d] = 0.5 * w[d] - lr * g[d] / v[d]",
    ],
    ids=["neither", "state", "row"],
)
def test_elements_with_no_gradient_get_their_update_too(emulate, update):
    optimizer = f"optimizer own(lr) {{\n state v[d]: f32 = 1\n {update}\n}}\n"
    spec = optimizer + pooling("y[d] = max(j: w[j, d])", "update own")
    group = make(emulate, [(400, 64), (300, 20)], spec)
    train(group, [[100, 40, 0], [3, 120, 1]])


def test_rows_that_are_odd_or_wider_than_a_wave(emulate):
    group = make(emulate, [(7, 3), (11, 259)], ATTENDING)
    train(group, [[3, 0, 270, 1], [4, 260, 0, 2]], steps=1)


def test_a_cache_accumulation_and_presorting_change_no_bit(emulate):
    def group_in(where):
        tables = [Table(9, 20, init=1, padding_id=2), Table(300, 64, init=1, placement=where)]
        return make(emulate, tables, ATTENDING, cache_bytes=9000 if where == "cached" else None)

    plain, placed, rng = group_in("device"), group_in("cached"), np.random.default_rng(0)
    for step in range(4):
        batch, grad = draw(rng, plain, ragged(2, seed=step))
        for group in (plain, placed):
            group.forward(*arrays(batch), presort=group is placed)
            group.backward(grad, accumulate=step == 2)
    assert everything(plain) == everything(placed)
    expected = plain.gradient(grad, *arrays(batch))
    for (rows, values), found in zip(expected, placed.gradient(grad, *arrays(batch)), strict=True):
        assert (rows.tolist(), values.tolist()) == (found.rows.tolist(), found.values.tolist())


def test_accumulated_batches_are_one_batch(emulate):
    tables = [Table(9, 20, init=1, padding_id=2), Table(300, 64, init=1)]
    group, rng = make(emulate, tables, ATTENDING), np.random.default_rng(0)
    op, sums = opforge.loads(ATTENDING, emulate=True).op(), [np.zeros((9, 20)), np.zeros((300, 64))]
    for bags in (5, 12):
        batch, grad = draw(rng, group, ragged(2, bags))
        wanted = op.reference(group, *arrays(batch), grad=grad).gradients
        for total, (rows, values) in zip(sums, wanted, strict=True):
            total[rows] += values
        if bags == 5:
            group.backward(grad, *arrays(batch), accumulate=True)
    for found, total in zip(group.gradient(grad, *arrays(batch), dense=True), sums, strict=True):
        np.testing.assert_allclose(found, total, atol=2e-5)


def test_a_maximum_trains_the_first_row_that_won_in_forward(emulate):
    """Wherever it lies in its bag. With ids of its own, a backward looks at the rows anew."""
    rows, places = np.zeros((9, 20), np.float32), [0, 127, 128, 255, 256, 32767, 32768]
    rows[1:8, :7], rows[:, 7], rows[[3, 5], 8] = np.eye(7), -np.inf, np.nan
    rows[8] = rows[2]
    group = make(emulate, [Table(9, 20, init=rows, padding_id=0), (300, 64)], **MAX)
    ids = np.full(32770, 1)
    ids[places], ids[-1] = range(1, 8), 8
    batch, grad = (ids, np.array([0, len(ids), len(ids)])), np.ones((1, 84), np.float32)
    group.forward(*batch)
    group.write(0, np.zeros_like(rows))
    for given, winners in (((), [*range(1, 8), 1, 3, *[1] * 11]), (batch, [1] * 20)):
        found = group.gradient(grad, *given, dense=True)[0]
        np.testing.assert_array_equal(found, np.eye(9)[winners].T)


def test_what_a_forward_saves_serves_no_other_batch(emulate):
    tables = [Table(9, 20, init=1, padding_id=2), Table(300, 64, init=1)]
    one, other = (make(emulate, tables, **MAX) for _ in range(2))
    rng = np.random.default_rng(0)
    (first, _), (second, grad) = (draw(rng, one, ragged(2, bags=12)) for _ in range(2))
    one.forward(*arrays(second))
    one.backward(grad)
    other.forward(*arrays(first))
    other.backward(grad, *arrays(second))
    assert everything(one) == everything(other)


def test_skipped_lookups_win_nothing(emulate):
    rows = -np.arange(1, 181, dtype=np.float32).reshape(9, 20)
    group = make(
        emulate, [Table(9, 20, init=rows, padding_id=2), Table(300, 64, frozen=True)], **MAX
    )
    ids, offsets = np.array([2, 5, 2, 3, 99, 7]), np.array([0, 2, 3, 5, 6, 6, 6])
    out = np.full((3, 84), np.nan, np.float32)
    with pytest.raises(opforge.BatchError, match=r"ids\[4\] is 99"):
        group.forward(ids, offsets, out=out)
    np.testing.assert_array_equal(out[:, :20], [rows[5], 0 * rows[0], rows[3]])
    group.backward(np.ones_like(out))
    assert np.flatnonzero((group.read(0) != rows).any(axis=1)).tolist() == [3, 5]


@pytest.mark.parametrize(
    ("written", "coef"),
    [
        ("y[d] = sum(j: w[j, d])", "1"),
        ("y[d] = mean(j: sample_weight[j] * w[j, d])", "sample_weight / bag_len"),
        ("s[d] = sum(j: w[j, d] * fade)\n  y[d] = s[d] / sqrt(bag_len)", "fade / sqrt(bag_len)"),
    ],
)
def test_a_weighted_sum_is_a_coef(written, coef):
    one, other = (
        opforge.loads(pooling(e), emulate=True).op()._ir for e in (written, f"coef = {coef}")
    )
    assert one.pooling is None
    assert one.coef == other.coef


def test_a_y_that_is_used_stays_a_plain_name():
    op = opforge.loads(pooling("y[j] = 2 * dy[j]", "dy'[j] = y[j]"), emulate=True).op()._ir
    assert op.pooling is None
    assert op.upstream is not None


@pytest.mark.parametrize(
    ("equation", "more", "message"),
    [
        ("y[d] = w[j, d]", "", "the index `j` is not bound here"),
        ("y[d] = max(j: w[d])", "", r"is `w\[j, d\]`, not `w\[d\]`"),
        ("y[d] = max(j: w[d, j])", "", r"write `w\[j, d\]`"),
        ("y[d] = sum(j: sample_weight * w[j, d])", "", r"write `sample_weight\[j\]`"),
        ("y[d] = max(j: w[j, d]) * dy[d]", "", "`y` cannot depend on `dy`"),
        ("y[d] = max(j: w[j, d])", "coef = 2", "`coef` has no effect"),
        ("y[d] = max(j: w[j, d])", "pooled = false", "with `pooled` false"),
        (
            "y[d] = max(j: w[j, d])",
            "dy'[d] = dy[d] / sum(d: dy[d])",
            "cannot depend on a reduction",
        ),
        ("y[d] = sum(j: sample_weight[j])", "", "does not depend on the table"),
        ("y[d] = " + " + ".join(f"max(j: w[j, d]^{n})" for n in range(1, 10)), "", "limit of 8"),
        ("coef = max(j: w[j, d])", "", r"as in `y\[d\] = max"),
    ],
)
def test_mistakes_are_named(equation, more, message):
    with pytest.raises(opforge.SpecError, match=message):
        opforge.loads(pooling(equation, more))


def test_a_read_of_a_global_is_refused():
    text = ATTENDING.replace(
        "read gamma", "global top = max(row: last) every 2\n  read top * gamma"
    )
    with pytest.raises(opforge.SpecError, match="`read` uses the global `top`"):
        opforge.loads(text)


def test_explain_shows_the_derived_equations_and_run_checks_them(cli):
    _, text, _ = cli("explain", "std.sgd", "--target", "sm_90", "--set", "pooling=max")
    assert "dw[j, d] = if j == dw_argmax[d] then dy[d] else 0.0" in text
    assert "not saved_notes" in text
    options = "--emulate --set pooling=max --trace --size tables=1,dim=8,batch=4"
    status, text, _ = cli("run", "std.sgd", *options.split())
    assert status == 0
    assert "dw_argmax" in text

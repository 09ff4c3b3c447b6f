"""What an update can see beside its row: counts, columns, noise, blocks and its table's values."""

import numpy as np
import pytest

import opforge
from opforge import Table, testing
from tests.embedding.helpers import arrays, draw, everything, make, ragged, train

SEEING = """
optimizer seeing(lr, fade = 0.9) {
  state hits: i32 = 0
  state last: i64 = 0
  state flat[d]: f32 = 0
  state bell[d]: f32 = 0
  state coin: f32 = 0
  state level[d // 16]: bf16 = 1
  state marks[d // 128]: i16 = 0
  gamma = fade^(step - last - 1)
  read gamma * w[d]
  hits' = count
  last' = step
  flat'[d] = uniform[d]
  bell'[d] = normal[d]
  coin' = uniform + 1e-3 * normal
  level'[d // 16] = 0.5 * level[d // 16] + mean(d: abs(w[d]))
  marks'[d // 128] = marks[d // 128] + d // 128 + int(sum(d: 1))
  top[d // 128] = max(d: abs(w[d]))
  w'[d] = gamma * w[d] - lr * (level[d // 16] * g[d] / count + top[d // 128] * (d + 1) / dim)
}
"""
SHAPES = [(9, 20), (300, 200)]
RATES = {"lr": [0.1, 0.3], "fade": [0.5, 0.9]}


def test_steps_match_the_reference(where):
    group = make(where.get("target", where["emulate"]), SHAPES, SEEING, seed=2**40 + 7, **RATES)
    assert [state.shape for state in group.state["level"]] == [(9, 2), (300, 13)]
    train(group, ragged(2))
    group.set(lr=0.2, fade=[1, 0.7])
    assert group.parameters == {"lr": (0.2, 0.2), "fade": (1, 0.7)}
    train(group, [[3, 0, 700, 1, 40, 2600], [0, 0, 5, 300, 2, 9]], steps=1, skew=True)


def test_blocks_of_rows_that_are_odd_or_wider_than_a_wave(emulate):
    train(make(emulate, [(5, 3), (5, 37), (11, 1031)], SEEING), ragged(3, bags=4))


def test_a_count_covers_accumulated_batches(emulate):
    group = make(emulate, SHAPES, SEEING, **RATES)
    ids, offsets = np.array([4, 4, 1, 4, 7]), np.array([0, 4, 5])
    for accumulate in (True, False):
        group.backward(np.ones((1, 220), np.float32), ids, offsets, accumulate=accumulate)
    assert group.read(0, "hits").tolist() == [0, 2, 0, 0, 6, 0, 0, 0, 0]


def test_noise_has_its_distribution_and_follows_the_seed(emulate):
    def drawn(seed, steps=1):
        group = make(emulate, SHAPES, SEEING, seed=seed, **RATES)
        for _ in range(steps):
            group.backward(np.ones((1, 220), np.float32), np.r_[:9, :300], np.array([0, 9, 309]))
        return [group.read(1, name) for name in ("flat", "bell")], group.read(0, "bell")

    (flat, bell), first_table = drawn(1)
    assert 0 < flat.min() < flat.max() < 1
    np.testing.assert_allclose(np.quantile(flat, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.01)
    np.testing.assert_allclose(np.quantile(bell, [0.0228, 0.5, 0.8413]), [-2, 0, 1], atol=0.04)
    np.testing.assert_array_equal(drawn(1)[0][1], bell)
    others = [flat, drawn(2)[0][1], drawn(1, 2)[0][1], np.roll(bell, 1, 0), np.roll(bell, 1, 1)]
    assert all(abs(np.corrcoef(bell.ravel(), x.ravel())[0, 1]) < 0.02 for x in others)
    assert (first_table != bell[:9, :20]).all()


def test_a_cache_and_a_checkpoint_change_no_bit(emulate, tmp_path):
    tables = [Table(*SHAPES[0], init=1), Table(*SHAPES[1], init=1, placement="cached")]
    plain, rng = make(emulate, SHAPES, SEEING, seed=5, **RATES), np.random.default_rng(0)
    cached = make(emulate, tables, SEEING, cache_bytes=80_000, lr=[0, 0], fade=[1, 1])
    for step in range(4):
        batch, grad = draw(rng, plain, ragged(2, seed=step))
        for group in [plain, cached][: 1 + (step > 0)]:
            group.forward(*arrays(batch))
            group.backward(grad)
        if not step:
            plain.save(tmp_path / "saved")
            cached.load(tmp_path / "saved")
    assert cached.cache_stats().bytes_written_back
    assert everything(plain) == everything(cached)
    with pytest.raises(opforge.CheckpointError, match="its fade has a value for each table"):
        make(emulate, SHAPES, SEEING, lr=[0, 0]).load(tmp_path / "saved")


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("std.sgd", {"lr": [0.1]}, "lr has 1 values; expected one, or 2"),
        ("std.sgd", {"lr": [0.1, -1]}, "for table 1, sgd refuses lr=-1"),
        ("std.sgd", {"lr": [0.1, "fast"]}, r"lr\[1\] is a str"),
        ("std.sgd", {"variant": {"clip": True}, "max_gradient": [1, 2]}, "since `dy'` reads it"),
        ("std.adagrad", {"initial_accumulator_value": [1, 2]}, "since the first value of v reads"),
    ],
)
def test_lists_that_are_refused(spec, options, message):
    with pytest.raises(opforge.ArgumentError, match=message):
        make(True, SHAPES, spec, **options)


def test_a_refused_list_changes_nothing():
    group = make(True, SHAPES, "std.adam", lr=np.array([0.125, 0.5]))
    for given, message in [({"wd": 3}, "for table 1"), ({"b1": [0.5, 0.6]}, "tables share one")]:
        with pytest.raises(opforge.ArgumentError, match=message):
            group.set(lr=[0.25, 0.5], **given)
    assert group.parameters["lr"] == (0.125, 0.5)


def test_a_specs_own_names_win(emulate):
    text = """
    dim = 3
    optimizer own(lr, uniform = 5) {
      state count: f32 = 7
      normal[i] = 11
      d = 13
      w'[d] = dim + uniform + count + normal[d] + d + 0 * lr * g[d]
    }"""
    group = make(emulate, [(1, 8)], text)
    group.backward(np.ones((1, 8), np.float32), np.array([0]), np.array([0, 1]))
    assert group.read(0).tolist() == [[39] * 8]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("read w[d] / count", "`read` cannot depend on `count`"),
        ("read w[d] * d", "`read` cannot depend on an index"),
        ("state s[d]: f32 = normal[d]", "an initial value cannot depend on `normal`"),
        ("state s[d // 24]: f32 = 0", "cannot be 24 wide"),
        ("x[d] = count[d]", r"there is no `count\[d\]`"),
        ("x[d // 64] = uniform[d]", "varies inside a block"),
        ('require dim > 1 because "no"', "unknown name `dim`"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(opforge.SpecError, match=message):
        opforge.loads(f"optimizer o(lr) {{\n  {line}\n  w'[d] = w[d] - lr * g[d]\n}}")


def test_8_bit_adam_matches_its_reference_and_learns_as_adam_does(emulate):
    train(make(emulate, [(16, 200)], "std.adam8", wd=0.1), ragged(1), steps=3)
    rng, losses = np.random.default_rng(0), []
    target, spread = rng.standard_normal((16, 200)), 10 ** rng.uniform(-4, 0, 200)
    for spec in ("std.adam", "std.adam8"):
        group = make(emulate, [(16, 200)], spec, lr=0.1)
        for _ in range(60):
            error = group.forward(np.arange(16), np.arange(17)) - target
            group.backward(np.float32(spread * (error + 0.3 * rng.standard_normal(error.shape))))
        losses.append(np.mean(error**2))
    assert losses[1] < 1.25 * losses[0] < 0.05
    assert sum(group.read(0, name).nbytes for name in group.state) == 16 * 2 * (200 + 4 * 4)


def test_a_function_is_given_counts_and_blocks():
    text = """optimizer blocked(lr = 0.5) {
      state top[d // 16]: f32 = 0
      top'[d // 16] = top[d // 16] + max(d: abs(g[d]))
      w'[d] = w[d] - lr * g[d] / count
    }"""

    def update(w, g, top, count, lr, pick=np.max):
        return w - lr * g / count[:, None], top + pick(abs(g).reshape(len(g), -1, 16), axis=2)

    op, sizes = opforge.loads(text, emulate=True).op(), {"dim": 32, "batch": 8}
    testing.check(op, update, sizes=sizes)
    with pytest.raises(AssertionError, match="top'"):
        testing.check(
            op, lambda w, g, top, count, lr: update(w, g, top, count, lr, np.min), sizes=sizes
        )
    with pytest.raises(opforge.ArgumentError, match="draws noise"):
        testing.check(opforge.loads(SEEING, emulate=True).op(), lambda w, g: w)

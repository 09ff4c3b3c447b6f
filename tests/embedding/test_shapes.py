"""Sizes and id distributions that take each path through the sort, the update and the lookup."""

import numpy as np
import pytest

from opforge import Table
from opforge.bench.workloads import read_workloads
from opforge.lowering.embedding import programs
from opforge.lowering.embedding.records import SEGMENT
from opforge.verify.embedding import Checker
from tests.embedding.helpers import arrays, draw, everything, make, ragged, train


@pytest.mark.parametrize(
    ("dims", "variant"),
    [
        ([1, 2, 3, 4, 6, 50, 127, 128], {}),
        ([8, 96, 320, 512, 1024, 2048, 4096], {"wt": "f16", "output_type": "f16"}),
        ([4095, 1500], {"wt": "bf16", "weighted": True}),
        ([5, 64], {"wt": "fp8", "output_type": "bf16"}),
    ],
)
def test_any_dims_in_one_group(emulate, dims, variant):
    group = make(emulate, [(20, dim) for dim in dims], variant=variant)
    lengths = ragged(len(dims), bags=12, longest=20)
    lengths[:, 3] = 600
    train(group, lengths, steps=1, skew=True)


@pytest.mark.parametrize("id_type", [np.int32, np.int64])
@pytest.mark.parametrize("skew", [False, True])
def test_tables_that_take_one_two_and_three_passes(emulate, id_type, skew):
    group = make(emulate, [(3, 4), (512, 4), (513, 4), (70_000, 4), (1_100_000, 4), (1, 4)])
    train(group, ragged(6, bags=900, longest=21), steps=1, skew=skew, id_type=id_type)


@pytest.mark.parametrize(
    ("pooling", "weighted"),
    [("sum", False), ("sum", True), ("mean", False), ("mean", True), ("none", False)],
)
def test_batches_whose_pairs_the_sort_packs(emulate, pooling, weighted):
    tables = [Table(600, 4, init=1, padding_id=7919 % 600), Table(300_000, 4, init=1)]
    group = make(emulate, tables, variant={"pooling": pooling, "weighted": weighted})
    train(group, ragged(2, bags=500, longest=21), steps=1, skew=True)


@pytest.mark.parametrize("dim", [4, 128])
@pytest.mark.parametrize("rows", [1, 3, 40, 300])
def test_hot_rows(emulate, rows, dim):
    train(make(emulate, [(rows, dim)]), ragged(1, bags=2000, longest=21), steps=1)


COUNTING = """optimizer o(lr) {
  state seen: i32 = 0
  seen' = seen + count
  w'[d] = w[d] + lr * g[d]
}"""


@pytest.mark.parametrize("least_tiles", [1, 10**6])
@pytest.mark.parametrize("dim", [4, 24, 128, 600])
def test_runs_that_start_and_end_around_a_tiles_cuts(emulate, dim, least_tiles):
    """Parts have 16 lookups or more, and tiles up to 1,024. Sums of whole numbers are exact."""
    rng = np.random.default_rng(dim)
    near = [2**bits + more for bits in range(1, 8) for more in (-1, 0, 1)]
    counts = np.r_[[16, 16, 17, 15, 32, 33, 31], rng.permutation(near * 2), 1100, [1] * 70]
    group = make(emulate, [Table(2000, dim, init=0)], COUNTING, lr=1)
    object.__setattr__(group._plan.tuning, "least_tiles", least_tiles)
    ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    grad = rng.integers(-9, 10, (len(ids), dim)).astype("f")
    group.backward(grad, ids, np.arange(len(ids) + 1))
    expected = np.zeros((2000, dim))
    np.add.at(expected, ids, grad)
    assert np.array_equal(group.read(0), expected)
    assert group.read(0, state="seen")[: len(counts)].tolist() == counts.tolist()


@pytest.mark.parametrize("wt", ["f32", "f16"])
def test_large_tiles(emulate, wt):
    """As a large batch gets them."""
    group = make(emulate, [(3000, 128), (50, 16)], variant={"pooling": "mean", "wt": wt})
    object.__setattr__(group._plan.tuning, "least_tiles", 1)
    train(group, ragged(2, bags=800, longest=21), steps=1, skew=True)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_long_bags(emulate, pooling):
    group = make(emulate, [(500, 16), (90, 16)], variant={"pooling": pooling})
    train(group, [[256, 257, 0, 2048, 2049, 1], [3, 20_000, 4096, 0, 0, 700]])


@pytest.mark.parametrize("dims", [[4], [16], [128], [512], [8, 96, 1024]])
@pytest.mark.parametrize("variant", [{"weighted": True}, {"pooling": "max"}])
def test_bags_that_end_around_a_stage_of_their_ids(emulate, dims, variant):
    """A team stages 4 to 256 ids at a time, by its width."""
    tables = [Table(9, dim, init=1, padding_id=2) for dim in dims]
    lengths = [2**bits + more for bits in range(2, 9) for more in (-1, 0, 1)]
    train(make(emulate, tables, variant=variant | {"wt": "f16"}), [lengths] * len(dims), steps=1)


def test_a_hot_row_whose_team_is_the_whole_block(emulate):
    spec = "import std.sgd (sgd)\nembedding e {\ntable w[d]: f32\nupdate sgd\n}"
    spec += "\nschedule e {\ntune threads in {64}\n}"
    train(make(emulate, [(1, 512)], spec), ragged(1, bags=200), steps=1)


def test_a_tile_of_the_sort_may_hold_thousands_of_bags_or_part_of_one(emulate):
    group = make(emulate, [(500, 16), (90, 16)], variant={"pooling": "sum"})
    lengths = np.random.default_rng(0).poisson(0.05, (2, 2500))
    lengths[1, [0, 1100, 1101, 2499]] = 512, 9000, 1, 31
    train(group, lengths, steps=1)


@pytest.mark.parametrize("blocks", [0, 128])
def test_a_bag_gives_the_same_bits_beside_any_others(emulate, blocks):
    """With no blocks to share out, one takes all of a table's windows."""
    group = make(emulate, [(500, 16), (90, 16)], variant={"pooling": "sum"})
    object.__setattr__(group._plan.tuning, "lookup_blocks", blocks)
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(1, 2, (2, 300)).astype(int) % 3000
    bags = [rng.integers(0, 90, length) for length in lengths.ravel()]

    def pooled(order):
        chosen = [bags[300 * table + at] for table in range(2) for at in order]
        return group.forward(np.concatenate(chosen), np.cumsum([0, *map(len, chosen)]))

    whole, some = pooled(range(300)), rng.permutation(300)[:170]
    assert np.array_equal(pooled(some), whole[some])
    expected = [group.read(0)[bag].sum(0, np.float64) for bag in bags[:300]]
    np.testing.assert_allclose(whole[:, :16], expected, atol=1e-5)


@pytest.mark.parametrize("blocks", [0, 128])
def test_bags_of_one_length_give_the_bits_that_ranked_ones_do(emulate, blocks):
    """The second table's only seem to have one length. A long bag has all of them ranked."""
    group = make(emulate, [(500, 16), (90, 16)], variant={"pooling": "sum"})
    object.__setattr__(group._plan.tuning, "lookup_blocks", blocks)
    lengths = np.array([[7] * 301, [5] + [0, 10] * 150])
    ids, offsets = np.arange(lengths.sum() + 300) * 7 % 90, np.cumsum([0, *lengths.ravel()])
    even = group.forward(ids[:-300], offsets)
    ranked = group.forward(ids, np.append(offsets[:-1], len(ids)))
    assert np.array_equal(even[:-1], ranked[:-1]) and not np.array_equal(even[-1], ranked[-1])
    train(group, lengths, steps=1)


def test_a_wide_table_with_most_ids_gets_larger_tiles(emulate, monkeypatch):
    monkeypatch.setattr(programs, "_LEAST_PARTIALS", 0)
    group = make(emulate, [(9, 1024), (5, 8)], variant={"wt": "f16", "output_type": "f16"})
    train(group, [ragged(1, bags=100, longest=60)[0], [1] * 100], steps=1)


def test_scratch_follows_each_tables_width():
    case = read_workloads().embedding["mixed-dims"]
    group = make(True, [(1, dim) for dim in case.dim], variant={"wt": "f16"})
    assert group.workspace_bytes(case.batch * sum(case.bag), case.batch) < 200e6


def test_many_tables(emulate):
    train(make(emulate, [(5 + t % 7, 4) for t in range(600)]), ragged(600, bags=2), steps=1)


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_features_that_share_tables(emulate, pooling):
    features = [1, 0, 1, 2, 1]
    shapes = [(30, 16), (2000, 16), (5, 16)]
    group = make(emulate, shapes, variant={"pooling": pooling}, features=features)
    train(group, ragged(5, bags=600, longest=18), features=features, skew=True)


def test_batch_size_by_feature(emulate):
    group = make(emulate, [(23, 8), (7, 20), (9, 8)], variant={"pooling": "mean"})
    train(group, [ragged(1, bags)[0] for bags in (5, 0, 70)])


def test_batch_size_by_feature_and_rank(emulate):
    """The output goes by rank and then feature; nothing else differs from one rank."""
    sizes, dims = [[2, 3], [4, 0]], [8, 20]
    ranked, plain = (make(emulate, [(23, 8), (7, 20)]) for _ in range(2))
    batch, grad = draw(np.random.default_rng(0), plain, [[3, 1, 2, 0, 5], [2, 2, 1, 4]])
    first, second = np.split(np.arange(len(grad)), [5 * dims[0]])
    order = np.concatenate([first[: 2 * dims[0]], second, first[2 * dims[0] :]])
    want = plain.forward(batch.ids, batch.offsets, batch_sizes=[5, 4])
    got = ranked.forward(batch.ids, batch.offsets, batch_sizes=sizes)
    np.testing.assert_array_equal(got, want[order])
    plain.backward(grad)
    ranked.backward(grad[order])
    assert everything(ranked) == everything(plain)


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_empty_batches_bags_and_features(emulate, pooling):
    group = make(emulate, [(500, 16), (90, 16)], variant={"pooling": pooling})
    for lengths in ([[], []], [[0, 0], [0, 0]], [[0, 0], [2, 0]], [[0, 3], [0, 0]]):
        train(group, np.array(lengths, int), steps=1)
    assert group.step == 4


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_padding_is_skipped_and_not_counted(emulate, pooling):
    tables = [Table(4, 16, init=1, padding_id=2), Table(3, 16, init=1)]
    group = make(emulate, tables, variant={"pooling": pooling})
    before = group.read(0)
    train(group, ragged(2, bags=50))
    assert (group.read(0) == before).all(axis=1).tolist() == [False, False, True, False]


def test_frozen_tables_are_read_but_neither_sorted_nor_changed(emulate):
    tables = [Table(23, 8, init=1, frozen=True), Table(7, 20, init=1)]
    group = make(emulate, tables, "std.adam")
    train(group, [[50, 50], [2, 1]])
    assert group.state["m"][0].size == 0
    first, second = (np.repeat(np.arange(23), 4)[:50], np.arange(3))
    found = group.gradient(np.ones((1, 28), "f"), np.r_[first, second], np.array([0, 50, 53]))
    assert found[0] is None and found[1].rows.tolist() == [0, 1, 2]
    (memory,) = group._engine.sorts._buffers.values()
    segments = group._device.download(memory)[256:][: 3 * SEGMENT.size]  # The second buffer.
    assert segments.view(SEGMENT.dtype)["live"][:2].tolist() == [0, 3]


def test_same_bits_every_time_and_with_presort(emulate):
    results = []
    for presort in (False, False, True):
        group = make(emulate, [(500, 16), (90, 16)], variant={"wt": "f16"}, seed=5)
        batch, grad = draw(np.random.default_rng(0), group, ragged(2, 3000), skew=True)
        output = group.forward(*arrays(batch), presort=presort)
        group.backward(grad)
        results.append([output.tobytes(), *everything(group)])
    assert results[0] == results[1] == results[2]


def test_a_presorted_batch_is_not_mistaken_for_another(emulate):
    groups = [make(emulate, [(500, 16), (90, 16)]) for _ in range(2)]
    rng = np.random.default_rng(0)
    (first, grad), (second, _) = (draw(rng, groups[0], ragged(2)) for _ in range(2))
    groups[0].forward(*arrays(second), presort=True)
    for group in groups:
        group.backward(grad, *arrays(first))
    assert everything(groups[0]) == everything(groups[1])


def test_workspace_is_as_large_as_promised_and_grows_linearly(emulate):
    group = make(emulate, [(500, 16), (90, 16)])
    batch, grad = draw(np.random.default_rng(0), group, ragged(2, 300))
    assert all(result.ok for result in Checker(group).step(batch, grad))
    engine = group._engine
    held = engine.lookups.nbytes + engine.sorts.nbytes + engine.workspace._threads.scratch.nbytes
    assert held == group.workspace_bytes(len(batch.ids), 300)
    small, large = (group.workspace_bytes(n * 5_000_000, n * 8192) for n in (1, 10))
    assert 9 < large / small < 11

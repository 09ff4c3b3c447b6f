"""Bad ids and offsets are skipped and reported, and touch nothing else."""

import numpy as np
import pytest

from opforge import BatchError, Table
from tests.embedding.helpers import everything, make

SHAPES = [(500, 16), (90, 16)]
IDS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12])
OFFSETS = np.array([0, 2, 4, 6, 8, 10, 12])


def step(group, ids, offsets):
    """The output, the rows that changed in each table, and the error."""
    before, kept = [group.read(t) for t in (0, 1)], (ids.copy(), offsets.copy())
    out = np.full((3, 32) if group._plan.op.pooled else (12, 16), np.nan, np.float32)
    with pytest.raises(BatchError) as raised:
        group.forward(ids, offsets, out=out)
    group.backward(np.ones_like(out))
    group.check()  # The fault is raised once.
    assert np.array_equal(ids, kept[0]) and np.array_equal(offsets, kept[1])
    changed = [np.flatnonzero((group.read(t) != before[t]).any(axis=1)).tolist() for t in (0, 1)]
    return out, changed, raised.value, before


@pytest.mark.parametrize("value", [90, -1, 2**32 + 3, -(2**63)])
def test_id_out_of_range(emulate, value):
    ids = IDS.copy()
    ids[8] = value
    out, changed, error, before = step(make(emulate, SHAPES), ids, OFFSETS)
    assert (error.feature, error.position, error.value) == (1, 8, value)
    assert f"feature 1: ids[8] is {value}, but table 1 has 90 rows" in str(error)
    assert changed == [[1, 2, 3, 4, 5, 6], [7, 8, 10, 11, 12]]
    np.testing.assert_array_equal(out[1, 16:], before[1][10])


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize(
    ("position", "value", "skipped"),
    [
        (1, -3, [1, 2, 3, 4]),
        (2, 1, [3, 4, 5, 6]),
        (3, 99, [5, 6, 7, 8]),
        (3, 0, [5, 6, 7, 8]),
        (0, -1, [1, 2]),
        (6, 13, [11, 12]),
    ],
)
def test_bad_offset_skips_the_bags_beside_it(emulate, pooling, position, value, skipped):
    offsets = OFFSETS.copy()
    offsets[position] = value
    group = make(emulate, SHAPES, variant={"pooling": pooling})
    out, changed, error, before = step(group, IDS, offsets)
    assert (error.position, error.value) == (position, value)
    assert f"offsets[{position}] is {value}" in str(error)
    assert changed[0] + changed[1] == [row for row in IDS if row not in skipped]
    rows = np.array([before[at // 6][row] * (row not in skipped) for at, row in enumerate(IDS)])
    want = rows if pooling == "none" else np.hstack(list(rows.reshape(2, 3, 2, 16).sum(axis=2)))
    np.testing.assert_allclose(out, want, atol=1e-6)


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_garbage_offsets_touch_only_rows_that_the_ids_name(emulate, pooling):
    group, rng = make(emulate, SHAPES, variant={"pooling": pooling}), np.random.default_rng(0)
    before = [group.read(t) for t in (0, 1)]
    for _ in range(6):
        ids, offsets = rng.integers(0, 40, 6000), rng.integers(-500, 6500, 41)
        out = np.full((20, 32) if pooling == "mean" else (6000, 16), np.nan, np.float32)
        with pytest.raises(BatchError):
            group.forward(ids, offsets, out=out)
        assert np.isfinite(out).all()
        group.backward(np.ones_like(out))
    for table in (0, 1):
        assert np.isfinite(group.read(table)).all()
        np.testing.assert_array_equal(group.read(table)[40:], before[table][40:])


def test_faults_among_many_tiles_skip_only_their_own_lookups(emulate):
    tables, rng = [Table(600, 4, init=0)] * 2, np.random.default_rng(0)
    group = make(emulate, tables, "std.sgd", {"weighted": True}, lr=1)
    ids, offsets = rng.integers(0, 600, 12_000), np.arange(1201) * 10
    weights = rng.integers(1, 4, len(ids)).astype(np.float32)
    counted = weights.copy()
    ids[::777], counted[::777] = 600, 0
    for position in (3, 205, 600, 1000):
        offsets[position], counted[10 * position - 10 : 10 * position + 10] = -1, 0
    with pytest.raises(BatchError):
        group.backward(np.ones((600, 8), np.float32), ids, offsets, weights)
        group.check()
    for table, own in enumerate(np.split(np.arange(len(ids)), 2)):
        sums = np.bincount(ids[own], counted[own], 601)[:600]
        np.testing.assert_array_equal(group.read(table)[:, 0], -sums)


@pytest.mark.parametrize(
    "variant", [{}, {"weighted": True}, {"pooling": "max"}, {"pooling": "none"}]
)
@pytest.mark.parametrize(
    "offsets",
    [
        [0, 4, 10, 5, 6, 7, 99] + [12] * 10,
        [0] * 7 + [4, 10, 5, 6, 7, 99] + [12] * 4,
    ],
    ids=["one feature", "two features"],
)
def test_backward_skips_a_lookup_that_two_bags_share(emulate, variant, offsets):
    """The bag from 6 to 7 lies inside that from 4 to 10. Each row is the maximum of a column."""
    rows = np.eye(12, dtype=np.float32)
    group = make(emulate, [Table(12, 12, init=rows)] * 2, "std.sgd", variant, lr=1)
    grad = np.ones((12, 12) if variant.get("pooling") == "none" else (8, 24), np.float32)
    weights = np.ones(12, np.float32) if "weighted" in variant else None
    with pytest.raises(BatchError):
        group.backward(grad, np.arange(12), np.array(offsets), weights)
        group.check()
    assert np.diag(rows - group.read(0)).tolist() == [1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 0, 0]
    np.testing.assert_array_equal(group.read(1), rows)


def test_bags_that_overlap_from_far_apart(emulate):
    """Every seventh bag has an id, and a late one has that of the second."""
    group = make(emulate, [Table(600, 4, init=0)] * 2, "std.sgd", {"weighted": True}, lr=1)
    offsets = np.arange(70_001) // 7
    ids, counted = np.arange(10_000) % 600, np.ones(10_000, np.float32)
    offsets[69_000:69_004], counted[1] = (0, 1, 2, -1), 0
    with pytest.raises(BatchError):
        group.backward(np.ones((35_000, 8), np.float32), ids, offsets, np.ones_like(counted))
        group.check()
    for table, own in enumerate(np.split(np.arange(len(ids)), 2)):
        sums = np.bincount(ids[own], counted[own], 600)
        np.testing.assert_array_equal(group.read(table)[:, 0], -sums)


@pytest.mark.parametrize("other_rows", [5, 50])
@pytest.mark.parametrize("variant", [{"weighted": True}, {"pooling": "max"}])
def test_a_table_never_gets_the_gradient_of_a_feature_that_overlaps_it(
    emulate, variant, other_rows
):
    """The bag of feature 1 from 6 to 7 lies inside that of feature 0 from 4 to 10."""
    rows = np.zeros((50, 4), np.float32)
    rows[16] = 1  # At position 6, and so the maximum of its bag.
    tables = [Table(50, 4, init=rows), Table(other_rows, 4, init=0)]
    group = make(emulate, tables, "std.sgd", variant, lr=1)
    ids, offsets = np.arange(10, 22), np.array([0, 4, 10, 5, 6, 7, 7])
    grad = np.tile(np.repeat(np.float32([3, 100]), 4), (3, 1))
    weights = np.ones(12, np.float32) if "weighted" in variant else None
    with pytest.raises(BatchError):
        group.backward(grad, ids, offsets, weights)
        group.check()
    assert set((rows - group.read(0)).flat) == {0, 3}


def test_ids_outside_every_bag_are_ignored(emulate):
    group = make(emulate, SHAPES, variant={"pooling": "none"})
    out = group.forward(np.array([-9, 3, 4, 10**9]), np.array([1, 2, 3]))
    assert out.any(axis=1).tolist() == [False, True, True, False]
    group.backward(np.ones_like(out))
    group.check()


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("ids", "offsets"), [(IDS * 50, OFFSETS), (IDS, OFFSETS * 2)])
def test_backward_reports_a_batch_that_forward_never_saw(emulate, ids, offsets, accumulate):
    group = make(emulate, SHAPES)
    with pytest.raises(BatchError):
        group.backward(np.ones((3, 32), np.float32), ids, offsets, accumulate=accumulate)
        group.check()


def test_strict_mode_raises_before_anything_changes(emulate):
    group = make(emulate, SHAPES, strict=True)
    before, out = everything(group), np.zeros((3, 32), np.float32)
    with pytest.raises(BatchError, match="nothing was changed"):
        group.forward(IDS * 50, OFFSETS, out=out)
    with pytest.raises(BatchError, match="offsets"):
        group.backward(out + 1, IDS, OFFSETS - 1)
    assert (everything(group), group.step, out.any()) == (before, 0, False)
    group.backward(out + 1, IDS, OFFSETS)
    assert group.step == 1


def test_long_bags_are_whole_though_an_offset_elsewhere_is_bad(emulate):
    group, rng = make(emulate, SHAPES, variant={"pooling": "sum"}), np.random.default_rng(0)
    lengths = rng.integers(0, 9, 600)
    lengths[[5, 299, 450]] = 257, 5000, 2049
    offsets = np.cumsum([0, *lengths])
    ids, out = rng.integers(0, 90, offsets[-1]), np.full((300, 32), np.nan, np.float32)
    want = group.forward(ids, offsets)
    offsets[100], want[99:101, :16] = -1, 0
    with pytest.raises(BatchError, match=r"offsets\[100\] is -1"):
        group.forward(ids, offsets, out=out)
    np.testing.assert_allclose(out, want, rtol=1e-4, atol=1e-4)  # The order of the sums differs.

import numpy as np
import pytest

import opforge
from opforge import ArgumentError, OpforgeWarning, Table
from tests.embedding.helpers import everything, make

IDS, OFFSETS = np.array([1, 2, 3]), np.array([0, 1, 3])
GRAD = np.ones((1, 28), np.float32)
READ_ONLY = np.broadcast_to(GRAD, GRAD.shape)


@pytest.fixture
def group():
    return make(True, [(23, 8), (7, 20)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.forward(IDS * 1.0, OFFSETS), "ids has dtype float64; expected int64 or int32"),
        (lambda g: g.forward(IDS.astype(">i8"), OFFSETS), "ids has dtype >i8"),
        (lambda g: g.forward([1, 2, 3], OFFSETS), "ids is a list"),
        (lambda g: g.forward(IDS[None], OFFSETS), r"ids has shape \(1, 3\)"),
        (lambda g: g.forward(np.arange(6)[::2], OFFSETS), "ids has the strides"),
        (lambda g: g.forward(IDS, OFFSETS[:2]), "offsets has 2 entries; expected 2 features"),
        (lambda g: g.forward(IDS, OFFSETS, GRAD[0, :3]), "sample_weights is given"),
        (lambda g: g.forward(IDS, OFFSETS, batch_sizes=[1]), "batch_sizes must hold"),
        (lambda g: g.forward(IDS, OFFSETS, batch_sizes=[1, 2]), "batch_sizes needs 4"),
        (lambda g: g.forward(IDS, OFFSETS, batch_sizes=[3, -1]), r"batch_sizes\[1\] is -1"),
        (lambda g: g.forward(IDS, OFFSETS, out=GRAD[:, :8]), r"out has shape \(1, 8\)"),
        (lambda g: g.forward(IDS, OFFSETS, out=READ_ONLY), "out is read-only"),
        (lambda g: g.backward(GRAD), "no forward is waiting"),
        (lambda g: g.backward(GRAD, IDS), "offsets is a NoneType"),
        (lambda g: g.backward(GRAD.astype("e"), IDS, OFFSETS), "grad has dtype float16"),
        (lambda g: g.gradient(GRAD, IDS, OFFSETS, out=[GRAD]), "out has 1 arrays"),
        (lambda g: g.sample_weight_gradient(GRAD), "does not read sample_weight"),
        (lambda g: g.set(lr=1, epsilon=1), "no parameter epsilon; did you mean eps"),
        (lambda g: g.set(lr=float("nan")), "lr is nan"),
        (lambda g: g.set(lr="0.1"), "lr is a str"),
        (lambda g: g.read(2), "table is 2"),
        (lambda g: g.read(0, "h"), "state is 'h'; this variant has v"),
        (lambda g: g.write(0, GRAD), r"values has shape \(1, 28\); expected \(23, 8\)"),
    ],
)
def test_a_bad_call_names_its_argument_and_changes_nothing(group, call, message):
    before = everything(group), group.parameters
    with pytest.raises(ArgumentError, match=message):
        call(group)
    assert (everything(group), group.parameters) == before


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([], {}, "tables is empty"),
        ([10, 4], {}, r"tables\[0\] is 10"),
        ([(0, 4)], {}, r"tables\[0\].rows is 0"),
        ([(4, 4097)], {}, r"tables\[0\].dim is 4097"),
        ([Table(4, 4, padding_id=4)], {}, "padding_id is 4"),
        ([Table(4, 4, init=np.zeros((4, 5)))], {}, r"tables\[0\].init has shape"),
        ([(4, 4)], {"features": [0, 1]}, r"features\[1\] is 1"),
        ([(4, 4), (4, 4)], {"features": [0]}, "no feature for table 1"),
        ([(4, 4)], {"seed": -1}, "seed is -1"),
    ],
)
def test_bad_tables(tables, options, message):
    with pytest.raises(ArgumentError, match=message):
        opforge.load("std.sgd", emulate=True).op().tables(tables, lr=0.1, **options)


def test_missing_and_idle_parameters():
    spec = opforge.load("std.rowwise_adagrad", emulate=True)
    with pytest.raises(ArgumentError, match="no default for lr"):
        spec.op().tables([(4, 4)])
    with pytest.warns(OpforgeWarning, match="wd has no effect"):
        spec.op().tables([(4, 4)], lr=0.1, wd=0.5)
    with pytest.raises(ArgumentError, match=r"dims \[4, 8\]"):
        spec.op(pooling="none").tables([(4, 4), (4, 8)], lr=0.1)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_arrays_are_used_in_place(group):
    out = np.zeros_like(GRAD)
    group.forward(Foreign(IDS), Foreign(OFFSETS), out=Foreign(out))
    np.testing.assert_array_equal(out, group.forward(IDS, OFFSETS))
    with pytest.raises(ArgumentError, match="ids has the strides"):
        group.forward(Foreign(np.arange(6)[::2]), OFFSETS)


def test_arrays_that_are_aligned_only_to_their_elements():
    aligned, shifted = (make(True, [(23, 8), (7, 20)]) for _ in range(2))
    buffer = np.zeros(29, np.float32)[1:].reshape(1, 28)
    shifted.forward(IDS, OFFSETS, out=buffer, presort=True)
    np.testing.assert_array_equal(buffer, aligned.forward(IDS, OFFSETS))
    shifted.backward(buffer)
    aligned.backward(buffer.copy())
    assert everything(shifted) == everything(aligned)


def test_initial_weights_follow_the_seed(emulate):
    def weights(seed):
        group = make(emulate, [Table(300, 16, init=0.5)] * 2, seed=seed)
        return np.stack([group.read(0), group.read(1)])

    first = weights(1)
    assert np.array_equal(first, weights(1))
    assert (first != weights(2)).mean() > 0.99 and (first[0] != first[1]).mean() > 0.99
    assert abs(first).max() <= 0.5 and first.std() == pytest.approx(0.5 / 3**0.5, rel=0.03)


def test_batch_sizes_are_refused_before_they_are_laid_out():
    group = make(True, [(9, 4), (9, 4)])
    ids, offsets, past = np.arange(3), np.arange(4), [[1], [2**31]]
    with pytest.raises(ArgumentError, match=r"batch_sizes\[1\]"):
        group.workspace_bytes(3, past)
    with pytest.raises(ArgumentError, match=r"batch_sizes\[1\]"):
        group.forward(ids, offsets, batch_sizes=past)
    with pytest.raises(ArgumentError, match="offsets has 4 entries; batch_sizes needs 5"):
        group.forward(ids, offsets, batch_sizes=[[1], [3]])
    assert not group._engine.workspace._shapes

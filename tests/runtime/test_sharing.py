"""Arrays that may not be written or that overlap, and copies of ops."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import opforge
from opforge import ArgumentError, Table
from tests.embedding.helpers import everything, make

IDS, OFFSETS = np.array([1, 2]), np.array([0, 1, 2])


class Shared:
    """Offers only DLPack, as another library's array would."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned(Shared):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


class Immutable(Unversioned):
    __module__ = "jaxlib._jax"


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return Shared(array)


@pytest.fixture
def group():
    return make(True, [Table(4, 8, init=np.ones((4, 8)))], variant={"weighted": True})


def test_a_read_only_array_is_an_input_and_no_output(group):
    out, weights = np.zeros((2, 8), np.float32), np.float32([2, 3])
    for fixed in (read_only(out), Immutable(out)):
        with pytest.raises(ArgumentError, match="out is read-only"):
            group.forward(IDS, OFFSETS, weights, out=fixed)
    assert not out.any()
    group.forward(read_only(IDS), Immutable(OFFSETS), read_only(weights), out=Unversioned(out))
    assert out[:, 0].tolist() == [2, 3]


def test_an_output_or_a_gradient_may_overlap_no_input_or_table(group):
    table, memory, before = group.weights[0], np.ones((4, 8), np.float32), everything(group)
    grad, batch = memory[:2], (IDS, OFFSETS, memory[3, :2])
    for other, call in (
        ("table 0", lambda: group.forward(*batch, out=table[1:3])),
        ("sample_weights", lambda: group.forward(*batch, out=memory[2:])),
        ("table 0", lambda: group.backward(table[2:], *batch)),
        ("table 0", lambda: group.gradient(grad, *batch, out=[table])),
        ("grad", lambda: group.gradient(grad, IDS, OFFSETS, np.float32([1, 1]), out=[memory])),
        ("grad", lambda: group.sample_weight_gradient(grad, *batch, out=memory[0, :2])),
        ("0's v", lambda: group.sample_weight_gradient(grad, *batch, out=group.state["v"][0][:2])),
    ):
        with pytest.raises(ArgumentError, match=f"shares memory with .*{other}"):
            call()
    assert everything(group) == before and (memory == 1).all()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
def test_an_op_that_has_run_can_be_copied(copied):
    a, scales = np.ones((16, 32), ml_dtypes.float8_e4m3fn), np.arange(16, dtype=np.float32)
    for spec, run in (
        ("std.gemm", lambda op: op(a, a, scales, scales)),
        ("std.sgd", lambda op: op.tables([(4, 8)], lr=1).forward(IDS, OFFSETS)),
    ):
        want = run(op := opforge.load(spec, emulate=True).op())
        assert run(copied(op)).tobytes() == want.tobytes()

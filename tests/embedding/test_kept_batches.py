"""What a group keeps between calls: a forward's batch, and accumulated gradients."""

import numpy as np
import pytest

from opforge import ArgumentError, DeviceError, Table
from tests.embedding.helpers import arrays, draw, everything, make, ragged
from tests.gemm.support import to_gpu

TABLES = [(50, 24), Table(9, 8, init=1, padding_id=0)]
LENGTHS = {
    "ragged": ragged(2),
    "few_long_bags": [[20_000], [3]],
    "no_ids": [[0, 0], [0, 0]],
}


def twins(emulate):
    return (make(emulate, TABLES, "std.sgd", {"weighted": True}) for _ in range(2))


@pytest.mark.parametrize("presort", [False, True])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_the_caller_may_refill_its_arrays_after_forward(emulate, lengths, presort):
    group, plain = twins(emulate)
    batch, grad = draw(np.random.default_rng(0), group, LENGTHS[lengths])
    for accumulate in (False, True, False):
        buffers = [array.copy() if emulate else to_gpu(array) for array in arrays(batch)]
        group.forward(*buffers, presort=presort)
        for buffer in buffers:
            buffer[:] = 1
        expected = plain.sample_weight_gradient(grad, *arrays(batch))
        np.testing.assert_array_equal(group.sample_weight_gradient(grad), expected)
        group.backward(grad, accumulate=accumulate)
        plain.backward(grad, *arrays(batch), accumulate=accumulate)
    assert everything(group) == everything(plain)


def test_a_refused_forward_leaves_no_batch():
    group, plain = twins(True)
    batch, grad = draw(np.random.default_rng(0), group, ragged(2))
    group.forward(*arrays(batch))
    with pytest.raises(ArgumentError, match="ids has dtype"):
        group.forward(batch.ids.astype(float), *arrays(batch)[1:])
    with pytest.raises(ArgumentError, match="no forward is waiting"):
        group.backward(grad)
    assert everything(group) == everything(plain)


def test_a_failed_backward_can_be_repeated_and_loses_nothing(monkeypatch):
    def full(*_):
        raise DeviceError("out of memory")

    group, plain = twins(True)
    for seed in range(3):
        batch, grad = draw(np.random.default_rng(seed), group, ragged(2))
        for each in (group, plain):
            each.forward(*arrays(batch))
        with pytest.raises(ArgumentError, match="grad has shape"):
            group.backward(grad[1:])
        with monkeypatch.context() as patch, pytest.raises(DeviceError):
            patch.setattr(group._engine, "update", full)
            group.backward(grad)
        for each in (group, plain):
            each.backward(grad, accumulate=seed < 2)
    assert group.step == 1 and everything(group) == everything(plain)

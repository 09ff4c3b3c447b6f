"""The check that a benchmark makes before it times an embedding."""

import numpy as np
import pytest

import opforge
from opforge.bench import spot_check as checking
from tests.embedding.test_update_inputs import SEEING


class OnDevice(np.ndarray):
    def get(self):
        return np.asarray(self)


@pytest.fixture
def check(monkeypatch):
    """Row 0 gets three gradients that cancel but for 1e-8, which f32 loses."""

    def rows(group, table, chosen):
        taken = {name: [arrays[table][chosen]] for name, arrays in group.state.items()}
        return [group.weights[table][chosen]], taken

    def run(kernels_see, group=None, ids=(0, 0, 0, 1), offsets=range(5)):
        group = group or opforge.load("std.adam", emulate=True).op().tables([(4, 8)], lr=0.01)
        forward, backward = group.forward, group.backward
        monkeypatch.setattr(checking, "_rows", rows)
        monkeypatch.setattr(group, "forward", lambda *batch: forward(*batch).view(OnDevice))
        monkeypatch.setattr(group, "backward", lambda grad: backward(kernels_see(grad)))
        batch = np.array(ids).view(OnDevice), np.array(offsets).view(OnDevice), None
        grad = np.float32([1, 1e-8, -1, 2])[:, None] * np.ones(8, np.float32)
        results = checking.spot_check(group, batch, grad.view(OnDevice))
        return {result.name.split()[0] for result in results if not result.ok}

    return run


def test_a_sum_that_cancels_is_not_wrong(check):
    assert check(lambda grad: grad) == set()


def test_a_sample_keeps_whole_bags_and_each_rows_count_and_noise(check, monkeypatch):
    monkeypatch.setattr(checking, "_ROWS", 3)
    monkeypatch.setattr(checking, "_MOST_LOOKUPS", 12)
    group = opforge.loads(SEEING, emulate=True).op(pooling="max").tables([(40, 8)], lr=0.1, seed=4)
    ids = np.random.default_rng(0).integers(20, 40, 24)
    assert check(lambda grad: grad, group, ids, range(0, 25, 6)) == set()


def test_a_gradient_that_is_slightly_off_is(check):
    assert check(lambda grad: grad * np.float32(1.001)) >= {"m", "v"}

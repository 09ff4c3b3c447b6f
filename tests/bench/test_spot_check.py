"""The check that a benchmark makes before it times an embedding."""

import numpy as np
import pytest

import opforge
from opforge.bench import spot_check as checking


class OnDevice(np.ndarray):
    def get(self):
        return np.asarray(self)


@pytest.fixture
def check(monkeypatch):
    """Row 0 gets three gradients that cancel but for 1e-8, which f32 loses."""

    def rows(group, table, chosen):
        taken = {name: [arrays[table][chosen]] for name, arrays in group.state.items()}
        return [group.weights[table][chosen]], taken

    def run(kernels_see):
        group = opforge.load("std.adam", emulate=True).op().tables([(4, 8)], lr=0.01)
        forward, backward = group.forward, group.backward
        monkeypatch.setattr(checking, "_rows", rows)
        monkeypatch.setattr(group, "forward", lambda *batch: forward(*batch).view(OnDevice))
        monkeypatch.setattr(group, "backward", lambda grad: backward(kernels_see(grad)))
        batch = np.array([0, 0, 0, 1]).view(OnDevice), np.arange(5).view(OnDevice), None
        grad = np.float32([1, 1e-8, -1, 2])[:, None] * np.ones(8, np.float32)
        results = checking.spot_check(group, batch, grad.view(OnDevice))
        return {result.name.split()[0] for result in results if not result.ok}

    return run


def test_a_sum_that_cancels_is_not_wrong(check):
    assert check(lambda grad: grad) == set()


def test_a_gradient_that_is_slightly_off_is(check):
    assert check(lambda grad: grad * np.float32(1.001)) >= {"m", "v"}

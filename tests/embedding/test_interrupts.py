"""An interrupted call leaves a group as it was before the call, or as it is after it."""

from functools import cache

import numpy as np
import pytest

from opforge import Table
from tests.concurrency import Interrupt, check_all_or_nothing
from tests.embedding.helpers import everything, make

ROWS, DIM = 200, 8
RNG = np.random.default_rng(0)
START = RNG.standard_normal((ROWS, DIM), np.float32)
GRAD = RNG.standard_normal((2, DIM), np.float32)
FIRST, SECOND = ((RNG.permutation(ROWS)[:40], np.array([0, 3, 40])) for _ in range(2))
CALLS = {
    "forward": lambda group: group.forward(*SECOND, presort=True),
    "prefetch": lambda group: group.prefetch(*SECOND),
    "backward": lambda group: group.backward(GRAD, *SECOND),
    "accumulate": lambda group: group.backward(GRAD, *SECOND, accumulate=True),
    "gradient": lambda group: group.gradient(GRAD, *SECOND),
    "set": lambda group: group.set(lr=0.5, eps=0.25),
    "write": lambda group: group.write(0, -START),
    "flush": lambda group: group.flush(),
}


@cache
def cached_group():
    """Its cache has fewer rows than two batches, so that each lookup evicts trained ones."""
    return make(True, [Table(ROWS, DIM, placement="cached")], cache_bytes=2500)


def start(group):
    group.write(0, START), group.write(0, np.zeros(ROWS), "v"), group.set(lr=0.1, eps=0.01)
    group.step = 0
    group.forward(*FIRST), group.backward(GRAD)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_happens_whole_or_not_at_all(call):
    group = cached_group()

    def prepare():
        start(group)
        group.backward(GRAD, *FIRST, accumulate=True)

    def outcome():
        left = everything(group), group.step, group.parameters
        memory = np.zeros((50, DIM), np.float32)
        group.forward(*SECOND, out=memory[:2]), group.backward(GRAD)
        return left, memory.tobytes(), everything(group)

    check_all_or_nothing(prepare, lambda: CALLS[call](group), outcome)


def test_a_checkpoint_after_an_interrupt_has_every_finished_update(tmp_path, monkeypatch):
    group, resumed = cached_group(), make(True, [(ROWS, DIM)])
    start(group)
    expected, submit = everything(group), group._device.submit
    start(group)

    def interrupting(commands):
        monkeypatch.undo()
        submit(commands)
        raise Interrupt

    monkeypatch.setattr(group._device, "submit", interrupting)
    with pytest.raises(Interrupt):
        group.forward(*SECOND)
    group.save(tmp_path / "last"), resumed.load(tmp_path / "last")
    assert everything(resumed) == expected and resumed.step == 1

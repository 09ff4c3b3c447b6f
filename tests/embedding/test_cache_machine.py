"""Any order of calls on cached tables, against plain arrays. All values are small integers."""

import copy

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from opforge import Table
from tests.embedding.helpers import make

SPEC = """
optimizer tally() {
  state total[d]: f32 = 0
  state seen: i32 = 0
  total'[d] = total[d] + g[d]
  seen' = seen + 1
  w'[d] = w[d] - g[d] * seen'
}"""
ROWS, DIM, BAGS = (40, 25), 8, 3
SEEDS, TABLE = st.integers(0, 2**16), st.integers(0, 1)


def batch_of(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, rng.choice([3, 12]), (2, BAGS))
    ids = [rng.integers(0, rows, n.sum()) for rows, n in zip(ROWS, lengths, strict=True)]
    return np.concatenate(ids), np.concatenate([[0], lengths.cumsum()])


def slow_fork(memory):
    """A side stream at its worst: what it writes is garbage until it is joined."""
    lines = [view for pool in memory.lines for name, view in pool.items() if "line_" in name]
    hosts = [array for arrays in memory.arrays.values() for array in arrays]
    stores = [array.reshape(-1).view(np.uint8) for array in hosts + [v.host_array() for v in lines]]

    def forked(stream, work):
        before, late = [], []

        def look():
            before.extend(store.copy() for store in stores)

        def hide():
            late.extend((s, s != old, s[s != old]) for s, old in zip(stores, before, strict=True))
            for store, changed, _ in late:
                store[changed] = 0x7F

        def join():
            for store, changed, values in late:
                store[changed] = values

        return [(look,), *work(stream), (hide,)], join

    return forked


def machine(emulate, path, monkeypatch, totals):
    class Machine(RuleBasedStateMachine):
        group = None

        @initialize(cache_bytes=st.sampled_from([700, 1500, 3000, 10**6]))
        def start(self, cache_bytes):
            self.model = {
                None: [np.arange(rows * DIM).reshape(rows, DIM) % 97.0 for rows in ROWS],
                "total": [np.zeros((rows, DIM)) for rows in ROWS],
                "seen": [np.zeros(rows) for rows in ROWS],
            }
            tables = [Table(*w.shape, init=w, placement="cached") for w in self.model[None]]
            self.group = make(emulate, tables, SPEC, cache_bytes=cache_bytes)
            self.open = self.saved = None
            self.announced = []
            if emulate:
                device = self.group._device
                monkeypatch.setattr(device, "forked", slow_fork(self.group._memory))
                monkeypatch.setattr(device, "wait_command", lambda join, _: (join,))

        def bags(self, batch):
            ids, offsets = batch
            return [(*divmod(i, BAGS), ids[offsets[i] : offsets[i + 1]]) for i in range(2 * BAGS)]

        @rule(seed=SEEDS)
        def prefetch(self, seed):
            self.announced.append(batch_of(seed))
            self.group.prefetch(*self.announced[-1])

        @rule(seed=SEEDS, announced=st.booleans())
        def forward(self, seed, announced):
            self.open = self.announced.pop(0) if announced and self.announced else batch_of(seed)
            out = self.group.forward(*self.open).reshape(BAGS, 2, DIM)
            for table, bag, ids in self.bags(self.open):
                np.testing.assert_array_equal(out[bag, table], self.model[None][table][ids].sum(0))

        @rule(seed=SEEDS, other=st.booleans())
        def backward(self, seed, other):
            given = batch_of(seed) if other or self.open is None else ()
            grad = np.random.default_rng(seed).integers(-2, 3, (BAGS, 2, DIM)).astype(np.float32)
            self.group.backward(grad.reshape(BAGS, -1), *given)
            sums = {}
            for table, bag, ids in self.bags(given or self.open):
                for row in ids:
                    sums[table, row] = sums.get((table, row), 0) + grad[bag, table]
            for (table, row), g in sums.items():
                self.model["total"][table][row] += g
                self.model["seen"][table][row] += 1
                self.model[None][table][row] -= g * self.model["seen"][table][row]
            self.open = self.open if given else None

        @rule(seed=SEEDS)
        def step(self, seed):
            self.forward(seed, True)
            self.prefetch(seed + 1)
            self.backward(seed, False)

        @rule(table=TABLE, state=st.sampled_from([None, "total", "seen"]))
        def read(self, table, state):
            np.testing.assert_array_equal(self.group.read(table, state), self.model[state][table])

        @rule(table=TABLE, value=st.integers(0, 9))
        def write(self, table, value):
            self.model[None][table][::3] = value
            self.group.write(table, self.model[None][table])

        @rule()
        def save(self):
            self.group.save(path)
            self.saved = copy.deepcopy(self.model)

        @precondition(lambda self: self.saved)
        @rule()
        def load(self):
            self.group.load(path)
            self.model, self.open = copy.deepcopy(self.saved), None

        def teardown(self):
            if self.group:
                totals.append(self.group.cache_stats())
                for state in self.model:
                    self.read(0, state), self.read(1, state)

    return Machine


@pytest.mark.filterwarnings("ignore::hypothesis.errors.HypothesisWarning")
def test_any_order_of_calls_matches_plain_arrays(emulate, tmp_path, monkeypatch):
    totals = []
    run_state_machine_as_test(
        machine(emulate, tmp_path / "file", monkeypatch, totals),
        settings=settings(max_examples=20, stateful_step_count=30, phases=[Phase.generate]),
    )
    assert np.sum(totals, axis=0).min() > 0  # Every kind of event has happened.

"""Lookups and GEMMs from any thread are right, and updates take turns. First calls race too."""

import numpy as np

import opforge
from opforge import Table
from tests.concurrency import together
from tests.embedding.helpers import make

ROWS, DIM = 64, 8
NUMBERED = np.arange(ROWS, dtype=np.float32)[:, None].repeat(DIM, 1)


def test_lookups(emulate):
    group = make(emulate, [Table(ROWS, DIM, init=NUMBERED)])

    def look_up(thread):
        rng = np.random.default_rng(thread)
        for size in rng.integers(1, 50, 30):
            ids = rng.integers(0, ROWS, size)
            np.testing.assert_array_equal(group.forward(ids, np.arange(size + 1)), NUMBERED[ids])

    together(look_up)


def test_each_thread_s_backward_is_for_its_own_forward(emulate):
    table = Table(ROWS, DIM, init=0, placement="cached")
    group = make(emulate, [table], "std.sgd", lr=1, cache_bytes=2000)

    def train(thread):
        ids = np.arange(thread, ROWS, 4)
        for step in range(10):
            rows = group.forward(ids, np.arange(len(ids) + 1))
            assert (rows == -step * (thread + 1)).all()
            group.backward(np.full_like(rows, thread + 1))

    together(train)
    np.testing.assert_array_equal(group.read(0), -10 * (NUMBERED % 4 + 1))
    assert group.step == 40


def test_gemms_and_quantizers(emulate):
    gemm = opforge.load("std.gemm", emulate=emulate).op()
    quantize = opforge.load("std.quantize_row", emulate=emulate).op(x_format="f32")

    def multiply(thread):  # K is no multiple of 16, so the GEMM has scratch.
        a, w = np.random.default_rng(thread).integers(-1, 2, (2, 16, 36)).astype(np.float32)
        for _ in range(4):
            (aq, a_scales), (wq, w_scales) = quantize(a), quantize(w)
            found = gemm(aq, wq, a_scales, w_scales).astype(np.float32)
            np.testing.assert_allclose(found, a @ w.T, atol=1e-3)

    together(multiply)

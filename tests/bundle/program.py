"""A user's program, with no compiler, under a release that could not write its kernels.

Its argument is `cpu` or `gpu`.
"""

import sys

import numpy as np
import pytest

import opforge
from opforge.runtime import clang, nvrtc
from opforge.runtime.emulator import compiler
from tests.bundle.support import break_lowering

sys.modules["cuda.bindings.nvrtc"] = sys.modules["ziglang"] = None
for gone in (nvrtc, clang, compiler):
    with pytest.raises(opforge.CompileError):
        gone.identity()
break_lowering(pytest.MonkeyPatch())
emulate, rng = sys.argv[1] == "cpu", np.random.default_rng(0)

sgd = opforge.load("std.sgd", emulate=emulate)
tables = [opforge.Table(50, 8, init=0), opforge.Table(9, 8, init=0, placement="cached")]
group = sgd.op().tables(tables, lr=0.5, strict=True, cache_bytes=1000)
ids, offsets, grad = np.array([1, 1, 3]), np.array([0, 2, 3]), np.ones((1, 16), "f")
group.prefetch(ids, offsets)
group.backward(grad, ids, offsets, accumulate=True)
group.backward(grad, ids, offsets)
assert group.forward(ids, offsets).tolist() == [[-4] * 8 + [-1] * 8]
assert [part.rows.tolist() for part in group.gradient(grad)] == [[1], [3]]
assert group.read(1)[3].tolist() == [-1] * 8
with pytest.raises(
    opforge.MissingKernelError, match=r"lacks a program for sgd .*\(inspect ids=i32"
):
    group.forward(ids.astype(np.int32), offsets)

gemm = opforge.load("std.gemm", emulate=emulate).op()
fp8 = gemm._ir.inputs[0].dtype.numpy
# The first needs padded copies. The last has a shipped tuning entry, which names its compiler.
for m, n, k in [(5, 64, 200), *[(300, 512, 256), (128, 1280, 8192)] * (not emulate)]:
    a, w = (rng.integers(-2, 3, (rows, k)).astype("f") for rows in (m, n))
    y = gemm(a.astype(fp8), w.astype(fp8), np.ones(m, "f"), np.ones(n, "f"))
    np.testing.assert_allclose(y.astype("f"), a @ w.T, rtol=2**-7)
assert "tile_m=" in gemm.schedule(m, n, k) and "the bundle " in gemm.schedule(m, n, k)

x = rng.standard_normal((7, 64), np.float32)
q, scales = opforge.load("std.quantize_row", emulate=emulate).op(x_format="f32")(x)
np.testing.assert_allclose(q.astype("f") * scales[:, None], x, rtol=2**-4, atol=1e-3)
print("done")

"""The simulator itself, and the prelude's conversions and builtins on both kinds of device."""

import numpy as np
import pytest

from opforge import CompileError, DeviceError, Table
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.dtypes import DTYPES
from opforge.dsl.platforms import native
from opforge.lowering.program import one_launch
from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, Source
from opforge.lowering.targets import DEFAULT_TARGET
from opforge.runtime.bound import run
from opforge.runtime.choose import choose_device
from tests.embedding.helpers import make, ragged, train

ARGUMENTS = Record("A", (Field("int*", "out"),))


def launch(body, blocks=1):
    text = f'{ARGUMENTS.declaration}\nextern "C" __global__ void k(A a) {{ {body} }}'
    source = Source("k", DEFAULT_TARGET, (("k", Kernel("k", ARGUMENTS, 64)),), text)
    out = np.zeros((blocks, 64), np.int32)
    run(choose_device(emulate=True), one_launch(source, "k", [blocks]), 0, out=out.ctypes.data)
    return out


def test_a_missing_barrier_gives_wrong_results():
    body = """__shared__ int s[64]; s[threadIdx.x] = threadIdx.x + 100 * blockIdx.x; %s
              a.out[blockIdx.x * 64 + threadIdx.x] = s[63 - threadIdx.x];"""
    want = np.arange(64)[::-1] + np.array([[0], [100]])
    assert np.array_equal(launch(body % "__syncthreads();", 2), want)
    assert not np.array_equal(launch(body % "", 2), want)


def test_a_divergent_shuffle_is_an_error():
    with pytest.raises(DeviceError, match="only some lanes"):
        launch("if (threadIdx.x % 2) a.out[0] = __shfl_xor_sync(~0u, 1, 1);")


def test_a_compiler_error_is_reported():
    with pytest.raises(CompileError, match="nonsense"):
        launch("nonsense;")


@pytest.mark.parametrize("wt", ["f16", "bf16", "e4m3", "e5m2"])
def test_every_code_widens_and_every_midpoint_rounds_as_in_ml_dtypes(emulate, wt):
    dtype = native(DTYPES[wt], choose_device(emulate=emulate).target.name)
    codes = np.arange(256**dtype.size).astype(f"u{dtype.size}").view(dtype.numpy).reshape(-1, 64)
    spec = "optimizer o() { w'[d] = g[d] }\n"
    spec += f"embedding e {{\ntable w[d]: {wt} round nearest\nupdate o\n}}"
    group, ids = make(emulate, [Table(*codes.shape, init=codes)], spec), np.arange(len(codes))
    with np.errstate(all="ignore"):
        values = codes.astype(np.float32)
        np.testing.assert_array_equal(group.forward(ids, np.arange(len(ids) + 1)), values)
        for part in (0, 0.49, 0.5, 0.51):
            stored = (values + np.sign(values) * part * dtype.spacing(values)).astype(np.float32)
            group.backward(stored, ids, np.arange(len(ids) + 1))
            np.testing.assert_array_equal(
                group.read(0).astype("f"), dtype.round(stored).astype("f")
            )


def test_every_builtin_means_what_numpy_says(emulate):
    unary = [b.name for b in BUILTINS.values() if b.typing == "real" and b.arity == 1]
    terms = [f"{name}(x[d])" for name in unary if name.isidentifier()]
    terms += [
        "x[d]^2.5",
        "x[d]^3",
        "floor(-x[d] / 0.3)",
        "-x[d] % 0.7",
        "sign(w[d])",
        "int(-3 * x[d])",
    ]
    terms += [
        "-step // 2",
        "-step % 3",
        "abs(-step) * sign(-step)",
        "clamp(step, 2, 3)",
        "x[d] - -(1 - x[d])",
    ]
    terms += ["if not (x[d] <= 1 or w[d] > 0.5) and step != 1 then 1 else min(x[d], 2)"]
    lines = [f"state s{i}[d]: f32 = 0\ns{i}'[d] = {term}" for i, term in enumerate(terms)]
    spec = (
        "optimizer o() {\nx[d] = abs(w[d]) * 3 + 0.1\nw'[d] = w[d] / 2\n" + "\n".join(lines) + "\n}"
    )
    train(make(emulate, [(9, 4)], spec), ragged(1))

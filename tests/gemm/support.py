"""Inputs, poisoned outputs and bounds that owe nothing to opforge's own reference."""

from importlib.resources import files

import ml_dtypes
import numpy as np

from opforge.api.spec import loads
from opforge.bench.timing import recorded
from opforge.runtime.choose import choose_device

E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
FNUZ = {np.dtype(E4M3): ml_dtypes.float8_e4m3fnuz, np.dtype(E5M2): ml_dtypes.float8_e5m2fnuz}
# A product's error, as a share of the sum of its terms' magnitudes.
BOUND = {"precise": 2.0**-11, "fast": 2.0**-9}

PLAIN = "output y[m, n]: f32\ny[m, n] = sum(k: a[m, k] * w[n, k])"
SWIGLU = """
import std.act (silu)

type fp8 = e4m3
on gfx942 type fp8 = e4m3fnuz because "its matrix cores use FNUZ"

gemm swiglu {
  input a[m, k], wg[n, k], wu[n, k]: fp8
  input sa[m], sg[n], su[n]: f32
  input bg[n], bu[n]: bf16
  output y[m, n]: fp8
  output sy[m]: f32
  gate[m, n] = sum(k: a[m, k] * sa[m] * wg[n, k] * sg[n]) + bg[n]
  up[m, n] = sum(k: a[m, k] * sa[m] * wu[n, k] * su[n]) + bu[n]
  z[m, n] = silu(gate[m, n]) * up[m, n]
  sy[m] = max(max(n: abs(z[m, n])), 1e-12) / largest(fp8)
  y[m, n] = z[m, n] / sy[m]
}

schedule swiglu on sm_90 {
  tune tile_m in {64, 128}
  tune tile_n in {64, 128}
  tune stages in {3, 4, 5}
  require smem <= smem_limit because "tiles must fit shared memory"
  key bucket(m), n, k
}
"""
RESIDUAL = """gemm residual {
  input a[m, k], w[n, k]: e4m3
  input r[m, n]: bf16
  output y[m, n]: bf16
  accumulate fast
  y[m, n] = sum(k: a[m, k] * w[n, k]) + r[m, n]
}"""
BLOCK_SWIGLU = SWIGLU.replace("sy[m]", "sy[m, n // 128]")


def gemm(body, emulate=True, target=None, params="", **knobs):
    """An op with the operands a and w, and a schedule that allows only `knobs`."""
    text = f"gemm g{params} {{\ninput a[m, k], w[n, k]: e4m3\n{body}\n}}\n"
    if knobs:
        tunes = "".join(f"tune {knob} in {{{value}}}\n" for knob, value in knobs.items())
        text += f"schedule g {{\n{tunes}}}\n"
    return loads(text, emulate=emulate, target=target).op()


def pinned(spec, knobs, emulate=False, target=None, **variant):
    """A standard spec with a schedule that allows only `knobs`."""
    text = (files("opforge") / "specs" / f"{spec.removeprefix('std.')}.op").read_text()
    tunes = "".join(f"tune {knob} in {{{value}}}\n" for knob, value in knobs.items())
    text = text.replace("  require", f"{tunes}require")
    return loads(text, emulate=emulate, target=target).op(**variant)


def normal(seed, shape, dtype=E4M3):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def whole(seed, shape, dtype=E4M3):
    """Small integers, whose products add up exactly in every mode."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32).astype(dtype)


def scales(seed, shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).uniform(0.05, 0.3, shape)).astype(dtype)


def wide(*arrays):
    return [np.asarray(array).astype(np.float64) for array in arrays]


def product(a, w):
    a, w = wide(a, w)
    return a @ w.T


def spread(blocks, sizes, shape):
    """A value for each block, repeated over its block."""
    for axis, size in enumerate(sizes):
        blocks = np.repeat(blocks, size, axis)
    return blocks[: shape[0], : shape[1]].astype(np.float64)


def format_on(device, dtype):
    return FNUZ.get(np.dtype(dtype), dtype) if device.target.name == "gfx942" else dtype


def largest(op, dtype=E4M3):
    return float(ml_dtypes.finfo(format_on(op._device, dtype)).max)


def native(device, array):
    """The same values in the device's formats. Those of the tests fit either."""
    dtype = format_on(device, array.dtype)
    return array if dtype == array.dtype else array.astype(np.float32).astype(dtype)


def call(op, *arrays, **named):
    return op(*(native(op._device, array) for array in arrays), **named)


def to_gpu(array):
    import cupy

    array = native(choose_device(emulate=False), array)
    return cupy.asarray(array.view(np.uint8) if array.itemsize == 1 else array)


def to_torch(op, fp8):
    import torch

    fp8 = native(op._device, fp8)
    return torch.tensor(fp8.view(np.uint8)).cuda().view(getattr(torch, fp8.dtype.name))


def run(op, inputs, outputs, **params):
    """`outputs` holds shapes and dtypes. Each lies between guards, and starts as NaN."""
    on_gpu, guard = op._device.gpu is not None, 64
    outputs = [(shape, format_on(op._device, dtype)) for shape, dtype in outputs]
    inputs = [native(op._device, array) for array in inputs]
    buffers = [np.full(int(np.prod(shape)) + 2 * guard, np.nan, dtype) for shape, dtype in outputs]
    placed = [to_gpu(buffer) for buffer in buffers] if on_gpu else buffers
    out = [p[guard:-guard].reshape(shape) for p, (shape, _) in zip(placed, outputs, strict=True)]
    op(*(map(to_gpu, inputs) if on_gpu else inputs), out=tuple(out), **params)
    results = []
    for buffer, (shape, dtype) in zip(placed, outputs, strict=True):
        (values,) = wide(buffer.get().view(dtype) if on_gpu else buffer)
        assert np.isnan(values[:guard]).all() and np.isnan(values[-guard:]).all()
        results.append(values[guard:-guard].reshape(shape))
    return results if len(results) > 1 else results[0]


def check_exact(op, m, n, k):
    """Of an op that stores its one product in f32."""
    a, w = whole(0, (m, k)), whole(1, (n, k))
    np.testing.assert_array_equal(run(op, [a, w], [((m, n), np.float32)]), product(a, w))


def replay_chain(work, times):
    """In one graph, where each kernel may start before the last has ended."""
    recorded(lambda: [work() for _ in range(times)])()


def assert_close(got, want, dtype=np.float32, slack=0.0):
    """Within `slack`, a few roundings of f32 and one of `dtype`."""
    info = ml_dtypes.finfo(dtype)
    relative = float(info.eps) / 2 + 2.0**-20
    allowed = relative * (np.abs(want) + slack) + float(info.smallest_subnormal) / 2 + slack
    assert got.shape == np.shape(want)
    wrong = ~(np.abs(got - want) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} wrong, the first at {np.argwhere(wrong)[0]}"

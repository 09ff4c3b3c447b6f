"""Quantizers against formulas that owe nothing to opforge's own reference."""

import re

import numpy as np
import pytest

from opforge import ArgumentError, SpecError, load, loads
from opforge.bundle.usage import Usage, tensor_programs
from opforge.cli import main
from opforge.lowering.quantizer import emit
from opforge.lowering.quantizer.plan import plan
from opforge.lowering.targets import TARGETS
from opforge.runtime import nvrtc
from opforge.verify.tensors import verify
from tests.gemm.support import (
    BF16,
    E4M3,
    E5M2,
    assert_close,
    largest,
    normal,
    run,
    scales,
    to_gpu,
    wide,
)
from tests.gemm.test_builds import machine_code

REGIONS = {"tensor": (None, None), "row": (1, None), "1x128": (1, 128), "128x128": (128, 128)}


def check(op, kind, x, fp8=E4M3, **bound):
    limit, (values,) = largest(op, fp8), wide(x)
    if bound.get("bound", np.inf) == np.inf:
        values[np.isinf(values)] = np.nan
    cuts = [
        [slice(at, at + step) for at in range(0, size, step)] if step else [slice(None)]
        for size, step in zip(x.shape, REGIONS[kind], strict=True)
    ]
    want_q, want_s = np.empty(x.shape), np.empty(list(map(len, cuts)))
    for i, j in np.ndindex(want_s.shape):
        part = values[cuts[0][i], cuts[1][j]]
        top = min(np.nanmax(abs(part), initial=0), bound.get("bound", np.finfo("f").max))
        want_s[i, j] = max(float(top), 1e-12) / limit
        want_q[cuts[0][i], cuts[1][j]] = np.clip(part / want_s[i, j], -limit, limit)
    shape = tuple(len(cut) for cut, step in zip(cuts, REGIONS[kind], strict=True) if step)
    q, s = run(op, [x], [(x.shape, fp8), (shape, np.float32)], **bound)
    assert_close(s, want_s.reshape(shape))
    np.testing.assert_array_equal(np.isnan(q), np.isnan(values))
    assert_close(np.nan_to_num(q), np.nan_to_num(want_q), fp8, slack=1e-6 * abs(np.nan_to_num(q)))
    return q


@pytest.mark.parametrize("kind", REGIONS)
def test_zeros_outliers_and_nan(where, kind):
    op = load(f"std.quantize_{kind}", **where).op()
    x = normal(0, (131, 328), BF16) * scales(1, (131, 1), BF16)
    x[5], x[7, 300], x[130, 1] = 0, np.nan, -900
    assert not check(op, kind, x)[5].any()
    x[9, 9] = np.inf
    q = check(op, kind, x, bound=0.5)
    assert (q[130, 1], q[9, 9]) == (-largest(op), largest(op))
    assert not check(op, kind, np.zeros_like(x)).any()


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("kind", REGIONS)
def test_with_no_bound_an_infinity_is_nan_and_spoils_nothing_else(where, kind):
    op, x = load(f"std.quantize_{kind}", **where).op(), normal(0, (131, 328), BF16)
    x[0, 0], x[130, 327], x[64] = np.inf, -np.inf, np.inf
    for bound in ({}, {"bound": np.inf}):
        assert np.isnan(check(op, kind, x, **bound)).sum() == 2 + 328
    x[1, 1], x.view(np.uint16)[2, 2] = -3e38, 0x7F81  # The second is a signalling NaN.
    assert check(op, kind, x)[1, 1] == -largest(op)


@pytest.mark.parametrize("kind", REGIONS)
def test_empty_tiny_and_odd_sizes(where, kind):
    op = load(f"std.quantize_{kind}", **where).op(x_format="f32", q_format="e5m2")
    for shape in [(0, 8), (3, 0), (1, 1), (130, 131)]:
        check(op, kind, normal(0, shape, np.float32), E5M2)


@pytest.mark.parametrize("columns", [3584, 20_000, 40_008])
def test_long_rows(where, columns):
    op = load("std.quantize_row", **where).op(x_format="f16")
    x = normal(0, (3, columns), np.float16)
    x[1, -1] = 50
    check(op, "row", x)


def test_misaligned_and_wrong_arrays(where):
    op, flat = load("std.quantize_row", **where).op(), normal(0, 257, BF16)
    emulate = where["emulate"]
    q, _ = op((flat if emulate else to_gpu(flat))[1:].reshape(4, 64))
    want, _ = op(flat[1:].reshape(4, 64).copy())
    np.testing.assert_array_equal(q.view(np.uint8) if emulate else q.get(), want.view(np.uint8))
    with pytest.raises(ArgumentError, match="x has the strides"):
        op(flat[1:].reshape(4, 64).T)


@pytest.mark.parametrize(
    ("cell", "over"),
    [
        ("[n // 24, m]", "{0}(n: {1})"),
        ("[m // 7]", "{0}(n: {0}(m: {1}))"),
        ("[n // 128]", "{0}(m: {0}(n: {1}))"),
    ],
)
def test_a_users_equations(where, cell, over):
    text = f"""quantizer centred(gain = 2) {{
      input g[n], r[m], c[n // 40, m], t[n, m // 2], x[m, n], one: f32
      input u[m, n]: bf16
      output q[m, n]: e4m3
      output kept[m, n]: f16
      output s{cell}, mid{cell}: f32
      kept[m, n] = x[m, n] * g[n] * r[m] + u[m, n] * c[n // 40, m] + t[n, m // 2]
      mid{cell} = {over.format("mean", "kept[m, n]")}
      s{cell} = one * gain * {over.format("max", f"abs(kept[m, n] - mid{cell})")} / 100
      q[m, n] = (kept[m, n] - mid{cell}) / s{cell}
    }}"""
    assert all(result.ok for result in verify(loads(text, **where).op(), None, {}, 0))


def test_a_given_scale_needs_no_reduction(where):
    text = "quantizer c { input x[i, j], s: f32; output q[i, j]: e4m3; q[i, j] = x[i, j] / s }"
    x, op = normal(0, (70, 200), np.float32), loads(text, **where).op()
    assert_close(run(op, [x, np.array(0.25, "f")], [(x.shape, E4M3)]), 4.0 * x, E4M3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("output q[m, n]: i8; q[m, n] = x[m, n]", "cannot hold a real"),
        ("output s: f32; s = 1 }\nschedule q {", "nothing to tune"),
    ],
)
def test_what_the_kernels_cannot_do_is_refused(body, message):
    with pytest.raises(SpecError, match=message):
        loads(f"quantizer q {{ input x[m, n]: f32; {body} }}")


@pytest.mark.parametrize("kind", REGIONS)
def test_machine_code(kind):
    op = load(f"std.quantize_{kind}").op()
    binary = nvrtc.compile_source(emit.source(plan(op._described, TARGETS["sm_90"])))
    code = machine_code(binary)
    assert re.search(r"LDG\S*\.128", code) and not re.search(r"\b(LDL|STL|LDG\S*U16)\b", code)
    assert "fmaxf(of_abs(v_), 0.0f)" in op.source()
    assert code.count("Function :") == (2 if kind == "tensor" else 1)
    assert nvrtc.compile_source(emit.source(plan(op._described, TARGETS["sm_80"])))


@pytest.mark.parametrize("spec", ["quantize_128x128", "gemm_128x128", "swiglu"])
def test_run_command(where, spec):
    target = ["--target", where["target"]] if "target" in where else []
    assert main(["run", f"std.{spec}", *target, *["--emulate"] * where["emulate"]]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", REGIONS)
@pytest.mark.nvidia
def test_graph_replay_past_two_to_the_31(kind):
    import cupy

    op = load(f"std.quantize_{kind}", emulate=False).op(x_format="f16")
    tail, x = normal(0, (128, 8192), np.float16), cupy.zeros((2**18 + 128, 8192), np.float16)
    out = op(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        op(x, out=out)
        graph = stream.end_capture()
    x[-128:].set(tail)
    graph.launch()
    np.testing.assert_array_equal(out[0][-128:].get(), op(tail)[0].view(np.uint8))


@pytest.mark.parametrize("kind", REGIONS)
@pytest.mark.parametrize("bound", [0, -1, -np.inf, 1e-60])
def test_a_bound_that_is_not_above_zero_is_refused(kind, bound):
    with pytest.raises(ArgumentError, match=r"refuses bound=.*largest magnitude"):
        load(f"std.quantize_{kind}", emulate=True).op()(normal(0, (2, 8), BF16), bound=bound)


def test_rows_of_many_lengths_share_few_kernels():
    usage = Usage(shapes=[(range(16, 17), range(n, n + 1)) for n in range(1, 4001, 7)])
    needed = tensor_programs(load("std.quantize_row", emulate=True).op(), usage, False)
    assert 0 < len({source for each in needed for source in each.program.modules}) <= 18

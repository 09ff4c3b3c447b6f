"""Inputs and outputs whose rows lie apart, and outputs that take an input's place."""

import numpy as np
import pytest

from opforge import ArgumentError, load, loads
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.program import program
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.program import aligned_inputs, call_inputs
from opforge.lowering.targets import TARGETS
from opforge.runtime.compilers import toolchain_for
from opforge.runtime.launches import launches
from tests.gemm.support import BF16, RESIDUAL, gemm, native, normal, product, scales, to_gpu, whole
from tests.gemm.test_subscripts import DOWN, UP, down, down_case, up_case
from tests.quantizer.test_blocks_within import NORM_THEN_BLOCKS

EXPERTS = """gemm experts {
  input a[m, k], wg[g, n, k], wu[g, n, k]: e4m3
  input sw[g, n // 16, k // 128], r[m, n]: f32
  input sizes[g]: i32
  output y[m, n]: f32
  group m by sizes
  gate[m, n] = sum(k: a[m, k] * wg[g, n, k] * sw[g, n // 16, k // 128])
  y[m, n] = gate[m, n] + 100 * sum(k: a[m, k] * wu[g, n, k]) + r[m, n]
}"""


def placed(op, array):
    return native(op._device, array).copy() if op._device.gpu is None else to_gpu(array)


def bytes_of(array):
    return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.get()).view(
        np.uint8
    )


def within(op, array, margin):
    """The same values as a view, and the array of sevens that it lies in."""
    if array.ndim < 2:
        return placed(op, array), None
    around = np.full([size + 2 * margin for size in array.shape], 7, np.float32).astype(array.dtype)
    inner = tuple(slice(margin, margin + size) for size in array.shape)
    around[inner] = array
    return (around := placed(op, around))[inner], around


def check_views(op, arrays, margin):
    """Views give the bits that dense arrays give, and nothing around an output is written."""
    results = op(*(native(op._device, array) for array in arrays))
    results = results if isinstance(results, tuple) else (results,)
    outs = [within(op, np.full_like(result, 5), margin) for result in results]
    op(*(within(op, array, margin)[0] for array in arrays), out=[view for view, _ in outs])
    for (view, around), result in zip(outs, results, strict=True):
        want, want_around = within(op, result, margin)
        got, want = (view, want) if around is None else (around, want_around)
        np.testing.assert_array_equal(bytes_of(got), bytes_of(want))


@pytest.mark.parametrize("margin", [16, 3])
def test_every_tensor_of_a_grouped_gemm(where, margin):
    m, n, k, sizes = 150, 48, 256, np.array([70, 0, 75], np.int32)
    weights = [whole(seed, (3, n, k)) for seed in (1, 2)]
    arrays = [
        whole(0, (m, k)),
        *weights,
        whole(3, (3, 3, 2), np.float32),
        whole(4, (m, n), np.float32),
    ]
    check_views(loads(EXPERTS, **where).op(), [*arrays, sizes], margin)


def test_with_no_groups_a_view_is_zeroed(emulate):
    arrays = [
        whole(0, (4, 128)),
        *[whole(1, (0, 16, 128))] * 2,
        scales(0, (0, 1, 1)),
        scales(0, (4, 16)),
    ]
    check_views(loads(EXPERTS, emulate=emulate).op(), [*arrays, np.zeros(0, np.int32)], 16)


@pytest.mark.parametrize("m", [5, 200])
def test_a_dense_gemm(emulate, m):
    arrays = [whole(0, (m, 144)), whole(1, (272, 144)), whole(2, (m, 272), BF16)]
    check_views(loads(RESIDUAL, emulate=emulate).op(), arrays, 16)


def test_a_batch(emulate):
    op = load("std.gemm_batched", emulate=emulate).op()
    arrays = [whole(0, (3, 70, 32)), whole(1, (3, 32, 32)), scales(2, (3, 70)), scales(3, (3, 32))]
    check_views(op, arrays, 16)
    interleaved = placed(op, arrays[0].transpose(1, 0, 2).copy()).transpose(1, 0, 2)
    got = op(interleaved, *(placed(op, array) for array in arrays[1:]))
    np.testing.assert_array_equal(
        bytes_of(got), bytes_of(op(*(native(op._device, x) for x in arrays)))
    )


def test_gathers_and_scatters(emulate):
    check_views(loads(UP, emulate=emulate).op(), up_case()[0], 16)
    check_views(loads(DOWN, emulate=emulate).op(), down_case(), 3)


def test_a_quantizer(where):
    arrays = [normal(0, (5, 264), BF16), normal(1, (5, 264), BF16), normal(2, 264, BF16)]
    check_views(loads(NORM_THEN_BLOCKS, **where).op(), arrays, 16)


def test_hoppers_tensor_maps_describe_the_halves_of_a_packed_weight():
    op, sizes = loads(EXPERTS, emulate=True).op()._ir, Sizes(4096, 512, 256, 8)
    inputs = aligned_inputs(op, sizes) | {"processors": 132, "y_stride0": 640}
    inputs |= {"wu_stride0": 1024 * 272, "wu_stride1": 272}
    made = program(plan(op.with_strides(["wu", "y"]), TARGETS["sm_90"], sizes), inputs, True)
    ((_, launch),) = launches(made, inputs)
    values = launch["values"]
    assert (values["wg_map"]["shape"], values["wg_map"]["pitch"]) == ([8 * 512, 256], 256)
    assert (values["wu_map"]["shape"], values["wu_map"]["pitch"]) == ([7 * 1024 + 512, 256], 272)
    assert values["wu_rows"] == 1024 and "corner.g * p.wu_rows" in made.modules[-1].text
    assert {x["pitch"] for name, x in values.items() if name.startswith("y_map")} == {4 * 640}


@pytest.mark.parametrize("m", [5, 200])
def test_a_residual_is_updated_in_place(where, m):
    op, a, w = loads(RESIDUAL, **where).op(), whole(0, (m, 32)), whole(1, (272, 32))
    r = placed(op, before := whole(2, (m, 272), BF16))
    assert op(placed(op, a), placed(op, w), r, out=r) is r
    np.testing.assert_array_equal(bytes_of(r), bytes_of((product(a, w) + before).astype(BF16)))


def test_so_are_a_quantizers_and_a_scattered_sums(emulate):
    op = loads(NORM_THEN_BLOCKS, emulate=emulate).op()
    x, r, gain = (
        placed(op, normal(at, shape, BF16)) for at, shape in enumerate([(5, 264), (5, 264), 264])
    )
    for want, got in zip(op(x, r, gain), op(x, r, gain, out=(r, None, None)), strict=True):
        np.testing.assert_array_equal(bytes_of(got), bytes_of(want))
    op, arrays = loads(DOWN, emulate=emulate).op(), down_case()
    given = [placed(op, array) for array in arrays]
    op(*given, out=given[3])
    np.testing.assert_array_equal(bytes_of(given[3]), bytes_of(down(*arrays).astype(np.float32)))


@pytest.mark.parametrize(
    "rest",
    [
        "y[m, n] = p[m, n] + r[m, n] + r[m, max(n - 1, 0)]",
        "output s[n]: f32\ny[m, n] = p[m, n] + r[m, n]\ns[n] = sum(m: r[m, n])",
    ],
)
def test_an_input_that_is_read_again_is_not_overwritten(rest):
    op = gemm(
        f"input r[m, n]: f32\noutput y[m, n]: f32\np[m, n] = sum(k: a[m, k] * w[n, k])\n{rest}"
    )
    a, r = whole(0, (16, 16)), np.zeros((16, 16), np.float32)
    with pytest.raises(ArgumentError, match="shares memory with r"):
        op(a, a, r, out=(r, None)[: len(op.outputs)])


def test_views_of_one_buffer_must_share_no_element():
    op, a = loads(RESIDUAL, emulate=True).op(), whole(0, (16, 16))
    both = np.zeros((16, 32), BF16)
    op(a, a, both[:, :16], out=both[:, 16:])
    np.testing.assert_array_equal(both[:, 16:].astype(float), product(a, a))
    with pytest.raises(ArgumentError, match="shares memory with r"):
        op(a, a, both[:, :16], out=both[:, 8:24])
    rows = np.lib.stride_tricks.as_strided(both.view(np.uint16), (16, 16), (8, 2)).view(BF16)
    with pytest.raises(ArgumentError, match="out has the strides"):
        op(a, a, np.zeros((16, 16), BF16), out=rows)
    with pytest.raises(ArgumentError, match="r has the strides"):
        op(a, a, both[::-1, :16])


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_views_gathers_and_scatters_compile(target):
    op = loads(DOWN.replace("h[m, k] *", "h[slot[m] // 2, k] *"), target=target).op()._described
    op, sizes = op.with_strides(["h", "w", "r", "y"]), Sizes(64, 256, 256, 4)
    inputs = dict.fromkeys(call_inputs(op), 512) | aligned_inputs(op, sizes) | {"w_stride0": 2**18}
    modules = program(plan(op, TARGETS[target], sizes), inputs, True).modules
    assert len(modules) == 3 and all(map(toolchain_for(TARGETS[target]).compile, modules))

"""`convert_fp8`, and the error that names it."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from opforge import ArgumentError, Table, convert_fp8, load, loads
from opforge.dsl.dtypes import DTYPES
from tests.hip.stand_in import installed

CODES = np.arange(256, dtype=np.uint8)
MANUAL = Path(__file__).parents[2] / "docs" / "amd.md"


def values(array):
    return array.astype(np.float32)


@pytest.mark.parametrize("ocp", ["e4m3", "e5m2"])
def test_to_fnuz_keeps_every_finite_value(ocp):
    given = CODES.view(DTYPES[ocp].numpy)
    got, factor = convert_fp8(given, ocp, f"{ocp}fnuz")
    finite = np.isfinite(values(given))
    assert got.dtype == DTYPES[f"{ocp}fnuz"].numpy and factor == 2
    np.testing.assert_array_equal(values(got) * factor, np.where(finite, values(given), np.nan))
    assert got.view(np.uint8)[0x80] == 0 and not np.shares_memory(got, given)


@pytest.mark.parametrize("ocp", ["e4m3", "e5m2"])
def test_to_ocp_rounds_only_subnormals(ocp):
    given, info = CODES.view(DTYPES[f"{ocp}fnuz"].numpy), ml_dtypes.finfo(DTYPES[ocp].numpy)
    got, factor = convert_fp8(given, f"{ocp}fnuz", ocp)
    error, small = np.abs(values(got) * factor - values(given)), abs(values(given)) < info.tiny
    assert got.dtype == DTYPES[ocp].numpy and np.flatnonzero(np.isnan(error)).tolist() == [0x80]
    assert (
        np.nanmax(error[~small]) == 0 and error[small].max() == float(info.smallest_subnormal) / 2
    )


def test_host_arrays_of_any_layout():
    class Foreign:
        __dlpack__, __dlpack_device__ = CODES.__dlpack__, CODES.__dlpack_device__

    want = convert_fp8(CODES, "e4m3", "e4m3fnuz")[0].view(np.uint8)
    for pick in (lambda x: x.reshape(16, 16).T, lambda x: x[:0], lambda x: x[128, ...]):
        got = convert_fp8(pick(CODES), "e4m3", "e4m3fnuz")[0]
        np.testing.assert_array_equal(got.view(np.uint8), pick(want), strict=True)
        assert got.flags.c_contiguous
    assert convert_fp8(Foreign(), "e4m3", "e4m3fnuz")[0].tobytes() == want.tobytes()
    same, factor = convert_fp8(CODES, "e4m3", "e4m3")
    assert same.tobytes() == CODES.tobytes() and factor == 1


def check_device_arrays(cupy):
    host = np.random.default_rng(0).integers(0, 256, 70_003, np.uint8)
    device = cupy.asarray(host)
    for old, new in (("e4m3", "e4m3fnuz"), ("e5m2fnuz", "e5m2")):
        for pick in (lambda x: x, lambda x: x[3:].reshape(7, -1), lambda x: x[:0]):
            (got, factor), want = (convert_fp8(pick(x), old, new) for x in (device, host))
            np.testing.assert_array_equal(got.get(), want[0].view(np.uint8), strict=True)
            assert factor == want[1]
    with pytest.raises(ArgumentError, match="C-contiguous"):
        convert_fp8(device[::2], "e4m3", "e4m3fnuz")


def test_device_arrays_on_the_stand_in():
    with installed("gfx942") as cupy:
        check_device_arrays(cupy)


@pytest.mark.gpu
def test_device_arrays():
    import cupy

    check_device_arrays(cupy)


@pytest.mark.parametrize(
    ("array", "old", "new", "message"),
    [
        (CODES, "fp8", "e4m3", "old is 'fp8'; expected one of e4m3, e5m2, e4m3fnuz"),
        (CODES, "e4m3", ml_dtypes.float8_e4m3fnuz, "new is <class"),
        (CODES, "e4m3", "e5m2fnuz", "e4m3 converts only to e4m3fnuz"),
        (CODES.view(ml_dtypes.float8_e4m3fnuz), "e4m3", "e4m3fnuz", "dtype float8_e4m3fnuz"),
        ([1, 2], "e4m3", "e4m3fnuz", "array is a list"),
    ],
)
def test_bad_arguments(array, old, new, message):
    with pytest.raises(ArgumentError, match=message):
        convert_fp8(array, old, new)


def test_an_op_refuses_the_other_format_and_takes_the_conversion(amd):
    text = "quantizer widen { input q[m, n]: e4m3; output y[m, n]: f32; y[m, n] = q[m, n] }"
    op = loads(text, target=amd, emulate=True).op()
    old, new = ("e4m3", "e4m3fnuz") if amd == "gfx942" else ("e4m3fnuz", "e4m3")
    given = np.array([[-0.0, 1.5, -240, np.nan]], DTYPES[old].numpy)
    with pytest.raises(ArgumentError, match=rf'opforge.convert_fp8\(array, "{old}", "{new}"\)'):
        op(given)
    converted, factor = convert_fp8(given, old, new)
    np.testing.assert_array_equal(op(converted) * factor, values(given))


def test_a_table_refuses_the_other_format():
    op = load("std.sgd", target="gfx942", emulate=True).op(wt="fp8")
    table = Table(1, 4, init=np.full((1, 4), 448, ml_dtypes.float8_e4m3fn))
    with pytest.raises(ArgumentError, match=r"tables\[0\].init has dtype .*convert_fp8"):
        op.tables([table], parameters={"lr": 1})


def test_the_example_in_the_manual():
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["fnuz"].dtype == ml_dtypes.float8_e4m3fnuz

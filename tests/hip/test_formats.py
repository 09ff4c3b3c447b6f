"""The prelude's conversions, against ml_dtypes."""

import numpy as np
import pytest

from opforge.dsl.dtypes import BF16, F16
from opforge.lowering.targets import TARGETS
from tests.hip.machine_code import machine_code
from tests.hip.probe import AMD, launch, probe


def conversions(target):
    """Each thread takes four neighbours, so that every byte of a word is used."""
    bodies = {}
    for dtype in (F16, BF16, *target.fp8):
        loop = f"if (i % 4) return; typedef of_{dtype} T; of_vector<T, 4> v;"
        bodies[f"widen_{dtype}"] = f"""{loop} v = of_load<4>((const T*)x + i);
            for (int j = 0; j < 4; ++j) y[i + j] = of_element(v, j);"""
        bodies[f"widen_one_{dtype}"] = f"y[i] = of_widen(((const of_{dtype}*)x)[i]);"
        bodies[f"narrow_{dtype}"] = f"{loop} of_store((T*)y + i, of_round<T, 4>(x + i));"
        if not dtype.is_fp8:
            bodies[f"truncate_{dtype}"] = (
                f"if (i % 2 == 0) ((of_u32*)y)[i / 2] = of_truncate2(of_{dtype}(), x[i], x[i + 1]);"
            )
    return probe(target.name, "float", "float", **bodies)


def every_code(dtype):
    return np.arange(256**dtype.size).astype(f"u{dtype.size}").view(dtype.numpy)


def assert_same(got, want):
    """The same bits, but that any NaN is as good as another."""
    nan, bits = np.isnan(want.astype(np.float32)), f"u{want.itemsize}"
    np.testing.assert_array_equal(np.isnan(got.astype(np.float32)), nan)
    np.testing.assert_array_equal(got.view(bits)[~nan], want.view(bits)[~nan])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("which", range(4), ids=["f16", "bf16", "e4m3", "e5m2"])
def test_every_code_widens_and_every_midpoint_rounds(device, which):
    dtype, source = (F16, BF16, *device.target.fp8)[which], conversions(device.target)
    codes = every_code(dtype)
    values = codes.astype(np.float32)
    for kernel in (f"widen_{dtype}", f"widen_one_{dtype}"):
        assert_same(launch(device, source, kernel, codes, np.float32)[0], values)
    for part in (0, 0.49, 0.5, 0.51):
        x = (values + np.copysign(part * dtype.spacing(values), values)).astype(np.float32)
        x = np.where(np.isinf(values), values, x)
        want = (np.clip(x, -dtype.largest, dtype.largest) if dtype.is_fp8 else x).astype(
            dtype.numpy
        )
        assert_same(launch(device, source, f"narrow_{dtype}", x, dtype.numpy)[0], want)
    if not dtype.is_fp8:
        assert_same(launch(device, source, f"truncate_{dtype}", x, dtype.numpy)[0], codes)


@pytest.mark.parametrize("which", range(2), ids=["e4m3", "e5m2"])
def test_fp8_saturates_keeps_nan_and_underflows_to_zero(device, which):
    dtype = device.target.fp8[which]
    top, zero = dtype.largest, 0.0 if dtype.name.endswith("fnuz") else -0.0
    cases = [(np.inf, top), (-np.inf, -top), (1.2 * top, top), (-3e38, -top), (np.nan, np.nan)]
    cases += [(-1e-9, zero), (-1e-42, zero), (-0.0, zero)]
    x, want = np.tile(np.array(cases, np.float32).T, 16)
    got = launch(device, conversions(device.target), f"narrow_{dtype}", x, dtype.numpy)[0]
    assert_same(got.astype(np.float32), want)


@pytest.mark.parametrize("target", AMD)
def test_the_instructions(target):
    target = TARGETS[target]
    code = machine_code(conversions(target))
    assert code["truncate_f16"].count("v_cvt_pkrtz_f16_f32") == 1
    assert code["narrow_bf16"].count("v_cvt_pk_bf16_f32") == (2 if target.name == "gfx950" else 0)
    for dtype, name in zip(target.fp8, ("fp8", "bf8"), strict=True):
        assert code[f"narrow_{dtype}"].count(f"v_cvt_pk_{name}_f32") == 2 * target.has_fp8
        assert code[f"widen_{dtype}"].count(f"v_cvt_pk_f32_{name}") == 2 * target.has_fp8

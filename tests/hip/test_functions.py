"""The HIP prelude's own mathematical functions, against float64."""

import math

import numpy as np
import pytest

import opforge
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.dtypes import F32
from tests.hip.machine_code import machine_code
from tests.hip.probe import launch, probe

EDGES = [0, 1e-45, 1e-39, 1e-20, 0.5, 0.625, 1, 1 + 2**-23, 2, 3, 2**24 - 1, 1e30, 3.4e38, np.inf]
FUNCTIONS = {
    "rsqrtf(u)": lambda u, v: 1 / np.sqrt(u),
    "cbrtf(u)": lambda u, v: np.cbrt(u),
    "log1pf(u)": lambda u, v: np.log1p(u),
    "tanhf(u)": lambda u, v: np.tanh(u),
    "erff(u)": lambda u, v: np.vectorize(math.erf)(u),
    "expm1f(u)": lambda u, v: np.expm1(u),
    "sinf(u)": lambda u, v: np.sin(u),
    "cosf(u)": lambda u, v: np.cos(u),
    "atan2f(u, v)": np.arctan2,
    "powf(u, v)": np.power,
    "fmodf(u, v)": np.fmod,
    "of_quick_div(u, v)": np.divide,
    "of_quick_sqrt(u)": lambda u, v: np.sqrt(u),
    "of_max(u, v)": np.maximum,
    "of_min(u, v)": np.minimum,
    "of_exact_fma(u, 0x1p-112f, -0.0f)": lambda u, v: u * 2.0**-112,
}
EXACT = ("fmodf", "of_max", "of_min", "of_exact_fma")


def functions(target):
    lines = [f"y[{row} * n + i] = {text};" for row, text in enumerate(FUNCTIONS)]
    body = "\n".join(["const float u = x[i], v = x[n + i];", *lines])
    return probe(target, "float", "float", functions=body)


def operands():
    rng, n = np.random.default_rng(0), 4096
    edges = np.array([*EDGES, *-np.array(EDGES), np.nan], np.float32)
    parts = [
        np.resize(np.array(np.meshgrid(edges, edges)).reshape(2, -1).T, (1024, 2)).T,
        rng.integers(0, 2**32, (2, n), np.uint32).view(np.float32),
        rng.uniform(-5, 5, (2, n)),
        np.pi / 2 * rng.integers(-(10**5), 10**5, (2, 1024)),
        [rng.uniform(-3, 3, n), rng.integers(-80, 80, n)],
        [1 - 10 ** rng.uniform(-5, -1, n), 10 ** rng.uniform(0, 6, n)],  # As in Adam's beta^step.
    ]
    return np.ascontiguousarray(np.hstack([np.asarray(part, np.float32) for part in parts]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_within_three_ulp_and_right_at_the_edges(device):
    if device.target.vendor != "hip" and device.gpu is not None:
        pytest.skip("NVRTC brings its own functions")
    x = operands()
    x[np.isnan(x)] = np.nan  # No arithmetic gives a signalling one.
    got = launch(device, functions(device.target.name), "functions", x, np.float32, len(FUNCTIONS))
    for (text, function), row in zip(FUNCTIONS.items(), got, strict=True):
        want = function(*x.astype(np.float64))
        rounded = want.astype(np.float32)
        near = np.abs(row - want) <= (0 if text.startswith(EXACT) else 3) * F32.spacing(want)
        right = (near & np.isfinite(want)) | (row == rounded) | (np.isnan(row) & np.isnan(want))
        assert right.all(), (text, x[:, ~right][:, :5], row[~right][:5], want[~right][:5])
        if not text.startswith(("of_max", "of_min")):
            assert (np.signbit(row) == np.signbit(want))[~np.isnan(want)].all(), text


def test_every_builtin_of_the_language_runs_and_needs_no_library(amd):
    unary = {
        f"{b.name}(x[m, n])": b.numpy
        for b in BUILTINS.values()
        if b.typing == "real" and b.arity == 1 and b.name.isidentifier()
    }
    terms = unary | {
        "(-x[m, n])^(5 * one[m])": lambda x: (-x) ** 5,
        "atan2(x[m, n], -one[m])": lambda x: np.arctan2(x, -1),
        "-x[m, n] % 0.75": lambda x: -x % 0.75,
        "int(9 * x[m, n]) // int(-2 * one[m])": lambda x: (9 * x).astype(int) // -2,
    }
    lines = [f"output y{i}[m, n]: f32; y{i}[m, n] = {term}" for i, term in enumerate(terms)]
    text = "quantizer all {\ninput x[m, n], one[m]: f32\n" + "\n".join(lines) + "\n}"
    op = opforge.loads(text, target=amd, emulate=True).op()
    x = np.random.default_rng(0).uniform(0.1, 3, (2, 64)).astype(np.float32)
    for (term, function), got in zip(terms.items(), op(x, np.ones(2, "f")), strict=True):
        np.testing.assert_allclose(got, function(x.astype(np.float64)), 5e-7, err_msg=term)
    for source in op._sources(op._ir, op._device.target):
        assert not any(code.count("s_swappc") for code in machine_code(source).values())

"""The stored bundle of format 2. `store.py` wrote it, and says when to leave it alone."""

import platform
import tarfile

import numpy as np
import pytest

import opforge
from opforge.cli import main
from opforge.runtime.choose import choose_device
from tests.bundle.store import ARCHIVE, BUILDS
from tests.bundle.support import break_lowering


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    parent = tmp_path_factory.mktemp("stored")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(parent, filter="data")
    return parent / "kernels"


@pytest.fixture
def load(folder, emulate, monkeypatch):
    """Gives ops that have only the bundle's kernels."""
    if emulate and platform.machine() != "x86_64":
        pytest.skip("it was built for x86_64")
    if choose_device(emulate=emulate).target.name != "sm_90":
        pytest.skip("it was built for sm_90")
    opforge.use_bundle(folder, compile=False)
    break_lowering(monkeypatch)
    return lambda name, **variant: opforge.load(name, emulate=emulate).op(**variant)


def test_it_is_listed_whole(folder, capsys):
    assert main(["bundle", str(folder)]) == 0
    out = capsys.readouterr().out
    binaries = [path for path in folder.rglob("*") if path.suffix in (".cubin", ".so")]
    assert all(path.name in out for path in binaries) and f"{len(binaries)} in all" in out
    assert all(words in out for words in BUILDS) and "--upgrade" not in out


def test_its_embedding_trains(load):
    tables = [opforge.Table(50, 8, init=0), opforge.Table(9, 8, init=0, placement="cached")]
    group = load("std.rowwise_adagrad").tables(tables, lr=0.5, cache_bytes=1000)
    batch = np.array([1, 1, 3]), np.array([0, 2, 3])
    group.backward(np.ones_like(group.forward(*batch)))
    np.testing.assert_allclose(group.forward(*batch), [[-1] * 8 + [-0.5] * 8], rtol=1e-6)
    assert (group.read(0, "v")[1], group.read(1, "v")[3], group.step) == (4, 1, 1)


def test_its_gemm_multiplies(load):
    gemm, rng = load("std.gemm"), np.random.default_rng(0)
    a, w = (rng.integers(-2, 3, (rows, 256)).astype("f") for rows in (5, 64))
    fp8 = gemm._ir.inputs[0].dtype.numpy
    y = gemm(a.astype(fp8), w.astype(fp8), np.full(5, 2, "f"), np.ones(64, "f"))
    np.testing.assert_allclose(y.astype("f"), 2 * a @ w.T, rtol=2**-7)


def test_its_quantizer_quantizes(load):
    x = np.random.default_rng(0).standard_normal((7, 64), np.float32)
    q, scales = load("std.quantize_row", x_format="f32")(x)
    np.testing.assert_allclose(q.astype("f") * scales[:, None], x, rtol=2**-4, atol=1e-3)

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge import BundleError, CompileError, MissingKernelError, OpforgeWarning
from opforge.bundle import builder
from opforge.bundle.usage import Usage
from opforge.runtime import bundle_file, bundles, nvrtc
from opforge.runtime.cache import Binary
from opforge.runtime.choose import choose_device
from tests.bundle.support import break_lowering
from tests.hip.stand_in import installed
from tests.needs import need

ROOT = Path(__file__).parents[2]
X = np.ones((2, 64), np.float32)
SMALL = "std.quantize_row --set x_format=f32 --shape 2x64 --emulate"


@pytest.fixture
def folder(build):
    assert build(SMALL)[0] == 0
    return build.folder


def quantize(x=X, **variant):
    return opforge.load("std.quantize_row", emulate=True).op(x_format="f32", **variant)(x)


def test_a_program_runs_from_a_bundle_with_no_compiler(build, emulate, tmp_path):
    target = choose_device(emulate=emulate).target.name
    shapes = "--emulate" if emulate else "--shape 200..400x512x256 --shape 128x1280x8192"
    sizes = f"--tables 50x8,9x8:placement=cached --id-type int64 --shape 5x64x200 {shapes}"
    specs = "std.sgd std.gemm std.quantize_row --set x_format=f32 --shape 2x64"
    status, _, err = build(f"{specs} --target {target} {sizes}")
    assert status == 0, err
    moved, cache = build.folder.rename(tmp_path / "moved"), tmp_path / "cache"
    variables = {"OPFORGE_BUNDLE": moved, "OPFORGE_NO_COMPILE": 1, "OPFORGE_CACHE_DIR": cache}
    variables["PYTHONHASHSEED"] = 7
    done = subprocess.run(
        [sys.executable, "-m", "tests.bundle.program", "cpu" if emulate else "gpu"],
        env=os.environ | {name: str(value) for name, value in variables.items()} | {"CXX": "gone"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "done\n" and not cache.exists(), done.stderr


def test_a_run_on_rocm_is_recorded_and_then_needs_no_hiprtc(tmp_path, monkeypatch):
    def run():
        with installed("gfx942") as cupy:
            cupy.compiler_failure = FileNotFoundError("hipcc")
            x = np.arange(128, dtype=np.float32).reshape(2, -1)
            scales = opforge.load("std.quantize_row").op(x_format="f32")(x)[1]
            np.testing.assert_allclose(scales, [63 / 240, 127 / 240], rtol=1e-6)
            return Path(cupy.modules[0].path), choose_device().versions()["compiler"]

    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_RECORD", str(tmp_path))
        run()
    opforge.use_bundle(tmp_path, compile=False)
    path, compiler = run()
    assert path.parent == tmp_path / "gfx942" and "clang" in compiler


def test_a_recorded_drop_in_trains_and_saves_with_no_lowering(tmp_path, monkeypatch, emulate):
    torch = need("torch")
    from opforge.compat import fbgemm

    def run(save):
        device, places = "cpu" if emulate else "cuda", fbgemm.EmbeddingLocation
        tables = [
            (9, 8, at, fbgemm.ComputeDevice.CUDA) for at in (places.MANAGED_CACHING, places.DEVICE)
        ]
        module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            tables, learning_rate=1, device=device
        )
        for weights in module.split_embedding_weights():
            weights.zero_()
        ids, offsets = (
            torch.tensor([1, 1, 3], device=device),
            torch.tensor([0, 2, 3], device=device),
        )
        module(ids, offsets).sum().backward()
        if save:
            module.flush()
            return [float(weights.sum()) for weights in module.split_embedding_weights()]

    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_RECORD", str(tmp_path))
        run(save=False)
    opforge.use_bundle(tmp_path, compile=False)
    break_lowering(monkeypatch)
    assert run(save=True) == [-16, -8]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_call_of_a_group_is_built(build, monkeypatch, target):
    def run():
        op = opforge.load("std.rowwise_adagrad", emulate=True, target=target).op(**variant)
        tables = [opforge.Table(70000, 4, padding_id=0), opforge.Table(9, 4, frozen=True)]
        group, grad = op.tables(tables, lr=0.5), np.ones((1, 8), "f")
        batch = np.array([1, 0, 3], np.int32), np.array([0, 2, 3]), np.ones(3, "f")
        group.forward(*batch, presort=True)
        found = [group.sample_weight_gradient(grad)]
        group.backward(grad)
        for last in (group.backward, group.gradient):
            group.backward(grad, *batch, accumulate=True)
            last(grad, *batch)
        return [*found, group.gradient(grad, *batch, dense=True)[0], group.forward(*batch)]

    variant = {"weighted": "true", "pooling": "mean"}
    flags = "--tables 70000x4:padding_id=0,9x4:frozen=true --id-type int32:int64 --emulate"
    flags += f" --target {target} --set weighted=true --set pooling=mean"
    assert build(f"std.rowwise_adagrad {flags}")[0] == 0
    expected = run()
    opforge.use_bundle(build.folder, compile=False)
    break_lowering(monkeypatch)
    for got, want in zip(run(), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_grouped_gemm_runs_from_a_bundle_at_the_sizes_that_were_built(
    build, monkeypatch, emulate
):
    target = choose_device(emulate=emulate).target.name
    flags = f"--shape 1..40x32x64x2 --target {target}" + " --emulate" * emulate
    assert build(f"std.gemm_grouped {flags}")[0] == 0
    opforge.use_bundle(build.folder, compile=False)
    break_lowering(monkeypatch)
    op = opforge.load("std.gemm_grouped", emulate=emulate).op()
    fp8 = op._ir.inputs[0].dtype.numpy
    w, sw = np.ones((2, 32, 64), fp8), np.array([[1] * 32, [2] * 32], "f")
    for m in (3, 40):
        y = op(np.ones((m, 64), fp8), w, np.ones(m, "f"), sw, np.array([1, 1]))
        assert y.astype("f")[:, 0].tolist() == [64, 128] + [0] * (m - 2)
    with pytest.raises(MissingKernelError, match="m=65 n=32 k=64 g=2"):
        op(np.ones((65, 64), fp8), w, np.ones(65, "f"), sw, np.array([1, 1]))


def test_writers_that_race_lose_nothing(tmp_path):
    op = opforge.load("std.quantize_row", emulate=True).op()
    contents = builder.plan_contents([op], Usage())
    (built,), ((stored, body),) = builder.compiled(contents.modules), contents.programs

    def add(number):
        other = replace(built.source, text=f"{built.source.text}\nint unused{number // 2};")
        program = stored._replace(form=str(number // 2)), body
        bundle_file.add(tmp_path, [replace(built, source=other)], [program])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(16)))
    bundle = bundle_file.open_bundle(tmp_path)
    assert len(bundle.modules) == len(bundle.current.programs) == 8
    assert len(list(tmp_path.glob("*/*.cu"))) == 8


def test_adding_keeps_sound_files_and_mends_damaged_ones(build, folder, monkeypatch):
    files = sorted(folder.glob("*/*"))
    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_RECORD", str(folder))
        quantize()
    assert files == sorted(folder.glob("*/*"))
    files[-1].write_bytes(b"")
    build(SMALL)
    assert len(bundle_file.open_bundle(folder).current.programs) == 1


def test_a_recording_takes_what_it_can_from_the_bundles_in_use(folder, tmp_path, monkeypatch):
    break_lowering(monkeypatch)
    opforge.use_bundle(folder, compile=False)
    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_RECORD", str(tmp_path / "part"))
        quantize()
    shutil.rmtree(folder)
    opforge.use_bundle(tmp_path / "part", compile=False)
    np.testing.assert_allclose(quantize()[1], 1 / 448)


def test_a_missing_program_is_an_error_or_a_warning_that_names_it(folder):
    message = "lacks a program for .*q_format=e5m2 at m=2 n=64.*OPFORGE_RECORD"
    opforge.use_bundle(folder)
    with pytest.warns(OpforgeWarning, match=message):
        quantize(q_format="e5m2")
    opforge.use_bundle(folder, compile=False)
    with pytest.raises(MissingKernelError, match=message):  # Though this process has loaded it.
        quantize(q_format="e5m2")
    with pytest.raises(MissingKernelError, match="n=64"):
        quantize(np.ones(129, np.float32)[1:].reshape(2, 64))
    opforge.use_bundle(compile=False)
    with pytest.raises(MissingKernelError, match="no bundle is in use"):
        quantize()


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*/*.so", rewrite(lambda data: data[:100]), r"damaged: sm_90.*has 100 bytes, not"),
        ("*/*.so", rewrite(lambda data: data[::-1]), r"damaged: sm_90.*so does not match"),
        ("*/*.cpp", Path.unlink, r"damaged: cannot read sm_90.*cpp: No such file"),
        ("*.json", rewrite(lambda data: data[:500]), "damaged: its manifest.json is not JSON"),
        ("*.json", rewrite(lambda data: data.replace(b"ceil", b"max")), "json does not match"),
        ("*.json", rewrite(lambda data: data.replace(b'format": 2', b'format": 3')), "format 3"),
        ("*.json", rewrite(lambda _: b"[]"), "not one of opforge's"),
        ("*.json", lambda path: shutil.rmtree(path.parent), "there is no such folder"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_cause(folder, pattern, damage, message, monkeypatch):
    damage(next(folder.glob(pattern)))
    with pytest.raises(BundleError, match=message):
        opforge.use_bundle(folder)
    monkeypatch.setenv("OPFORGE_BUNDLE", str(folder))
    with pytest.raises(BundleError, match=message):
        quantize()


def test_damage_after_opening_is_found_before_loading(build):
    build(f"{SMALL} --set q_format=e5m2 --target sm_80")  # No other test has loaded this.
    opforge.use_bundle(build.folder)
    next(build.folder.glob("*/*.so")).write_bytes(b"")
    spec = opforge.load("std.quantize_row", emulate=True, target="sm_80")
    with pytest.raises(BundleError, match="has 0 bytes"):
        spec.op(x_format="f32", q_format="e5m2")(X)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r'"file": "[^"]*cpp"', '"file": "../notes.txt"', "outside its folders"),
        (r'"form": "",', "", "an entry that is not whole"),
        (r'"when": "regions"', '"when": "regions.real"', "is not arithmetic"),
        (r'"guards": \[', '"guards": ["[n]", ', "is not arithmetic"),
        (r'"when": "regions"', '"when": "_stream"', "cannot name a value"),
        (r'\[\["regions"', '[["n = 1; regions"', "cannot name a value"),
        (r'"do": "launch"', '"do": "fork"', "cannot read"),
        (r'"arguments": \[', '"arguments": ["0", ', "does not fit the kernel"),
        (r'"offset": 8', '"offset": 4', "not where their types put them"),
    ],
)
def test_a_manifest_with_a_right_checksum_is_still_checked(folder, old, new, message):
    body = json.loads((folder / "manifest.json").read_text())
    del body["checksum"]
    body = json.loads(re.sub(old, new, json.dumps(body)))
    (folder / "manifest.json").write_text(
        json.dumps(body | {"checksum": bundle_file._checksum(body)})
    )
    with pytest.raises(BundleError, match=message):
        opforge.use_bundle(folder)
        quantize()


def test_a_bundle_for_other_cards_is_refused(folder):
    opforge.use_bundle(folder)
    message = (
        "built for sm_90-emulated.*, and this op runs on gfx950; build it with --target gfx950$"
    )
    with installed("gfx950"), pytest.raises(BundleError, match=message):
        opforge.load("std.sgd").op().tables([(4, 4)], lr=1)


def test_a_driver_that_refuses_a_binary_is_explained(tmp_path):
    with (
        pytest.raises(BundleError, match=r"NVRTC 99 built: INVALID_IMAGE"),
        bundles.loading(Binary(tmp_path, "", True, bundled_by="NVRTC 99")),
    ):
        raise RuntimeError("INVALID_IMAGE")


def test_naming_the_compiler_does_not_need_it(build):
    def absent():
        raise CompileError("gone")

    build("std.quantize_row --bundle")
    opforge.use_bundle(build.folder)
    assert bundles.compiler_name("sm_90", absent) == nvrtc.identity()
    assert bundles.compiler_name("sm_80", absent) == "none"


def test_a_write_that_fails_leaves_the_old_bundle(build, folder, monkeypatch):
    def full(path):
        if path.name == "manifest.json":
            raise OSError("No space left on device")
        return replacing(path)

    before, replacing = bundle_file.open_bundle(folder).current, bundle_file.replacing
    monkeypatch.setattr(bundle_file, "replacing", full)
    assert "No space left" in build(f"{SMALL} --vary q_format")[2]
    assert bundle_file.open_bundle(folder).current == before

import json
import os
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
from opforge.cli import main
from opforge.lowering.source import Source
from opforge.lowering.targets import TARGETS
from opforge.runtime import bundle_file, bundles, nvrtc
from opforge.runtime.choose import choose_device
from opforge.runtime.compilers import toolchain_for
from tests.hip.stand_in import installed

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "data" / "bundle-1"  # Never build it again.


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "copy"))


def stored_source(target="sm_90"):
    """What the release that built the fixture generated."""
    (path,) = (FIXTURE / target).glob(f"*{TARGETS[target].source_suffix}")
    return Source("quantize_row_quantizer", TARGETS[target], (), path.read_text())


def quantizer_source(**variant):
    op = opforge.load("std.quantize_row", emulate=True).op(**variant)
    return op._sources(op._described, TARGETS["sm_90"])[0]


def test_a_program_runs_from_a_bundle_with_no_compiler(build, emulate, tmp_path):
    target = choose_device(emulate=emulate).target.name
    shapes = "--emulate" if emulate else "--shape 200..400x512x256 --shape 128x1280x8192"
    sizes = f"--tables 50x8,9x8:placement=cached --id-type int64 --shape 5x64x200 {shapes}"
    status, _, err = build(f"std.sgd std.gemm --target {target} {sizes}")
    assert status == 0, err
    moved, cache = build.folder.rename(tmp_path / "moved"), tmp_path / "cache"
    variables = {"OPFORGE_BUNDLE": moved, "OPFORGE_NO_COMPILE": 1, "OPFORGE_CACHE_DIR": cache}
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


def test_writers_that_race_lose_nothing(tmp_path):
    source, toolchain = quantizer_source(), toolchain_for(TARGETS["sm_90"])
    binary = toolchain.compile(source)

    def add(number):
        other = replace(source, text=f"{source.text}\nint unused{number // 2};")
        bundle_file.add_modules(tmp_path, [bundle_file.Built(other, toolchain, binary)])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(16)))
    assert len(bundle_file.open_bundle(tmp_path).modules) == 8 == len(list(tmp_path.glob("*/*.cu")))


def test_adding_keeps_sound_files_and_mends_damaged_ones(build, monkeypatch):
    build("std.quantize_row --bundle")
    opforge.use_bundle(build.folder)
    monkeypatch.setenv("OPFORGE_RECORD", str(build.folder))
    source, files = quantizer_source(), sorted(build.folder.glob("*/*"))
    binary = bundles.provided(replace(source, text=f"// Another variant.\n{source.text}"))
    assert binary.path in files == sorted(build.folder.glob("*/*"))
    binary.path.write_bytes(b"")
    build("std.quantize_row --bundle")
    opforge.use_bundle(build.folder)


def test_a_missing_variant_is_an_error_or_a_warning_that_names_it(build):
    build("std.quantize_row --bundle")
    other, message = quantizer_source(q_format="e5m2"), "lacks .*q_format=e5m2.*OPFORGE_RECORD"
    opforge.use_bundle(build.folder)
    with pytest.warns(OpforgeWarning, match=message):
        assert bundles.provided(other) is None
    opforge.use_bundle(FIXTURE, build.folder, compile=False)
    assert bundles.provided(quantizer_source()).path.is_file()
    with pytest.raises(MissingKernelError, match=message):  # Though the kernel cache has it.
        bundles.provided(other)
    opforge.use_bundle(compile=False)
    with pytest.raises(MissingKernelError, match="no bundle is in use"):
        bundles.provided(other)


def test_the_first_format_opens_whole(capsys):
    opforge.use_bundle(FIXTURE, compile=False)
    for target in ("sm_90", "gfx942"):
        binary = bundles.provided(stored_source(target))
        assert binary.path.parent == FIXTURE / target and binary.path.read_bytes()[1:4] == b"ELF"
    assert main(["bundle", str(FIXTURE)]) == 0
    assert "built by: opforge build std.quantize_row" in capsys.readouterr().out


def test_a_later_release_uses_only_the_modules_whose_code_it_still_generates(monkeypatch):
    monkeypatch.setattr(bundles, "generator", lambda: "later")
    opforge.use_bundle(FIXTURE, compile=False)
    old = stored_source()
    assert bundles.provided(replace(old, text=f"// A new comment.\n{old.text}")).bundled_by
    with pytest.raises(MissingKernelError, match=r"another build of opforge \(0.1.0\).*again"):
        bundles.provided(replace(old, text=f"{old.text}\nint more;"))


def test_a_folder_of_two_releases_names_the_one_whose_module_does_not_fit(build, copy):
    build.folder = copy
    build("std.quantize_row --set q_format=e5m2")
    opforge.use_bundle(copy, compile=False)
    assert bundles.provided(stored_source()) and bundles.provided(quantizer_source(q_format="e5m2"))
    with pytest.raises(MissingKernelError, match=r"spec has changed.* another build .*0\.1\.0"):
        bundles.provided(replace(stored_source(), text="int other;"))


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*/*.cubin", rewrite(lambda data: data[:100]), r"damaged: sm_90/.*has 100 bytes, not"),
        ("*/*.hsaco", rewrite(lambda data: data[::-1]), r"damaged: gfx942/.*hsaco does not match"),
        ("*/*.cu", Path.unlink, r"damaged: cannot read sm_90/.*cu: No such file"),
        ("*.json", rewrite(lambda data: data[:500]), "damaged: its manifest.json is not JSON"),
        ("*.json", rewrite(lambda data: data.replace(b"256", b"255")), "json does not match"),
        ("*.json", rewrite(lambda data: data.replace(b'format": 1', b'format": 2')), "format 2"),
        ("*.json", rewrite(lambda _: b"[]"), "not one of opforge's"),
        ("*.json", lambda path: shutil.rmtree(path.parent), "there is no such folder"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_cause(copy, pattern, damage, message, monkeypatch):
    damage(next(copy.glob(pattern)))
    with pytest.raises(BundleError, match=message):
        opforge.use_bundle(copy)
    monkeypatch.setenv("OPFORGE_BUNDLE", str(copy))
    with pytest.raises(BundleError, match=message):
        bundles.provided(stored_source())


def test_damage_after_opening_is_found_before_loading(copy):
    opforge.use_bundle(copy)
    next(copy.glob("*/*.cubin")).write_bytes(b"")
    with pytest.raises(BundleError, match="has 0 bytes"):
        bundles.provided(stored_source())


def test_a_manifest_cannot_name_a_file_elsewhere(copy):
    body = json.loads((copy / "manifest.json").read_text())
    del body["checksum"]
    body["modules"][0]["source"]["file"] = "../notes.txt"
    body["checksum"] = bundle_file._checksum(body)
    (copy / "manifest.json").write_text(json.dumps(body))
    with pytest.raises(BundleError, match="outside its folders"):
        opforge.use_bundle(copy)


def test_a_bundle_for_other_cards_is_refused():
    opforge.use_bundle(FIXTURE)
    message = "built for gfx942, sm_90, and this op runs on gfx950; build it with --target gfx950"
    with installed("gfx950"), pytest.raises(BundleError, match=message):
        opforge.load("std.sgd").op().tables([(4, 4)], lr=1)


def test_a_driver_that_refuses_a_binary_is_explained():
    opforge.use_bundle(FIXTURE)
    with (
        pytest.raises(BundleError, match=r"NVRTC 13.*built: INVALID_IMAGE"),
        bundles.loading(bundles.provided(stored_source())),
    ):
        raise RuntimeError("INVALID_IMAGE")


def test_naming_the_compiler_does_not_need_it():
    def absent():
        raise CompileError("gone")

    assert bundles.compiler_name("sm_90", nvrtc.identity) == nvrtc.identity()
    opforge.use_bundle(FIXTURE)
    assert bundles.compiler_name("sm_90", absent).startswith("NVRTC 13.5")
    assert bundles.compiler_name("sm_80", absent) == "none"


def test_a_write_that_fails_leaves_the_old_bundle(build, copy, monkeypatch):
    def full(path):
        if path.name == "manifest.json":
            raise OSError("No space left on device")
        return replacing(path)

    build.folder, replacing = copy, bundle_file.replacing
    monkeypatch.setattr(bundle_file, "replacing", full)
    assert "No space left" in build("std.quantize_row --vary q_format")[2]
    assert bundle_file.open_bundle(copy).modules == bundle_file.open_bundle(FIXTURE).modules

"""Bundles that earlier releases wrote. Never build them again."""

import json
import platform
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge import BundleError, MissingKernelError, OpforgeWarning
from opforge.cli import main
from opforge.runtime import bundle_file
from tests.bundle.support import break_lowering
from tests.hip.machine_code import need_clang

DATA = Path(__file__).parents[1] / "data"
X = np.ones((2, 64), np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Of std.sgd and halve.op, which lies beside it, with std.quantize_row recorded."""
    with tarfile.open(DATA / "bundle-1-emulated.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "kernels").rename(tmp_path / "moved")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train():
    group = opforge.load("std.sgd", emulate=True).op().tables([opforge.Table(50, 8, init=0)], lr=1)
    group.backward(np.ones_like(group.forward(np.array([1, 1]), np.array([0, 2]))))
    assert group.read(0).sum() == -16


def halve():
    assert (opforge.load("halve.op", emulate=True).op()(X)[0] == 0.5).all()


def quantize():
    return opforge.load("std.quantize_row", emulate=True).op(x_format="f32")(X)


@pytest.mark.parametrize("name", ["bundle-1", "bundle-1-gemm"])
def test_it_is_listed_whole_and_upgraded(name, tmp_path, capsys):
    need_clang()
    folder = Path(shutil.copytree(DATA / name, tmp_path / name))
    assert main(["bundle", str(folder)]) == 0
    out, before = capsys.readouterr().out, files_in(folder)
    binaries = [path for path in before if path.suffix in (".cubin", ".hsaco")]
    assert all(path.name in out for path in binaries) and f"{len(binaries)} in all" in out
    assert "built by: opforge build std." in out and "--upgrade" in out
    assert main(["bundle", str(folder), "--upgrade"]) == 0
    assert before.items() < files_in(folder).items()
    programs = bundle_file.open_bundle(folder).current.programs
    assert sorted(p.platform for p in programs) == sorted(path.parent.name for path in binaries)
    capsys.readouterr()
    assert main(["bundle", str(folder)]) == 0
    out = capsys.readouterr().out
    assert all(path.name in out for path in binaries) and "--upgrade" not in out


def test_its_files_are_checked(folder):
    next(folder.glob("*/sort-*.so")).write_bytes(b"")
    with pytest.raises(BundleError, match=r"sort-.* has 0 bytes"):
        opforge.use_bundle(folder)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it was built for x86_64")
def test_a_job_warns_or_is_told_the_cure(folder):
    cure = f"has format 1.* `opforge bundle {folder} --upgrade`"
    opforge.use_bundle(folder)
    with pytest.warns(OpforgeWarning, match=cure):
        train()
    opforge.use_bundle(folder, compile=False)
    with pytest.raises(MissingKernelError, match=cure):
        train()


def test_an_upgrade_and_one_recorded_run_give_all_that_it_had(folder, capsys, monkeypatch):
    before = files_in(folder)
    assert main(["bundle", str(folder), "--upgrade"]) == 0
    recorded = capsys.readouterr().out.partition(f"OPFORGE_RECORD={folder}")[2].splitlines()[1:]
    assert recorded == ["  quantize_row_quantizer for sm_90-emulated-x86_64"]
    assert not Path("kernels").exists()
    opforge.use_bundle(folder, compile=False)
    with pytest.raises(MissingKernelError, match="OPFORGE_RECORD"):
        quantize()
    opforge.use_bundle()
    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_RECORD", str(folder))
        quantize()
    assert before.items() < files_in(folder).items()
    for path in before:  # Once the earlier release is retired, its files may go.
        path.unlink()
    opforge.use_bundle(folder, compile=False)
    break_lowering(monkeypatch)
    train(), halve(), quantize()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("opforge build gone.op --bundle -o kernels", "it reads gone.op, which is gone"),
        ("opforge build std.sgd --tuning t.json -o kernels", "it reads t.json, which is gone"),
        ("opforge build std.sgd --set wt=f64 -o kernels", "`wt` cannot be 'f64'"),
        ("opforge build std.sgd --colour -o kernels", "does not take that command"),
        ("touch kernels", "does not take that command"),
        ("opforge build 'std.sgd", "does not take that command"),
    ],
)
def test_a_command_that_fails_is_named_and_the_others_are_run(folder, capsys, command, message):
    body = json.loads((folder / "manifest.json").read_text())
    del body["checksum"]
    body["commands"][0] = command
    body["checksum"] = bundle_file._checksum(body)
    (folder / "manifest.json").write_text(json.dumps(body))
    assert main(["bundle", str(folder), "--upgrade"]) == 1
    err = capsys.readouterr().err
    assert message in err and "1 of 2 command(s)" in err and f"  {command}" in err
    assert not Path("kernels").exists()
    opforge.use_bundle(folder, compile=False)
    halve()

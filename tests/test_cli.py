import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opforge.bench.workloads import draw_batch, read_workloads
from opforge.cli import main
from opforge.dsl import reference
from opforge.dsl.loader import standard_specs
from opforge.errors import ArgumentError
from opforge.lowering.source import Source
from opforge.lowering.targets import TARGETS
from opforge.runtime import nvrtc
from tests.hip.machine_code import need_clang

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.op"))


def test_check_passes_all_that_ships(cli):
    status, out, _ = cli("check", "--strict", *EXAMPLES, *standard_specs())
    assert (status, out.count(": ok")) == (0, len(EXAMPLES) + len(standard_specs()))


def test_check_reports_every_file_and_keeps_brackets(cli, tmp_path):
    bad = tmp_path / "bad.op"
    bad.write_text("optimizer o(lr) {\n  w'[d] = w[d] - rate * g[b]\n}\n")
    status, out, err = cli("check", bad, tmp_path / "absent.op", "std.sgd")
    assert status == 1 and "std.sgd: ok" in out
    assert f"{bad}:2:18:" in err and "rate * g[b]" in err and "absent.op" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["emit", "std.sgd", "--set", "wt=f64"], "f64"),
        (["emit", "std.sgd", "--op", "adam"], "adam"),
        (["emit", "std.sgd", "--target", "sm_1"], "no target 'sm_1'"),
        (["emit", "std.nothing"], "std.nothing"),
        (["run", "std.sgd", "--emulate", "--param", "rate=1"], "no parameter rate"),
        (["run", "std.sgd", "--emulate", "--inputs", __file__], "not an .npz file"),
        (["build", "std.quantize_row", "-o", __file__], "File exists"),
        (["bench", "--only", "huge"], "no workload huge"),
        (["bench", "--workloads", __file__], "cannot read workloads"),
    ],
)
def test_errors_name_their_cause(cli, arguments, message):
    status, _, err = cli(*arguments)
    assert status == 1 and message in err


@pytest.mark.parametrize("spec", EXAMPLES, ids=lambda path: path.stem)
def test_examples_run(cli, emulate, spec):
    status, out, _ = cli("run", spec, *["--emulate"] * emulate)
    assert status == 0 and "matches the reference" in out and ("emulator" in out) == emulate


@pytest.mark.parametrize("name", ["norm_lion.op", "swiglu.op"])
def test_emitted_source_cites_the_spec_and_compiles_as_one_file(cli, name):
    status, out, _ = cli("emit", EXAMPLES[0].with_name(name), "--target", "sm_90")
    assert status == 0 and f"// {name}:" in out
    assert nvrtc.compile_source(Source("emitted", TARGETS["sm_90"], (), out)).path.exists()


@pytest.mark.parametrize("target", ["sm_89", "sm_120", "gfx950"])
def test_build_writes_sources_and_binaries(cli, tmp_path, target):
    folder = tmp_path / "new" / "folder"
    source, binary = (".hip", ".hsaco") if target.startswith("gfx") else (".cu", ".cubin")
    if binary == ".hsaco":
        need_clang()
    assert cli("build", "std.lamb", "--set", "wt=fp8", "--target", target, "-o", folder)[0] == 0
    names = ["lamb_forward", "lamb_update", "lookup_survey", "sort"]
    assert sorted(path.stem for path in folder.glob(f"*{source}")) == names
    assert all((folder / f"{name}{binary}").read_bytes()[:4] == b"\x7fELF" for name in names)


def test_run_reads_inputs_and_fails_on_a_mismatch(cli, tmp_path, monkeypatch):
    inputs = {"ids": np.array([1, 1, 4]), "offsets": np.array([0, 2, 3]), "table0": np.eye(8)}
    np.savez(tmp_path / "in.npz", **inputs)
    np.savez(tmp_path / "bad.npz", **inputs | {"ids": np.array([1, 8, 4])})
    command = ["run", "std.sgd", "--emulate", "--inputs"]
    assert cli(*command, tmp_path / "in.npz")[0] == 0
    assert "ids[1] is 8" in cli(*command, tmp_path / "bad.npz")[2]
    forward = reference.forward
    monkeypatch.setattr(reference, "forward", lambda *a: [1.001 * y for y in forward(*a)])
    status, out, _ = cli(*command, tmp_path / "in.npz")
    assert status == 1 and "MISMATCH in 2 of 16" in out


def test_workload_files(tmp_path):
    shipped = read_workloads()
    assert len(shipped.embedding) == 18 and len(shipped.gemm["emu"]) == 14
    ids, offsets = draw_batch(shipped.embedding["small"], 0)
    assert (len(ids), offsets[-1], len(offsets)) == (32, 32 * 512 * 20, 32 * 512 + 1)
    path = tmp_path / "mine.json"
    path.write_text('{"embedding": {"a": {"tables": 2, "dim": [8]}}}', encoding="utf-16")
    with pytest.raises(ArgumentError, match="dim has 1 entries for 2 tables"):
        read_workloads(path)


@pytest.mark.parametrize(
    "data",
    [
        {"typo": {}, "gemm": {"a": [[1, 2, 3]]}},
        {"embedding_defaults": {"typo": 1}},
        {"embedding": {"a": {"typo": 1}}},
        {"grouped": {"a": {"sizes": [1], "n": 1, "k": 1, "typo": 1}}},
        {"grouped": {"a": {"sizes": [1], "n": 1, "typo": 1}}},
        {"gemm": {"a": [{"m": 1, "n": 1, "typo": 1}]}},
    ],
    ids=str,
)
def test_an_unknown_key_of_a_workload_file_is_named(tmp_path, data):
    (path := tmp_path / "mine.json").write_text(json.dumps(data))
    with pytest.raises(ArgumentError, match=r"mine\.json: .*typo"):
        read_workloads(path)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, ms in (("fast", 1), ("slow", 3)):
        row = {"name": "16x64x64", "family": "gemm", "ms": ms}
        Path(name).write_text(json.dumps({"format": 1, "card": "a card", "results": [row]}))


def unread_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("bench compare fast slow", 1),
        ("bench compare fast slow --markdown", 1),
        ("bench compare slow fast", 0),
        ("check std.sgd absent.op", 1),
        ("list std.sgd", 0),
        ("emit std.sgd --stage ir", 0),
    ],
)
def test_the_status_does_not_depend_on_a_reader(runs, monkeypatch, command, status):
    with unread_pipe() as out, unread_pipe() as errors, monkeypatch.context() as patch:
        for streams in ((out, errors), (None, None)):
            patch.setattr(sys, "stdout", streams[0]), patch.setattr(sys, "stderr", streams[1])
            assert main(command.split()) == status


def test_nothing_is_left_to_fail_as_python_exits():
    command, root = [sys.executable, "-m", "opforge", "--help"], Path(__file__).parents[1]
    with unread_pipe() as out:
        done = subprocess.run(command, cwd=root, stdout=out, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_output_that_a_full_disk_loses_is_an_error(cli, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        status, _, err = cli("list", "std.sgd")
    assert status == 1 and "No space left on device: '/dev/full'" in err


@pytest.mark.gpu
def test_bench_writes_its_report(cli, tmp_path):
    tiny = {"embedding": {"tiny": {"tables": 2, "batch": 64}}, "gemm": {"g": [[256, 4096, 4096]]}}
    (tmp_path / "w.json").write_text(json.dumps(tiny))
    status, out, err = cli(
        "bench", "--workloads", tmp_path / "w.json", "--json", tmp_path / "r.json"
    )
    assert status == 0 and "tiny" in out, err
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["card"] and report["versions"]["cupy"]
    assert [row["name"] for row in report["results"]] == ["tiny", "256x4096x4096"]
    assert all({"ms", "peer", "peer_ms", "floor_ms"} <= set(row) for row in report["results"])

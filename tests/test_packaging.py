"""The wheel holds all that opforge needs, and imports go one way."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("errors", "dsl", "lowering", "runtime", "api"),
    *("verify", "bench", "tune", "bundle", "inspection", "cli"),
]


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    program = """
import opforge.cli, opforge.bench.workloads as w
assert "site" in opforge.cli.__file__ and w.read_workloads().gemm
raise SystemExit(sum(opforge.cli.main(["run", s, "--emulate"]) for s in ("std.sgd", "std.gemm")))"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


def test_imports_go_one_way_and_only_the_runtime_and_benchmarks_see_a_gpu():
    for level, layer in enumerate(LAYERS[:-1]):
        for path in (ROOT / "opforge" / layer).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            names = [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
            names += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
            banned = [f"opforge.{later}" for later in LAYERS[level + 1 :]]
            banned += ["cupy", "cuda", "torch"] * (layer not in ("runtime", "bench"))
            assert not [name for name in names if name.startswith(tuple(banned))], path

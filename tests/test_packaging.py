"""The wheel holds all that opforge needs, and imports go one way."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.needs import need

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("dsl", "lowering", "runtime", "api", "verify", "torch", "compat", "torchrec", "transformers"),
    *("bench", "tune", "inspection", "bundle", "cli"),
]
MAY_IMPORT = {
    "cupy": {"runtime", "bench"},
    "cuda": {"runtime", "bench"},
    "torch": {"runtime", "torch", "compat", "torchrec", "transformers", "bench"},
    "transformers": {"torch", "transformers", "bench"},
    "torchrec": {"torchrec"},
    "fbgemm_gpu": {"torchrec", "bench"},
}


def files_of(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    builders = need("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert files_of(tmp_path / "site" / "opforge") == files_of(ROOT / "opforge")
    assert (tmp_path / "site" / "opforge" / "py.typed").exists()
    program = """
import sys, opforge.cli, opforge.bench.workloads as w
assert not {"torch", "cupy", "matplotlib"} & set(sys.modules)
assert "site" in opforge.cli.__file__ and w.read_workloads().gemm
raise SystemExit(sum(opforge.cli.main(["run", s, "--emulate"]) for s in ("std.sgd", "std.gemm")))"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{package}{alias.name}." for alias in node.names)


def test_imports_go_one_way_and_few_packages_see_a_gpu_or_pytorch():
    for path in ROOT.glob("opforge/*/**/*.py"):
        layer = path.relative_to(ROOT).parts[1]
        banned = [f"opforge.{later}." for later in LAYERS[LAYERS.index(layer) + 1 :]]
        banned += [f"{name}." for name, layers in MAY_IMPORT.items() if layer not in layers]
        assert not [name for name in imports_of(path) if name.startswith(tuple(banned))], path

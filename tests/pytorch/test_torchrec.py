"""Real TorchRec under torchrun. One launch covers all cases, since starting ranks is slow."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import need_installed

ROOT = Path(__file__).parents[2]
CASES = [f"{way}-wise {of}" for way in ("table", "row", "column") for of in ("bags", "sequences")]
CASES += [
    "sample weights",
    "empty shards",
    "the planner",
    "a pooling",
    "mixed plans",
    "host tables",
    "refusals",
    "wrappers",
]
CASES += ["torch's optimizers", "a table's own options", "loss scaling", "accumulation", "freezing"]
CASES += [
    "checkpoints",
    "a spec",
    "steps and globals",
    "stock checkpoints",
    "serving",
    "resharding",
]


@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", 2), pytest.param("cuda", 1, marks=[pytest.mark.gpu, pytest.mark.nvidia])],
)
def test_the_sharders_match_the_stock_kernels(device, ranks, tmp_path):
    need_installed("torchrec")
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [*launch, Path(__file__).with_name("torchrec_ranks.py"), device, tmp_path],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert re.findall(r"passed: (.*)", done.stdout) == CASES, done.stderr[-8000:]
    assert done.returncode == 0, done.stderr[-8000:]

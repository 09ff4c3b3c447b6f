import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from opforge.runtime.choose import why_no_gpu

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_word_vectors_lower_their_loss():
    done = python("examples/word_vectors.py", "--steps", "60")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[1] < losses[0] and losses[-1] < 0.65 * losses[0]
    assert done.stderr.count("CPU emulator") == (why_no_gpu() is not None)


@pytest.mark.parametrize("page", ["README.md", "docs/embeddings.md", "docs/checkpoints.md"])
def test_python_in_the_docs_runs(page, tmp_path):
    """Blocks that use CuPy run only where there is a GPU."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    runnable = [block for block in blocks if "cupy" not in block or not why_no_gpu()]
    assert runnable
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    python("-c", "\n".join(runnable), cwd=tmp_path)

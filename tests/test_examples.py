import os
import re
import subprocess
import sys
from pathlib import Path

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

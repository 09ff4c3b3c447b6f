"""Writes the stored bundle of format 2: `python -m tests.bundle.store`.

Once a release has shipped with that file, leave it alone: it stands for what users have built.
"""

import contextlib
import tarfile
import tempfile
from pathlib import Path

from opforge.cli import main

ARCHIVE = Path(__file__).resolve().parents[1] / "data" / "bundle-2.tar.xz"
BUILDS = (
    "std.rowwise_adagrad --tables 50x8,9x8:placement=cached --id-type int64 --calls train",
    "std.gemm --shape 5x64x256",
    "std.quantize_row --set x_format=f32 --shape 2x64",
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for words in BUILDS:
            for where in ("--target sm_90", "--target sm_90 --emulate"):
                assert main(f"build {words} {where} -o kernels".split()) == 0
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            archive.add("kernels")

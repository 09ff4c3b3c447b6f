import gzip
import runpy
from pathlib import Path

import pytest

from tests.needs import need, need_installed

torch = need("torch")

from tests.pytorch.table_support import on_each_device

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dlrm.py"))


@on_each_device
def test_both_libraries_give_one_falling_curve(device, tmp_path, capsys):
    need_installed("fbgemm_gpu")
    plain, packed = tmp_path / "clicks.tsv", tmp_path / "clicks.tsv.gz"
    EXAMPLE["generate"](plain, 32)
    packed.write_bytes(gzip.compress(plain.read_bytes().replace(b"\n", b"\r\n")))
    sizes = ["--steps", "5", "--batch", "32", "--dim", "8", "--rows", "61"]
    curves = EXAMPLE["main"]([str(packed), "--device", device, *sizes])
    torch.testing.assert_close(curves["opforge"], curves["FBGEMM"], rtol=0, atol=1e-5)
    assert all(curve[-1] < curve[0] for curve in curves.values())
    assert (curves["opforge"] - curves["opforge, FTRL"]).abs().max() > 1e-3
    assert ("step, ms" in capsys.readouterr().out) == (device == "cuda")


def test_a_bad_line_is_named(tmp_path):
    path = tmp_path / "clicks.tsv"
    EXAMPLE["generate"](path, 2)
    path.write_text(path.read_text() + "1\t2\t3\n")
    with pytest.raises(SystemExit, match="line 3: expected 0 or 1, then 39"):
        EXAMPLE["main"]([str(path)])

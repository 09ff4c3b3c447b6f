import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from opforge import OpforgeWarning
from opforge.runtime import cache

KEY = cache.Key("source", ("-O3",), "compiler 1", "sm_90")
WORKER = """
import numpy as np, opforge
op = opforge.load("std.tables", emulate=True).op()
group = op.tables([opforge.Table(4, 4, init=np.eye(4))])
print(group.forward(np.array([1, 1, 3]), np.array([0, 3])).tolist())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(key=KEY):
    return cache.fetch(key, ".bin", lambda: (repr(key).encode() + key.source.encode(), "log"))


def test_every_part_of_the_key_counts(folder):
    assert [fetch().cached, fetch().cached] == [False, True]
    assert (fetch().path.parent, fetch().log) == (folder, "log")
    for change in ({"source": "b"}, {"options": ()}, {"compiler": "2"}, {"target": "sm_80"}):
        assert not fetch(replace(KEY, **change)).cached


@pytest.mark.parametrize("pattern", ["*.bin", "*.json"])
@pytest.mark.parametrize(
    "content", [None, b"", b"[]", b"\xff junk", json.dumps({"binary": 1}).encode()]
)
def test_a_damaged_entry_is_rebuilt(folder, pattern, content):
    good = fetch().path.read_bytes()
    (path,) = folder.glob(pattern)
    path.unlink() if content is None else path.write_bytes(content)
    rebuilt = fetch()
    assert not rebuilt.cached and rebuilt.path.read_bytes() == good and fetch().cached


def test_a_folder_that_cannot_be_written_is_still_read(folder, monkeypatch):
    fetch()
    write = Path.write_bytes

    def refuse(path, data):  # Permission bits would not stop root.
        if path.parent == folder:
            raise PermissionError(path)
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert fetch().cached
    with pytest.warns(OpforgeWarning, match="OPFORGE_CACHE_DIR"):
        built = fetch(replace(KEY, source="new"))
    assert built.path.read_bytes().endswith(b"new")


def test_four_processes_on_a_cold_cache(folder):
    command, root = [sys.executable, "-c", WORKER], Path(__file__).parents[2]
    workers = [
        subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) for _ in range(4)
    ]
    assert [worker.communicate()[0] for worker in workers] == ["[[0.0, 2.0, 0.0, 1.0]]\n"] * 4
    assert len(list(folder.glob("*.json"))) == 4 and not list(folder.glob(".*"))

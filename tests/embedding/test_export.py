import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

import opforge
from opforge.api import export
from tests.embedding.helpers import everything, make, ragged, train

LAZY = {"variant": {"decay": "global"}, "wd": 0.5}


def looked_up(group):
    """Every row of each table."""
    counts = [len(table) for table in group.weights]
    ids = np.concatenate([np.arange(count) for count in counts])
    flat = group.forward(ids, np.arange(len(ids) + 1), batch_sizes=counts)
    parts = np.split(flat, np.cumsum([table.size for table in group.weights])[:-1])
    return [part.reshape(table.shape) for part, table in zip(parts, group.weights, strict=True)]


def decoded(rows, bits):
    scale, bias = rows[:, :4].copy().view(np.float16).astype(np.float64).T[:, :, None]
    levels = rows[:, 4:]
    if bits == 4:
        levels = np.stack([levels & 15, levels >> 4], axis=2).reshape(len(rows), -1)
    return scale * levels + bias, scale


@pytest.mark.parametrize("placement", ["device", "host", "cached"])
def test_rows_are_as_lookups_see_them_and_training_is_untouched(
    emulate, placement, tmp_path, monkeypatch
):
    monkeypatch.setattr(export, "_AT_ONCE", 200)
    tables = [opforge.Table(rows, 16, init=1, placement=placement) for rows in (90, 30)]
    group = make(emulate, tables, cache_bytes=8000 if placement == "cached" else None, **LAZY)
    train(group, ragged(2, bags=6), steps=3)
    group.export(tmp_path / "rows", {0: "f16", 1: "int8"})
    before = everything(group)
    group.export(tmp_path / "again", {1: "int4"})
    assert everything(group) == before
    found, seen = load_file(tmp_path / "rows"), looked_up(group)
    assert abs(seen[0] - group.read(0)).max() > 0.01
    np.testing.assert_allclose(found["table.0"].view(np.float16), seen[0], rtol=5e-4, atol=1e-7)
    (nibbles,) = load_file(tmp_path / "again").values()
    for rows, bits in ((found["table.1"], 8), (nibbles, 4)):
        values, scale = decoded(rows, bits)
        assert (abs(values - seen[1]) <= scale / 2 + 1e-6).all()
        assert (scale <= 2.01 / (2**bits - 1)).all()


def test_levels_cover_rows_that_are_constant_tiny_or_far_from_zero(tmp_path):
    steps = np.linspace(0, 1, 16)
    rows = np.float32(
        [0 * steps, 0 * steps + 0.3, steps * 1e-9, 1000.3 + steps, 6e4 - 12e4 * steps]
    )
    make(True, [opforge.Table(5, 16, init=rows)]).export(tmp_path / "rows", "int8")
    values, scale = decoded(load_file(tmp_path / "rows")["table.0"], 8)
    assert (abs(values - rows) <= scale * 0.501).all()


@pytest.mark.parametrize(
    ("format", "value", "message"),
    [
        ("int8", np.nan, "row 7 of table 0 has nan"),
        ("f16", 1e5, "up to 65504"),
        ("fp8", -500, "up to 448"),
        ("int4", 0, "dim 5; int4 needs an even one"),
        ("int3", 0, "expected one of f16, fp8, int8, int4"),
        (["f16"], 0, "a dict of them by table"),
        ({1: "f16"}, 0, "a table of format"),
    ],
)
def test_a_refusal_leaves_the_old_file(format, value, message, tmp_path):
    (rows := np.zeros((9, 5), np.float32))[7, 2] = value
    (path := tmp_path / "rows").write_text("old")
    with pytest.raises(opforge.ArgumentError, match=message):
        make(True, [opforge.Table(9, 5, init=rows)]).export(path, format)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_it_streams_and_is_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_AT_ONCE", 2**12)
    group = make(True, [opforge.Table(2**15, 64, init=0)], **LAZY)
    tracemalloc.start()
    group.export(tmp_path / "rows", "int8")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "rows").stat().st_size / 4
    with pytest.raises(opforge.CheckpointError, match="exported for serving"):
        group.load(tmp_path / "rows")

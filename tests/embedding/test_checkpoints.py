"""Saving and resuming, and what a damaged file or a failed save leaves."""

import json
import resource
import signal
import subprocess
import sys
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from opforge import ArgumentError, CheckpointError, Table
from opforge.runtime import tensor_file
from tests.embedding.helpers import arrays, draw, everything, make, ragged

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/data/checkpoints-1"  # Never write them again.
SHAPES = [(50, 24), Table(9, 8, frozen=True)]
SPEC = """
optimizer mine(lr, fade = 0.5) {
  state m[d]: bf16 round stochastic = 0
  state hits: i64 = 0
  global most = max(row: hits) every 2
  hits' = hits + 1
  m'[d] = fade * m[d] + g[d]
  w'[d] = w[d] - lr * m'[d] / (step + most)
}"""


def group_of(emulate=True, spec=SPEC, shapes=SHAPES, wt="f16", **options):
    return make(emulate, shapes, spec, {"wt": wt}, **options)


def advance(group, seed, accumulate=False):
    batch, grad = draw(np.random.default_rng(seed), group, ragged(2))
    group.backward(grad, *arrays(batch), accumulate=accumulate)


def snapshot(group):
    return everything(group), group.step, group.parameters


@pytest.fixture
def saved(tmp_path):
    group = group_of(seed=3)
    advance(group, 0)
    group.save(path := tmp_path / "tables.safetensors")
    return path


def refused(group, path, cause):
    before = snapshot(group)
    with pytest.raises(CheckpointError, match=cause):
        group.load(path)
    assert snapshot(group) == before


@pytest.mark.parametrize("stop", [0, 2, 3])
def test_resuming_gives_the_bits_of_never_stopping(emulate, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(tensor_file, "_PIECE_BYTES", 1000)
    first = group_of(emulate, seed=2**63 + 5)
    first.set(fade=0.9)
    for step in range(stop):
        advance(first, step)
    first.save(tmp_path / "new" / "file")
    second = group_of(emulate, lr=7)
    advance(second, 9), advance(second, 8), advance(second, 7, accumulate=True)
    second.load(tmp_path / "new" / "file")
    for step in range(stop, 5):
        advance(first, step), advance(second, step)
        assert snapshot(second) == snapshot(first)


def test_a_file_of_format_1_still_loads():
    group = group_of()
    group.load(path := ROOT / "tests/data/checkpoint-1.safetensors")
    assert (group.step, group.parameters) == (3, {"lr": 0.25, "fade": 0.5})
    with safetensors.safe_open(path, "numpy") as file:
        np.testing.assert_array_equal(group.read(0), file.get_tensor("table.0"))
        np.testing.assert_array_equal(group.read(0, "hits"), file.get_tensor("table.0.hits"))


@pytest.mark.parametrize(("where", "code"), [(True, "F8_E4M3"), ("gfx942", "F8_E4M3FNUZ")])
def test_the_safetensors_library_reads_it(tmp_path, where, code):
    group = make(where, [(5, 3)], "std.tables", {"wt": "fp8"})
    group.save(tmp_path / "file")
    ((name, tensor),) = safetensors.deserialize((tmp_path / "file").read_bytes())
    assert (name, tensor["dtype"], tensor["shape"]) == ("table.0", code, [5, 3])
    assert bytes(tensor["data"]) == group.read(0).tobytes()
    group.load(tmp_path / "file")


def test_every_truncation_is_refused(saved):
    whole, group = saved.read_bytes(), group_of()
    for size in (0, 5, 8, 9, 300, len(whole) - 2000, len(whole) - 1):
        saved.write_bytes(whole[:size])
        refused(group, saved, "it is truncated")


def test_a_changed_byte_is_refused(saved):
    whole, group = saved.read_bytes(), group_of()
    header = 8 + int.from_bytes(whole[:8], "little")
    for at in [*range(0, header - 8, 7), header, len(whole) - 1]:
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        refused(group, saved, "cannot load")


def test_other_files_are_refused(saved, tmp_path):
    group = group_of()
    refused(group, tmp_path / "absent", "No such file")
    refused(group, tmp_path, "Is a directory")
    refused(group, ROOT / "README.md", "not a safetensors file")
    safetensors.numpy.save_file({"table.0": group.read(0)}, tmp_path / "foreign")
    refused(group, tmp_path / "foreign", "opforge did not save it")
    saved.write_bytes(saved.read_bytes().replace(b'checkpoint": "1"', b'checkpoint": "2"'))
    refused(group, saved, "format is version 2")
    with pytest.raises(ArgumentError, match="path is a NoneType"):
        group.load(None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"spec": "std.sgd"}, r"table.0.\w+ is .* in the file, and absent in this group"),
        ({"wt": "bf16"}, r"table.0 is float16 \[50, 24\] in the file, and bfloat16"),
        ({"shapes": [(51, 24), SHAPES[1]]}, r"\[50, 24\] in the file, and float16 \[51, 24\]"),
        ({"shapes": SHAPES[:1]}, "table.1.* absent in this group"),
        ({"spec": SPEC.replace("fade", "beta")}, "only one of the two specs has fade"),
        ({"spec": SPEC.replace("lr * m'", "lr * m")}, "other equations. It is from `mine wt=f16"),
        ({"spec": SPEC.replace("max(row", "min(row").replace("+ 1", "+ 2")}, "other equations"),
    ],
)
def test_another_spec_or_other_tables_are_refused(saved, options, cause):
    refused(group_of(**options), saved, cause)


@pytest.mark.parametrize("lr", [0, 1e-12])
@pytest.mark.parametrize(
    "change", [("lr * m'", "lr * m"), ("- lr", "+ lr"), ("fade * m[d]", "fade^2 * m[d]")]
)
def test_small_parameters_hide_no_equation(tmp_path, lr, change):
    group_of(lr=lr, fade=0).save(tmp_path / "file")
    refused(group_of(spec=SPEC.replace(*change)), tmp_path / "file", "other equations")
    group_of().load(tmp_path / "file")


@pytest.mark.parametrize(
    ("name", "variant", "parameters"),
    [
        ("adagrad", {}, {"lr": 0.1, "eps": 0, "initial_accumulator_value": 0}),
        ("ftrl", {}, {"lr": 0.5, "l1": 0.25}),
        ("lamb", {}, {"lr": 2}),
        ("momentum_sgd", {}, {"lr": 0}),
        ("rowwise_adagrad_counter", {"decay": "decoupled"}, {"wd": 0.5, "halflife": -1}),
        ("rowwise_adagrad_cowclip", {}, {"norm_coef": 0}),
    ],
)
def test_files_with_no_fingerprint_load_whole(name, variant, parameters):
    group = make(True, [(4, 8)], f"std.{name}", variant)
    group.load(path := RELEASED / f"{name}.safetensors")
    assert group.step == 3 and group.parameters.items() >= parameters.items()
    stored = {"table.0": group.read(0)} | {f"table.0.{s}": group.read(0, s) for s in group.state}
    np.testing.assert_equal(stored, safetensors.numpy.load_file(path))


@pytest.mark.parametrize(
    ("file", "spec", "variant"),
    [
        ("momentum_sgd", "momentum_sgd", {"nesterov": True}),  # Saved at lr = 0.
        ("lamb", "adam", {}),
        ("rowwise_adagrad_counter", "rowwise_adagrad_counter", {"decay": "l2"}),
    ],
)
def test_files_with_no_fingerprint_are_refused_by_other_equations(file, spec, variant):
    group = make(True, [(4, 8)], f"std.{spec}", variant)
    refused(group, RELEASED / f"{file}.safetensors", "other equations")


def test_ftrl_goes_on_as_the_equations_that_saved_it_did():
    group = make(True, [(4, 8)], "std.ftrl")
    group.load(RELEASED / "ftrl.safetensors")
    assert 0 < np.count_nonzero(group.read(0)) < 32
    grad = np.sin(3 + np.arange(32, dtype=np.float32)).reshape(4, 8)
    group.backward(grad, np.arange(4), np.arange(5))
    expected = safetensors.numpy.load_file(RELEASED / "ftrl-next.safetensors")
    np.testing.assert_allclose(group.read(0), expected["table.0"], atol=1e-6)
    np.testing.assert_allclose(group.read(0, "z"), expected["table.0.z"], atol=1e-5)


def test_a_load_that_is_cut_short_blocks_the_group_until_one_finishes(saved, monkeypatch):
    def interrupted(*arguments):
        read_into(*arguments)
        raise KeyboardInterrupt

    group, whole, read_into = group_of(), group_of(), tensor_file.read_into
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tensor_file, "read_into", interrupted)
        group.load(saved)
    with pytest.raises(CheckpointError, match="No such file"):
        group.load(saved.with_name("absent"))
    for use in (
        lambda: group.forward(np.arange(2), np.arange(3)),
        lambda: advance(group, 0),
        lambda: group.save(saved),
        lambda: group.read(0),
        lambda: group.weights,
    ):
        with pytest.raises(CheckpointError, match="cut short"):
            use()
    for each in (group, whole):
        each.load(saved), advance(each, 1)
    assert snapshot(group) == snapshot(whole)


def test_a_reworded_spec_with_a_new_parameter_loads(saved):
    reworded = SPEC.replace("mine(lr,", "yours(lr, wd = 0,").replace("+ g[d]", "+ g[d] + wd * w[d]")
    group = group_of(spec=reworded, wd=1)
    group.load(saved)
    assert (group.step, group.parameters["wd"]) == (1, 0)


def test_a_graph_keeps_its_seed_so_another_is_refused(saved, monkeypatch):
    advance(group := group_of(seed=4), 0)
    with monkeypatch.context() as recording:
        recording.setattr(group._device, "on", lambda *_: nullcontext(7))
        recording.setattr(group._device, "recording", lambda stream: stream)
        advance(group, 0)
    refused(group, saved, "its seed is 3, and this group's CUDA graphs would keep 4")


def test_accumulated_gradients_are_not_lost(saved):
    advance(group := group_of(), 0, accumulate=True)
    with pytest.raises(ArgumentError, match="accumulated gradients"):
        group.save(saved)


def test_a_full_disk_leaves_the_last_checkpoint(saved):
    whole, group = saved.read_bytes(), group_of()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="File too large; the tables take 5,344 bytes"):
            group.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(saved.parent.iterdir()) == [saved] and saved.read_bytes() == whole


@pytest.mark.parametrize("call", ["zlib.crc32", "os.fsync", "os.replace"])
def test_a_killed_save_leaves_the_last_checkpoint(saved, call):
    program = (
        "import os, zlib\nfrom tests.embedding.test_checkpoints import group_of\n"
        f"group = group_of()\n{call} = lambda *_: os.kill(os.getpid(), 9)\n"
        f"group.save({json.dumps(str(saved))})"
    )
    whole = saved.read_bytes()
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -signal.SIGKILL
    assert saved.read_bytes() == whole and len(list(saved.parent.iterdir())) == 2
    group_of().save(saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_host_memory_does_not_grow_with_the_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_PIECE_BYTES", 2**18)
    group = make(True, [Table(2**16, 128, init=0)], "std.tables")
    tracemalloc.start()
    try:
        group.save(tmp_path / "file")
        group.load(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 2**20 < (tmp_path / "file").stat().st_size / 32
    finally:
        tracemalloc.stop()

"""Checkpoints that the safetensors library has written again, with its own order of tensors."""

from pathlib import Path

import pytest
import safetensors
import safetensors.numpy

from opforge import CheckpointError
from opforge.runtime import tensor_file
from tests.embedding.helpers import everything, make

RELEASED = Path(__file__).parents[1] / "data" / "checkpoint-1.safetensors"


def rewrite(old, new, change=lambda tensors: None):
    with safetensors.safe_open(old, "numpy") as file:
        change(tensors := {name: file.get_tensor(name) for name in file.offset_keys()})
        safetensors.numpy.save_file(tensors, new, file.metadata())
    return new


def twelve_tables(seed):
    """The library puts `table.10` before `table.2`."""
    return make(True, [(5, 3)] * 12, "std.adam", seed=seed)


def swap(tensors):
    tensors["table.0"], tensors["table.1"] = tensors["table.1"], tensors["table.0"]


def negate(tensors):
    tensors["table.0"] = -tensors["table.0"]


def test_a_rewritten_checkpoint_loads(tmp_path):
    first, second = twelve_tables(1), twelve_tables(2)
    first.save(tmp_path / "ours")
    assert everything(second) != everything(first)
    second.load(rewrite(tmp_path / "ours", tmp_path / "theirs"))
    assert everything(second) == everything(first)


@pytest.mark.parametrize("change", [swap, negate, dict.popitem])
def test_one_that_was_changed_on_the_way_is_refused(tmp_path, change):
    (group := twelve_tables(1)).save(tmp_path / "ours")
    with pytest.raises(CheckpointError, match="damaged, or was edited"):
        group.load(rewrite(tmp_path / "ours", tmp_path / "theirs", change))


def test_a_rewritten_file_that_states_no_order_is_checked_in_the_writers(tmp_path):
    names = [f"table.{table}{state}" for state in ("", ".m", ".hits") for table in (0, 1)]

    def checked(path):
        with path.open("rb") as file:
            tensor_file.check_sum(file, found := tensor_file.contents(file), names)
        return list(found.tensors)

    assert checked(rewrite(RELEASED, tmp_path / "same")) != checked(RELEASED)
    with pytest.raises(tensor_file.Unreadable, match="checksum does not match"):
        checked(rewrite(RELEASED, tmp_path / "changed", negate))

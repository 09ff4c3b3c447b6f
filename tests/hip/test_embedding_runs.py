"""The embedding kernels' HIP source, run at wave64 on the emulator."""

import mmap

import numpy as np
import pytest

from opforge import Table
from opforge.runtime.embedding.memory import GroupMemory
from opforge.runtime.emulator.device import Emulator
from tests import fbgemm_cases
from tests.embedding import test_bad_batches as bad_batches
from tests.embedding import test_gradients as gradients
from tests.embedding import test_random_specs as random_specs
from tests.embedding import test_recorded as recorded
from tests.embedding import test_rounding as rounding
from tests.embedding import test_shapes as shapes
from tests.embedding.helpers import draw, everything, make, ragged, train


@pytest.mark.parametrize("name", fbgemm_cases.NAMES)
def test_recorded_runs(name):
    """The targets take turns, since an optimizer's equations are the same code on both."""
    recorded.test_standard_specs(("gfx942", "gfx950")[fbgemm_cases.NAMES.index(name) % 2], name)


@pytest.mark.parametrize("seed", range(4))
def test_random_optimizer(amd, seed):
    random_specs.test_random_optimizer(amd, seed + 4 * (amd == "gfx950"))


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_dim_320(target):
    group = make(target, [(40, 320)], variant={"wt": "f16"})
    train(group, ragged(1, bags=200, longest=20), skew=True)


def test_wide_row_indices(amd, monkeypatch):
    """Rows past 2^31, and bytes past 2^32, in memory that is mapped only where it is touched."""
    rows, empty = 2**31 + 100, Emulator.empty

    def lazy_empty(self, shape, dtype):
        if shape != (rows, 1):
            return empty(self, shape, dtype)
        return np.frombuffer(mmap.mmap(-1, 2 * rows, flags=mmap.MAP_PRIVATE), dtype).reshape(shape)

    monkeypatch.setattr(Emulator, "empty", lazy_empty)
    monkeypatch.setattr(GroupMemory, "draw", lambda *_: None)  # New pages hold zeros already.
    group = make(amd, [Table(rows, 1, init=0)], "std.sgd", {"wt": "f16"}, lr=1)
    ids, offsets = np.array([rows - 1, 2**30 + 99, rows - 1, 7]), np.arange(5)
    group.backward(np.ones((4, 1), np.float32), ids, offsets)
    assert group.weights[0][[rows - 1, 2**30 + 99, 99, 7], 0].tolist() == [-2, -1, 0, -1]
    assert group.forward(ids, offsets)[:, 0].tolist() == [-2, -1, -2, -1]


def test_mixed_dtypes(amd):
    """Table, state, output and ids, each of another width."""
    variant = {"wt": "fp8", "state_type": "bf16", "output_type": "f32"}
    train(make(amd, [(50, 64)], "std.adam", variant), ragged(1), id_type=np.int32)
    train(make(amd, [(50, 64)], variant={"wt": "f32", "output_type": "f16"}), ragged(1))


@pytest.mark.parametrize("wt", ["f16", "bf16", "e4m3", "e5m2"])
def test_stochastic_rounding(amd, wt):
    rounding.test_unbiased_for_normal_and_subnormal_values(amd, wt)


def test_nan_and_saturation(amd):
    rounding.test_nan_stays_and_fp8_saturates(amd)


def test_rounding_draws_the_same_bits_as_on_cuda(amd):
    values = np.random.default_rng(0).standard_normal(64)
    here, there = (rounding.rounded(where, "f16", values, rows=50) for where in (amd, True))
    np.testing.assert_array_equal(here, there)


@pytest.mark.parametrize("dims", [[3, 64, 256, 512], [1024, 4096]])
def test_teams_narrower_and_wider_than_a_wave(amd, dims):
    shapes.test_any_dims_in_one_group(amd, dims, {"wt": "f16"})


def test_sort_hot_rows_and_long_bags():
    shapes.test_tables_that_take_one_two_and_three_passes("gfx942", np.int64, skew=True)
    shapes.test_hot_rows("gfx942", rows=3, dim=4)
    shapes.test_a_hot_row_whose_team_is_the_whole_block("gfx942")
    shapes.test_long_bags("gfx942", "sum")
    shapes.test_bags_that_end_around_a_stage_of_their_ids("gfx942", [8, 96, 1024], {})


@pytest.mark.parametrize("dim", [20, 128])
def test_a_hot_rows_partial_sums_meet_across_the_teams_of_a_wave(dim):
    shapes.test_hot_rows("gfx950", rows=3, dim=dim)


def test_gradients_and_bad_batches():
    gradients.test_sparse_and_dense("gfx942", "mean")
    bad_batches.test_id_out_of_range("gfx942", 2**32 + 3)
    bad_batches.test_bad_offset_skips_the_bags_beside_it("gfx942", "sum", 3, 99, [5, 6, 7, 8])


def test_a_forward_keeps_its_batch():
    group = make("gfx942", [(40, 320)], variant={"wt": "f16"})
    plain = make("gfx942", [(40, 320)], variant={"wt": "f16"})
    batch, grad = draw(np.random.default_rng(0), group, ragged(1, bags=200))
    plain.backward(grad, batch.ids, batch.offsets)
    group.forward(batch.ids, batch.offsets)
    batch.ids[:] = batch.offsets[:] = 0
    group.backward(grad)
    assert everything(group) == everything(plain)

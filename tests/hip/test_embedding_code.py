"""What clang makes of the embedding kernels for AMD's chips."""

import re
from dataclasses import replace

import pytest

import opforge
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.lowering.embedding.programs import training_sources
from opforge.lowering.embedding.sources import BatchTypes, weight_grad_source
from opforge.lowering.targets import TARGETS
from tests.embedding.test_machine_code import planned
from tests.hip.machine_code import machine_code
from tests.hip.probe import AMD

# Spec, variant, dims, and the update's least waves on a SIMD, as docs/amd.md states them.
COVER = {
    "f16": ("std.rowwise_adagrad", {"wt": "f16", "output_type": "f16"}, [128], 4),
    "adam": ("std.adam", {"pooling": "none"}, [512], 3),
    "mixed": ("std.lamb", {"wt": "fp8", "weighted": True}, [320, 64], 3),
    "widest": ("std.rowwise_adagrad_cowclip", {"wt": "bf16", "pooling": "mean"}, [4096], 2),
}


def modules(target, case):
    spec, variant, dims, _ = COVER[case]
    plan, types = planned(spec, variant, target, dims)
    update, sort, forward, survey = training_sources(plan, types)
    more = [sort, survey, weight_grad_source(plan, plan.classes[0], types)] if plan.weighted else []
    return [machine_code(source) for source in (update, forward, *more)]


@pytest.mark.parametrize("target", AMD)
@pytest.mark.parametrize("case", COVER)
def test_no_spills_wide_rows_and_enough_waves(target, case):
    update, forward, *_ = found = modules(target, case)
    for kernel in (kernel for module in found for kernel in module.values()):
        assert (kernel.scratch, kernel.vgpr_spills, kernel.sgpr_spills) == (0, 0, 0), kernel
    tiles, bags = update["tiles"], forward["bags"]
    assert tiles.occupancy >= COVER[case][3] and bags.occupancy >= 5
    assert not tiles.count("flat_")
    if case != "mixed":  # Eight FP8 elements make only eight bytes.
        for kernel in (tiles, bags):
            assert kernel.count("global_load_dwordx4") and kernel.count("global_store_dwordx4")
        assert not tiles.count(r"global_(load|store)_(u?byte|u?short)")


@pytest.mark.parametrize("target", AMD)
def test_lanes_meet_in_registers_and_records_are_scalar(target):
    tiles, sort = modules(target, "f16")[0]["tiles"], modules(target, "mixed")[2]["sort"]
    assert tiles.count(r"v_\w+_dpp .*row_mirror") and tiles.count("v_readfirstlane")
    assert sort.count("v_mbcnt_hi") and sort.count(r"v_\w+_dpp")
    assert tiles.count("ds_bpermute|ds_swizzle") == 3  # All for the list of a tile, none for a row.
    assert sort.count("ds_bpermute|ds_swizzle") == 2  # One for each four ids, to find their bags.
    # The table's record and its pointers, at a place that the kernel computes.
    assert tiles.assembly.partition("v_readfirstlane")[2].count("s_load_dwordx4") >= 2


@pytest.mark.parametrize("target", AMD)
def test_a_runs_gradients_are_all_asked_for_before_the_first_wait(target):
    """A stretch's first few, and then its loop."""
    assert gathers(modules(target, "f16")[0]["tiles"].assembly) == [4, 4]


@pytest.mark.parametrize("target", AMD)
def test_a_row_and_its_first_gradients_take_one_trip_to_memory(target):
    """After the row's load, the code branches to one lookup's gradient, or to several."""
    load, assembly = "global_load_dwordx4", modules(target, "f16")[0]["tiles"].assembly
    branching = assembly.split(load)[1]
    labels = set(re.findall(r"branch\w* (\.LBB\w+)", branching))
    blocks = [assembly.partition(f"\n{label}:")[2].partition("\n.LBB")[0] for label in labels]
    assert "vmcnt" not in branching
    assert sorted(b.partition("vmcnt")[0].count(load) for b in blocks if load in b) == [1, 4]


def gathers(assembly):
    """The lengths of the runs of 16-byte loads that no wait for memory, nor a branch, cuts."""
    counts = (part.count("global_load_dwordx4") for part in re.split("vmcnt|branch", assembly))
    return sorted(count for count in counts if count > 1)


def test_the_teams_of_a_wave_add_their_partial_sums_in_registers_on_gfx950():
    old, new = (modules(target, "f16")[0]["crossings"] for target in ("gfx942", "gfx950"))
    assert new.count("v_permlane32_swap") == new.count("v_permlane16_swap") == 8
    assert new.count("s_barrier") == old.count("s_barrier") - 2 and not new.count("ds_bpermute")


def test_an_update_that_unscales_and_starts_state_from_its_row():
    spec = "optimizer o(lr) {\nstate h[d]: bf16 = w[d]\nw'[d] = h[d] - lr * g[d]\n}"
    op = replace(opforge.loads(spec, target="gfx942").op()._described, unscales=True)
    plan = plan_group(op, TARGETS["gfx942"], (TableShape(1000, 128),), (0,))
    update, *_ = training_sources(plan, BatchTypes(plan.io_align))
    for kernel in machine_code(update).values():
        assert (kernel.scratch, kernel.vgpr_spills, kernel.sgpr_spills) == (0, 0, 0), kernel

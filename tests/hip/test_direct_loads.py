"""gfx950's GEMM with loads straight into LDS: its results, its waits, and its machine code."""

import re
from dataclasses import replace

import numpy as np
import pytest

from opforge import DeviceError, load
from opforge.inspection import cdna
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.lowering.tunable import narrowed
from opforge.runtime.emulator.device import Emulator
from tests.gemm.support import call, gemm, pinned, product, whole
from tests.gemm.test_products import check_blocks, check_rows
from tests.hip.test_gemm import PLAIN, knobs
from tests.hip.test_gemm_builds import built

GFX950 = TARGETS["gfx950"]


@pytest.fixture(params=["gfx950", pytest.param(None, marks=pytest.mark.gpu)])
def cdna4(request):
    if not request.param and not load("std.gemm").op()._device.target.has_direct_loads:
        pytest.skip("the GPU has no wide loads into LDS")
    return {"target": request.param, "emulate": bool(request.param)}


@pytest.mark.parametrize(
    "values",
    [(224, 256, 2, 1, 4), (16, 16, 8, 4, 1), (32, 48, 3, 2, 1), (16, 64, 15, 1, 1)],
    ids=str,
)
def test_tiles(cdna4, values):
    """With 7, 1 and 2 slabs, and more loads in flight than the counter holds."""
    op = pinned("std.gemm", knobs(*values, 1), **cdna4)
    for k in (16, 128 * values[2] * values[3] + 144):  # Less than the ring holds, and more.
        check_rows(op, values[0] + 21, values[1] + 8, k)


@pytest.mark.parametrize("values", [(64, 192, 3, 1, 4), (16, 32, 2, 2, 2)], ids=str)
def test_block_scales_follow_their_sums_into_the_next_step(cdna4, values):
    check_blocks(pinned("std.gemm_block", knobs(*values, 1), **cdna4), 70, 264, 700)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("", ""),
        ("LOADS + WEIGHT_LOADS>();", "LOADS + WEIGHT_LOADS + 1>();"),
        ("if (s == 0) of_meet<OF_ANY>();", ""),
    ],
    ids=["as it is", "one load short", "no barrier before the refill"],
)
def test_the_emulator_shows_a_missing_wait(right, wrong):
    assert is_exact_with(right, wrong) == (right == wrong)


def test_the_emulator_refuses_loads_that_are_left_in_flight():
    with pytest.raises(DeviceError, match="nothing waits for a load into LDS in g_tiles"):
        is_exact_with("of_meet<0>();", "of_meet<OF_ANY>();")


def is_exact_with(right, wrong):
    class Faulty(Emulator):
        def compile(self, source):
            assert right in source.text
            return super().compile(replace(source, text=source.text.replace(right, wrong)))

    op = gemm(PLAIN, target="gfx950", **knobs(64, 32, 2, 2, 2, 1))._on(Faulty(GFX950))
    a, w = whole(0, (64, 1024)), whole(1, (32, 1024))
    return np.array_equal(call(op, a, w), product(a, w))


@pytest.mark.parametrize(("name", "share"), [("large", 0.93), ("swiglu", 0.9), ("deep", 0.75)])
def test_the_loop_waits_once_and_for_no_more_than_it_reads(name, share):
    layout, source = built("gfx950", name)
    (loop,) = cdna.product_loops(source).values()
    weights = len(layout.work.rights) * layout.tiling.tile_n // (8 * layout.tiling.waves)
    assert (loop.loads, loop.direct_loads, loop.lds_writes) == (layout.loads, layout.loads, 0)
    assert (loop.memory_waits, loop.barriers) == (1, 2) and loop.mfma_share > share
    assert loop.in_flight == (layout.tiling.stages - 2) * layout.loads + weights


def test_block_scales_leave_the_matrix_cores_busier_than_through_registers():
    layout, source = built("gfx950", "block")
    op = load("std.gemm_block", target="gfx950").op()._described
    (before,) = emit.sources(plan(narrowed(op, {"direct": 0}), GFX950, Sizes(8192, 8192, 8192)))
    (new,), (old,) = (cdna.product_loops(each).values() for each in (source, before))
    assert new.mfma_share > 0.6 > 0.4 > old.mfma_share and new.in_flight >= layout.loads
    assert old.lds_writes == old.loads > old.direct_loads == 0


def test_the_share_of_issue_slots():
    assert cdna.mfma_share(["v_mfma", "ds_read", "v_mfma", "s_cbranch"], 8) == 1
    assert cdna.mfma_share(["v_add", "v_mfma", "s_nop 12", "s_cbranch"], 8) == 0.5


def test_the_swizzle_has_no_bank_conflicts_and_plain_rows_do(amd):
    text = built(amd, "224x256")[1].text
    place = re.search(r"int place_of\(int row, int piece\) \{ return (.*); \}", text)[1]
    assert "place_of(lane() % 16, lane() / 16 + 4 * h)" in text
    for row, piece in np.ndindex(16, 8):
        assert eval(place, {"row": row, "piece": piece}) == cdna.place_of(row, piece)
    for first in (0, 4):  # Of each half of a fragment.
        assert not cdna.bank_conflicts(
            TARGETS[amd], lambda r, p, at=first: cdna.place_of(r, p + at)
        )
    assert cdna.bank_conflicts(TARGETS[amd], lambda row, piece: 128 * row + 16 * piece) >= 12


def test_a_tuning_entry_without_the_knob_keeps_its_route_through_registers():
    op = load("std.gemm", target="gfx950").op()._described
    stored = {"tile_m": 128, "tile_n": 128, "stages": 3, "split_k": 1, "waves": 4}
    assert plan(op, GFX950).layouts[0].tiling.direct == 1
    assert plan(narrowed(op, stored), GFX950).layouts[0].tiling.direct == 0

"""Rows must cross the bus in wide stores: narrow ones have been 500 times slower on ROCm."""

import pytest

import opforge
from opforge.lowering.embedding.cache import cache_source
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.lowering.embedding.sources import BatchTypes, update_source
from opforge.lowering.targets import TARGETS
from tests.hip.machine_code import machine_code


def writers(target, cache, dim=128):
    """The kernels that store rows to host memory, for unpooled row-wise Adagrad on f16."""
    spec = opforge.load("std.rowwise_adagrad", target=target, emulate=True)
    op = spec.op(wt="f16", output_type="f16", pooling="none", cache=cache)._described
    plan = plan_group(op, TARGETS[target], (TableShape(10**6, dim, placement="cached"),), (0,))
    (rows,), types = plan.classes, BatchTypes(plan.io_align)
    moves = machine_code(cache_source(plan, rows, types))
    update = machine_code(update_source(plan, op, rows, types))
    return moves["exchange"], moves["flush"], update["tiles"], update["crossings"]


def is_wide(kernel):
    """Beside a row's 16 bytes a lane, there are only its f32 of state and a few counters."""
    widths = ("short", r"dword\b", "dwordx2", "dwordx4")
    two, four, eight, sixteen = (kernel.count(rf"(global|flat)_store_{w}") for w in widths)
    return two == 0 and sixteen > 0 and four <= sixteen + 1 and eight <= 2


@pytest.mark.parametrize(("target", "cache"), [("gfx942", "f32"), ("gfx950", "f16")])
def test_f16_rows_leave_in_sixteen_bytes_a_lane(target, cache):
    for kernel in writers(target, cache):
        assert is_wide(kernel) and (kernel.scratch, kernel.vgpr_spills) == (0, 0), kernel


def test_rows_that_are_not_aligned_cannot():
    assert not any(map(is_wide, writers("gfx942", "f16", dim=130)))

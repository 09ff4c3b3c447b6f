"""What NVRTC makes of the kernels, without a GPU."""

import re

import pytest

import opforge
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.lowering.embedding.programs import training_sources
from opforge.lowering.embedding.sources import BatchTypes, weight_grad_source
from opforge.lowering.targets import TARGETS
from opforge.runtime import nvrtc


def planned(spec, variant, target, dims):
    op = opforge.load(spec, target=target).op(**variant)._described
    shapes = tuple(TableShape(1000, dim) for dim in dims)
    plan = plan_group(op, TARGETS[target], shapes, tuple(range(len(dims))))
    return plan, BatchTypes(plan.io_align)


@pytest.mark.parametrize(
    ("spec", "variant"),
    [("std.rowwise_adagrad", {"wt": "f16"}), ("std.adam", {}), ("std.ftrl", {"pooling": "mean"})],
)
def test_rows_stay_in_registers(spec, variant):
    update, _, forward, _ = training_sources(*planned(spec, variant, "sm_90", [128]))
    for source in (update, forward):
        frames = re.findall(r"(\d+) bytes stack frame", nvrtc.compile_source(source).log)
        assert max(map(int, frames)) < 32  # A few scalars may spill; a lane's floats take 32 bytes.


def test_the_widest_rows_fit_the_static_shared_memory_of_older_cards():
    plan, types = planned("std.adam", {"weighted": True, "wt": "f16"}, "sm_80", [4096])
    dot = weight_grad_source(plan, plan.classes[0], types)
    for source in (*training_sources(plan, types), dot):
        log = nvrtc.compile_source(source).log
        assert max(map(int, re.findall(r"(\d+) bytes smem", log))) <= 48 * 1024

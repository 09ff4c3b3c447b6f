"""ROCm's own compiler on the generated source, with the options that CuPy gives it."""

import pytest

import opforge
from opforge.dsl.dtypes import E4M3, E4M3FNUZ
from opforge.dsl.recoding import recoding
from opforge.lowering import recode
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.lowering.embedding.programs import JOBS, program
from opforge.lowering.embedding.sources import BatchTypes
from opforge.lowering.targets import TARGETS
from opforge.runtime.binaries import amd_kernels
from tests.hip.compilers import OPTIONS, code_object
from tests.hip.test_formats import conversions
from tests.hip.test_functions import functions
from tests.hip.test_lanes import instructions

GFX942 = TARGETS["gfx942"]


def compiled(source, options=OPTIONS):
    return amd_kernels(code_object(source, options)[0])


def check(source):
    found = compiled(source)
    assert set(found) == {kernel.name for _, kernel in source.kernels}
    for _, kernel in source.kernels:
        said = found[kernel.name]
        assert said["target"] == source.target.name and said["keeps_subnormals"]
        assert said["args"][0][".size"] == kernel.arguments.size
        assert said["max_flat_workgroup_size"] == kernel.threads
        assert said["group_segment_fixed_size"] + kernel.shared_bytes <= source.target.smem_limit


@pytest.mark.parametrize(
    "source",
    [
        lambda: functions("gfx942"),
        lambda: instructions("gfx942"),
        lambda: conversions(GFX942),
        lambda: conversions(TARGETS["gfx90a"]),
        lambda: recode.program(recoding(E4M3, E4M3FNUZ).codes, GFX942).modules[0],
    ],
    ids=["functions", "lanes", "formats", "gfx90a", "converter"],
)
def test_the_prelude(source):
    check(source())


@pytest.mark.parametrize(
    ("spec", "variant"),
    [
        ("std.gemm", {"biased": True}),
        ("std.gemm_grouped_block", {"a_format": "e5m2"}),
        ("std.swiglu", {}),
        ("std.quantize_row", {}),
        ("std.quantize_tensor", {"q_format": "e5m2"}),
    ],
)
def test_each_family(spec, variant):
    op = opforge.load(spec, target="gfx942").op(**variant)
    for source in op._sources(op._described, GFX942):
        check(source)


def embedding_modules(target):
    """Of every job, for an op with all features and rows that several waves share."""
    spec = opforge.load("std.rowwise_adagrad_counter", target=target.name)
    op = spec.op(wt="fp8", weighted=True, tail="ratio", lr_mode="tail_increase")._described
    plan = plan_group(op, target, (TableShape(10**6, 4096, placement="cached"),), (0,))
    jobs = [job for job in JOBS if job != "gradient"]  # It is the update with another formula.
    programs = [program(plan, job, BatchTypes(plan.io_align)) for job in jobs]
    return dict.fromkeys(module for each in programs for module in each.modules)


def test_every_module_of_an_embedding():
    for source in embedding_modules(GFX942):
        check(source)


def test_without_our_options_cupy_would_flush_subnormals():
    assert not compiled(functions("gfx942"), ("--std=c++17",))["functions"]["keeps_subnormals"]

"""The machine code of GEMMs and quantizers for AMD, on a covering set of variants."""

import re

import pytest

from opforge import load, loads
from opforge.dsl.dtypes import I64
from opforge.lowering.gemm import emit, spare_rows
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import TARGETS
from opforge.lowering.tunable import narrowed
from tests.gemm.support import SWIGLU, gemm
from tests.hip.compilers import by_hiprtc
from tests.hip.machine_code import machine_code, need_clang
from tests.hip.test_hiprtc import compiled

LARGE, DECODE = Sizes(8192, 8192, 8192), Sizes(16, 1280, 8192)
FBGEMM = {"tile_m": 224, "tile_n": 256, "stages": 2, "split_k": 1, "direct": 0}
# The spec, its variant, the sizes, pinned knobs, and the least waves on each SIMD.
CASES = {
    "224x256": ("gemm", {}, LARGE, FBGEMM | {"waves": 4}, 1),
    "224x256 by 8 waves": ("gemm", {"biased": True}, LARGE, FBGEMM | {"waves": 8}, 2),
    "large": ("gemm_tensor", {"a_format": "e5m2", "y_format": "f32"}, LARGE, {}, 1),
    "decode": ("gemm", {"w_format": "e5m2"}, DECODE, {"direct": 0}, 4),
    "block": ("gemm_block", {}, LARGE, {}, 2),
    "widest block": ("gemm_block", {}, Sizes(3600, 3584, 3584), {}, 1),
    "batched": ("gemm_batched", {"y_format": "f16"}, Sizes(128, 4096, 1024, 8), {}, 1),
    "grouped": ("gemm_grouped_block", {}, Sizes(8192, 4096, 4096, 8), {}, 2),
    "swiglu": ("swiglu", {}, LARGE, {}, 1),
    "deep": ("gemm", {}, Sizes(768, 3584, 3584), {}, 1),
    "two buffers": ("gemm", {}, LARGE, {"tile_m": 128, "tile_n": 128, "stages": 3, "waves": 8}, 1),
}


def built(target, name):
    spec, variant, sizes, knobs, _ = CASES[name]
    op = load(f"std.{spec}", target=target).op(**variant)._described
    op = narrowed(op, knobs) if knobs else op
    chosen = plan(op, TARGETS[target], sizes)
    return chosen.layouts[0], emit.sources(chosen)[0]


@pytest.mark.parametrize("name", CASES)
def test_gemm(amd, name):
    layout, source = built(amd, name)
    code, variant = machine_code(source)["tiles"], CASES[name][1]
    assert (code.scratch, code.vgpr_spills, code.sgpr_spills) == (0, 0, 0)
    assert code.lds == layout.smem and code.occupancy >= layout.occupancy >= CASES[name][4]

    five = [variant.get(axis) == "e5m2" for axis in ("w_format", "a_format")]
    if amd == "gfx942":
        mfma = "v_mfma_f32_16x16x32_" + "_".join("bf8" if x else "fp8" for x in five)
    else:
        formats = " cbsz:1" * five[0] + " blgp:1" * five[1]
        mfma = rf"v_mfma_f32_16x16x128_f8f6f4 [^:\n]*(?::\d+\][^:\n]*)+{formats}$"
    tiles = len(layout.work.products) * layout.slabs * layout.columns // 16
    each_step = tiles * 128 // TARGETS[amd].mfma_k
    steps = 2 if layout.tiling.direct else layout.tiling.stages - 1  # Its first is not in the loop.
    assert code.count(mfma) == code.count("v_mfma") == each_step * steps

    assert code.count("buffer_load") == code.count("buffer_load_dwordx4") > 0
    assert code.count("ds_read_b128") and (layout.tiling.direct or code.count("ds_write_b128"))
    # Groups read and write the flag of a bad size, and store the ends of spare rows as bytes.
    assert code.count("flat_") == code.count("global_store_(byte|short)") == 2 * (name == "grouped")
    if name.startswith(("224", "large", "block")):
        assert code.count("global_store") == code.count("global_store_dwordx4")


@pytest.mark.parametrize("name", ["224x256", "swiglu"])
def test_hiprtc_compiles_the_same_source_without_spills(name):
    layout, source = built("gfx942", name)
    (said,) = compiled(source).values()
    assert said["private_segment_fixed_size"] == said["vgpr_spill_count"] == 0
    assert said["group_segment_fixed_size"] == layout.smem


@pytest.mark.parametrize("name", ["224x256", "decode"])
def test_the_loop_keeps_its_loads_in_flight(amd, name):
    """It waits only for the oldest, and moves no accumulator."""
    layout, source = built(amd, name)
    blocks = re.split(r"^\.LBB|^\ts_cbranch", machine_code(source)["tiles"].assembly, flags=re.M)
    loop = max(blocks, key=lambda block: block.count("v_mfma"))
    waits = {int(count) for count in re.findall(r"vmcnt\((\d+)\)", loop)}
    assert waits == {layout.loads * (layout.tiling.stages - 1) - 1}
    assert "v_accvgpr" not in loop and "v_readfirstlane" not in loop


def lds_order(assembly):
    """R and W for runs of LDS reads and writes; | for a barrier, or ! if no wait comes first."""
    order, pending = "", False
    for event in re.findall(r"\bds_read|\bds_write|\bs_barrier|\blgkmcnt\(0\)", assembly):
        if event == "s_barrier":
            order += "!" if pending else "|"
        elif pending := event.startswith("ds_"):
            order += event[3].upper()
    return re.sub(r"([RW])\1+", r"\1", order)


@pytest.mark.parametrize("name", ["224x256", "decode", "grouped", "swiglu", "two buffers"])
@pytest.mark.parametrize("compiler", ["clang gfx942", "clang gfx950", "hipRTC gfx942"])
def test_barriers_and_waits_stand_between_lds_writes_and_reads(compiler, name):
    layout, source = built(compiler.split()[1], name)
    by_clang = compiler.startswith("clang")
    order = lds_order(machine_code(source)["tiles"].assembly if by_clang else by_hiprtc(source)[1])
    assert layout.buffers == 2 or name != "two buffers"
    step = "R|W|" if layout.buffers == 1 else "RW|"  # With two, it writes the one that none reads.
    products = "W|" + step * (layout.tiling.stages - 1)
    if layout.tiling.direct:  # The first step, the loop, and a wait for the last loads.
        products = ("|R|" + "R" * (layout.slabs - layout.late_slabs > 1)) * 2 + "|"
    split = "W|R" * (layout.tiling.split_k > 1)
    columns = "WR" * bool(layout.column_inputs)  # Each wave reads only what it wrote.
    joins = r"W\|R\|R?" * layout.slabs * (layout.fragments.block_waves > 1)  # R? is more columns.
    assert re.fullmatch(re.escape(products + split + columns) + joins, order), order


def test_a_matrix_input_is_read_in_runs(amd):
    body = (
        "input r[m, n]: bf16; output y[m, n]: bf16; y[m, n] = sum(k: a[m, k] * w[n, k]) + r[m, n]"
    )
    op = gemm(body, target=amd, tile_m=128, tile_n=128, waves=4)._described
    code = machine_code(emit.sources(plan(op, TARGETS[amd]))[0])["tiles"]
    each = 128 * 128 * 2 // (256 * 16)
    assert code.count("global_load") == code.count("global_load_dwordx4") == each


def test_build_writes_every_module(amd, tmp_path):
    need_clang()
    files = loads(SWIGLU).op().build(tmp_path, amd)
    assert [path.suffix for path in files] == [".hip", ".hsaco"] * 2
    op = loads(SWIGLU, target=amd).op()._described
    helpers = emit.pad_source(TARGETS[amd]), spare_rows.clear_batch(I64, TARGETS[amd]).modules[0]
    for source in (*emit.sources(plan(op, TARGETS[amd])), *helpers):
        assert not any(code.scratch for code in machine_code(source).values())


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("kind", ["tensor", "row", "1x128", "128x128"])
def test_quantizers(target, kind):
    op = load(f"std.quantize_{kind}", target=target).op()
    (source,) = op._sources(op._described, TARGETS[target])
    kernels = machine_code(source)
    for code in kernels.values():
        assert not code.scratch and code.occupancy >= 4 and code.count("global_load_dwordx4")
        assert code.count(r"v_\w+_dpp") and not code.count("ds_bpermute|global_load_ushort")
    assert kernels["store"].count("global_store_dwordx2")
    assert bool(kernels["store"].count("v_cvt_pk_fp8_f32")) == (target != "gfx90a")

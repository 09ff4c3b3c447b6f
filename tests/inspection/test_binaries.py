"""Line tables and resources, read back by other readers than the product's."""

import re
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

import opforge
from opforge.inspection.occupancy import resident_blocks
from opforge.inspection.subject import subject_of
from opforge.lowering.marks import spec_path
from opforge.lowering.targets import TARGETS
from opforge.runtime import clang, line_table, nvrtc
from opforge.runtime.assembly import assembly
from opforge.runtime.binaries import Elf, resources
from tests.hip import machine_code as hip
from tests.inspection.conftest import SPEC
from tests.needs import need_installed, need_program, need_that

EXAMPLES = Path(__file__).parents[2] / "examples"
BLANK = 5000  # Lines above the spec, so that no generated line has the number of one of its own.


def machine_code(data):
    """The sections that hold instructions."""
    elf = Elf(data)
    return {name: elf.read(name) for name in elf.sections if name.startswith(".text")}


def first_source(op, target):
    if TARGETS[target].cdna:
        need_installed("ziglang")
    sources = subject_of(op, target, None, real=False).account.sources
    return sources[-1 if isinstance(op, opforge.EmbeddingOp) else 0]  # The optimizer's.


def line_table_of(path):
    """Each file's lines, by binutils."""
    command = [need_program("readelf"), "--wide", "--debug-dump=decodedline", path]
    text, lines = subprocess.run(command, capture_output=True, text=True).stdout, {}
    for name, line in re.findall(r"^(\S+) +(\d+) +(?:0x)?[0-9a-f]+", text, re.MULTILINE):
        lines.setdefault(name, set()).add(int(line))
    return lines


@pytest.mark.parametrize(
    ("text", "target", "wanted"),
    [
        (SPEC, "sm_90", {10, 11, 13}),
        (SPEC, "sm_100", {10, 11, 13}),
        (SPEC, "gfx942", {10, 11}),
        ((EXAMPLES / "norm_lion.op").read_text(), "sm_90", {6, 7, 8, 9, 10, 11}),
        ((EXAMPLES / "swiglu.op").read_text(), "sm_90", {13, 14, 15}),
    ],
    ids=["quantizer", "blackwell", "amd", "optimizer", "gemm"],
)
def test_the_line_table_points_at_the_spec_and_changes_no_instruction(
    tmp_path, text, target, wanted
):
    path = tmp_path / "mine.op"
    path.write_text("\n" * BLANK + text)
    source = first_source(opforge.load(path).op(), target)
    compiler = clang if TARGETS[target].cdna else nvrtc
    binary, plain = (compiler.compile_source(source, lines).path for lines in (True, False))
    code = machine_code(binary.read_bytes())
    assert code and code == machine_code(plain.read_bytes())

    lines = line_table_of(binary)
    cited = {origin.line - BLANK for _, origin in source.origins}
    assert wanted <= {line - BLANK for line in lines.pop("mine.op") - {0}} <= cited
    ((name, generated),) = lines.items()
    assert 0 < max(generated) <= source.text.count("\n")
    assert f"{tmp_path}\0".encode() in binary.read_bytes()
    folder = re.search(rb"/[ -~]*/sources/\w+", binary.read_bytes())[0].decode()
    assert Path(folder, name).read_text() == source.text
    listed, label = assembly(source), ""
    assert {x.origin.line - BLANK for x in listed if x.origin} >= cited - {15}
    for text, origin in listed:  # CUDA's own routines, such as the optimizer's sqrt, have no line.
        label = text if text[0] not in " ." else label
        assert not (origin and label.startswith("$__internal"))


def test_a_product_owns_the_matrix_instructions_and_an_import_its_file():
    lines = assembly(first_source(opforge.load("std.gemm").op(accumulation="fast"), "sm_90"))
    (origin,) = {line.origin for line in lines if "QGMMA" in line.text} - {None}
    assert "sum(k:" in spec_path(origin.file).read_text().splitlines()[origin.line - 1]
    text = "import std.sgd (sgd)\nembedding e {\ntable w[d]: f32\ndy'[d] = dy[d] * 3\nupdate sgd\n}"
    lines = assembly(first_source(opforge.loads(text).op(), "sm_90"))
    assert {x.origin[:2] for x in lines if x.origin} == {("std.sgd", 3), ("<string>", 4)}


def test_a_name_that_ptxas_would_refuse_gets_a_copy(tmp_path):
    path = tmp_path / 'caf\xe9 "1"\n#error\\.op'
    path.write_text(SPEC)
    data = nvrtc.compile_source(first_source(opforge.load(path).op(), "sm_90")).path.read_bytes()
    folder = re.search(rb"/[ -~]*/sources/\w+/0", data)[0].decode()
    assert [copy.read_text() for copy in Path(folder).iterdir()] == [SPEC]


def test_a_table_that_cannot_be_mended_costs_only_the_lines(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(line_table, "STRIDE", 1 << 16)
    with pytest.warns(opforge.OpforgeWarning, match="profilers will show no lines"):
        binary = nvrtc.compile_source(first_source(opforge.load(spec).op(), "sm_90"))
    assert machine_code(binary.path.read_bytes()) and not line_table_of(binary.path)


@pytest.mark.parametrize("target", [name for name, t in TARGETS.items() if not (t.cdna or t.older)])
def test_a_cubins_resources_are_what_ptxas_reports(spec, target):
    source = first_source(opforge.load(spec).op(), target)
    squeezed = source.text.replace("__launch_bounds__(THREADS)", "__maxnreg__(24)")
    binary = nvrtc.compile_source(replace(source, text=squeezed))
    (found,) = resources(binary, source.target).values()
    assert found.shared_bytes and (found.spill_bytes or target != "sm_80")
    if binary.log:  # With a driver, NVRTC may answer from a cache of its own.
        assert f"Used {found.registers} registers" in binary.log
        assert f" {found.shared_bytes} bytes smem" in binary.log
        assert (
            f" {found.stack_bytes} bytes stack frame, {found.spill_bytes} bytes spill" in binary.log
        )


def test_amd_resources_and_occupancy_are_what_clang_reports():
    op = opforge.load("std.gemm", target="gfx950").op()
    source = first_source(op, "gfx950")
    ((role, kernel),) = source.kernels
    said, found = hip.machine_code(source)[role], opforge.explain(op).kernels[kernel.name]
    assert said.vgprs + said.agprs <= found.registers < said.vgprs + said.agprs + 4
    assert (found.shared_bytes, found.scalar_registers) == (said.lds, said.sgprs)
    assert found.occupancy == said.occupancy / 8 < 1


def test_occupancy_is_that_of_nvidias_calculator(tmp_path):
    roots = find_spec("nvidia").submodule_search_locations
    headers = [path for root in roots for path in Path(root).glob("*/include/cuda_occupancy.h")]
    need_that(headers, "CUDA's runtime headers")
    (tmp_path / "main.cpp").write_text(f"""#include <stdio.h>
#include "{headers[0]}"
int main() {{
  cudaOccDeviceProp p; cudaOccFuncAttributes f; cudaOccDeviceState state; cudaOccResult r;
  int arch, threads; size_t shared;
  while (scanf("%d %d %zu %d %d %zu", &arch, &p.maxThreadsPerMultiprocessor,
               &p.sharedMemPerMultiprocessor, &threads, &f.numRegs, &shared) == 6) {{
    p.computeMajor = arch / 10, p.computeMinor = arch % 10, p.warpSize = 32, p.numSms = 1;
    p.maxThreadsPerBlock = f.maxThreadsPerBlock = 1024;
    p.reservedSharedMemPerBlock = arch < 80 ? 0 : 1024;
    p.regsPerBlock = p.regsPerMultiprocessor = 65536, p.sharedMemPerBlock = 49152;
    p.sharedMemPerBlockOptin = f.maxDynamicSharedSizeBytes =
        p.sharedMemPerMultiprocessor - p.reservedSharedMemPerBlock;
    f.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&r, &p, &f, &state, threads, shared)) return 1;
    printf("%d ", r.activeBlocksPerMultiprocessor);
  }}
}}""")
    subprocess.run([need_program("c++", "g++"), "main.cpp"], cwd=tmp_path, check=True)
    cases = [
        (target, threads, registers, shared)
        for target in TARGETS.values()
        if not target.cdna
        for threads in (32, 96, 128, 384, 1024)
        for registers in (16, 33, 64, 72, 168, 255)
        for shared in (0, 6200, 33100, 100000)
    ]
    given = "".join(
        f"{t.name[3:]} {32 * t.resident_waves} {t.processor_smem} {n} {r} {s}\n"
        for t, n, r, s in cases
    )
    said = subprocess.check_output([tmp_path / "a.out"], input=given, text=True)
    assert [resident_blocks(t, n, r, 0, s)[0] for t, n, r, s in cases] == [*map(int, said.split())]


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("name", ["std.rowwise_adagrad", "std.gemm", "std.quantize_row"])
def test_resources_and_occupancy_are_the_drivers(name):
    import cupy

    explanation = opforge.explain(opforge.load(name).op())
    for source in explanation._subject.account.sources:
        module = cupy.RawModule(path=str(nvrtc.compile_source(source).path))
        for _, kernel in source.kernels:
            function, use = module.get_function(kernel.name), explanation.kernels[kernel.name]
            if kernel.shared_bytes:
                function.max_dynamic_shared_size_bytes = kernel.shared_bytes
            blocks = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function.kernel.ptr, kernel.threads, kernel.shared_bytes
            )
            shared = function.shared_size_bytes + kernel.shared_bytes
            said = (function.num_regs, shared, function.local_size_bytes, blocks)
            assert (use.registers, use.shared_bytes, use.stack_bytes, use.blocks) == said, kernel

"""The one file that `emit` gives: it compiles, links, tells its launches, and reads well."""

import re
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge.lowering.program import Launch
from opforge.lowering.targets import TARGETS
from opforge.runtime import clang, nvrtc

from ..needs import need_installed

NAMES = [name for name in opforge.standard_specs() if opforge.load(name).ops]
SWEEPS = """
gemm pooled() {
  input a[m, k], w[n, k]: e4m3
  input r[m, n]: bf16
  output y[m, n], top[n], all: f32
  y[m, n] = sum(k: a[m, k] * w[n, k]) + r[m, n]
  top[n] = max(m: y[m, n])
  all = mean(n: top[n])
}
"""
RESIDUE = re.compile(
    r"[*/%] 1\b(?![.<]| <<)|(?<![\w.])[01] \*|[-+*] 0\b(?![.x])|(?<![\w.])0 \+|\+ \(0\)"
    r"|values\[\d|\b(fixed|per_row)_\d|opforge:0|struct [^;{]*\{\n\}|\n\n\n| \n|[\x00-\x09]"
)


@cache
def sources(target):
    specs = map(opforge.load, NAMES)
    return [spec.op(name).source(target) for spec in specs for name in spec.ops]


def command_in(source):
    return shlex.split(re.search(r"Compile it with:\n//(.*)", source)[1])


def symbols_in(source):
    return re.findall(r"^(\w+)\(const ", source, re.M)


def test_every_standard_spec_compiles_as_cuda_side_by_side():
    library = nvrtc._library()[0]
    text = "\n".join(sources("sm_90"))
    _, program = library.nvrtcCreateProgram(text.encode(), b"all.cu", 0, [], [])
    options = [b"-arch=sm_90a", b"-std=c++17", b"-w", b"--fdevice-syntax-only"]
    (status,) = library.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(library.nvrtcGetProgramLogSize(program)[1])
    library.nvrtcGetProgramLog(program, log)
    assert status == library.nvrtcResult.NVRTC_SUCCESS, log.decode()


def test_every_standard_spec_compiles_as_hip_side_by_side(tmp_path):
    need_installed("ziglang")
    (tmp_path / "op.hip").write_text("\n".join(sources("gfx942")))
    command = [clang._zig()[0], *command_in(sources("gfx942")[0]), "-fsyntax-only"]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_no_two_files_share_a_symbol():
    variants = [opforge.load("std.gemm").op(batch_invariant=x).source() for x in (True, False)]
    found = [name for source in {*sources("sm_90"), *variants} for name in symbols_in(source)]
    assert len(set(found)) == len(found) > len(NAMES)


def test_the_headers_commands_give_hip_objects_that_link(spec, tmp_path):
    need_installed("ziglang")
    zig, symbols = clang._zig()[0], []
    for out in ("e4m3", "e5m2"):
        source = opforge.load(spec).op(out=out, kind="soft").source("gfx942")
        (tmp_path / "op.hip").write_text(source)
        assemble = ["clang", "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx942", "-c", f"{out}.s"]
        for step in ([*command_in(source), "-S", "-o", f"{out}.s"], assemble):  # It has no linker.
            subprocess.run([zig, *step], cwd=tmp_path, check=True)
        symbols += symbols_in(source)
    link = [zig, "ld.lld", "-shared", "e4m3.o", "e5m2.o", "-o", "both"]
    subprocess.run(link, cwd=tmp_path, check=True)
    assert symbols and all(name.encode() in (tmp_path / "both").read_bytes() for name in symbols)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_headers_commands_give_cuda_objects_that_link(tmp_path):
    declared = []
    for accumulation in ("fast", "precise"):
        op = opforge.load("std.gemm").op(accumulation=accumulation)
        source = opforge.emit(op, target="sm_90", sizes={"m": 16})
        (tmp_path / "op.cu").write_text(source)
        subprocess.run([*command_in(source), "-o", f"{accumulation}.o"], cwd=tmp_path, check=True)
        declared += symbols_in(source)
    text = "".join(f'extern "C" void {name}();\n' for name in declared)
    (tmp_path / "main.cpp").write_text(f"{text}int main() {{ return {' == '.join(declared)}; }}")
    subprocess.run(["nvcc", "main.cpp", "fast.o", "precise.o"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["std.adam", "std.swiglu", "std.quantize_tensor"])
@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_the_header_gives_every_launch(name, target):
    op = opforge.load(name).op()
    source = op.source(target)
    head = " ".join(source.partition("#ifndef")[0].replace("\n//", " ").split())
    for program in op._programs(op._resolve(target), TARGETS[target]):
        for step in (step for step in program.steps if isinstance(step, Launch)):
            kernel = program.kernel(step)
            (symbol,) = [s for s in symbols_in(source) if s[:-9] == kernel.name]
            grid = ", ".join((*step.grid, "1", "1")[:3])
            told = re.search(rf"launch {symbol}\b.*? grid: (.*?) arguments", head)[1]
            assert told.startswith(f"({grid}) block: {kernel.threads} threads")
            assert f"shared memory: {kernel.shared_bytes} bytes" in told
            for field, text in zip(kernel.arguments.fields, step.arguments, strict=True):
                assert (text if text == field.name else f"{field.name}={text}") in head


def test_an_operand_that_needs_padding_brings_its_kernel():
    source = opforge.emit(opforge.load("std.gemm").op(), target="sm_90", sizes={"k": 100})
    assert [name[:-9] for name in symbols_in(source)] == ["pad_operand", "gemm_tiles"]


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "gfx942", "gfx950"])
def test_no_residue_of_templates(target):
    ops = [opforge.load(name).op() for name in NAMES if "gemm" in name or "swiglu" in name]
    ops.append(opforge.loads(SWEEPS).op())
    small = [opforge.emit(op, target=target, sizes={"m": 16, "n": 1001}) for op in ops]
    for source in (*sources(target), *small):
        head, _, body = source.partition("#ifndef")
        code = head + re.sub(r"//(?! opforge:).*", "//", body)
        found = RESIDUE.search(code)
        assert not found, code[max(found.start() - 80, 0) : found.end() + 80]


def test_no_kernel_has_a_generic_lambda():
    """NVRTC 13.0 refuses them, and later ones do not."""
    templates = (Path(opforge.__file__).parent / "lowering" / "templates").rglob("*.j2")
    assert not [t.name for t in templates if re.search(r"\]\([^)]*\bauto\b", t.read_text())]


def test_a_table_groups_source_is_for_its_own_tables():
    op = opforge.load("std.sgd", emulate=True).op()
    source = op.tables([(10, 6), (10, 64)], lr=1).source()
    assert source.count("constexpr int VEC = 2;") == 2 and "VEC = 2;" not in op.source()


def test_values_of_an_optimizer_are_named_for_what_they_are():
    source = opforge.load("std.lamb").op().source()
    assert "m_next_[e] = b1_ * m_[e] + one_minus_b1_ * g_[e];" in source
    assert "b1_ = values[b1_slot];" in source and "float u_norm_sum_ = " in source


def test_a_name_that_opforge_makes_up_yields_to_the_specs_own():
    text = """optimizer own(a = 0.25, one_minus_a = 3, a_slot = 5) {
      w'[d] = (1 - a) * w[d] + one_minus_a * a_slot * g[d]
    }"""
    group = (
        opforge.loads(text, emulate=True)
        .op()
        .tables([opforge.Table(1, 4, init=np.ones((1, 4), "f"))])
    )
    group.forward(np.array([0]), np.array([0, 1]))
    group.backward(np.ones((1, 4), "f"))
    assert group.read(0).tolist() == [[15.75] * 4]


@pytest.mark.parametrize("stage", ["source", "asm"])
def test_a_diff_ignores_where_a_spec_and_its_lines_lie(spec, tmp_path, stage):
    (moved := tmp_path / "moved.op").write_text("# More.\n\n" + spec.read_text())
    assert opforge.diff(opforge.load(spec).op(), opforge.load(moved).op(), stage) == ""


def test_a_source_diff_shows_only_the_equation_that_changed(spec):
    text = spec.read_text()
    changed = "\n" + text.replace("v[m, n] / s[m]", "-v[m, n] / s[m]")
    lines = opforge.diff(opforge.loads(text).op(), opforge.loads(changed).op()).splitlines()[2:]
    assert [line[0] for line in lines if line[0] in "+-"] == ["-", "-", "+", "+"]


def test_diff_of_a_knob(cli):
    out = cli("diff", "std.gemm", "--schedule", "tile_m=64,tile_n=64", "--to", "tile_n=128")[1]
    assert "-constexpr int TILE_M = 64, TILE_N = 64," in out
    assert "+constexpr int TILE_M = 64, TILE_N = 128," in out

"""ROCm's own compiler on the generated source, with the options that CuPy gives it."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import opforge
from opforge.dsl.dtypes import E4M3, E4M3FNUZ
from opforge.dsl.recoding import recoding
from opforge.lowering import recode
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.lowering.embedding.programs import JOBS, program
from opforge.lowering.embedding.sources import BatchTypes
from opforge.lowering.targets import TARGETS
from opforge.runtime.binaries import Elf, amd_kernels
from opforge.runtime.clang import HIPRTC_OPTIONS, LINE_OPTIONS
from opforge.runtime.line_info import Located
from tests.hip.test_formats import conversions
from tests.hip.test_functions import functions
from tests.hip.test_lanes import instructions
from tests.needs import need_that

ROCM = os.environ.get("ROCM_HOME") or "/opt/rocm"
LIBRARY = Path(os.environ.get("HIPRTC_LIBRARY") or f"{ROCM}/lib/libhiprtc.so")
COMGR = next(LIBRARY.parent.glob("libamd_comgr.so*"), None)  # What hipRTC compiles with.
OPTIONS = (*LINE_OPTIONS, *HIPRTC_OPTIONS)
GFX942 = TARGETS["gfx942"]
# A process of its own, since hipRTC brings another LLVM, and crashes on what it does not know.
PROGRAM = """
import ctypes, sys
rtc, program, size = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_size_t()
rtc.hiprtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"k.cu", 0, None, None)
options = (ctypes.c_char_p * len(sys.argv[2:]))(*map(str.encode, sys.argv[2:]))
failed = rtc.hiprtcCompileProgram(program, len(options), options)
what = "hiprtcGetProgramLog" if failed else "hiprtcGetCode"
rtc[what + "Size"](program, ctypes.byref(size))
data = ctypes.create_string_buffer(size.value)
rtc[what](program, data)
(sys.stderr if failed else sys.stdout).buffer.write(data.raw)
sys.exit(failed)
"""
DISASSEMBLER = """
import sys
from ctypes import *
comgr, code, info, size, at = CDLL(sys.argv[1]), sys.stdin.buffer.read(), c_uint64(), c_uint64(), 0
@CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)
def read(start, to, most, _):
    memmove(to, part := code[start : start + most], len(part))
    return len(part)
show = CFUNCTYPE(None, c_char_p, c_void_p)(lambda text, _: print(text.decode()))
skip = CFUNCTYPE(None, c_uint64, c_void_p)(lambda *_: None)
isa = sys.argv[2].encode()
assert not comgr.amd_comgr_create_disassembly_info(isa, read, show, skip, byref(info))
while at < len(code):
    assert not comgr.amd_comgr_disassemble_instruction(info, c_uint64(at), None, byref(size))
    at += size.value
"""


@cache
def code_object(source, options=OPTIONS):
    need_that(LIBRARY.exists(), "hipRTC: set HIPRTC_LIBRARY to libhiprtc.so")
    options = (*options, "-fcuda-flush-denormals-to-zero", f"--offload-arch={source.target.name}")
    command = [sys.executable, "-S", "-c", PROGRAM, LIBRARY, *options]
    done = subprocess.run(command, input=Located(source).saved().encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def compiled(source, options=OPTIONS):
    return amd_kernels(code_object(source, options))


def disassembled(source):
    """The instructions in the code object that hipRTC makes, one to a line."""
    text, isa = Elf(code_object(source)).read(".text"), f"amdgcn-amd-amdhsa--{source.target.name}"
    command = [sys.executable, "-S", "-c", DISASSEMBLER, COMGR, isa]
    return subprocess.check_output(command, input=text).decode()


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


def test_every_module_of_an_embedding():
    spec = opforge.load("std.rowwise_adagrad_counter", target="gfx942")
    op = spec.op(wt="fp8", weighted=True)._described
    plan = plan_group(op, GFX942, (TableShape(1000, 128),), (0,))
    jobs = JOBS.keys() - {"gradient"}  # It is the update with another formula.
    programs = [program(plan, job, BatchTypes(plan.io_align)) for job in sorted(jobs)]
    for source in dict.fromkeys(module for each in programs for module in each.modules):
        check(source)


def test_without_our_options_cupy_would_flush_subnormals():
    assert not compiled(functions("gfx942"), ("--std=c++17",))["functions"]["keeps_subnormals"]

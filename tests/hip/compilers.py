"""The compilers of AMD's kernels. `COMPILERS[name](source)` gives LLVM's dump and the assembly."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from opforge.runtime import clang
from opforge.runtime.binaries import Elf
from opforge.runtime.cache import Key, fetch
from opforge.runtime.line_info import Located
from tests.hip.barriers import DUMP
from tests.hip.machine_code import need_clang
from tests.needs import need_installed, need_that

ROCM = os.environ.get("ROCM_HOME") or "/opt/rocm"
LIBRARY = Path(os.environ.get("HIPRTC_LIBRARY") or f"{ROCM}/lib/libhiprtc.so")
COMGR = next(LIBRARY.parent.glob("libamd_comgr.so*"), None)  # What hipRTC compiles with.
OPTIONS = (*clang.LINE_OPTIONS, *clang.HIPRTC_OPTIONS)
# Each has a process of its own: it brings another LLVM, and crashes on what it does not know.
HIPRTC = """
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
show = CFUNCTYPE(None, c_char_p, c_void_p)(lambda text, _: print(at, text.decode().strip()))
skip = CFUNCTYPE(None, c_uint64, c_void_p)(lambda *_: None)
isa = sys.argv[2].encode()
assert not comgr.amd_comgr_create_disassembly_info(isa, read, show, skip, byref(info))
while at < len(code):
    assert not comgr.amd_comgr_disassemble_instruction(info, c_uint64(at), None, byref(size))
    at += size.value
"""
BACKEND = """
import sys
from ctypes import *
llvm, text, triple = CDLL(sys.argv[1]), sys.stdin.buffer.read(), b"amdgcn-amd-amdhsa"
module, target, out, error = c_void_p(), c_void_p(), c_void_p(), c_char_p()
def call(name, *arguments):
    function = llvm["LLVM" + name]
    function.restype = c_void_p
    return c_void_p(function(*arguments))
def check(failed):
    assert not failed, error.value
for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
    call("InitializeAMDGPU" + part)
call("ParseCommandLineOptions", 2, (c_char_p * 2)(b"", sys.argv[3].encode()), b"")
given = call("CreateMemoryBufferWithMemoryRangeCopy", text, c_size_t(len(text)), b"")
check(llvm.LLVMParseIRInContext(call("ContextCreate"), given, byref(module), byref(error)))
check(llvm.LLVMGetTargetFromTriple(triple, byref(target), byref(error)))
machine = call("CreateTargetMachine", target, triple, sys.argv[2].encode(), b"", 3, 2, 0)
assert not call("RunPasses", module, b"default<O3>", machine, call("CreatePassBuilderOptions"))
check(llvm.LLVMTargetMachineEmitToMemoryBuffer(machine, module, 0, byref(error), byref(out)))
sys.stdout.buffer.write(string_at(call("GetBufferStart", out), call("GetBufferSize", out).value))
"""


def _run(command, given):
    """It is kept in the kernel cache, with what it says as its log."""

    def build():
        done = subprocess.run(command, input=given, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
        return done.stdout, done.stderr.decode(errors="replace")

    sizes = [part.stat().st_size for part in command if isinstance(part, Path)]  # For versions.
    key = Key(given.decode("latin-1"), tuple(map(str, command)), str(sizes), "")
    found = fetch(key, ".out", build)
    return found.path.read_bytes(), found.log


def _python(program, *arguments):
    return [sys.executable, "-S", "-c", program, *arguments]


def _clang(source, *options):
    need_clang()
    arch = f"--offload-arch={source.target.name}"
    command = [clang._zig()[0], "clang", *clang._OPTIONS, arch, *options, "-S", "-", "-o", "-"]
    return _run(command, source.text.encode())


def by_clang(source):
    assembly, dump = _clang(source, *DUMP)
    return dump, assembly.decode()


def by_rocm_7(source):
    """AMD's package has ROCm 7's optimizer and code generator. clang stands for its front end."""
    need_installed("rocm")
    library = Path(*find_spec("rocm").submodule_search_locations, "llvm", "librocmllvm.so")
    text, _ = _clang(source, "-emit-llvm", "-Xclang", "-disable-llvm-passes")
    text = text.replace(b" nocreateundeforpoison", b"")  # A hint that came after ROCm 7.2.
    assembly, dump = _run(_python(BACKEND, library, source.target.name, DUMP[1]), text)
    return dump, assembly.decode()


def code_object(source, options=OPTIONS):
    """From hipRTC, with the options that CuPy gives it; and LLVM's dump."""
    need_that(LIBRARY.exists(), "hipRTC: set HIPRTC_LIBRARY to libhiprtc.so")
    added = ("-fcuda-flush-denormals-to-zero", f"--offload-arch={source.target.name}", *DUMP)
    command = _python(HIPRTC, LIBRARY.resolve(), *options, *added)
    return _run(command, Located(source).saved().encode())


def by_hiprtc(source):
    code, dump = code_object(source)
    command = _python(DISASSEMBLER, COMGR, f"amdgcn-amd-amdhsa--{source.target.name}")
    lines, wanted = {}, set()
    for line in _run(command, Elf(code).read(".text"))[0].decode().splitlines():
        at, text = line.split(maxsplit=1)
        if branch := re.fullmatch(r"(s_c?branch\w*) (-?\d+)", text):  # In words, from its end.
            to = int(at) + 4 + 4 * ((int(branch[2]) + 2**15) % 2**16 - 2**15)
            text, wanted = f"{branch[1]} at{to}", wanted | {to}
        lines[int(at)] = text
    return dump, "".join(f"at{at}:\n" * (at in wanted) + f"\t{x}\n" for at, x in lines.items())


COMPILERS = {"clang": by_clang, "hipRTC": by_hiprtc, "ROCm 7": by_rocm_7}

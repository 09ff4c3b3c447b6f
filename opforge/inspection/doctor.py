"""What is installed, what works when it is tried, and the command that mends the rest."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from opforge._version import __version__
from opforge.api.spec import Spec
from opforge.api.tuned import VARIABLE, Tuned, read_tuned
from opforge.dsl.loader import load_module
from opforge.errors import DeviceError
from opforge.lowering.gemm.emit import pad_source
from opforge.lowering.targets import TARGETS
from opforge.runtime import assembly, bundles, cache, clang, nvrtc
from opforge.runtime.binaries import resources
from opforge.runtime.choose import choose_device, why_no_gpu
from opforge.verify.tensors import verify

# As opforge's extras of these names have them.
PACKAGES = {
    "cuda12": (
        *("cupy-cuda12x>=14", "nvidia-cuda-nvrtc-cu12>=12.8", "nvidia-cuda-runtime-cu12"),
        "cuda-bindings>=12.9,<13",
    ),
    "cuda13": (
        *("cupy-cuda13x>=14", "nvidia-cuda-nvrtc>=13,<14", "nvidia-cuda-runtime>=13,<14"),
        "cuda-bindings>=13,<14",
    ),
    "nvrtc": ("nvidia-cuda-nvrtc>=13,<14", "cuda-bindings>=13,<14"),
    "rocm": ("cupy-rocm-7-0>=14",),
    "hip": ("ziglang==0.17.1", "msgpack"),
    "torch": ("torch>=2.11",),
    "torchrec": ("torchrec>=1.6",),
    "plot": ("matplotlib>=3.8",),
}
_USES = {"torch": "opforge.torch", "torchrec": "opforge.torchrec", "plot": "bench --chart"}
_SMALLEST_OP = "std.quantize_row"


class Finding(NamedTuple):
    """`missing` is what one can do without; `broken` is there, or is needed, and fails."""

    name: str
    state: Literal["ok", "missing", "broken"]
    detail: str
    mend: str = ""


def examine() -> Iterator[Finding]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("opforge", "ok", f"{__version__} in {Path(__file__).parents[1]}; {python}")
    yield _cache()
    if os.environ.get(VARIABLE):
        yield _tried("tuning file", _tuning, f"unset {VARIABLE}", needed=True)
    if os.environ.get(bundles.BUNDLE) or os.environ.get(bundles.NO_COMPILE):
        mend = f"unset {bundles.BUNDLE} {bundles.NO_COMPILE}"
        yield _tried("bundles", _bundles, mend, needed=True)
    compiles = os.environ.get(bundles.NO_COMPILE) != "1"
    extra, installed = _extra_for_card(), _installed()
    with empty_cache():
        yield (gpu := _gpu(extra, installed, compiles))
        build = _pip(*PACKAGES["cuda12" if extra == "cuda12" else "nvrtc"])
        yield (cuda := _tried("CUDA compiler", lambda: _build("sm_90"), build, _has("nvrtc")))
        yield _tried(
            "nvdisasm",
            lambda: _disassemble(cuda.state == "ok"),
            _pip("--upgrade", "nvidia-cuda-nvdisasm"),
            needed=False,
        )
        yield _tried("HIP compiler", lambda: _build("gfx942"), _pip(*PACKAGES["hip"]), _has("zig"))
        mend = "unset CXX" if os.environ.get("CXX") else _pip(PACKAGES["hip"][0])
        yield _tried(
            "CPU emulator", lambda: _run(emulate=True), mend, compiles and gpu.state != "ok"
        )
    for name, use in _USES.items():
        yield _package(PACKAGES[name][0], use, installed)


def _tried(name: str, attempt: Callable[[], str], mend: str, needed: bool) -> Finding:
    try:
        return Finding(name, "ok", attempt())
    except Exception as error:  # A damaged library can raise anything.
        detail = str(error).strip().partition("\n")[0] or type(error).__name__
        return Finding(name, "broken" if needed else "missing", detail, mend)


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _installed() -> dict[str, str]:
    found = reversed(list(metadata.distributions()))
    return {(each.name or "").lower().replace("_", "-"): each.version for each in found}


def _has(part: str) -> bool:
    """Whether a package with this in its name is installed."""
    return any(part in name for name in _installed())


def _package(requirement: str, use: str, installed: dict[str, str]) -> Finding:
    name, least = requirement.split(">=")
    if name not in installed:
        return Finding(name, "missing", f"{use} needs it", _pip(requirement))
    have, want = ([*map(int, re.findall(r"\d+", v)[:2])] for v in (installed[name], least))
    if have < want:
        return Finding(
            name, "missing", f"{installed[name]} is too old for {use}", _pip(requirement)
        )
    return Finding(name, "ok", f"{installed[name]} is installed, for {use}")


def _cache() -> Finding:
    def write() -> str:
        folder = cache.directory()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"?")
        return f"{folder} is writable"

    return _tried("kernel cache", write, 'export OPFORGE_CACHE_DIR="$(mktemp -d)"', needed=True)


def _tuning() -> str:
    with warnings.catch_warnings(action="error"):
        tuned = read_tuned(None)
    return f"{tuned.path} has {len(tuned.entries)} entries"


def _bundles() -> str:
    in_use = bundles.in_use()
    count = sum(len(bundle.modules) for bundle in in_use.bundles)
    found = f"{count} modules are sound; compiling is {'on' if in_use.may_compile else 'off'}"
    old = [bundle.path for bundle in in_use.bundles if bundle.needs_upgrade]
    return found + "".join(f"; `opforge bundle {path} --upgrade` is needed" for path in old)


@contextmanager
def empty_cache() -> Iterator[None]:
    """And no bundle, so that each compiler really runs, and nothing is recorded."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="opforge-") as folder:
        os.environ["OPFORGE_CACHE_DIR"] = folder
        for name in (bundles.BUNDLE, bundles.NO_COMPILE, bundles.RECORD):
            os.environ.pop(name, None)
        try:
            yield
        finally:
            del os.environ["OPFORGE_CACHE_DIR"]
            os.environ.update(before)


def _extra_for_card() -> str | None:
    """The extra that suits this machine's driver, if it has one. CUDA 13 needs driver 580."""
    if program := shutil.which("nvidia-smi"):
        command = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
        with suppress(OSError, subprocess.TimeoutExpired):
            said = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
            if found := re.match(r"(\d+)\.", said):
                return "cuda13" if int(found[1]) >= 580 else "cuda12"
    return "rocm" if os.path.exists("/dev/kfd") else None


def _gpu(extra: str | None, installed: dict[str, str], compiles: bool = True) -> Finding:
    wanted = PACKAGES[extra] if extra else ()
    builds = [name for name in installed if name.startswith("cupy")]
    mend = _pip(*wanted) if wanted else ""
    # Builds of CuPy share their files, so one cannot be removed alone.
    if wanted and builds not in ([], [wanted[0].partition(">")[0]]):
        mend = f"{shlex.join([sys.executable, '-m', 'pip', 'uninstall', '-y', *builds])} && {mend}"
    if extra is None and why_no_gpu():
        return Finding("GPU", "missing", "no NVIDIA or AMD driver was found; ops use the emulator")
    if not compiles:
        return _tried("GPU", lambda: f"{choose_device(emulate=False).name} opens", mend, True)
    return _tried("GPU", lambda: _run(emulate=False), mend, needed=True)


def _run(emulate: bool) -> str:
    op = Spec(load_module(_SMALLEST_OP), None, emulate, Tuned()).op()
    if not all(result.ok for result in verify(op, None, {}, 0)):
        raise DeviceError(f"{_SMALLEST_OP} gives wrong results on {op._device.name}")
    device = op._device
    card = f"{device.name} ({device.target.name}), {device.versions()['driver']}: "
    return f"{'' if emulate else card}a kernel ran and matches the reference"


def _build(name: str) -> str:
    target = TARGETS[name]
    compiler = clang if target.cdna else nvrtc
    resources(compiler.compile_source(pad_source(target)), target)
    return f"{compiler.identity()} built a kernel for {name}"


def _disassemble(has_compiler: bool) -> str:
    if has_compiler:
        assembly.assembly(pad_source(TARGETS["sm_90"]))
    return assembly.nvdisasm()

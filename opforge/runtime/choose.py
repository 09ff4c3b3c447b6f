"""Which device an op runs on."""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

from opforge.errors import DeviceError
from opforge.lowering.source import Kernel, Source
from opforge.lowering.targets import DEFAULT_TARGET, Target, target_named
from opforge.runtime import bundles
from opforge.runtime.cache import Binary, directory
from opforge.runtime.device import Device, Launcher
from opforge.runtime.emulator.device import Emulator


def choose_device(target: str | None = None, emulate: bool | None = None) -> Device:
    """The current GPU. With `emulate` left as None and no GPU, the emulator, which is said once."""
    wanted = target_named(target) if target else None
    if not emulate:
        absent = why_no_gpu()
        if absent is None:
            device = _current_gpu()
            if target in device.target.platforms[1:]:
                return _current_gpu(wanted)
            if target and target != device.target.name:
                raise DeviceError(
                    f"{device.name} is {device.target.name} and cannot run {target}; leave the "
                    "target out, or emulate it"
                )
            return device
        if emulate is False:
            raise DeviceError(f"a GPU is needed, but {absent}")
        _announce(f"running kernels on the CPU emulator, slowly: {absent}")
    return _emulator(wanted or DEFAULT_TARGET)


def expected_target(target: str | None, emulate: bool | None) -> Target:
    """What stands for an op's device until it has one. Only an AMD GPU is looked for."""
    if target:
        return target_named(target)
    if not emulate and _has_rocm() and why_no_gpu() is None:
        with suppress(DeviceError):  # An op says so when it is run.
            return _current_gpu().target
    return DEFAULT_TARGET


def _has_rocm() -> bool:
    """Elsewhere, this neither imports CuPy nor starts CUDA."""
    if "cupy" not in sys.modules and not os.path.exists("/dev/kfd"):
        return False
    try:
        import cupy
    except ImportError:
        return False
    return bool(cupy.cuda.runtime.is_hip)


@cache
def why_no_gpu() -> str | None:
    if find_spec("cupy") is None:
        return "CuPy is not installed (see the cuda13, cuda12 and rocm extras)"
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "CuPy found no device"
    except (ImportError, RuntimeError) as error:
        return f"CuPy found no usable device ({str(error).strip().splitlines()[0]})"


@cache
def _announce(notice: str) -> None:
    print(f"opforge: {notice}", file=sys.stderr)


class _BundledEmulator(Emulator):
    takes_bundles = True

    def compile(self, source: Source) -> Binary:
        return bundles.provided(source) or super().compile(source)

    def _open(self, binary: Binary, kernels: dict[str, Kernel]) -> dict[str, Launcher]:
        with bundles.loading(binary):
            return super()._open(binary, kernels)


@cache
def _emulator(target: Target) -> Device:
    return _BundledEmulator(target)


def _current_gpu(older: Target | None = None) -> Device:
    import cupy

    return _gpu(cupy.cuda.runtime.getDevice(), older)


@cache
def _gpu(index: int, older: Target | None) -> Device:
    """With `older`, the card runs that target's kernels."""
    device = _opened(index)
    if not device.target.proven:
        _advise_check(device.target.platforms[0])
    device.target = older or device.target
    return device


def _advise_check(arch: str) -> None:
    """Once for each kernel cache. A job that may not compile has none, and could not follow it."""
    if os.environ.get(bundles.NO_COMPILE) == "1":
        return
    with suppress(OSError):  # Then once for each process.
        directory().mkdir(parents=True, exist_ok=True)
        try:
            (directory() / f"{arch}.advised").touch(exist_ok=False)
        except FileExistsError:
            return
    _announce(
        f"this release has never run on a card of {arch}; `opforge doctor --check` tests its "
        "kernels on yours in about a minute"
    )


def _opened(index: int) -> Device:
    import cupy

    if cupy.cuda.runtime.is_hip:
        from opforge.runtime.rocm import RocmGpu

        return RocmGpu(index)
    from opforge.runtime.nvidia import NvidiaGpu

    device, said = NvidiaGpu(index), cupy.cuda.runtime.getDeviceProperties(index)
    if (arch := f"sm_{said['major']}{said['minor']}") != device.target.name:
        _announce(
            f"{device.name} is {arch}, which this release does not know; it gets the kernels of "
            f"{device.target.name}"
        )
    return device

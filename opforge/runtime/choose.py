"""Which device an op runs on."""

import sys
from functools import cache
from importlib.util import find_spec

from opforge.errors import DeviceError
from opforge.lowering.targets import DEFAULT_TARGET, Target, target_named
from opforge.runtime.device import Device
from opforge.runtime.emulator.device import Emulator


def choose_device(target: str | None = None, emulate: bool | None = None) -> Device:
    """The current GPU. With `emulate` left as None and no GPU, the emulator, which is said once."""
    wanted = target_named(target) if target else None
    if not emulate:
        absent = why_no_gpu()
        if absent is None:
            device = _current_gpu()
            if wanted not in (None, device.target):
                raise DeviceError(
                    f"{device.name} is {device.target.name} and cannot run {target}; leave the "
                    "target out, or emulate it"
                )
            return device
        if emulate is False:
            raise DeviceError(f"a GPU is needed, but {absent}")
        _announce(absent)
    return _emulator(wanted or DEFAULT_TARGET)


@cache
def why_no_gpu() -> str | None:
    if find_spec("cupy") is None:
        return "CuPy is not installed (see the cuda13 and cuda12 extras)"
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA found no device"
    except (ImportError, RuntimeError) as error:
        return f"CUDA found no usable device ({str(error).strip().splitlines()[0]})"


@cache
def _announce(reason: str) -> None:
    print(f"opforge: running kernels on the CPU emulator, slowly: {reason}", file=sys.stderr)


@cache
def _emulator(target: Target) -> Device:
    return Emulator(target)


def _current_gpu() -> Device:
    import cupy

    return _gpu(cupy.cuda.runtime.getDevice())


@cache
def _gpu(index: int) -> Device:
    from opforge.runtime.gpu import Gpu

    return Gpu(index)

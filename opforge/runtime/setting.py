"""What a measured time depends on, besides the kernel."""

import re
from pathlib import Path

from opforge.runtime import nvrtc
from opforge.runtime.device import Device


def setting_of(device: Device) -> dict[str, str]:
    if device.gpu is None:
        return {"card": device.name, "driver": "none", "compiler": "host"}
    return {"card": device.name, "driver": _driver(), "compiler": nvrtc.identity()}


def _driver() -> str:
    """CUDA tells only its interface's version. Linux also tells the driver's own."""
    import cupy

    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    try:
        release = re.search(r"\b\d{3,}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        release = None
    return f"CUDA {major}.{minor}" + (f" ({release[0]})" if release else "")

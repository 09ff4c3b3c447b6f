"""What a measured time depends on, besides the kernel."""

from opforge.runtime.device import Device


def setting_of(device: Device) -> dict[str, str]:
    return {"card": device.name} | device.versions()

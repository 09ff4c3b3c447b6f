import pytest

from opforge import load


@pytest.fixture
def processors():
    """Of a Hopper GPU."""
    device = load("std.gemm", emulate=False).op()._device
    if not device.target.has_wgmma:
        pytest.skip("this is about Hopper's kernel")
    return device.processors

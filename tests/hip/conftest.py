import pytest

from opforge.runtime.choose import choose_device
from tests.hip.probe import AMD


@pytest.fixture(scope="session", params=["sm_90", *AMD, pytest.param(None, marks=pytest.mark.gpu)])
def device(request):
    """Each emulated prelude, and the GPU."""
    return choose_device(request.param, emulate=request.param is not None)

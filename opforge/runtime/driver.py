"""The calls of CUDA's driver that CuPy lacks."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from cuda.bindings import driver

from opforge.errors import DeviceError
from opforge.lowering.source import Kernel
from opforge.runtime.device import Grid, Launcher, Queued


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA driver reported {result[0].name}")
    return result[1:]


def _configuration(kernel: Kernel, grid: Grid, stream: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_bytes, driver.CUstream(stream)
    if kernel.overlaps:
        overlap, kinds = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
        overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config


def overlapping_launcher(function: int, kernel: Kernel, stream: Callable[[], int]) -> Launcher:
    """Launches with programmatic stream serialization, on the stream that `stream` gives."""
    handle = driver.CUfunction(function)
    configure = lru_cache(maxsize=256)(partial(_configuration, kernel))

    def launch(grid: Grid, arguments: bytes) -> None:
        pointers = ctypes.c_char_p(arguments)  # In memory, an array of one pointer.
        config = configure(grid, stream())
        _checked(driver.cuLaunchKernelEx(config, handle, ctypes.addressof(pointers), 0))

    return launch


def prepared(
    functions: Sequence[int], launches: Sequence[Queued], stream: int, bind: Callable[[], None]
) -> Callable[[], None]:
    """`bind` gives this thread the GPU's context, which one that has launched nothing may lack."""
    pointers = [ctypes.c_void_p(ctypes.addressof(each.arguments)) for each in launches]
    calls = [
        (_configuration(each.kernel, each.grid, stream), driver.CUfunction(function), address, 0)
        for function, each, address in zip(
            functions, launches, map(ctypes.addressof, pointers), strict=True
        )
    ]
    launch, success = driver.cuLaunchKernelEx, driver.CUresult.CUDA_SUCCESS

    def queue(_alive: object = (pointers, launches)) -> None:
        for call in calls:
            if launch(*call)[0] != success:
                bind()
                _checked(launch(*call))

    return queue


def capture_id(stream: int) -> int:
    """A number that no other recording of a graph in this process has."""
    return int(_checked(driver.cuStreamGetCaptureInfo(stream))[1])


@contextmanager
def allocation_allowed() -> Iterator[None]:
    """Lets this thread allocate while a graph is being recorded, whatever mode its owner chose."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    (before,) = _checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        _checked(driver.cuThreadExchangeStreamCaptureMode(before))

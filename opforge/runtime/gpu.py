"""Any GPU, through CuPy: its memory, streams and RawModule, but none of its kernels."""

import ctypes
import sys
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from opforge.errors import ArgumentError, DeviceError
from opforge.lowering.source import Kernel
from opforge.lowering.targets import Target
from opforge.runtime.device import (
    INLINE_BYTES,
    Array,
    Command,
    Device,
    Launcher,
    uninterrupted,
)
from opforge.runtime.views import View, view_of

_PORTABLE, _MAPPED = 1, 2
_UNREGISTERED = 0  # The type of a pointer to pageable memory.
_MOST_INLINE = 2**20


class _Handle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def external_stream(handle: int) -> Any:
    return cupy.cuda.Stream.from_external(_Handle(handle))


class _Current(AbstractContextManager[int]):
    """A device, and a stream of it, as the current ones."""

    def __init__(self, gpu: int, handle: int | None) -> None:
        self.gpu, self.handle, self.stream = gpu, handle, None

    def __enter__(self) -> int:
        self.previous = runtime.getDevice()
        if self.previous != self.gpu:
            runtime.setDevice(self.gpu)
        current: int = cupy.cuda.get_current_stream().ptr
        if self.handle is None or self.handle == current:
            return current
        self.stream = external_stream(self.handle).__enter__()
        return self.handle

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            self.stream.__exit__(*exception)
        if self.previous != self.gpu:
            runtime.setDevice(self.previous)


def _handle_of(stream: Any) -> int:
    if isinstance(stream, int):
        return stream
    for attribute in ("ptr", "cuda_stream"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise ArgumentError(f"stream is a {type(stream).__name__}; expected a GPU stream or its handle")


class Gpu(Device):
    gpu: int
    takes_bundles = True

    def __init__(self, index: int) -> None:
        super().__init__()
        properties = runtime.getDeviceProperties(index)
        self.gpu, self.name = index, properties["name"].decode()
        self.processors = properties["multiProcessorCount"]
        self.target = self._target_of(properties)

    @abstractmethod
    def _target_of(self, properties: dict[str, Any]) -> Target: ...

    @abstractmethod
    def _launcher(self, function: Any, kernel: Kernel) -> Launcher: ...

    def _launchers(self, module: Any, kernels: dict[str, Kernel]) -> dict[str, Launcher]:
        return {
            role: self._launcher(module.get_function(kernel.name), kernel)
            for role, kernel in kernels.items()
        }

    def on(self, stream: Any = None, arrays: Sequence[Any] = ()) -> AbstractContextManager[int]:
        if stream is not None:
            return _Current(self.gpu, _handle_of(stream))
        torch = sys.modules.get("torch")
        if torch and any(isinstance(array, torch.Tensor) and array.is_cuda for array in arrays):
            return _Current(self.gpu, torch._C._cuda_getCurrentRawStream(self.gpu) or None)
        return _Current(self.gpu, None)

    def submit(self, commands: Sequence[Command]) -> None:
        if runtime.getDevice() == self.gpu:
            return Device.submit(self, commands)
        with self.on():
            return Device.submit(self, commands)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        try:
            return cupy.empty(shape, np.uint8 if dtype.name.startswith("float8") else dtype)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceError(
                f"{self.name} has {self.free_bytes():,} bytes free: {error}"
            ) from None

    def pinned(self, nbytes: int) -> np.ndarray[Any, Any]:
        array = np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
        array[:] = 0
        return array

    def host_memory(self, nbytes: int) -> np.ndarray[Any, Any]:
        """Not from CuPy's pool, which rounds sizes up to a power of two and keeps what is freed."""
        try:
            pointer = runtime.hostAlloc(max(nbytes, 1), _PORTABLE | _MAPPED)
        except RuntimeError as error:
            raise DeviceError(f"cannot pin {nbytes:,} bytes of host memory: {error}") from None
        memory = (ctypes.c_char * nbytes).from_address(pointer)
        weakref.finalize(memory, self._unpin, pointer).atexit = False
        return np.frombuffer(memoryview(memory), np.uint8)

    def _unpin(self, pointer: int) -> None:
        with self.on():
            self.wait_all()  # Kernels on any stream may still use it.
            runtime.freeHost(pointer)

    def _zeros(self, nbytes: int) -> View:
        with self.on(), self.allocation_allowed(), cupy.cuda.Stream(non_blocking=True) as stream:
            memory = view_of("zeros", Gpu.empty(self, (nbytes,), np.dtype(np.uint8)))
            runtime.memsetAsync(memory.pointer, 0, nbytes, stream.ptr)
            stream.synchronize()
        return memory._replace(owner=(memory.owner, stream))

    def _side_stream(self) -> int:
        if "_side" not in (own := vars(self)):
            own.setdefault("_side", cupy.cuda.Stream(non_blocking=True, priority=-1))
        return int(own["_side"].ptr)

    def fill_command(self, to: int, nbytes: int, stream: int) -> Command:
        return (runtime.memsetAsync, to, 0, nbytes, stream) if nbytes else (int,)

    def copy_command(self, to: int, source: int, nbytes: int, stream: int) -> Command:
        kind = runtime.memcpyDefault
        return (runtime.memcpyAsync, to, source, nbytes, kind, stream) if nbytes else (int,)

    def event(self) -> Any:
        return cupy.cuda.Event(disable_timing=True)

    def record_command(self, event: Any, stream: int) -> Command:
        return runtime.eventRecord, event.ptr, stream

    def wait_command(self, event: Any, stream: int) -> Command:
        return runtime.streamWaitEvent, stream, event.ptr

    def copy(self, pointer: int, source: View) -> None:
        if source.gpu is not None or not (nbytes := source.nbytes):
            return self._copy(pointer, source.pointer, source.nbytes)
        if self.capturing():
            raise DeviceError(
                "a CUDA graph cannot record a copy from the host: pass device arrays, and make "
                "the same call once before capturing"
            )
        pinned = runtime.pointerGetAttributes(source.pointer).type != _UNREGISTERED
        each = nbytes if pinned or nbytes > _MOST_INLINE else INLINE_BYTES
        stream = cupy.cuda.get_current_stream()
        copies = [
            self.copy_command(pointer + at, source.pointer + at, min(each, nbytes - at), stream.ptr)
            for at in range(0, nbytes, each)
        ]
        # The GPU reads pinned memory only when the stream gets there.
        uninterrupted(copies + [(stream.synchronize,)] * pinned)

    def _copy(self, to: int, source: int, nbytes: int) -> None:
        function, *arguments = self.copy_command(
            to, source, nbytes, cupy.cuda.get_current_stream().ptr
        )
        function(*arguments)  # It may wait, so it keeps no other thread from submitting.

    def download(self, source: View) -> np.ndarray[Any, Any]:
        host = np.empty(source.shape, source.dtype)
        self._copy(host.ctypes.data, source.pointer, source.nbytes)
        self.wait()
        return host

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def wait_all(self) -> None:
        runtime.deviceSynchronize()

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())

"""The emulator as a device: NumPy memory, and launches that finish before they return."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from opforge.errors import DeviceError
from opforge.lowering.source import Kernel, Source
from opforge.lowering.targets import Target
from opforge.runtime.cache import Binary
from opforge.runtime.device import Array, Device, Grid, Launcher, check_launch
from opforge.runtime.emulator import compiler
from opforge.runtime.views import View

_ONE_LAUNCH_AT_A_TIME = threading.Lock()  # The simulator's state is global.
_POISON = 0xFF  # NaN in every float format, so that reading unwritten memory shows.


@cache
def _stacks() -> "ctypes.Array[ctypes.c_char]":
    memory = mmap.mmap(-1, 1024 * compiler.STACK_BYTES, flags=mmap.MAP_PRIVATE)
    return (ctypes.c_char * len(memory)).from_buffer(memory)


class Emulator(Device):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.name, self.processors, self.gpu = target, "CPU emulator", 2, None

    def versions(self) -> dict[str, str]:
        return {"driver": "none", "compiler": "host"}

    def compile(self, source: Source) -> Binary:
        return compiler.compile_source(source)

    def _open(self, binary: Binary, kernels: dict[str, Kernel]) -> dict[str, Launcher]:
        library = ctypes.CDLL(str(binary.path))
        return {role: self._launcher(library, kernel) for role, kernel in kernels.items()}

    def _launcher(self, library: ctypes.CDLL, kernel: Kernel) -> Launcher:
        entry = library[f"of_emu_{kernel.name}"]

        def launch(grid: Grid, arguments: bytes) -> None:
            if min(grid) < 1 or max(grid[1:], default=1) > 65535:
                raise DeviceError(f"no GPU would launch {kernel.name} on a grid of {grid}")
            check_launch(self.target, kernel, grid)
            shared = self.scratch(kernel.shared_bytes)
            sizes = (ctypes.c_uint * 3)(*(*grid, 1, 1)[:3])
            with _ONE_LAUNCH_AT_A_TIME:
                failed = entry(
                    arguments, sizes, kernel.threads, ctypes.c_void_p(shared.pointer), _stacks()
                )
            if failed:
                raise DeviceError(f"only some lanes of a wave met a collective in {kernel.name}")

        return launch

    def on(self, stream: Any = None, arrays: Sequence[Any] = ()) -> AbstractContextManager[int]:
        return nullcontext(0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        ctypes.memset(array.ctypes.data, _POISON, array.nbytes)
        return array

    def pinned(self, nbytes: int) -> np.ndarray[Any, Any]:
        return np.zeros(nbytes, np.uint8)

    def zero(self, pointer: int, nbytes: int) -> None:
        ctypes.memset(pointer, 0, nbytes)

    def copy(self, pointer: int, source: View) -> None:
        ctypes.memmove(pointer, source.pointer, source.nbytes)

    def download(self, source: View) -> np.ndarray[Any, Any]:
        return source.host_array().copy()

    def wait(self) -> None:
        pass

    def capturing(self) -> bool:
        return False

    def fork(self, work: Callable[[], None]) -> Callable[[], None]:
        work()
        return self.wait

    def free_bytes(self) -> int | None:
        return None

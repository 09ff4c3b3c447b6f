"""What an op needs from the place where it runs: a GPU, or the emulator."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from opforge.errors import DeviceError
from opforge.lowering.source import Kernel, Source
from opforge.lowering.targets import Target
from opforge.runtime.host import available_bytes
from opforge.runtime.views import View, view_of

Array = Any  # A CuPy array on a GPU, and a NumPy array in the emulator.
Grid = tuple[int, ...]
Launcher = Callable[[Grid, bytes], None]  # Takes the grid and the packed arguments.


class Queued(NamedTuple):
    """A launch whose packed `arguments` may change between one time and the next."""

    launcher: Launcher
    kernel: Kernel
    grid: Grid
    arguments: "ctypes.Array[ctypes.c_char]"


def check_launch(target: Target, kernel: Kernel, grid: Grid) -> None:
    """AMD's dispatch packet counts the threads, not the blocks, along each axis in 32 bits."""
    if target.cdna and grid[0] * kernel.threads >= 2**32:
        raise DeviceError(
            f"{kernel.name} would need {grid[0]:,} blocks of {kernel.threads} threads, and "
            f"{target.name} launches fewer than 2^32 threads; split the call"
        )


class Device(ABC):
    """Everything is queued on the stream that `on` made current, unless it says that it waits."""

    target: Target
    name: str
    processors: int
    gpu: int | None  # None for the emulator.
    takes_bundles = False
    has_graphs = False  # Whether work on a stream can be recorded and replayed.

    def __init__(self) -> None:
        self._modules: dict[Source, dict[str, Launcher]] = {}

    def __repr__(self) -> str:
        return f"<{self.name}, {self.target.name}>"

    def load(self, *sources: Source) -> list[dict[str, Launcher]]:
        """Each source's launchers by role. New sources are compiled side by side."""
        new = [source for source in dict.fromkeys(sources) if source not in self._modules]
        with ThreadPoolExecutor() as pool:
            for source, binary in zip(new, pool.map(self.compile, new), strict=True):
                self._modules[source] = self._open(binary, dict(source.kernels))
        return [self._modules[source] for source in sources]

    def upload(self, host: np.ndarray[Any, Any]) -> View:
        target = view_of("upload", self.empty(host.shape, host.dtype))._replace(dtype=host.dtype)
        self.copy(target.pointer, view_of("upload", np.ascontiguousarray(host)))
        return target

    def scratch(self, nbytes: int) -> View:
        return view_of("scratch", self.empty((nbytes,), np.dtype(np.uint8)))

    def prepared(self, launches: Sequence[Queued], stream: int) -> Callable[[], None]:
        """What queues them on `stream`. This GPU must be current, but `on` is not needed."""

        def queue() -> None:
            with self.on(stream):
                for launcher, _, grid, arguments in launches:
                    launcher(grid, arguments.raw)

        return queue

    def host_memory(self, nbytes: int) -> np.ndarray[Any, Any]:
        """Like `pinned`, for tables: of any size, not zeroed, and given back once it is dropped."""
        return self.pinned(nbytes)

    def free_host_bytes(self) -> int | None:
        """None if unknown."""
        return available_bytes()

    def evictor(self) -> Callable[[], None]:
        """What empties the last cache, on a GPU where a kernel can choose what that drops."""
        return lambda: None

    def wait_all(self) -> None:
        """Waits for every stream."""
        self.wait()

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """Of the `driver` and the `compiler`."""

    @abstractmethod
    def compile(self, source: Source) -> Any:
        """Something for `_open`. Any thread may call this, and a second call is cheap."""

    @abstractmethod
    def _open(self, binary: Any, /, kernels: dict[str, Kernel]) -> dict[str, Launcher]: ...

    @abstractmethod
    def on(self, stream: Any = None, arrays: Sequence[Any] = ()) -> AbstractContextManager[int]:
        """Makes this device and the caller's stream current, and gives the stream's handle."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Aligned to at least 16 bytes. On a GPU, FP8 comes as uint8, since CuPy lacks it."""

    @abstractmethod
    def pinned(self, nbytes: int) -> np.ndarray[Any, Any]:
        """Zeroed host bytes that kernels can write at the same address."""

    @abstractmethod
    def zero(self, pointer: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy(self, pointer: int, source: View) -> None:
        """From this device or the host. Host memory may be reused as soon as this returns."""

    @abstractmethod
    def download(self, source: View) -> np.ndarray[Any, Any]:
        """Waits."""

    @abstractmethod
    def wait(self) -> None:
        """Waits for the current stream."""

    @abstractmethod
    def capturing(self) -> bool:
        """Whether the current stream is recording a graph, which will keep using our memory."""

    @abstractmethod
    def fork(self, work: Callable[[], None]) -> Callable[[], None]:
        """Queues `work` on a side stream. The result makes the then current stream wait for it."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """None if unknown."""

"""An NVIDIA GPU: cubins from NVRTC, overlapping launches, and graphs."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import cupy

from opforge.errors import DeviceError
from opforge.lowering.evict import BLOCK_BYTES, evict_source
from opforge.lowering.source import Kernel, Source
from opforge.lowering.targets import TARGETS, Target
from opforge.runtime import bundles, driver, nvrtc
from opforge.runtime.cache import Binary
from opforge.runtime.device import Launcher, Queued
from opforge.runtime.gpu import Gpu

_EVICTING_BYTES = 200 * 2**20  # Four times an H100's L2.
_FUNCTIONS: WeakKeyDictionary[Launcher, Any] = WeakKeyDictionary()  # CuPy's, by their launchers.


class NvidiaGpu(Gpu):
    has_graphs = True

    def _target_of(self, properties: dict[str, Any]) -> Target:
        # A cubin also runs on later minor versions of its architecture.
        major, minor = properties["major"], properties["minor"]
        fitting = [f"sm_{major}{older}" for older in range(minor, -1, -1)]
        arch = next((name for name in fitting if name in TARGETS), None)
        if arch is None:
            raise DeviceError(f"{self.name} is {fitting[0]}; opforge runs on {', '.join(TARGETS)}")
        return TARGETS[arch]

    def versions(self) -> dict[str, str]:
        """CUDA tells only its interface's version. Linux also tells the driver's own."""
        major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
        try:
            found = re.search(r"\b\d{3,}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text())
        except OSError:
            found = None
        release = f" ({found[0]})" if found else ""
        compiler = bundles.compiler_name(self.target.name, nvrtc.identity)
        return {"driver": f"CUDA {major}.{minor}{release}", "compiler": compiler}

    def compile(self, source: Source) -> Binary:
        return bundles.provided(source) or nvrtc.compile_source(source)

    def _open(self, binary: Binary, kernels: dict[str, Kernel]) -> dict[str, Launcher]:
        with bundles.loading(binary):
            return self._launchers(cupy.RawModule(path=str(binary.path)), kernels)

    def _launcher(self, function: Any, kernel: Kernel) -> Launcher:
        if kernel.shared_bytes:
            function.max_dynamic_shared_size_bytes = kernel.shared_bytes
        if kernel.overlaps:
            return driver.overlapping_launcher(
                function.kernel.ptr, kernel, lambda: cupy.cuda.get_current_stream().ptr
            )
        launcher = super()._launcher(function, kernel)
        _FUNCTIONS[launcher] = function
        return launcher

    def prepared(self, launches: Sequence[Queued], stream: int) -> Callable[[], None]:
        if not all(each.launcher in _FUNCTIONS for each in launches):
            return super().prepared(launches, stream)
        with self.on():
            functions = [_FUNCTIONS[each.launcher].kernel.ptr for each in launches]
        return driver.prepared(
            functions, launches, stream, lambda: cupy.cuda.runtime.setDevice(self.gpu)
        )

    def evictor(self) -> Callable[[], None]:
        """It reads, since the next kernel would pay for writing back what a fill left."""
        source, read = evict_source(self.target), self.scratch(_EVICTING_BYTES)
        ((role, kernel),) = source.kernels
        launch = self._open(nvrtc.compile_source(source), {role: kernel})[role]  # In no bundle.
        grid = (read.nbytes // BLOCK_BYTES,)
        return lambda: launch(grid, kernel.arguments.pack({"bytes": read.pointer}))

    def capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())

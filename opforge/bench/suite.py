"""A run of the benchmarks: which workloads, on which card, with which versions."""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any

from opforge._version import __version__
from opforge.bench import embedding, gemm
from opforge.bench.result import Result
from opforge.bench.timing import copy_rate
from opforge.bench.workloads import Workloads
from opforge.errors import ArgumentError
from opforge.runtime import nvrtc
from opforge.runtime.choose import choose_device

FORMAT_VERSION = 1
_PACKAGES = ("cupy", "numpy", "torch", "fbgemm_gpu")

Job = tuple[str, str, Callable[[], Result]]  # Family, group, and what measures one row.


def jobs(
    workloads: Workloads, family: str | None, only: Sequence[str], modes: Sequence[str]
) -> tuple[list[Job], dict[str, str]]:
    """What to measure, and the reason for each workload that is left out."""
    cases = workloads.embedding if family != "gemm" else {}
    groups = workloads.gemm if family != "embedding" else {}
    if unknown := [name for name in only if name not in cases and name not in groups]:
        raise ArgumentError(
            f"there is no workload {unknown[0]}; choose from {', '.join([*cases, *groups])}"
        )
    chosen: list[Job] = []
    skipped = {}
    for name in (name for name in cases if not only or name in only):
        if cases[name].placement == "device":
            chosen.append(("embedding", "embedding", partial(embedding.measure, name, cases[name])))
        else:
            skipped[name] = "opforge keeps tables only in GPU memory"
    for mode in modes:
        for group in (group for group in groups if not only or group in only):
            for shape in groups[group]:
                measure = partial(gemm.measure, "x".join(map(str, shape)), shape, mode)
                chosen.append(("gemm", f"{group}, {mode}", measure))
    return chosen, skipped


def setting() -> dict[str, Any]:
    """All of a report but its results."""
    device = choose_device(emulate=False)
    import cupy

    versions = {
        "opforge": __version__,
        "python": platform.python_version(),
        "compiler": nvrtc.identity(),
        "driver": str(cupy.cuda.runtime.driverGetVersion()),
    }
    owners = metadata.packages_distributions()
    versions |= {name: metadata.version(owners[name][0]) for name in _PACKAGES if name in owners}
    return {
        "format": FORMAT_VERSION,
        "card": device.name,
        "target": device.target.name,
        "versions": versions,
        "copy_gb_per_s": copy_rate() / 1e6,
        "embedding_clock": embedding.clock(),
    }

"""A run of the benchmarks: which workloads, on which card, with which versions."""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any

from opforge._version import __version__
from opforge.bench import embedding, gemm, gemm_grouped, gemm_swiglu, quantizer
from opforge.bench.result import Result
from opforge.bench.timing import copy_rate
from opforge.bench.workloads import Workloads
from opforge.errors import ArgumentError
from opforge.runtime.choose import choose_device

FORMAT_VERSION = 1
FAMILIES = ("embedding", "gemm", "grouped", "swiglu", "quantizer")
_PACKAGES = ("cupy", "numpy", "torch", "fbgemm_gpu")

Job = tuple[str, str, Callable[[], Result]]  # Family, group, and what measures one row.


def jobs(
    workloads: Workloads, family: str | None, only: Sequence[str], modes: Sequence[str]
) -> tuple[list[Job], dict[str, str]]:
    """What to measure, and the reason for each workload that is left out."""
    named: dict[str, Any] = {
        name: getattr(workloads, name) if family in (name, None) else {} for name in FAMILIES
    }
    known = [name for members in named.values() for name in members]
    if unknown := [name for name in only if name not in known]:
        raise ArgumentError(f"there is no workload {unknown[0]}; choose from {', '.join(known)}")
    wanted = {
        name: {key: value for key, value in members.items() if not only or key in only}
        for name, members in named.items()
    }

    def shapes(family: str) -> list[tuple[str, str, tuple[int, ...]]]:
        listed = ((group, shape) for group, each in wanted[family].items() for shape in each)
        return [(group, "x".join(map(str, shape)), shape) for group, shape in listed]

    chosen: list[Job] = []
    skipped = {}
    for name, case in wanted["embedding"].items():
        if case.placement == "device":
            chosen.append(("embedding", "embedding", partial(embedding.measure, name, case)))
        else:
            skipped[name] = "opforge keeps tables only in GPU memory"
    for mode in modes:
        for group, name, shape in shapes("gemm"):
            chosen.append(("gemm", f"{group}, {mode}", partial(gemm.measure, name, shape, mode)))
    for name, case in wanted["grouped"].items():
        chosen.append(("grouped", "grouped", partial(gemm_grouped.measure, name, case)))
    for group, name, shape in shapes("swiglu"):
        chosen.append(("swiglu", f"{group}, swiglu", partial(gemm_swiglu.measure, name, shape)))
    for region in quantizer.REGIONS:
        for group, name, shape in shapes("quantizer"):
            measure = partial(quantizer.measure, name, shape, region)
            chosen.append(("quantizer", f"{group}, {region}", measure))
    return chosen, skipped


def setting() -> dict[str, Any]:
    """All of a report but its results."""
    device = choose_device(emulate=False)
    versions = {"opforge": __version__, "python": platform.python_version()} | device.versions()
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

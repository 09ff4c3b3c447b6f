"""Builds bundles of 20 and of 200 variants from nothing, and prints what a module costs in each.

The variants are drawn at random from all of std.sgd's. It needs NVRTC, and no GPU.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import opforge
from opforge.bundle import builder, selection
from opforge.bundle.usage import Usage
from opforge.runtime.bundle_file import add, open_bundle

KINDS = ("sgd_update", "sgd_forward", "sort")
USAGE = Usage(id_types=[("int64", "int64")], calls=["train"])


def row(ops: list[object], jobs: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPFORGE_CACHE_DIR"], bundle = f"{folder}/cache", Path(folder, "bundle")
        start = time.perf_counter()
        contents = builder.plan_contents(ops, USAGE)
        modules = add(bundle, builder.compiled(contents.modules, jobs), contents.programs)
        built = time.perf_counter()
        open_bundle(bundle)
        opened = time.perf_counter()
    cells = [str(len(ops)), str(len(modules))]
    for kind in KINDS:
        alike = [module for module in modules if module["name"] == kind]
        size = statistics.mean(module["binary"]["bytes"] for module in alike)
        seconds = statistics.mean(module["seconds"] for module in alike)
        cells.append(f"{len(alike)} x {size / 1e3:.1f} kB, {seconds:.2f} s")
    largest = max(module["binary"]["bytes"] for module in modules)
    cells += [f"{largest / 1e3:.0f} kB", f"{built - start:.1f} s", f"{opened - built:.2f} s"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[20, 200])
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # Beside a driver, NVRTC keeps a cache of its own.
    spec = opforge.load("std.sgd", target=arguments.target, emulate=True)
    ops = selection.select(selection.families([spec], None, {}, everything=True)).ops
    random.Random(0).shuffle(ops)
    row(ops[:1], arguments.jobs)  # Loads the compiler and the templates.
    print(f"{arguments.target}, {arguments.jobs} compilers at a time\n")
    print("| Variants | Modules | Update | Forward | Sort | Largest | Build | Open |")
    print("|--:" * 8 + "|")
    for count in arguments.counts:
        print(row(ops[:count], arguments.jobs), flush=True)


if __name__ == "__main__":
    main()

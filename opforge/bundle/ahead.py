"""Building from inside a user's program, into the kernel cache or a bundle."""

import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from opforge.api.tensor_op import TensorOp
from opforge.bundle import builder
from opforge.bundle.builder import Contents, Planned
from opforge.bundle.usage import Usage, tensor_programs
from opforge.errors import OpforgeError
from opforge.runtime.bundle_file import Built, module_key
from opforge.runtime.compilers import toolchain_for

T = TypeVar("T")
_WORKER = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._fill_cache()"


def plan_for_device(op: TensorOp, usage: Usage) -> Contents:
    """The modules that an op will load on the very device that it is on."""
    emulated = op._device.gpu is None
    toolchain, needs = (
        toolchain_for(op._device.target, emulated),
        tensor_programs(op, usage, emulated),
    )
    return Contents([Planned(s, toolchain) for each in needs for s in each.program.modules], [])


def joined(parts: Sequence[Contents]) -> Contents:
    modules = {
        (module.toolchain.platform, module_key(module.source, module.toolchain)): module
        for part in parts
        for module in part.modules
    }
    return Contents(list(modules.values()), [each for part in parts for each in part.programs])


def compiled(modules: Sequence[Planned], jobs: int | None) -> list[Built]:
    """Processes that were spawned from here would each run the user's script again.

    So where they are needed, a new interpreter spawns them, and they fill the kernel cache.
    """
    if builder.needs_processes(modules, jobs):
        bare = [Planned(replace(m.source, kernels=()), m.toolchain) for m in modules]
        command, pipe = [sys.executable, "-c", _WORKER, *sys.path], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as worker:
            assert worker.stdin and worker.stdout
            with worker.stdin:
                pickle.dump((bare, jobs), worker.stdin)
            list(tracked(worker.stdout, "compiling", len(modules)))
    built = builder.compiled(modules, jobs, spawn=False)
    return list(tracked(built, "compiling", len(modules)))


def tracked(items: Iterable[T], doing: str, total: int) -> Iterable[T]:
    errors = Console(stderr=True)
    hidden = not (errors.is_terminal or errors.is_jupyter)
    return track(items, doing, total, console=errors, transient=True, disable=hidden)


def _fill_cache() -> None:
    """The parent meets an error again, and reports it."""
    with suppress(OpforgeError, KeyboardInterrupt):
        for _ in builder.compiled(*pickle.load(sys.stdin.buffer)):
            print(flush=True)

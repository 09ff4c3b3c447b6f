"""Compiles a PyTorch model's kernels before it serves, into the kernel cache or a bundle."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from opforge.api.routing import ROUTE
from opforge.api.tensor_op import TensorOp
from opforge.bundle import builder
from opforge.bundle.builder import Contents, Planned
from opforge.bundle.usage import Shape, Usage, tensor_programs
from opforge.errors import ArgumentError, OpforgeError
from opforge.lowering import routing
from opforge.lowering.source import Source
from opforge.lowering.targets import Target, target_named
from opforge.runtime import bundle_file
from opforge.runtime.arguments import whole_number
from opforge.runtime.bundle_file import module_key
from opforge.runtime.compilers import toolchain_for
from opforge.runtime.device import Device

T = TypeVar("T")
Need = tuple[TensorOp, Device, Usage]
_MOST_TOKENS = 2**24
_WORKER = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"


def build_kernels(
    model: Any,
    tokens: int | range,
    *,
    bundle: str | os.PathLike[str] | None = None,
    target: str | None = None,
    dtype: Any = None,
    jobs: int | None = None,
) -> int:
    """Compiles every kernel that calls with up to so many `tokens`, or a range of them, need.

    A call's tokens are its batch size times its length. The kernels are for the devices that the
    layers are on, and go to the kernel cache or else to a `bundle`, which may be for another
    `target`. `dtype` is that of the activations; by default, the model's. It gives the number of
    modules of kernels.
    """
    from opforge.torch.needs import needs_of

    span = _span(tokens)
    jobs = None if jobs is None else whole_number("jobs", jobs, 1, 1024)
    if target and bundle is None:
        raise ArgumentError("a target needs a bundle; the cache is filled for the model's own GPU")
    target = target and target_named(target).name
    wanted: dict[tuple[int, int], tuple[TensorOp, Device, set[Shape]]] = {}
    for op, device, rows, others in needs_of(model, dtype, span):
        others = others[: 3 if op._described.group_sizes else 2 if op._described.products else 1]
        shape = (rows, *(range(n, n + 1) for n in others))
        wanted.setdefault((id(op), id(device)), (op, device, set()))[2].add(shape)
    needed = [
        (op, device, Usage(shapes=sorted(shapes, key=repr)))
        for op, device, shapes in wanted.values()
    ]
    if bundle is None:
        return _fill_cache(_sources(needed), jobs)
    contents = _contents(needed, target)
    bundle_file.prepare(Path(bundle))
    _compile_elsewhere(contents.modules, jobs)
    built = builder.compiled(contents.modules, jobs, spawn=False)
    modules = list(_tracked(built, "compiling", len(contents.modules)))
    bundle_file.add(Path(bundle), modules, contents.programs)
    return len(modules)


def _span(tokens: int | range) -> range:
    if not isinstance(tokens, range):
        return range(1, whole_number("tokens", tokens, 1, _MOST_TOKENS) + 1)
    if not tokens:
        raise ArgumentError(f"tokens is {tokens}, which is empty")
    low, high = sorted(whole_number("tokens", tokens[at], 0, _MOST_TOKENS) for at in (0, -1))
    return range(max(low, 1), max(high, 1) + 1)


def _routers(needed: Sequence[Need]) -> set[Device]:
    return {device for op, device, _ in needed if op._described.scatter}


def _sources(needed: Sequence[Need]) -> list[tuple[Device, Source]]:
    """The modules that the devices will load, each with one device that can compile it."""
    programs = [(device, routing.program(device.target)) for device in _routers(needed)]
    for op, device, usage in _tracked(needed, "planning", len(needed)):
        found = tensor_programs(op._on(device), usage, device.gpu is None)
        programs += [(device, each.program) for each in found]
    # The cache tells apart equal texts that come from different lines of specs.
    sources = {
        (source, source.origins, device.gpu is None): (device, source)
        for device, program in programs
        for source in program.modules
    }
    return list(sources.values())


def _fill_cache(sources: Sequence[tuple[Device, Source]], jobs: int | None) -> int:
    """Each device compiles for itself, as it does for a call."""
    planned = [
        Planned(source, toolchain_for(device.target, device.gpu is None, lines=True))
        for device, source in sources
    ]
    _compile_elsewhere(planned, jobs)
    with ThreadPoolExecutor(builder.job_count(jobs)) as pool:
        compiled = pool.map(lambda pair: pair[0].compile(pair[1]), sources)
        return sum(1 for _ in _tracked(compiled, "compiling", len(sources)))


def _contents(needed: Sequence[Need], target: str | None) -> Contents:
    parts = []
    for op, device, usage in _tracked(needed, "planning", len(needed)):
        placed = replace(op, _target=target or device.target.name, _emulate=True)
        parts.append(builder.plan_contents([placed], usage, not target and device.gpu is None))
    for device in _routers(needed):
        built_for = target_named(target or device.target.name)
        parts.append(_plan_routing(built_for, not target and device.gpu is None))
    return _joined(parts)


def _plan_routing(target: Target, emulated: bool) -> Contents:
    """The kernel that sorts a mixture's tokens, which is no op's."""
    toolchain, program = toolchain_for(target, emulated), routing.program(target)
    keys = [module_key(source, toolchain) for source in program.modules]
    stored = ROUTE.stored(program, toolchain.platform, keys, card="")
    return Contents([Planned(source, toolchain) for source in program.modules], [stored])


def _joined(parts: Sequence[Contents]) -> Contents:
    modules = {
        (module.toolchain.platform, module_key(module.source, module.toolchain)): module
        for part in parts
        for module in part.modules
    }
    return Contents(list(modules.values()), [each for part in parts for each in part.programs])


def _compile_elsewhere(modules: Sequence[Planned], jobs: int | None) -> None:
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
            list(_tracked(worker.stdout, "compiling", len(modules)))


def _tracked(items: Iterable[T], doing: str, total: int) -> Iterable[T]:
    errors = Console(stderr=True)
    hidden = not (errors.is_terminal or errors.is_jupyter)
    return track(items, doing, total, console=errors, transient=True, disable=hidden)


def _serve() -> None:
    """The parent meets an error again, and reports it."""
    with suppress(OpforgeError, KeyboardInterrupt):
        for _ in builder.compiled(*pickle.load(sys.stdin.buffer)):
            print(flush=True)

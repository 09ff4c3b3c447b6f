"""Where a call's program comes from: a bundle, or else the lowering."""

import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opforge.dsl import ir
from opforge.errors import BundleError, MissingKernelError, OpforgeWarning
from opforge.lowering.program import Program
from opforge.runtime import bundles
from opforge.runtime.bundle_file import Built, Bundle, Compiled, Stored, add, module_key
from opforge.runtime.calls import Call, outdated
from opforge.runtime.compilers import Toolchain, toolchain_for
from opforge.runtime.device import Device
from opforge.runtime.edits import Edits, check_compiles, edits_of
from opforge.runtime.expressions import evaluate

Lower = Callable[[], Program]

_RECORD = f"run the job once with {bundles.RECORD} set"


class Found(NamedTuple):
    bundle: Bundle
    stored: Stored

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        with self.bundle.reading(self.stored):
            guards = self.bundle.current.bodies[self.stored.body]["guards"]
            return all(evaluate(guard, inputs) for guard in guards)


def program_for(
    device: Device, call: Call, lower: Lower, inputs: Mapping[str, Any] | None = None
) -> Program:
    """One whose guards take these `inputs`."""
    if edits := edits_of(call.op):
        return _edited(device, call, edits, lower())
    in_use, recording = _in_use(device), bundles.recording() if device.takes_bundles else None
    if found := bundled(device, call, inputs):
        program = found.bundle.program(found.stored, device.target)
        if recording:
            _copy(recording, device, found, program)
        return program
    if not in_use.may_compile or in_use.bundles:
        _check_platform(in_use, device)
        absence = _absence(in_use, device, call, inputs or {})
        if not in_use.may_compile:
            raise MissingKernelError(f"compiling is off, and {absence}")
        if not recording:
            warnings.warn(f"{absence}. It is compiled instead", OpforgeWarning, stacklevel=1)
    return _recorded(recording, device, call, lower()) if recording else lower()


def expect(device: Device, lowers: Sequence[Lower]) -> None:
    """Compiles, side by side, the programs that will soon be asked for, if no bundle is at hand."""
    if _in_use(device) == bundles.InUse() and not is_recording(device):
        device.load(*(module for lower in lowers for module in lower().modules))


def is_bundled(device: Device) -> bool:
    """Whether its programs are meant to come from bundles as they stand."""
    return _in_use(device) != bundles.InUse() and not is_recording(device)


def is_recording(device: Device) -> bool:
    return device.takes_bundles and bundles.recording() is not None


def bundled(device: Device, call: Call, inputs: Mapping[str, Any] | None = None) -> Found | None:
    """What the bundles in use would run."""
    fitting = (found for found in usable(device, call) if _is_for(found.stored, call))
    return next((found for found in fitting if found.takes(inputs or {})), None)


def usable(device: Device, call: Call) -> list[Found]:
    """The programs of every form that the call's op may run, the best first."""
    allowed = [found for found in _of_op(device, call) if not call.objection(found.stored)]
    return sorted(allowed, key=lambda found: call.rank(found.stored, device.name))


def _of_op(device: Device, call: Call) -> list[Found]:
    if edits_of(call.op):
        return []
    return [
        Found(bundle, stored)
        for bundle in _in_use(device).bundles
        for platform in _toolchain(device).platforms
        for stored in bundle.programs_of(platform, call.meaning)
    ]


def _is_for(stored: Stored, call: Call) -> bool:
    """A field of `Tuning` that only one of the two releases has does not count."""
    shared = stored.tuning.keys() & call.tuning.keys()
    return stored.form == call.form and all(stored.tuning[f] == call.tuning[f] for f in shared)


def _in_use(device: Device) -> bundles.InUse:
    return bundles.in_use() if device.takes_bundles else bundles.InUse()


def _toolchain(device: Device) -> Toolchain:
    return toolchain_for(device.target, emulated=device.gpu is None)


def _edited(device: Device, call: Call, edits: Edits, program: Program) -> Program:
    """It comes from no bundle, and goes into none."""
    if not _in_use(device).may_compile:
        raise MissingKernelError(f"compiling is off, and {call} runs edited source, which needs it")
    if is_recording(device):
        warnings.warn(f"{edits.setting.op} is edited, so it is not recorded", OpforgeWarning, 1)
    if not isinstance(call.op, ir.Embedding):  # A table group has checked all its jobs together.
        edits.check_used([program])
    program = edits.applied(program)
    check_compiles(program.modules, device.compile)
    return program


def _recorded(path: Path, device: Device, call: Call, program: Program) -> Program:
    """With the binaries that went into the bundle, so that nothing is compiled twice."""
    toolchain, sources = _toolchain(device), program.modules
    with ThreadPoolExecutor() as pool:
        binaries = list(pool.map(toolchain.compile, sources))
    built = [Built(s, toolchain, binary) for s, binary in zip(sources, binaries, strict=True)]
    keys = [module_key(source, toolchain) for source in sources]
    add(path, built, [call.stored(program, toolchain.platform, keys, device.name, recorded=True)])
    compiled = (
        Compiled(s.name, s.target, s.kernels, toolchain.text(s), binary=partial(replace, binary))
        for s, binary in zip(sources, binaries, strict=True)
    )
    return replace(program, modules=tuple(compiled))


def _copy(path: Path, device: Device, found: Found, program: Program) -> None:
    (bundle, stored), toolchain = found, replace(_toolchain(device), text=str)
    toolchain = replace(toolchain, platforms=(stored.platform,))
    if path.resolve() != bundle.path.resolve():
        built = [
            Built(m, toolchain, m.binary()) for m in program.modules if isinstance(m, Compiled)
        ]
        add(path, built, [(stored._replace(recorded=True), bundle.current.bodies[stored.body])])


def _check_platform(in_use: bundles.InUse, device: Device) -> None:
    platforms = sorted({m["platform"] for bundle in in_use.bundles for m in bundle.modules})
    if in_use.bundles and not {*(wanted := _toolchain(device).platforms)} & {*platforms}:
        build = f"build it with --target {device.target.name}" + " --emulate" * (device.gpu is None)
        raise BundleError(
            f"{in_use} was built for {', '.join(platforms)}, and this op runs on {wanted[0]}; "
            + (_RECORD if device.target.successor else build)
        )


def _absence(in_use: bundles.InUse, device: Device, call: Call, inputs: Mapping[str, Any]) -> str:
    sizes = " ".join(f"{name}={inputs[name]}" for name in "mnkg" if name in inputs)
    wanted = f"a program for {call}" + f" at {sizes}" * bool(sizes)
    if not in_use.bundles:
        return f"no bundle is in use to give {wanted}; name one in {bundles.BUNDLE} or `use_bundle`"
    return f"{in_use} lacks {wanted}. {_refusal(device, call, inputs) or _cause(in_use)}"


def _refusal(device: Device, call: Call, inputs: Mapping[str, Any]) -> str:
    """Of a program that is there for this very call."""
    for found in _of_op(device, call):
        bundle, stored = found
        with suppress(BundleError):  # Another layout's guards may read other inputs.
            if stored.form == call.form and call.objection(stored) and found.takes(inputs):
                cure = _RECORD if stored.recorded else _upgrade(bundle)
                cure = cure if outdated(stored) else "build it again from this spec"
                return f"It has one, but {call.objection(stored)}. To cure that, {cure}"
    return ""


def _cause(in_use: bundles.InUse) -> str:
    causes = [
        f"{bundle.path} has format 1, whose modules only the release that built them can run. "
        f"To cure that, {_upgrade(bundle)}"
        for bundle in in_use.bundles
        if bundle.needs_upgrade
    ]
    if not causes or any(bundle.current.programs for bundle in in_use.bundles):
        causes.append(
            "It was built for other variants, sizes, id types or alignments, or the spec has "
            f"changed: add these with `opforge build`, or {_RECORD}"
        )
    return ". Or else: ".join(causes)


def _upgrade(bundle: Bundle) -> str:
    return f"run `opforge bundle {shlex.quote(str(bundle.path))} --upgrade`"

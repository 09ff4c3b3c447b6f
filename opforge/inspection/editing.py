"""An op's source as a folder of files, and the op that runs them once they are edited."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from opforge.api.op import Op
from opforge.api.pinned import knobs_of
from opforge.api.tuned import Tuned
from opforge.dsl import ir
from opforge.errors import ArgumentError, VariantError
from opforge.inspection.subject import Subject, check_op, subject_of
from opforge.lowering.program import modules_of
from opforge.lowering.targets import TARGETS
from opforge.paths import local_path
from opforge.runtime.calls import Call
from opforge.runtime.choose import why_no_gpu
from opforge.runtime.edits import Edits, File, Setting, edits_of, file_text, read_file
from opforge.runtime.files import write_file

AnyOp = TypeVar("AnyOp", bound=Op[Any])
_SUFFIXES = {target.source_suffix for target in TARGETS.values()}


@dataclass(frozen=True, eq=False)
class _Resolver:
    """The op's IR, with the schedule that its files were written with."""

    resolve: Callable[[str], Any]
    setting: Setting
    files: tuple[File, ...]

    def __call__(self, arch: str) -> Any:
        if arch != self.setting.target:
            raise VariantError(f"the edited source is for {self.setting.target}, not {arch}")
        op = self.resolve(arch)
        own = {each.name: getattr(op.schedule, each.name) for each in fields(ir.Schedule)}
        own["knobs"] = tuple((dict(own["knobs"]) | dict(self.setting.knobs)).items())
        return replace(op, schedule=Edits(**own, setting=self.setting, files=self.files))


def write_source(
    op: Op[Any],
    folder: str | os.PathLike[str],
    target: str | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    placement: str = "device",
) -> list[Path]:
    """Writes a file for each module that such a call runs, for `edited`. It overwrites nothing."""
    subject = subject_of(op, target, sizes, placement, real=True)
    if edits_of(subject.ir):
        raise ArgumentError(f"{op.name} already runs edited source; write that of the plain op")
    setting, folder = _setting(subject), local_path(folder)
    pinned, texts, written = _with(op, setting, ()), dict[Path, bytes](), set[str]()
    for emulated in (False, True)[
        : 1 + bool(op._emulate or (op._emulate is None and why_no_gpu()))
    ]:
        account = subject_of(pinned, None, None, placement, real=True, portable=emulated).account
        for module in (m for m in modules_of(account.programs) if m.text not in written):
            name = module.name + ".emulated" * emulated + module.target.source_suffix
            text = file_text(setting, account.programs, module, name, emulated)
            texts[folder / name] = text.encode()
            written.add(module.text)
    for path in _sources_in(folder) if folder.exists() else ():
        if not path.is_file() or path.read_bytes() != texts.get(path):
            raise ArgumentError(f"{folder} already holds {path.name}; name a new folder")
    for path, data in texts.items():
        write_file(path, data)
    return list(texts)


def edited(op: AnyOp, folder: str | os.PathLike[str]) -> AnyOp:
    """A copy that runs the files of `write_source`, as they are now, in place of generated code."""
    check_op(op)
    where = local_path(folder).absolute()
    if not (files := tuple(map(read_file, _sources_in(where)))):
        raise ArgumentError(f"{where} has no source; `opforge emit SPEC --into FOLDER` writes it")
    first, setting = files[0], files[0].setting
    _check_agree(files)
    if op._target not in (None, setting.target) or setting.target not in TARGETS:
        raise ArgumentError(f"{first.path} is for {setting.target}, not {op._pick(None).name}")
    spec = op._resolve(setting.target)
    if edits_of(spec):
        raise ArgumentError(f"{spec.name} already runs edited source; start from the plain op")
    if (title := spec.variant.of(spec.name)) != setting.op and Call(
        spec
    ).meaning != setting.meaning:
        raise ArgumentError(f"{first.path} was written for {setting.op}, and this op is {title}")
    if Call(spec).meaning != setting.meaning:
        raise ArgumentError(
            f"{first.path} is stale: what {spec.name} computes has changed since it was written. "
            "Write the source to a new folder, and carry the edit over"
        )
    allowed = {**knobs_of(spec), **dict(spec.schedule.knobs)}
    for knob, values in setting.knobs:
        if not set(values) <= set(allowed.get(knob, ())):
            was = ",".join(map(str, values))
            raise ArgumentError(f"{first.path} has {knob}={was}, which this op's schedule forbids")
    return _with(op, setting, files)


def shaping_sizes(op: Op[Any]) -> dict[str, int]:
    """Those sizes of an op's edited files that a smaller call must keep, to run the same code."""
    if not edits_of(spec := op._expected):
        return {}
    sizes = subject_of(op, None, None, real=True).account.sizes
    if (
        isinstance(spec, ir.TensorOp) and spec.products
    ):  # With its knobs pinned, only alignment matters.
        return {name: sizes[name] for name in "nk" if sizes[name] % 16}
    if isinstance(spec, ir.TensorOp):
        return {"n": sizes["n"]}
    for rows in (3000, *(2**bits for bits in range(11, 0, -1))):
        with suppress(ArgumentError):  # The rows shape the sort.
            small = {"tables": 3, "rows": rows, "dim": sizes["dim"]}
            subject_of(op, None, small, real=True)
            return small
    return {"dim": sizes["dim"]}


def _with(op: AnyOp, setting: Setting, files: tuple[File, ...]) -> AnyOp:
    resolver = _Resolver(op._resolve, setting, files)
    return replace(op, _resolve=resolver, _target=setting.target, _tuned=Tuned())


def _setting(subject: Subject) -> Setting:
    spec, account = subject.ir, subject.account
    chosen = [dict(knobs) for program in account.programs for knobs in program.knobs]
    knobs = {knob: tuple(sorted({each[knob] for each in chosen})) for knob in knobs_of(spec)}
    return Setting(
        spec.variant.of(spec.name),
        Call(spec).meaning,
        subject.target.name,
        tuple(knobs.items()) if chosen else (),
        tuple(account.sizes.items()),
        subject.placement,
    )


def _sources_in(folder: Path) -> list[Path]:
    """Editors keep their own files under hidden names."""
    try:
        listed = sorted(folder.iterdir())
    except OSError as error:
        raise ArgumentError(f"cannot read the folder {folder}: {error.strerror}") from None
    return [path for path in listed if path.suffix in _SUFFIXES and path.name[0] != "."]


def _check_agree(files: Sequence[File]) -> None:
    edits: dict[tuple[str, str], File] = {}
    for file in files:
        if file.setting != files[0].setting:
            raise ArgumentError(
                f"{files[0].path} and {file.path} were written for different ops or sizes; give "
                "each a folder of its own"
            )
        if file.edited and (rival := edits.setdefault((file.module, file.code), file)) is not file:
            raise ArgumentError(f"{rival.path} and {file.path} are edits of one module; keep one")

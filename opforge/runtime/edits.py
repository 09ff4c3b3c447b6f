"""Modules that a user has edited, and which generated ones they stand in for.

A file's first line names the generated code that it started as. It replaces only that code, and
a call that would leave an edit unused is refused.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from opforge.dsl import ir
from opforge.errors import ArgumentError, CompileError
from opforge.lowering.program import Program, modules_of
from opforge.lowering.source import Edited, Source, code_hash
from opforge.paths import check_regular, read_text
from opforge.runtime import cache
from opforge.runtime.files import write_file
from opforge.runtime.standalone import header

_FORMAT = 1
_STAMP = re.compile(r"^\s*// opforge: (\{.*\})\s*$", re.MULTILINE)
_MOST_BYTES = 2**22
_AGAIN = "Write the source to a new folder, and carry the edit over"


@dataclass(frozen=True)
class Setting:
    """What a folder's files were written for. `meaning` is a digest of what the op computes."""

    op: str
    meaning: str
    target: str
    knobs: tuple[tuple[str, tuple[int, ...]], ...]
    sizes: tuple[tuple[str, int], ...]
    placement: str


@dataclass(frozen=True)
class File:
    """`code` is the hash that `text` had when it was written."""

    path: str
    setting: Setting
    module: str
    code: str
    emulated: bool  # Whether only the emulator runs it.
    text: str

    @property
    def edited(self) -> bool:
        return code_hash(self.text) != self.code


@dataclass(frozen=True, kw_only=True)
class Edits(ir.Schedule):
    """A schedule whose kernels are partly written by hand. It goes wherever its op's IR does."""

    setting: Setting
    files: tuple[File, ...]

    @property
    def edited(self) -> list[File]:
        return [file for file in self.files if file.edited]

    def completed(
        self, sizes: Mapping[str, int] | None, placement: str
    ) -> tuple[Mapping[str, int], str]:
        """What is left out, or at its default, is as the files were written."""
        if sizes is None or isinstance(sizes, Mapping):  # Anything else is refused later.
            sizes = {**dict(self.setting.sizes), **(sizes or {})}
        return sizes, self.setting.placement if placement == "device" else placement

    def applied(self, program: Program) -> Program:
        """With each edited file in the place of the module that it started as."""
        modules = program.modules
        for name in dict.fromkeys(file.module for file in self.edited):
            own = {m: self._file_for(m) for m in program.modules if m.name == name}
            strange = [module for module, file in own.items() if not file]
            edits = {module: file for module, file in own.items() if file and file.edited}
            if own and (strange or not edits):
                raise self._mismatch(program, (strange or list(own))[0])
            modules = tuple(_edited(m, edits[m]) if m in edits else m for m in modules)
        return replace(program, modules=modules)

    def check_used(self, programs: Sequence[Program]) -> None:
        """`programs` are all that a call, or a table group's step, can launch."""
        names = {module.name for module in modules_of(programs)}
        for file in self.edited:
            if file.module not in names:
                raise ArgumentError(
                    f"{file.path} is edited, and this call has no module {file.module}. It was "
                    f"written for {self._written(file)}; use it there, or remove it"
                )

    def _file_for(self, module: Source) -> File | None:
        code = module.name, code_hash(module.text)
        fitting = (file for file in self.files if (file.module, file.code) == code)
        return max(fitting, key=lambda file: file.edited, default=None)

    def _written(self, file: File) -> str:
        words = [f"{name}={size}" for name, size in self.setting.sizes]
        words += [f"placement={self.setting.placement}"] * (self.setting.placement != "device")
        return " ".join(words + ["on the emulator"] * file.emulated)

    def _mismatch(self, program: Program, module: Source) -> ArgumentError:
        file = next(file for file in self.edited if file.module == module.name)
        if own := self._file_for(module):
            cure = f"It runs {own.path}: make the edit there too"
        else:
            name = f"{module.name}-{code_hash(module.text)[:8]}{module.target.source_suffix}"
            copy = cache.directory() / "sources" / name
            cure = "Its sizes, types or alignment differ, or else opforge has changed"
            try:
                write_file(copy, file_text(self.setting, [program], module, name).encode())
                cure += f". Its code is in {copy}: copy that to the folder, and edit it too"
            except OSError:
                cure += f". {_AGAIN}"
        return ArgumentError(
            f"{file.path} is an edit of {module.name} for {self._written(file)}, and this call "
            f"needs other code for that module. {cure}"
        )


def edits_of(op: ir.Op | None) -> Edits | None:
    return op.schedule if op and isinstance(op.schedule, Edits) else None


def with_edits(op: ir.Op, programs: Sequence[Program]) -> tuple[Program, ...]:
    """`programs` are as for `Edits.check_used`."""
    if not (edits := edits_of(op)):
        return tuple(programs)
    edits.check_used(programs)
    return tuple(map(edits.applied, programs))


def check_compiles(modules: Collection[Source], compile: Callable[[Source], object]) -> None:
    """An edit is to blame only if the code that it started as compiles."""
    for module in (module for module in modules if isinstance(module, Edited)):
        try:
            compile(module)
        except CompileError as error:
            compile(module.generated)
            log = _with_path(str(error).partition("\n")[2] or str(error), module)
            raise EditError(f"your edit of {module.path} does not compile:\n{log}") from None


def _with_path(log: str, module: Edited) -> str:
    """Compilers call it by the module's name, or by its path less what they cannot spell."""
    called = map(re.escape, (module.name + module.target.source_suffix, module.spelled))
    return re.sub(rf"(?<!\S)({'|'.join(called)})(?=[:(])", lambda _: module.path, log).rstrip()


class EditError(CompileError):
    """The fault is in the user's file, and the compiler is sound."""


def file_text(
    setting: Setting, programs: Sequence[Program], module: Source, name: str, emulated: bool = False
) -> str:
    """The module, with the line that `read_file` needs, and with its launches."""
    stamp = {"format": _FORMAT, "module": module.name, "code": code_hash(module.text)}
    stamp |= {"emulated": emulated, **asdict(setting)}
    stamp |= {"knobs": dict(setting.knobs), "sizes": dict(setting.sizes)}
    symbols = {(module, role): (each.name, each.arguments.name) for role, each in module.kernels}
    title, rest = module.text.split("\n\n", 1)
    return (
        f"// opforge: {json.dumps(stamp)}\n"
        "// Keep the line above, and the kernels' names and arguments. They launch as below.\n"
        f"//\n{title}\n{header(programs, module.target, name, symbols)}\n{rest}"
    )


def read_file(path: Path) -> File:
    try:
        check_regular(path)
        text = read_text(path, _MOST_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if not (found := _STAMP.search(text)):
        raise ArgumentError(
            f"{path} lacks the line `// opforge: {{...}}`, which tells what it replaces. Put that "
            "back, or take the file out of the folder"
        )
    try:
        stamp = json.loads(found[1])
        if stamp["format"] != _FORMAT:
            raise ArgumentError(f"{path} was written by another release of opforge. {_AGAIN}")
        names = str(stamp["module"]), str(stamp["code"]), bool(stamp["emulated"])
        return File(str(path), _setting(stamp), *names, text)
    except ArgumentError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ArgumentError(f"the line `// opforge: ...` of {path} is damaged. {_AGAIN}") from None


def _setting(stamp: Mapping[str, Any]) -> Setting:
    knobs = tuple((knob, tuple(map(int, values))) for knob, values in stamp["knobs"].items())
    sizes = tuple((name, int(size)) for name, size in stamp["sizes"].items())
    op, meaning, target = (str(stamp[key]) for key in ("op", "meaning", "target"))
    return Setting(op, meaning, target, knobs, sizes, str(stamp["placement"]))


def _edited(module: Source, file: File) -> Edited:
    code = re.sub(r"//.*", "", file.text)
    for _, kernel in module.kernels:
        if not re.search(rf"\b{kernel.name}\b", code):
            raise EditError(f"{file.path} no longer has the kernel {kernel.name}; keep its name")
    kernels = module.name, module.target, module.kernels
    return Edited(*kernels, file.text, path=file.path, generated=module)

"""What ops of every family share: a variant, its source, and the device it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from opforge.api.interface import ArrayType, html_of, inputs_of, outputs_of
from opforge.api.pinned import Pinned
from opforge.api.tuned import Tuned
from opforge.dsl import ir
from opforge.dsl.loader import OpInfo
from opforge.lowering.program import Program, modules_of
from opforge.lowering.source import Source
from opforge.lowering.targets import DEFAULT_TARGET, Target, target_named
from opforge.paths import local_path
from opforge.runtime.choose import choose_device, expected_target, why_no_gpu
from opforge.runtime.compilers import compile_source
from opforge.runtime.device import Device
from opforge.runtime.edits import check_compiles, with_edits
from opforge.runtime.files import replacing
from opforge.runtime.standalone import standalone

IR = TypeVar("IR", ir.Embedding, ir.TensorOp)


@dataclass(frozen=True)
class Written:
    """Where an op came from. `text` is kept if there is no file."""

    file: str
    text: str | None
    info: OpInfo
    chosen: frozenset[str]  # The axes that the caller set.


@dataclass(frozen=True)
class Op(ABC, Generic[IR]):
    """One op of a spec, with its variant chosen. Nothing is compiled until it is used."""

    _resolve: Callable[[str], IR] = field(repr=False)  # From a target's name.
    _target: str | None
    _emulate: bool | None
    _tuned: Tuned = field(default_factory=Tuned)
    _written: Written | None = field(default=None, compare=False)

    @cached_property
    def _device(self) -> Device:
        return choose_device(self._target, self._emulate)

    @cached_property
    def _ir(self) -> IR:
        """For the device that the op runs on."""
        return self._resolve(self._device.target.name)

    @cached_property
    def _described(self) -> IR:
        """For the target that was asked for, without looking for a device."""
        return self._resolve(self._pick(None).name)

    @cached_property
    def _expected(self) -> IR:
        """The same, but on ROCm the GPU stands in for a target that was not named."""
        return self._resolve(expected_target(self._target, self._emulate).name)

    @property
    def name(self) -> str:
        return self._expected.name

    @property
    def variant(self) -> Mapping[str, str]:
        """The value of every axis."""
        return dict(self._expected.variant.values)

    @property
    def parameters(self) -> Mapping[str, float | None]:
        """The run-time parameters that this variant reads, with their defaults."""
        return {param.name: param.default for param in self._expected.params if param.used}

    @property
    def inputs(self) -> Mapping[str, ArrayType]:
        """The arrays that a call takes, in order. For an embedding, those of `forward`."""
        return inputs_of(self._expected)

    @property
    def outputs(self) -> Mapping[str, ArrayType]:
        """The arrays that it gives, in order."""
        return outputs_of(self._expected)

    def with_schedule(self, /, **knobs: int) -> Self:
        """A copy in which these knobs have these values. The spec's `schedule` still holds."""
        if not knobs:
            return self
        if not isinstance(pinned := self._resolve, Pinned):
            pinned = Pinned(pinned, self._tuned, {})
        pinned = pinned.more(knobs, expected_target(self._target, self._emulate))
        return replace(self, _resolve=pinned, _tuned=pinned.agreeing())

    @property
    def _pins(self) -> Mapping[str, int]:
        return self._resolve.knobs if isinstance(self._resolve, Pinned) else {}

    def __repr__(self) -> str:
        pins = "".join(f" {knob}={value}" for knob, value in self._pins.items())
        return f"<{type(self).__name__} {self._expected.variant.of(self.name)}{pins}>"

    def _repr_html_(self) -> str:
        return html_of(self._expected, self._pins)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no device, kernels or scratch until it is used."""
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    def _on(self, device: Device, tuned: Tuned | None = None) -> Self:
        """A copy that is planned for `device`."""
        copy = replace(self, _tuned=tuned or self._tuned)
        vars(copy)["_device"] = device
        return copy

    @cached_property
    def _evaluated(self) -> Self:
        """The op whose equations the reference takes. With no GPU, no emulator is announced."""
        if "_device" in vars(self) or not (self._emulate or self._target or why_no_gpu()):
            return self
        return self._on(choose_device(self._target, emulate=True))

    def _pick(self, target: str | None) -> Target:
        return target_named(target or self._target or DEFAULT_TARGET.name)

    @abstractmethod
    def _programs(self, op: IR, target: Target) -> tuple[Program, ...]:
        """What this op launches at typical sizes."""

    def _sources(self, op: IR, target: Target) -> tuple[Source, ...]:
        return modules_of(with_edits(op, self._programs(op, target)))

    def source(self, target: str | None = None) -> str:
        """The generated source at typical sizes, as one file."""
        picked = self._pick(target)
        op = self._resolve(picked.name)
        return standalone(with_edits(op, self._programs(op, picked)))

    def build(self, directory: str | Path, target: str | None = None) -> list[Path]:
        """Writes each module's source and binary, and returns the files. Needs no GPU."""
        folder, picked, files = local_path(directory), self._pick(target), {}
        sources = self._sources(self._resolve(picked.name), picked)
        check_compiles(sources, compile_source)
        for source in sources:
            stem = folder / source.name
            files[stem.with_suffix(picked.source_suffix)] = source.text.encode()
            binary = compile_source(source)
            files[stem.with_suffix(picked.binary_suffix)] = binary.path.read_bytes()
        with ExitStack() as drafts:  # None takes its place until the disk has held them all.
            for path, data in files.items():
                file = drafts.enter_context(replacing(path))
                file.write(data)
                file.flush()
        return list(files)

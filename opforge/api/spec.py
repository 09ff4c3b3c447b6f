"""Loading a spec, and picking an op and its variant."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opforge.api.embedding import EmbeddingOp
from opforge.api.gemm import GemmOp
from opforge.api.op import Written
from opforge.api.quantizer import QuantizerOp
from opforge.api.tuned import Tuned, read_tuned
from opforge.dsl.loader import Module, load_module, module_from_text
from opforge.dsl.resolve import resolve
from opforge.runtime.choose import expected_target

_FAMILIES: dict[str, Any] = {"embedding": EmbeddingOp, "gemm": GemmOp, "quantizer": QuantizerOp}


@dataclass(frozen=True, eq=False)
class _Resolver:
    """An op's IR by the name of a target. Unlike a closure, it can be pickled with a model."""

    module: Module
    name: str | None
    variant: Mapping[str, object]
    known: dict[str, Any] = field(default_factory=dict)

    def __call__(self, arch: str) -> Any:
        if arch not in self.known:
            self.known[arch] = resolve(self.module, self.name, arch, self.variant)
        return self.known[arch]


@dataclass(frozen=True)
class Spec:
    """A checked `.op` file."""

    _module: Module
    _target: str | None
    _emulate: bool | None
    _tuned: Tuned
    _text: str | None = None  # If there is no file.

    @property
    def ops(self) -> Mapping[str, Mapping[str, tuple[str, ...]]]:
        """For each op, the values of each of its axes."""
        return {name: dict(info.axes) for name, info in self._module.ops.items()}

    def op(self, name: str | None = None, /, **variant: object) -> Any:
        """An `EmbeddingOp`, `GemmOp` or `QuantizerOp`. A file with one op needs no `name`."""
        for_target = _Resolver(self._module, name, variant)
        checked = for_target(expected_target(self._target, self._emulate).name)
        info = self._module.ops[checked.name]
        written = Written(self._module.name, self._text, info, frozenset(variant))
        return _FAMILIES[checked.family](
            for_target, self._target, self._emulate, self._tuned, written
        )

    def __repr__(self) -> str:
        return f"<Spec {self._module.name}: {', '.join(self.ops) or 'no op'}>"


def load(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    emulate: bool | None = None,
    tuning: str | os.PathLike[str] | None = None,
) -> Spec:
    """Reads and checks a `.op` file, or a standard spec such as `"std.adam"`.

    Its ops run on the current GPU, or on the CPU emulator if there is none. `emulate=True` always
    uses the emulator, for `target` if one is given; `emulate=False` never does. `tuning` is a file
    that `autotune` wrote; by default, the one that OPFORGE_TUNING names.
    """
    return Spec(load_module(path), target, emulate, read_tuned(tuning))


def loads(
    text: str,
    *,
    target: str | None = None,
    emulate: bool | None = None,
    tuning: str | os.PathLike[str] | None = None,
) -> Spec:
    """Like `load`, from a spec's text."""
    return Spec(module_from_text(text), target, emulate, read_tuned(tuning), text)

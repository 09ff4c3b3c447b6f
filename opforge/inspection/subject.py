"""An op, seen on one target at given sizes. It needs no GPU and no compiler."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from opforge.api.embedding import EmbeddingOp
from opforge.api.gemm import GemmOp
from opforge.api.op import Op, Written
from opforge.api.quantizer import QuantizerOp
from opforge.dsl import ir
from opforge.errors import ArgumentError, DeviceError
from opforge.inspection import embedding, tensors
from opforge.inspection.account import Account, Call
from opforge.lowering.embedding.plan import PLACEMENTS
from opforge.lowering.marks import Origin, spec_lines
from opforge.lowering.targets import Target
from opforge.runtime.choose import choose_device, why_no_gpu
from opforge.runtime.device import Device
from opforge.runtime.edits import edits_of, with_edits
from opforge.runtime.emulator.device import Emulator

_ACCOUNTS: dict[type, Callable[[Any, Device, Call], Account]] = {
    EmbeddingOp: embedding.account,
    GemmOp: tensors.gemm,
    QuantizerOp: tensors.quantizer,
}


class AbsentCard(Emulator):
    """Stands for a card that is not here, so that only a changed kernel makes an entry stale."""

    def __init__(self, target: Target, name: str = "") -> None:
        super().__init__(target)
        self.name = name

    def versions(self) -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class Subject:
    op: Op[Any]
    target: Target
    ir: ir.Op
    placement: str
    account: Account

    @property
    def written(self) -> Written:
        assert self.op._written is not None
        return self.op._written

    def specs(self, origins: list[Origin]) -> dict[str, list[str]]:
        """The lines of the op's own file, and of the others that `origins` cite."""
        own = self.written
        files = dict.fromkeys([own.file, *(origin.file for origin in origins)])
        return {f: spec_lines(f, own.text if f == own.file else None, origins) for f in files}

    @property
    def title(self) -> str:
        return f"{self.ir.variant.of(self.ir.name)} for {self.target.name}"


def check_op(op: object) -> None:
    if type(op) not in _ACCOUNTS:
        hint = "; `.op()` gives one" * hasattr(op, "ops")
        raise ArgumentError(f"op is {op!r:.60}; expected an op of a spec{hint}")


def subject_of(
    op: Op[Any],
    target: str | None,
    sizes: Mapping[str, int] | None,
    placement: str = "device",
    *,
    real: bool,
    portable: bool = False,
) -> Subject:
    """If `real`, it is what a call would run, by default on this machine's GPU.

    An edited op is seen as its files were written, but for what is given here.
    """
    check_op(op)
    if placement not in (legal := PLACEMENTS if isinstance(op, EmbeddingOp) else ("device",)):
        raise ArgumentError(f"placement is {placement!r:.60}; {op.name} takes {', '.join(legal)}")
    device: Device = AbsentCard(op._pick(target))
    if real and not op._emulate and why_no_gpu() is None:
        with suppress(DeviceError):  # Another target's card, or one that opforge does not run on.
            device = choose_device(target or op._target, emulate=False)
    spec, sizes = op._resolve(device.target.name), {} if sizes is None else sizes
    if edits := edits_of(spec):
        sizes, placement = edits.completed(sizes, placement)
        portable |= device.gpu is None and any(file.emulated for file in edits.edited)
    account = _ACCOUNTS[type(op)](op, device, Call(sizes, placement, real or bool(edits), portable))
    processors = device.target.processors if device.gpu is None else device.processors
    account = replace(
        account,
        programs=with_edits(spec, account.programs),
        inputs={**account.inputs, "processors": processors},
    )
    return Subject(op, device.target, spec, placement, account)

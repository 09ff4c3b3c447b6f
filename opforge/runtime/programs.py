"""Where a call's program comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opforge.dsl import ir
from opforge.lowering.program import Program
from opforge.runtime.device import Device


@dataclass(frozen=True)
class Call:
    """`op` is as its spec has it, before any tuning. `form` is what else the code depends on."""

    op: ir.Op | None
    form: str = ""


def program_for(
    device: Device,
    call: Call,
    lower: Callable[[], Program],
    inputs: Mapping[str, Any] | None = None,
) -> Program:
    """One whose guards take these `inputs`."""
    return lower()


def expect(device: Device, lowers: Sequence[Callable[[], Program]]) -> None:
    """Compiles, side by side, the programs that will soon be asked for."""
    device.load(*(module for lower in lowers for module in lower().modules))

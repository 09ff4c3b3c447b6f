"""Lets a bundle serve a later release, which may prefer a kernel that the bundle lacks."""

import contextlib
import math
import re
from collections.abc import Container, Iterable
from functools import partial

from opforge.dsl import ir
from opforge.errors import VariantError
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.choices import PLAIN
from opforge.lowering.gemm.cost import HOPELESS
from opforge.lowering.gemm.layout import EDITION
from opforge.lowering.gemm.plan import Plan, cycles, plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.tunable import narrowed
from opforge.runtime import bundles
from opforge.runtime.device import Device

_KNOBS = re.compile(r"^(?://)?\s+(tile_m=.*) smem=", re.MULTILINE)  # `Plan` prints one for a pass.


def bundled_plan(
    op: ir.Gemm, wanted: Plan, device: Device, sizes: Sizes, aligned: bool, portable: bool
) -> Plan:
    """`wanted`, unless only another plan is in a bundle. A poor one serves if it must."""
    target, emulated = device.target, device.gpu is None
    sources = bundles.earlier_sources(emit.tiles_name(op), target, emulated)

    def held(option: Plan) -> bool:
        return all(bundles.holds(source, emulated) for source in emit.sources(option))

    if not sources or held(wanted):
        return wanted
    planned = partial(plan, op, target, sizes, aligned=aligned)
    hidden = PLAIN if portable and target.has_wgmma else {}  # The emulator's kernel lacks these.

    def pinned(lines: Iterable[str]) -> tuple[ir.Schedule, ...]:
        return tuple(narrowed(op, _knobs(line, hidden)).schedule for line in lines)

    for edition in range(EDITION - 1, 0, -1):  # The same schedule first: it may have been tuned.
        with contextlib.suppress(VariantError):
            own = pinned(_KNOBS.findall(str(wanted)))
            if held(option := planned(edition=edition, schedules=own, portable=portable)):
                return option
    limit = HOPELESS if bundles.compiling_is_on() else math.inf
    headers = dict.fromkeys(tuple(_KNOBS.findall(source)) for source in sources)
    for edition in range(EDITION, 0, -1):
        costs = {}
        for lines in (("",), *headers):  # The first leaves all to the cost model.
            with contextlib.suppress(VariantError):
                schedules = pinned(lines)
                layouts = planned(edition=edition, schedules=schedules).layouts
                costs[schedules] = sum(cycles(layout, sizes, target) for layout in layouts)
        for schedules in sorted(costs, key=costs.__getitem__):
            option = planned(edition=edition, schedules=schedules, portable=portable)
            if costs[schedules] < limit * min(costs.values()) and held(option):
                return option
    return wanted


def _knobs(line: str, hidden: Container[str]) -> dict[str, int]:
    pairs = (pair.split("=") for pair in line.split())
    return {knob: int(value) for knob, value in pairs if knob not in hidden}

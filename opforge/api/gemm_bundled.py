"""Lets a bundle serve a later release, which may prefer a schedule that the bundle lacks."""

import contextlib
import math
import re
from collections.abc import Iterator

from opforge.dsl import ir
from opforge.errors import VariantError
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.choices import EDITION, PLAIN
from opforge.lowering.gemm.cost import HOPELESS
from opforge.lowering.gemm.plan import Plan, cycles, plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.tunable import narrowed
from opforge.runtime import bundles
from opforge.runtime.device import Device

_KNOBS = re.compile(r"^//\s+(tile_m=.*) smem=", re.MULTILINE)  # As `Plan` prints them.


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
    limit = HOPELESS if bundles.compiling_is_on() else math.inf
    for edition in range(EDITION, 0, -1):
        costs = {}
        for knobs in _schedules(sources, portable and target.has_wgmma):
            with contextlib.suppress(VariantError):
                pinned = narrowed(op, knobs)
                layouts = plan(pinned, target, sizes, aligned=aligned, edition=edition).layouts
                costs[pinned] = sum(cycles(layout, sizes, target) for layout in layouts)
        for pinned in sorted(costs, key=costs.__getitem__):
            option = plan(
                pinned, target, sizes, aligned=aligned, portable=portable, edition=edition
            )
            if costs[pinned] < limit * min(costs.values()) and held(option):
                return option
    return wanted


def _schedules(sources: list[str], portable: bool) -> Iterator[dict[str, int]]:
    """The cost model's, then those that head the sources. The emulator's hide Hopper's knobs."""
    yield {}
    for line in dict.fromkeys(line for source in sources for line in _KNOBS.findall(source)):
        pairs = (pair.split("=") for pair in line.split())
        yield {knob: int(value) for knob, value in pairs if not (portable and knob in PLAIN)}

"""One GEMM at one size, ready to launch: all that does not depend on the call's pointers."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.lowering.gemm import emit
from opforge.lowering.gemm.choices import AnyLayout
from opforge.lowering.gemm.last_wave import last_wave
from opforge.lowering.gemm.mfma import MOST_K, MfmaLayout
from opforge.lowering.gemm.passes import Sweep
from opforge.lowering.gemm.plan import Plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.gemm.tiling import TILE_K
from opforge.lowering.source import Kernel
from opforge.runtime.device import Device, Grid, Launcher
from opforge.runtime.group_sizes import size_faults
from opforge.runtime.tensor_map import tensor_map

_BAND_ROWS = 2048  # Makes the tiles that run together cover about a square.
_XCD_BAND = 6  # Tiles: the same, for the compute units of one XCD.
_GROUPED_SHARE = 8  # Few, since the last workgroups of a grouped GEMM may find no tile.
_MOST_GRID_ROWS = 65535

Step = tuple[Launcher, Kernel]


class Loaded:
    """A plan's kernels on a device, in running order."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.device, self.spelling = plan, device, plan.spelling
        sources = emit.sources(plan)
        self.steps: list[Step] = [
            (launchers[role], kernel)
            for source, launchers in zip(sources, device.load(*sources), strict=True)
            for role, kernel in source.kernels
        ]


class Launch:
    """`unaligned` names the operands that must be copied to rows of a multiple of 16 bytes."""

    def __init__(self, loaded: Loaded, sizes: Sizes, unaligned: frozenset[str]) -> None:
        plan, spelling, device = loaded.plan, loaded.spelling, loaded.device
        if plan.target.mfma_k and plan.layouts and sizes.k > MOST_K:
            raise ArgumentError(f"k is {sizes.k}; the most on {plan.target.name} is {MOST_K}")
        self._loaded, self._sizes = loaded, sizes
        self._map = getattr(device, "tensor_map", tensor_map)  # A rehearsal has no driver to ask.
        self._fields = {t.name: spelling.field(t) for t in plan.op.inputs + plan.op.outputs}
        self._fields |= {param.name: spelling[param.name] for param in plan.op.params}
        self._pitch = max(16, sizes.k + -sizes.k % 16)
        self.scratch_bytes = 0
        self._scratch = {
            spelling.field(tensor): self._reserve(4 * math.prod(sizes.of(tensor)))
            for tensor in plan.passes.scratch
        }
        self._scratch["parcels"] = self._reserve(plan.parcel_bytes(sizes, device.processors))
        self._copies: list[tuple[str, int, int]] = []
        for tensor in plan.op.inputs:
            if tensor.name in unaligned and sizes.m and sizes.n and sizes.g:
                rows = _rows(tensor, sizes)
                self._copies.append(
                    (spelling[tensor.name], rows, self._reserve(rows * self._pitch))
                )
        if self._copies:
            source = emit.pad_source(plan.target)
            self._pad: Step = (device.load(source)[0]["pad"], source.kernels[0][1])
        jobs = [*map(self._tiles, plan.layouts), *map(self._sweep, plan.passes.sweeps)]
        self._jobs = [
            (launch, kernel.arguments.pack, *job)
            for (launch, kernel), job in zip(loaded.steps, jobs, strict=True)
            if all(job[0]) and sizes.g
        ]
        # The last tile kernel zeroes the rows of no group. Without it, all are zeroed first.
        unreached = plan.op.group_sizes and not (plan.layouts and sizes.n and sizes.g)
        self._zeroed = [
            (tensor.name, math.prod(sizes.of(tensor)) * tensor.dtype.size)
            for tensor in (plan.op.outputs if unreached else ())
        ]

    def __call__(self, arguments: Mapping[str, float], scratch: int) -> None:
        """`arguments` holds each tensor's address and each parameter, by the spec's names."""
        values: dict[str, Any] = {self._fields[name]: value for name, value in arguments.items()}
        for field, offset in self._scratch.items():
            values[field] = scratch + offset
        for name, nbytes in self._zeroed:
            self._loaded.device.zero(int(arguments[name]), nbytes)
        for field, rows, offset in self._copies:
            copy = {"from": values[field], "to": scratch + offset, "rows": rows}
            blocks = min(-(-rows * self._pitch // (16 * emit.SWEEP_THREADS)), 1 << 16)
            launch, kernel = self._pad
            launch(
                (blocks,), kernel.arguments.pack(copy | {"k": self._sizes.k, "pitch": self._pitch})
            )
            values[field] = scratch + offset
        for launch, pack, grid, constants, maps in self._jobs:
            values.update(constants)
            for field, pointer, description in maps:
                values[field] = self._map(values[pointer], *description)
            launch(grid, pack(values))

    def _reserve(self, nbytes: int) -> int:
        offset = self.scratch_bytes
        self.scratch_bytes += nbytes + -nbytes % 256
        return offset

    def _tiles(self, layout: AnyLayout) -> tuple[Grid, dict[str, int], list[Any]]:
        """The grid, the constant arguments, and each tensor map's field, pointer and shape."""
        (m, n, k, g), tiling, loaded = self._sizes, layout.tiling, self._loaded
        height = tiling.tile_m * tiling.cluster_m
        tiles_m, tiles_n = -(-m // height), -(-n // (tiling.tile_n * tiling.cluster_n))
        band_rows = _XCD_BAND * height if isinstance(layout, MfmaLayout) else _BAND_ROWS
        bands = max(1, round(tiles_m * height / band_rows))
        constants = {"m": m, "n": n, "k": k, "g": g, "steps": layout.steps(k), "tiles_m": tiles_m}
        constants |= {"tiles_n": tiles_n, "band": -(-tiles_m // bands), "stage_bytes": 0}
        clusters, maps = g * tiles_m * tiles_n, list[Any]()
        if layout.work.group_sizes:
            constants["fault"] = size_faults(loaded.device).pointer
            # Only wgmma has a warp to spare. Elsewhere the rows of no group are as one more group,
            # and one more block looks at the sizes.
            extra = int(not layout.wgmma)
            # Groups have at most this many tiles along m, whatever their sizes.
            clusters = min(m, (m + (g + extra) * (height - 1)) // height) * tiles_n
            clusters += extra if clusters else 0
        if isinstance(layout, MfmaLayout):
            share = max(1, clusters // loaded.plan.target.xcds)
            share = min(share, _GROUPED_SHARE) if layout.work.group_sizes else share
            return (clusters,), constants | {"pitch": self._pitch, "share": share}, maps
        slots = loaded.device.processors // tiling.cluster
        if layout.tiling.split_last and clusters:
            constants |= last_wave(layout, self._sizes, loaded.device.processors)._asdict()
            clusters = slots
        elif layout.persistent:
            clusters = min(clusters, slots)
        for operand in emit.operands(loaded.plan, layout, loaded.spelling).values():
            if layout.wgmma:
                shape = (_rows(operand.tensor, self._sizes), self._pitch)
                heights = _box_heights(operand, self._sizes, layout.trimmed)
                # A streaming kernel itself asks for 256 bytes of each row.
                fetch = 128 if layout.tiling.streaming and operand.axis == "n" else 256
                for kind, rows in heights.items():
                    description = (1, shape, self._pitch, (rows, TILE_K), fetch)
                    maps.append((operand.name + kind, operand.name, description))
                constants["stage_bytes"] += heights["map"] * operand.sharers * TILE_K
            else:
                constants[f"{operand.name}pitch"] = self._pitch
        for tensor in layout.staged_outputs:
            field, size = loaded.spelling.field(tensor), tensor.dtype.size
            shape = (_rows(tensor, self._sizes), n)
            for width in layout.piece_widths:
                maps.append((f"{field}map{width}", field, (size, shape, n * size, (16, width))))
        return (clusters * tiling.cluster,), constants, maps

    def _sweep(self, sweep: Sweep) -> tuple[Grid, dict[str, int], list[Any]]:
        down, across = (1, 1, *self._sizes.of(replace(sweep.writes[0], stacked=False)))[-2:]
        blocks = -(
            -across * emit.sweep_lanes(sweep, self._loaded.plan.target) // emit.SWEEP_THREADS
        )
        rows = min(down, _MOST_GRID_ROWS, 1 + 32 * self._loaded.device.processors // max(blocks, 1))
        matrices = min(self._sizes.g, _MOST_GRID_ROWS) if self._loaded.plan.op.batched else 1
        return (blocks, rows, matrices), self._sizes._asdict(), []


def _box_heights(operand: emit.Operand, sizes: Sizes, trimmed: bool) -> dict[str, int]:
    """For each of its maps. Filling rows past the end is slow, and they reach no output."""
    own, part = sizes.of(operand.tensor)[-2], operand.rows // operand.sharers
    if trimmed:
        return {"map": part, "endmap": own % part or part}
    return {"map": min(part, own) if operand.sharers == 1 else part}


def _rows(matrix: ir.Tensor, sizes: Sizes) -> int:
    """The copy engine sees a stack of matrices as one."""
    return math.prod(sizes.of(matrix)[:-1])

"""Where FBGEMM keeps tables and their state: back to back, in one flat tensor for each memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from opforge.api.embedding import Table
from opforge.compat.fbgemm.options import ComputeDevice, EmbeddingLocation, member
from opforge.compat.fbgemm.recipe import refuse
from opforge.dsl import ir
from opforge.errors import ArgumentError, DeviceError
from opforge.lowering.embedding.plan import MOST_DIM, MOST_ROWS
from opforge.runtime.arguments import real_number, whole_number
from opforge.torch.tables import Place, storages

MEMORIES = ("dev", "host", "uvm")
_MEMORY_OF = {"DEVICE": "dev", "HOST": "host", "MANAGED": "uvm", "MANAGED_CACHING": "uvm"}
_PLACEMENTS = {"MANAGED": "host", "MANAGED_CACHING": "cached"}
_WAYS = 32  # Rows in one of FBGEMM's cache sets.


class TableSpec(NamedTuple):
    rows: int
    dim: int
    location: EmbeddingLocation

    @property
    def memory(self) -> str:
        return _MEMORY_OF[self.location.name]

    @property
    def table(self) -> Table:
        """A table with no rows gets one, on the device, that no lookup reaches."""
        table = Table(max(self.rows, 1), self.dim, init=0, frozen=not self.rows)
        if self.rows and self.location.name in _PLACEMENTS:
            return replace(table, placement=_PLACEMENTS[self.location.name])
        return table

    @property
    def cached(self) -> bool:
        return bool(self.rows) and self.location is EmbeddingLocation.MANAGED_CACHING


class Flat(NamedTuple):
    """Of the weights or one state."""

    prefix: str  # Of its tensors' names.
    places: list[Place]  # By table.
    sizes: dict[str, int]  # By memory.


def read_specs(given: Mapping[str, Any]) -> tuple[list[TableSpec], torch.device]:
    specs, computes = [], set()
    for number, entry in enumerate(given["embedding_specs"]):
        name = f"embedding_specs[{number}]"
        if not isinstance(entry, Sequence | np.ndarray) or len(entry) != 4:
            raise ArgumentError(f"{name} is {entry!r:.60}; expected (rows, dim, location, device)")
        location = member(f"{name}'s location", entry[2], EmbeddingLocation)
        compute = member(f"{name}'s compute device", entry[3], ComputeDevice)
        if "MTIA" in (location.name, compute.name):
            raise refuse(name, entry, "there are no kernels for MTIA")
        if (location is EmbeddingLocation.HOST) != (compute is ComputeDevice.CPU):
            raise refuse(name, entry, "HOST goes with CPU; for a GPU, host memory is MANAGED")
        if given["enforce_hbm"] and location.name in _PLACEMENTS:
            location = EmbeddingLocation.DEVICE
        rows = whole_number(f"{name}'s rows", entry[0], 0, MOST_ROWS)
        specs.append(
            TableSpec(rows, whole_number(f"{name}'s dim", entry[1], 1, MOST_DIM), location)
        )
        computes.add(compute)
    if len(computes) != 1:
        raise ArgumentError("embedding_specs must have tables, all with one compute device")
    on_cpu, device = ComputeDevice.CPU in computes, given["device"]
    device = int(device) if isinstance(device, Integral) else device
    where = torch.device(("cpu" if on_cpu else "cuda") if device is None else device)
    if where.type == "cuda" and on_cpu:
        raise ArgumentError(f"device is {where}, but embedding_specs have ComputeDevice.CPU")
    if where.type == "cuda" and not torch.cuda.is_available():
        raise DeviceError('PyTorch finds no GPU; pass device="cpu" to run kernels on the emulator')
    return specs, torch.empty(0, device=where).device


def lay_out(prefix: str, specs: Sequence[TableSpec], storage: ir.Storage) -> Flat:
    """There is a gap only where a table's vectors would not be aligned without it."""
    flat = Flat(prefix, [], dict.fromkeys(MEMORIES, 0))
    for spec in specs:
        shape = storage.shape(spec.rows, spec.dim)
        vector = math.gcd(spec.dim, 16 // storage.dtype.size) if storage.per_element else 1
        offset = -(-flat.sizes[spec.memory] // vector) * vector
        flat.places.append(Place(f"{prefix}_{spec.memory}", offset, shape))
        flat.sizes[spec.memory] = offset + math.prod(shape)
    return flat


def cache_bytes(
    given: Mapping[str, Any], specs: Sequence[TableSpec], op: ir.Embedding, where: torch.device
) -> int | None:
    """Enough for as many rows as FBGEMM would cache, with their state, if there is room."""
    cached = [spec for spec in specs if spec.cached]
    if not cached:
        return None
    rows = sum(spec.rows for spec in cached)
    lines = _WAYS * whole_number("cache_sets", given["cache_sets"], 0, MOST_ROWS)
    share = lines / rows if lines else real_number("cache_load_factor", given["cache_load_factor"])
    if share <= 0:
        raise ArgumentError(f"cache_load_factor is {share}; expected a share above 0")
    kept = (op.cache, *storages(op)[1:])
    wanted = sum(
        -(-math.ceil(min(share, 1) * spec.rows) // _WAYS) * _WAYS
        * (16 + sum(s.dtype.size * s.width(spec.dim) for s in kept))
        for spec in cached
    )  # fmt: skip
    if lines or where.type != "cuda":
        return wanted
    reserved = real_number("cache_reserved_memory", given["cache_reserved_memory"])
    on_device = sum(lay_out("", specs, s).sizes["dev"] * s.dtype.size for s in storages(op))
    free = int(torch.cuda.mem_get_info(where)[0]) - on_device
    if free <= reserved:
        raise DeviceError(f"cache_reserved_memory is {reserved:,.0f}, and {free:,} bytes are free")
    return min(wanted, int(free - reserved))

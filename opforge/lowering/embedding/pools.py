"""How a group's cache bytes are shared out. Tables whose rows are alike share a pool of lines."""

from dataclasses import dataclass

from opforge.errors import ArgumentError
from opforge.lowering.embedding import hooks, records
from opforge.lowering.embedding.plan import GroupPlan

WAYS = 8  # Lines in a set.
_MOST_SETS = (2**32 - 1) // WAYS
_ROOM = 2  # Lines for each row, beyond which few sets would ever fill.


@dataclass(frozen=True)
class Pool:
    slots: tuple[int, ...]
    sets: int
    line_bytes: tuple[tuple[str, int], ...]  # In each array, by its field in the storage record.

    @property
    def nbytes(self) -> int:
        return self.sets * WAYS * sum(nbytes for _, nbytes in self.line_bytes)


@dataclass(frozen=True)
class CachePlan:
    pools: tuple[Pool, ...]
    first_tags: tuple[int, ...]  # By slot. A table has a tag for every `sets` rows; 0 is no row.

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools)


def plan_cache(plan: GroupPlan, cache_bytes: int) -> CachePlan:
    """Each pool gets one set, and then lines for the same fraction of its rows."""
    members: dict[tuple[int, bool], list[int]] = {}
    for slot, table in enumerate(plan.tables):
        if table.placement == "cached":
            members.setdefault((table.dim, table.trained), []).append(slot)
    least = [Pool(tuple(slots), 1, _line_bytes(plan, *kind)) for kind, slots in members.items()]
    if (spare := cache_bytes - sum(pool.nbytes for pool in least)) < 0:
        raise ArgumentError(
            f"cache_bytes is {cache_bytes:,}; these tables need at least {cache_bytes - spare:,}"
        )
    rows = [sum(plan.tables[slot].rows for slot in pool.slots) for pool in least]
    weight = sum(count * pool.nbytes for count, pool in zip(rows, least, strict=True))
    pools = tuple(
        Pool(
            pool.slots,
            1 + min(spare * count // weight, _ROOM * count // WAYS, _MOST_SETS - 1),
            pool.line_bytes,
        )
        for count, pool in zip(rows, least, strict=True)
    )
    sets, tags = {slot: pool.sets for pool in pools for slot in pool.slots}, [1]
    for slot, table in enumerate(plan.tables):
        tags.append(tags[-1] + (-(-table.rows // sets[slot]) if slot in sets else 0))
    if tags[-1] >= 2**32:
        raise ArgumentError(f"cache_bytes is {cache_bytes:,}, too few for {sum(rows):,} rows")
    return CachePlan(pools, tuple(tags[:-1]))


def _line_bytes(plan: GroupPlan, dim: int, trained: bool) -> tuple[tuple[str, int], ...]:
    looked_up = hooks.looked_up(plan.op)
    stored = {
        f"line_{field}": storage.dtype.size
        * (dim if storage.per_element else 1)
        * (trained or field in looked_up)
        for field, storage in records.line_fields(plan.op).items()
    }
    return ("entries", 8), ("dirty", 1), *stored.items()

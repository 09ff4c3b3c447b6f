"""The modules that an op loads, and their launches, found by running its calls on no device."""

import json
import math
import mmap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opforge.api.embedding import _TYPICAL, EmbeddingOp, Table
from opforge.api.gemm import GemmOp
from opforge.api.gemm_planner import Planner
from opforge.api.parameters import placeholders
from opforge.api.quantizer import QuantizerOp
from opforge.api.table_group import TableGroup
from opforge.api.tuned import spell
from opforge.errors import ArgumentError, OpforgeWarning
from opforge.lowering.gemm.sizes import TYPICAL, Sizes, bucket
from opforge.lowering.source import Kernel, Source
from opforge.lowering.targets import Target
from opforge.lowering.tunable import size_names
from opforge.runtime.bundle_file import Json
from opforge.runtime.device import Array, Launcher

Grid = tuple
from opforge.runtime.emulator.device import Emulator
from opforge.runtime.views import View

CALLS = ("train", "gradient", "accumulate")
_TYPICAL_GROUPS = 8
_MOST_EXACT = 4096
_CACHE_BYTES = 2**33  # No source depends on it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13.

Shape = tuple[range, ...]


@dataclass(frozen=True)
class Usage:
    """What a program does with its ops, as far as their source or launches depend on it."""

    groups: Sequence[Sequence[Table]] = ()  # Typical sizes stand in for these and for `shapes`.
    id_types: Sequence[tuple[str, str]] = (("int64", "int64"), ("int32", "int32"))
    calls: Sequence[str] = CALLS
    batch: int = 512
    bag: int = 20
    shapes: Sequence[Shape] = ()

    def check_fits(self, ops: Sequence[Any]) -> None:
        """Sizes that no op takes would be passed over, and leave the bundle short."""
        embeds = [isinstance(op, EmbeddingOp) for op in ops]
        if self.groups and not any(embeds):
            raise ArgumentError("--tables is for embeddings, and none is being built")
        forms = {_form(op): op.name for op, other in zip(ops, embeds, strict=True) if not other}
        given = {len(shape) for shape in self.shapes}
        for form, name in forms.items() if given else ():
            if len(form) not in given:
                raise ArgumentError(
                    f"{name} needs a --shape of the form {'x'.join(map(str.upper, form))}"
                )
        if unused := given - set(map(len, forms)):
            raise ArgumentError(f"no op that is being built takes a --shape of {min(unused)} sizes")


def _form(op: GemmOp | QuantizerOp) -> tuple[str, ...]:
    return size_names(op._described) if isinstance(op, GemmOp) else ("m", "n")


class _Stage(Emulator):
    """Compiles nothing and runs nothing. Its memory is pages of zeros that nobody touches."""

    def __init__(self, target: Target, card: str) -> None:
        super().__init__(target)
        self.name, self.processors, self.scene = card, target.processors, ""
        self.launches: dict[Source, dict[str, list[Json]]] = {}

    def load(self, *sources: Source) -> list[dict[str, Launcher]]:
        logs = [self.launches.setdefault(source, defaultdict(list)) for source in sources]
        return [
            {role: partial(self._note, log[role], kernel) for role, kernel in source.kernels}
            for source, log in zip(sources, logs, strict=True)
        ]

    def _note(self, log: list[Json], kernel: Kernel, grid: Grid, packed: bytes) -> None:
        record = kernel.arguments
        values = {
            f.name: json.loads(value) if isinstance(value, bytes) else value
            for f, value in zip(record.fields, record.unpack(packed).values(), strict=True)
            if not f.type.endswith("*") and f.type != "float"
        }
        # Of launches that differ only in their table or pass, the first stands for all.
        if not log or log[-1]["for"] != self.scene:
            log.append({"for": self.scene, "grid": list((*grid, 1, 1)[:3]), "values": values})

    def tensor_map(
        self,
        _: int,
        size: int,
        shape: tuple[int, int],
        pitch: int,
        box: tuple[int, int],
        fetch: int = 256,
    ) -> bytes:
        described = {"element_bytes": size, "shape": shape, "pitch": pitch, "box": box}
        return json.dumps(described | {"fetch": fetch}).encode().ljust(128)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        count = math.prod(shape)
        try:
            pages = mmap.mmap(-1, max(count * dtype.itemsize, 1), mmap.MAP_PRIVATE | _NO_RESERVE)
        except (OSError, OverflowError):
            raise ArgumentError(
                f"the arrays for {self.scene} do not fit in this process's address space"
            ) from None
        return np.frombuffer(pages, dtype, count).reshape(shape)

    def pinned(self, nbytes: int) -> np.ndarray[Any, Any]:
        return np.asarray(self.empty((nbytes,), np.dtype(np.uint8)))

    def free_host_bytes(self) -> None:
        return None

    def zero(self, pointer: int, nbytes: int) -> None:
        pass

    def copy(self, pointer: int, source: View) -> None:
        pass


def rehearse(op: Any, usage: Usage, emulated: bool) -> dict[Source, dict[str, list[Json]]]:
    """Each module, with the launches of each of its kernels by role."""
    found: dict[Source, dict[str, list[Json]]] = {}
    # A card prefers its own tuning entries, and the bundle must serve whichever card it meets.
    for card in dict.fromkeys(["", *(entry.card for entry in op._tuned.entries)]):
        stage = _Stage(op._pick(None), card)
        staged = op._on(stage)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is stale", OpforgeWarning)
            if isinstance(staged, EmbeddingOp):
                _embedding(staged, stage, usage)
            elif isinstance(staged, GemmOp):
                _gemm(staged, stage, usage, emulated)
            else:
                _quantizer(staged, stage, usage)
        found = stage.launches | found
    return found


def _embedding(op: EmbeddingOp, stage: _Stage, usage: Usage) -> None:
    defaults = {p.name: p.default for p in op._ir.params if p.used and p.default is not None}
    parameters = defaults | placeholders(op._ir)
    for tables in usage.groups or [[Table(t.rows, t.dim) for t in _TYPICAL]]:
        dims = ",".join(dict.fromkeys(str(table.dim) for table in tables))
        stage.scene = f"tables={len(tables)} dim={dims} batch={usage.batch} bag={usage.bag}"
        bags = len(tables) * usage.batch
        cache_bytes = _CACHE_BYTES if any(t.placement == "cached" for t in tables) else None
        for id_type, offset_type in usage.id_types:
            group = op._group(tables, None, 0, True, parameters, cache_bytes)
            ids = stage.empty((bags * usage.bag,), np.dtype(id_type))
            offsets = stage.empty((bags + 1,), np.dtype(offset_type))
            weights = stage.empty(ids.shape, np.dtype("f")) if group._plan.weighted else None
            _calls(group, partial(group.forward, ids, offsets, weights), usage.calls)


def _calls(group: TableGroup, forward: Callable[[], Array], calls: Sequence[str]) -> None:
    plan, out = group._plan, forward()
    if plan.weighted:
        group.sample_weight_gradient(out)
    last: list[Callable[[Array], object]] = []
    if "train" in calls and plan.op.optimizer:
        last.append(group.backward)
    if "gradient" in calls or not plan.op.optimizer:
        last.append(group.gradient)
    for call in last:
        call(forward())
    for call in last if "accumulate" in calls else ():
        group.backward(forward(), accumulate=True)
        call(forward())
    group.flush()


def _gemm(op: GemmOp, stage: _Stage, usage: Usage, emulated: bool) -> None:
    runner, names = Planner(op._ir, stage, emulated, op._tuned), _form(op)
    typical = (*TYPICAL[:3], _TYPICAL_GROUPS)[: len(names)]
    for m, *others in _shapes(usage, typical):
        rest = list(map(_one, others))
        for rows in _by_bucket(m, exact=dict(op._ir.schedule.key).get("m") is False):
            stage.scene = spell(dict(zip(names, (rows, *rest), strict=True)))
            runner.run(Sizes(rows, *rest), _no_arrays(op), 0)


def _quantizer(op: QuantizerOp, stage: _Stage, usage: Usage) -> None:
    for m, n in _shapes(usage, TYPICAL[:2]):
        sizes = {"m": m[-1], "n": _one(n)}
        stage.scene = spell(sizes)
        op._run(sizes, _no_arrays(op), 0)


def _shapes(usage: Usage, typical: Sequence[int]) -> list[Shape]:
    if not usage.shapes:
        return [tuple(range(size, size + 1) for size in typical)]
    return [shape for shape in usage.shapes if len(shape) == len(typical)]


def _by_bucket(sizes: range, exact: bool) -> Iterator[int]:
    """The last of each run of sizes that are planned alike."""
    if exact and len(sizes) > _MOST_EXACT:
        raise ArgumentError(
            f"this schedule's key plans each M by itself, so a range may have {_MOST_EXACT} values"
        )
    size = sizes.start
    while size < sizes.stop:
        last = size if exact else min(bucket(size), sizes[-1])
        yield last
        size = last + 1


def _one(sizes: range) -> int:
    if len(sizes) > 1:
        raise ArgumentError(f"only M can be a range, and {sizes[0]}..{sizes[-1]} is not M")
    return sizes[0]


def _no_arrays(op: Any) -> dict[str, float]:
    return {value.name: 0 for value in (*op._ir.inputs, *op._ir.outputs, *op._ir.params)}

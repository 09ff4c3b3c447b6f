"""Any embedding spec as an `nn.Module`."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from opforge.api.embedding import EmbeddingOp, Table, checked_tables
from opforge.api.parameters import (
    check_ranges,
    checked_parameters,
    initial_parameters,
    of_table,
    with_per_table,
)
from opforge.dsl import ir
from opforge.dsl.dtypes import F32
from opforge.dsl.reference.embedding import initial_values
from opforge.dsl.reference.signature import fingerprint, same_fingerprint
from opforge.errors import ArgumentError, CheckpointError
from opforge.runtime.arguments import real_number, refuse_other_fp8, whole_number
from opforge.runtime.torch_device import TORCH_DTYPES
from opforge.torch.embedding_ops import look_up
from opforge.torch.lookups import Lookups
from opforge.torch.scheduling import OPTIMIZERS, TableOptimizer
from opforge.torch.table_module import TableModule, checked_tensors, draw, resolved
from opforge.torch.tables import Place, Tables, storages, stored_shape

# The state_dict's `version` has its format in the low byte, and from format 2 on the equations'
# fingerprint above that. A new key would keep torch.distributed.checkpoint from loading format 1.
FORMAT_VERSION = 2
_FINGERPRINT_UNIT = 2**-30
_BATCH = ("ids", "offsets", "sample_weights")


class EmbeddingTables(TableModule):
    """The tables of an embedding op. Its arguments are those of `EmbeddingOp.tables`.

    If the spec has an optimizer, backward updates the tables. If not, they are parameters and get
    gradients, which are `sparse` on request. `seed` is drawn from PyTorch's generator by default.
    """

    _ANCHOR = "anchor"
    step: Tensor  # How many updates have finished.
    seed: Tensor

    def __init__(
        self,
        op: EmbeddingOp,
        tables: Iterable[Table | tuple[int, int]],
        /,
        *,
        features: Sequence[int] | None = None,
        seed: int | None = None,
        strict: bool = False,
        sparse: bool = False,
        cache_bytes: int | None = None,
        device: torch.device | str | int | None = None,
        scaler: torch.amp.GradScaler | Literal[False] | None = None,
        parameters: Mapping[str, Any] | None = None,
        **more_parameters: float | Sequence[float],
    ) -> None:
        if not isinstance(op, EmbeddingOp):
            raise ArgumentError(f"op is a {type(op).__name__}; expected an opforge.EmbeddingOp")
        where = torch.empty(0, device=device).device
        checked = resolved(op, where)
        described, _, chosen = checked_tables(checked, tables, features)
        given = initial_parameters(
            checked, {**(parameters or {}), **more_parameters}, 3, len(described)
        )
        checked = with_per_table(checked, given)
        fused = checked.optimizer is not None
        if sparse and fused:
            raise ArgumentError(f"sparse is set, but {op.name} updates its tables itself")
        hosted = [table.placement != "device" for table in described]
        if any(hosted) and not fused:
            raise ArgumentError(f"{op.name} has no `update`, so its tables must be on the device")
        if any(table.placement == "cached" for table in described) == (cache_bytes is None):
            raise ArgumentError('give cache_bytes if, and only if, a table has placement="cached"')
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        places = {
            storage.name: [
                Place(_name(storage.name, number), 0, stored_shape(checked, storage, table))
                for number, table in enumerate(described)
            ]
            for storage in storages(checked)
        }
        core = Tables(
            partial(_whatever_the_weights, replace(op)),
            [replace(table, init=0) for table in described],
            chosen,
            checked.pooled,
            places,
            [
                p.tensor
                for some in places.values()
                for p, h in zip(some, hosted, strict=True)
                if not h
            ],
            given,
            whole_number("seed", seed, 0, 2**64 - 1),
            cache_bytes,
            bool(strict),
        )
        super().__init__(checked, core, where, bool(sparse), scaler)
        self._inits = [table.init for table in described]
        for storage in storages(checked):
            for place, table in zip(places[storage.name], described, strict=True):
                tensor = self._allocate(place.tensor, place.shape, TORCH_DTYPES[storage.dtype])
                if fused:
                    self.register_buffer(place.tensor, tensor)
                else:
                    self.register_parameter(place.tensor, nn.Parameter(tensor, not table.frozen))
        # It has no elements, and only makes autograd call backward.
        self.register_parameter(
            "anchor", nn.Parameter(self._values.new_empty(0)) if fused else None
        )
        for name in ("version", "seed", "step"):
            self.register_buffer(name, self._step.new_zeros(()))
        self._set(given)
        aggregates = checked.optimizer.aggregates if checked.optimizer else ()
        self._kept = sorted(_trained_with(checked))
        self._fingerprint = fingerprint(checked, self._kept)
        self._named = {f"parameter_{name}": name for name in given if name in self._kept}
        self._named |= {f"global_{aggregate.name}": aggregate.name for aggregate in aggregates}
        for buffer, name in self._named.items():
            self.register_buffer(buffer, self._cell(self._values, name))
        self._link()
        self.reset_parameters()
        if not self._values.is_meta:  # An array is not kept alive for another reset.
            self._inits = [i if isinstance(i, numbers.Real) else None for i in self._inits]

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None = None,
        *,
        batch_sizes: Any = None,
    ) -> Tensor:
        """Looks up and pools. Unless it accumulates, each call's backward is one update."""
        ids, offsets, weights = checked_tensors(_BATCH, ids, offsets, sample_weights)
        weights = None if weights is None else weights.float()
        lookups = Lookups(ids, offsets, weights, self._by_rank("batch_sizes", batch_sizes))
        return look_up(self, lookups)

    def prefetch(self, ids: Tensor, offsets: Tensor, *, batch_sizes: Any = None) -> None:
        """Starts to bring a later batch's rows into the cache, beside the step under way."""
        ids, offsets, _ = checked_tensors(_BATCH, ids, offsets, None)
        lookups = Lookups(ids, offsets, None, self._by_rank("batch_sizes", batch_sizes))
        self._check_use(False)
        self._tables.prefetch(self._stored(), lookups)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The tables themselves, not copies. Cached rows are written back first."""
        return self._each("w")

    @property
    def state(self) -> Mapping[str, tuple[Tensor, ...]]:
        """The optimizer's state itself, by name and then by table."""
        return {name: self._each(name) for name in self._initial if name != "w"}

    @property
    def hyperparameters(self) -> Mapping[str, Any]:
        """The spec's parameters."""
        self._check_use(False)
        return dict(self._numbers)

    def set(self, parameters: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Changes the spec's parameters for all later work, replays of graphs included."""
        given = {**(parameters or {}), **more}
        checked = checked_parameters(self._op, given, self.hyperparameters, stacklevel=3)
        self._set(checked, *[c for each in OPTIMIZERS.get(self, ()) for c in each.showing(checked)])

    def _set_of_table(self, table: int, name: str, value: Any) -> None:
        """Only this table's rules are checked, since a scheduler comes here for each."""
        with self._tables.lock:
            numbers, own = self.hyperparameters, {name: real_number(name, value)}
            check_ranges(self._op, own, of_table(numbers, table))
            changed = {name: (*numbers[name][:table], own[name], *numbers[name][table + 1 :])}
            slot = self._slots[name] + table * len(self._op.per_table)
            groups = [each.param_groups[table] for each in OPTIMIZERS.get(self, ())]
            self._tables.set(
                self._values,
                [(slot, own[name])],
                (self._numbers.update, changed),
                *[(dict.update, group, own) for group in groups],
            )

    def optimizer(self) -> torch.optim.Optimizer:
        """For learning-rate schedulers: its groups hold the spec's parameters."""
        if self.anchor is None:
            raise ArgumentError(
                f"{self._op.name} has no `update`; give `parameters()` to a PyTorch optimizer"
            )
        return TableOptimizer(self)

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | Mapping[int, str] = "f16",
        *,
        exponent_bias: int = 7,
    ) -> None:
        """Writes rows for serving, as `TableGroup.export` does. Waits."""
        if self._values.is_meta:
            raise ArgumentError("the tables are on the meta device, so they have no rows to export")
        with self._tables.lock:
            numbers, stored = self.hyperparameters, self._stored()
            self._tables.export(stored, path, numbers, format, exponent_bias)

    def check(self) -> None:
        """Waits, and raises `BatchError` if a kernel has skipped a lookup."""
        self._tables.check()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts training anew. A table that was given as an array stays as it is."""
        if self._values.is_meta:
            return
        self._reset_state()
        seed = self._tables.seed
        for number, (weights, init) in enumerate(zip(self.weights, self._inits, strict=True)):
            name = f"tables[{number}].init"
            if isinstance(init, numbers.Real):
                bound = abs(real_number(name, init))
                own = int(np.random.SeedSequence((seed, number)).generate_state(1, np.uint64)[0])
                draw(weights, -bound, bound, torch.Generator(weights.device).manual_seed(own))
            elif init is not None:
                weights.copy_(self._as_table(name, init, weights))

    @torch.no_grad()
    def _reset_state(self) -> None:
        self._initial |= initial_values(self._op, self._numbers)
        super()._reset_state()
        for name, tensors in self.state.items():
            for tensor in tensors:
                tensor.fill_(self._initial[name])
        self._mark()

    def _mark(self) -> None:
        seed = self._tables.seed
        self.seed.data.fill_(seed - 2**64 * (seed >= 2**63))
        self.version.data.fill_(round(self._fingerprint / _FINGERPRINT_UNIT) << 8 | FORMAT_VERSION)

    def _set_frozen(self, table: int, frozen: bool) -> None:
        """A table that was made frozen gets its state when it is first thawed."""
        table = whole_number("table", table, 0, len(self._inits) - 1)
        with self._tables.lock:
            self._notice_writes()
            for storage in () if frozen else storages(self._op):
                self._give_state(storage, table)
            super()._set_frozen(table, frozen)
            if self._learned:
                self._tensor(_name("w", table)).requires_grad_(not frozen)

    def _give_state(self, storage: ir.Storage, table: int) -> None:
        places = list(self._tables.places[storage.name])
        shape = stored_shape(self._op, storage, replace(self._tables.tables[table], frozen=False))
        if (place := places[table]) and place.shape != shape:
            self._plan_anew("which tables are frozen")
            tensor = self._allocate(place.tensor, shape, TORCH_DTYPES[storage.dtype])
            self._buffers[place.tensor] = tensor.fill_(self._initial[storage.name])
            places[table] = place._replace(shape=shape)
            self._tables.places = {**self._tables.places, storage.name: places}
            self._link()

    def extra_repr(self) -> str:
        shapes = [(table.rows, table.dim) for table in self._tables.tables]
        shown = str(shapes) if len(shapes) <= 4 else f"{len(shapes)} tables"
        return f"{self._op.variant.of(self._op.name)}, {shown}"

    def _each(self, name: str) -> tuple[Tensor, ...]:
        self.flush()
        return tuple(self._tensor(_name(name, number)) for number in range(len(self._inits)))

    def _as_table(self, name: str, values: Any, like: Tensor) -> Tensor:
        dtype = self._op.table.dtype
        if isinstance(values, np.ndarray):
            refuse_other_fp8(name, values.dtype, (dtype,))
            raw = dtype.is_fp8 and values.dtype == np.uint8
            rounded = np.array(values if raw else dtype.round(values), order="C", ndmin=1)
            values = torch.from_numpy(rounded.view(np.uint8)).view(like.dtype)
        elif not isinstance(values, Tensor):
            if not hasattr(values, "__dlpack__"):
                raise ArgumentError(f"{name} is a {type(values).__name__}; expected an array")
            values = torch.from_dlpack(values)
        if values.shape != like.shape:
            expected = tuple(like.shape)
            raise ArgumentError(f"{name} has shape {tuple(values.shape)}; expected {expected}")
        if dtype.is_fp8 and values.dtype == torch.uint8:
            return values.view(like.dtype)
        if dtype.is_fp8 and values.dtype != like.dtype:
            return values.float().clamp(-dtype.largest, dtype.largest)
        return values

    def _cell(self, values: Tensor, name: str) -> Tensor:
        """A parameter's value, or those of all tables."""
        slot, own = self._slots[name], self._op.per_table
        return values[slot :: len(own)] if name in own else values[slot]

    def _link(self) -> None:
        """The step and each parameter are buffers by name, and views of what the kernels read."""
        super()._link()
        views = {buffer: self._cell(self._values.data, n) for buffer, n in self._named.items()}
        for buffer, view in (views | {"step": self._step.data[0]}).items():
            self._alias(buffer, view)
        self._watch("version", "seed", *(f"parameter_{name}" for name in self._kept))

    def _take_up_writes(self) -> None:
        if (version := int(self.version)) % 256:  # Weight averaging, in f32, leaves no low byte.
            self._check_equations("version", version, self._kept)
        self._finish_load({"seed": self.seed}, {})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        theirs = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
        ours = {*self._buffers} - self._non_persistent_buffers_set
        states = {name for name in ours if name.startswith(("state_", "global_"))}
        if "version" in theirs and not state_dict[prefix + "version"].is_meta:
            # Weights alone may come from any spec, as they do under `strict=False`.
            resumes = theirs & states or theirs - {*self._parameters} == ours
            names = [name for name in self._kept if f"parameter_{name}" in theirs]
            version = int(state_dict[prefix + "version"])
            self._check_equations(f"{prefix}version", version, names if resumes else None)
        if "seed" in theirs and not state_dict[prefix + "seed"].is_meta:
            self._checked_seed(f"{prefix}seed", state_dict[prefix + "seed"])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _finish_load(self, given: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        if self._values.is_meta:
            return
        if "seed" in given:
            self._tables.reseed(self._checked_seed("seed", self.seed))
        self._mark()
        stored = self._values.cpu()
        for name in self._kept:
            found, old = self._cell(stored, name).numpy(), self._numbers[name]
            new = np.where(found == F32.round(old), old, found.astype(np.float64)).tolist()
            self._numbers[name] = tuple(new) if found.ndim else new
        for optimizer in OPTIMIZERS.get(self, ()):
            optimizer.show(self._numbers)

    def _check_equations(self, key: str, version: int, names: Sequence[str] | None) -> None:
        if not 1 <= version % 256 <= FORMAT_VERSION:
            raise CheckpointError(
                f"{key} is {version % 256}, and this opforge reads up to {FORMAT_VERSION}"
            )
        if version == 1 or names is None:
            return
        here = self._fingerprint if names == self._kept else fingerprint(self._op, names)
        if not same_fingerprint((version >> 8) * _FINGERPRINT_UNIT, here):
            raise CheckpointError(
                f"{key} is {version}, which says that the state_dict was trained by other "
                f"equations than `{self._op.variant.of(self._op.name)}`. To start from its tables, "
                "load only its weight_ keys, with strict=False"
            )

    def _checked_seed(self, key: str, stored: Tensor) -> int:
        if (seed := int(stored) % 2**64) != self._tables.seed and self._tables.recorded:
            raise CheckpointError(
                f"{key} is {seed}, and this module's CUDA graphs would keep {self._tables.seed}; "
                "load before recording them, or give the module that seed"
            )
        return seed


def _trained_with(op: ir.Embedding) -> set[str]:
    """The parameters that do more than give a state its initial value."""
    formulas, names = [op.coef, op.pooling, op.upstream], set()
    if op.optimizer:
        formulas += [
            op.optimizer.read,
            *(f for a in op.optimizer.aggregates for f in (a.body, a.period)),
        ]
        names = ir.names_in(*(equation.expr for equation in op.optimizer.equations))
    names = names.union(*(ir.inputs_of(formula) for formula in formulas if formula))
    return names & {param.name for param in op.params}


def _whatever_the_weights(op: EmbeddingOp, weighted: bool) -> EmbeddingOp:
    return op


def _name(storage: str, table: int) -> str:
    return f"weight_{table}" if storage == "w" else f"state_{storage}_{table}"

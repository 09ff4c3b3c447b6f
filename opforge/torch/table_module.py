"""What `EmbeddingTables` and the FBGEMM drop-in share: tables as a module's own tensors."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from opforge.api.batches import checked_sizes
from opforge.api.embedding import EmbeddingOp
from opforge.dsl import ir
from opforge.dsl.reference.embedding import initial_values
from opforge.errors import ArgumentError, CheckpointError
from opforge.lowering.embedding import hooks
from opforge.runtime.arguments import whole_number
from opforge.runtime.device import Command
from opforge.runtime.embedding.cache import CacheStats
from opforge.runtime.torch_device import TORCH_DTYPES, torch_device
from opforge.runtime.torch_tensors import plain
from opforge.torch.callers import called_from
from opforge.torch.embedding_ops import LIVE, traced
from opforge.torch.host_tensors import SettlingBuffers, host_tensor, reachable
from opforge.torch.lookups import BatchSizes, Lookups
from opforge.torch.loop import Loop, Uses
from opforge.torch.replicas import Wrappers
from opforge.torch.tables import Tables
from opforge.torch.watch import Watch

_DRAWN_AT_ONCE = 2**26  # Elements.
_address = Tensor.data_ptr
_NO_TORCHSCRIPT = "torch.jit cannot script or trace these tables; use torch.compile"


def resolved(op: EmbeddingOp, where: torch.device) -> ir.Embedding:
    """`op` with the FP8 formats that it has on `where`. No kernel is needed to learn them."""
    if where.type == "cuda":
        return op._resolve(torch_device(where, op._target).target.name)
    return replace(op, _emulate=True)._expected


def checked_tensors(names: Sequence[str], *given: Any) -> Sequence[Any]:
    """Ids, offsets and weights or None, out of any wrappers. `names` are the caller's for them."""
    if torch._C._get_tracing_state():
        raise ArgumentError(_NO_TORCHSCRIPT)
    ids, offsets, weights = given
    if type(ids) is type(offsets) is Tensor and (weights is None or type(weights) is Tensor):
        return given
    for name, tensor in zip(names, given[:2] if weights is None else given, strict=False):
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if traced():
        return given
    return [None if t is None else plain(name, t) for name, t in zip(names, given, strict=True)]


def draw(weights: Tensor, low: float, high: float, generator: torch.Generator | None) -> None:
    """Uniformly. PyTorch cannot draw FP8 itself."""
    if weights.element_size() > 1:
        weights.uniform_(low, high, generator=generator)
        return
    for part in weights.view(-1).split(_DRAWN_AT_ONCE):
        wide = torch.empty_like(part, dtype=torch.float32)
        part.copy_(wide.uniform_(low, high, generator=generator))


class TableModule(nn.Module):
    """A subclass registers the tensors that `tables.places` names, and the parameter `_ANCHOR`."""

    _ANCHOR: str
    _values: Tensor  # As `hooks.value_slots` places them.
    _step: Tensor  # Updates finished, then the one under way.

    def __init__(
        self, op: ir.Embedding, tables: Tables, where: torch.device, sparse: bool, scaler: Any
    ) -> None:
        super().__init__()
        self._op = op
        self._tables, self._sparse, self._slots = tables, sparse, hooks.value_slots(op)
        self._pooled, self._output_dtype = op.pooled, TORCH_DTYPES[op.output]
        self._dims = tuple(tables.tables[table].dim for table in tables.features)
        self._width, self._learned = sum(self._dims), op.optimizer is None
        self._numbers: dict[str, Any] = {}  # The parameters, as `_values` has them.
        self._initial = {"w": 0.0} | initial_values(op, tables.parameters)
        self._loop, self._uses, self._wrappers = Loop(), Uses(), Wrappers()
        self._half_loaded = False
        self._watched = Watch()
        self._aliases: set[str] = set()
        self._linked: dict[str, Tensor] = {}  # The aliases, and the buffers that are watched.
        self._addresses: list[int] = []
        names = {place.tensor for places in tables.places.values() for place in places if place}
        self._on_host = sorted(names - set(tables.on_device))
        count, tables.unscale_slot = hooks.value_count(op, len(tables.tables)), len(self._slots)
        values = torch.zeros(count, dtype=torch.float32, device=where)
        self.register_buffer("_values", values, persistent=False)
        self.register_buffer("_step", values.new_zeros(2, dtype=torch.int64), persistent=False)
        tables.clips, tables.rereads = op.upstream is not None, op.pooling is not None
        self.scaler = scaler

    @property
    def scaler(self) -> Any:
        """The loop's `GradScaler`, or False if it has none."""
        return self._loop.told

    @scaler.setter
    def scaler(self, scaler: Any) -> None:
        loop = Loop()
        loop.tell(scaler)
        unscales = loop.scales and (self._tables.clips or not self._learned)
        if unscales != self._tables.unscales:
            self._plan_anew("scaler")
            self._tables.unscales = unscales
        self._loop.tell(scaler)

    def accumulate(self, enabled: bool = True) -> AbstractContextManager[None]:
        """A backward inside it only keeps its gradient. The next one outside makes one update."""
        return self._loop.accumulate(enabled)

    def freeze(self, table: int) -> None:
        """From now on this table, and its state, are read but not updated."""
        self._set_frozen(table, True)

    def thaw(self, table: int) -> None:
        self._set_frozen(table, False)

    def _set_frozen(self, table: int, frozen: bool) -> None:
        tables = list(self._tables.tables)
        number = whole_number("table", table, 0, len(tables) - 1)
        if tables[number].frozen != frozen and self._tables.places["w"][number]:
            self._plan_anew("which tables are frozen")
            tables[number] = replace(tables[number], frozen=frozen)
            self._tables.tables = tables

    def _plan_anew(self, change: str) -> None:
        if self._tables.recorded:
            raise ArgumentError(f"this module's CUDA graphs would not follow a change of {change}")
        if self._loop.accumulated:
            raise ArgumentError(
                f"gradients are being accumulated; change {change} after the update"
            )
        self.flush()
        self._tables.release()

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._wrappers.note_caller()
        return super().named_modules(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_on_host", ()):
            self.flush()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        linked = vars(self).get("_linked")
        if not linked or self._half_loaded or not (name in linked or name in self._on_host):
            super().__setattr__(name, value)
            return
        old, readable = (
            self._buffers[name],
            isinstance(value, Tensor) and plain(name, value) is value,
        )
        if not readable or (value.shape, value.dtype) != (old.shape, old.dtype):
            raise ArgumentError(f"{name} must be a plain tensor of {old.dtype} {list(old.shape)}")
        with self._tables.lock:
            self._notice_writes()
            self.flush()
            self._buffers[name] = value.detach() if value.requires_grad else value
            self._relink(name)

    def __prepare_scriptable__(self) -> None:
        raise ArgumentError(_NO_TORCHSCRIPT)

    def flush(self) -> None:
        """Writes cached rows back to host memory and empties the cache. Waits, if there is one."""
        self._tables.settle(self._values.device)

    def cache_stats(self, *, reset: bool = False) -> CacheStats:
        """Since the tables were moved, or the last `reset`. Waits."""
        return self._tables.cache_stats(reset)

    def _allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if name in self._on_host:
            return host_tensor(shape, dtype, self._values.device)
        return self._values.new_empty(shape, dtype=dtype)

    def _tensor(self, name: str) -> Tensor:
        found = self._buffers.get(name)
        return self._parameters[name] if found is None else found

    def _anchor(self) -> Tensor | None:
        return None if self._learned else self._parameters[self._ANCHOR]

    def _stored(self) -> list[Tensor]:
        buffers = self._buffers
        own = self._parameters if self._learned else buffers
        return [buffers["_step"], buffers["_values"], *[own[n] for n in self._tables.on_device]]

    def _check_use(self, training: bool) -> None:
        if self._half_loaded:
            raise CheckpointError("a load was cut short, so only some tables are new; load again")
        if training:
            self._wrappers.refuse_replicas(self)
        self._notice_writes()

    def _notice_writes(self) -> None:
        if self._moved() or self._watched.changed() or (self._on_host and self._swapped()):
            with self._tables.lock:
                if self._swapped():
                    self.flush()
                    self._link_host()
                if self._watched.changed():
                    self._take_up_writes()
                    self._watched.reset()
                if self._moved():
                    pairs = zip(self._linked.items(), self._addresses, strict=True)
                    self._relink(*[name for (name, t), at in pairs if t.data_ptr() != at])

    def _moved(self) -> bool:
        """As when `data` is assigned."""
        return [*map(_address, self._linked.values())] != self._addresses

    def _swapped(self) -> bool:
        """As by `functional_call`."""
        held = self._tables.on_host
        return any(map(operator.is_not, held.values(), map(self._buffers.get, held)))

    def _relink(self, *names: str) -> None:
        """These buffers have other memory now."""
        written = any(self._watched.has(self._linked.get(name)) for name in names)
        self.flush()
        self._link()
        if written:
            self._take_up_writes()
            self._watched.reset()

    def _watch(self, *names: str) -> None:
        """Ends `_link`. A load may write into a `state_dict`, and tell the module nothing."""
        watched = Watch(self._buffers[name] for name in names)
        linked = {name: self._buffers[name] for name in (*names, *self._aliases)}
        addresses = [*map(_address, linked.values())]
        updated = {*self._tables.on_device, *self._on_host}.intersection(names)
        self._tables.watch = watched if updated else None
        self._watched, self._linked, self._addresses = watched, linked, addresses

    def _take_up_writes(self) -> None:
        """Called once a watched tensor has changed."""

    def _set(self, numbers: Mapping[str, Any], *then: Command) -> None:
        """`then` happens in the same instant."""
        with self._tables.lock:
            new = {name: x for name, x in numbers.items() if self._numbers.get(name) != x}
            if new or then:
                placed: Iterable[tuple[int, float]] = hooks.placed(self._op, self._slots, new)
                if self._op.per_table:
                    placed = {*placed} - {*hooks.placed(self._op, self._slots, self._numbers)}
                values = self._buffers["_values"]
                self._tables.set(values, placed, (self._numbers.update, new), *then)

    def _by_rank(self, name: str, batch_sizes: Any) -> BatchSizes:
        if batch_sizes is None:
            return None
        if torch.compiler.is_compiling():
            return [list(row) if isinstance(row, list | tuple) else [row] for row in batch_sizes]
        try:
            return checked_sizes(batch_sizes, len(self._dims))
        except ArgumentError as error:
            raise ArgumentError(str(error).replace("batch_sizes", name)) from None

    def _output_shape(self, lookups: Lookups) -> tuple[int, ...]:
        """For a trace, whose sizes may be symbols."""
        if not self._pooled:
            return lookups.ids.numel(), self._dims[0]
        if (sizes := lookups.batch_sizes) is None:
            return max(lookups.offsets.numel() - 1, 0) // len(self._dims), self._width
        return (sum(map(operator.mul, map(sum, sizes), self._dims)),)

    def _link(self) -> None:
        """Takes up the tensors, after any of them may have been replaced."""
        LIVE[self._tables.handle] = LIVE[self._tables.unique_handle] = self
        if self._on_host and not isinstance(self._buffers, SettlingBuffers):
            self._buffers: dict[str, Tensor] = SettlingBuffers(self._buffers, self._tables.settle)
        if self._values.is_meta:  # Tensors may have been loaded with `assign`.
            tensors = {**self._parameters, **self._buffers}
            loaded = (
                t for name, t in tensors.items() if t is not None and name not in self._on_host
            )
            self._leave_meta(next((t for t in loaded if not t.is_meta), self._values).device)
        self._link_host()

    def _link_host(self) -> None:
        where = self._values.device
        for name in self._on_host:
            tensor = self._buffers[name]
            if not reachable(tensor, where):
                self._buffers[name] = host_tensor(tensor.shape, tensor.dtype, where)
                if not tensor.is_meta:
                    self._buffers[name].copy_(tensor)
            if self._buffers[name] is not self._tables.on_host.get(name):
                self._tables.release()
                self._tables.on_host[name] = self._buffers[name]

    def _alias(self, name: str, view: Tensor) -> None:
        """Makes a buffer, with its value, a view of what the kernels read."""
        self._aliases.add(name)
        old = self._buffers[name]
        self._buffers[name] = view if old.is_meta else view.copy_(old)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves tensors, but keeps the spec's dtypes, and host tables on the host."""
        self._notice_writes()
        self.flush()
        before = [tensor.data_ptr() for tensor in self._stored()]
        staying = {id(self._buffers[name]) for name in self._on_host}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) in staying:
                return tensor
            wanted = fn(tensor.new_empty(0))
            return fn(tensor) if wanted.dtype == tensor.dtype else tensor.to(wanted.device)

        was_meta = self._values.is_meta
        super()._apply(move, recurse)
        if before != [tensor.data_ptr() for tensor in self._stored()]:
            self._tables.release()
        if was_meta:
            self._leave_meta(self._values.device)
        self._link()
        if was_meta and not self._values.is_meta:  # `to_empty` has left them as they came.
            self._reset_state()
        return self

    def _leave_meta(self, where: torch.device) -> None:
        """Makes what no state_dict will fill."""
        for name in self._non_persistent_buffers_set:
            self._buffers[name] = torch.zeros_like(self._buffers[name], device=where)
        self._rewrite_values()

    def _reset_state(self) -> None:
        """Everything but the weights, as before training."""
        self._rewrite_values()
        self._step.data.zero_()
        self._loop.accumulated, self._half_loaded = [], False

    def _rewrite_values(self) -> None:
        numbers, self._numbers = self._numbers, {}
        self._values.data.zero_()
        self._set(numbers)

    def __getstate__(self) -> dict[str, Any]:
        self._check_use(False)
        self.flush()
        return dict(super().__getstate__(), _linked={}, _addresses=[])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_aliases": set(), "_linked": {}} | state)
        self._link()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._check_use(False)
        self.flush()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if called_from("safetensors.torch"):  # It refuses a view of part of a tensor.
            for name in self._aliases - self._non_persistent_buffers_set:
                destination[prefix + name] = destination[prefix + name].clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """PyTorch alone would load what fits, and only then complain of the rest."""
        metadata, errors = arguments[0], arguments[-1]
        own = {name: t for name, t in (self._parameters | self._buffers).items() if t is not None}
        given = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        for name, tensor in given.items():
            if getattr(tensor, "shape", None) != own[name].shape:
                form = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
                errors.append(
                    f"size mismatch for {prefix}{name}: it is {form} in the state_dict, and "
                    f"{list(own[name].shape)} here"
                )
                return
        self.flush()
        whole = given.keys() >= {*self._tables.on_device, *self._on_host}
        if not whole:
            self._notice_writes()
        whole |= not self._half_loaded
        self._half_loaded = True
        if given:
            self._loop.accumulated = []
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._link()
        self._finish_load(given, metadata)
        self._half_loaded = not whole

    def _finish_load(self, given: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        """Takes up what the host keeps of the tensors that were `given`."""

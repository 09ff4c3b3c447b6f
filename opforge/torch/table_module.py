"""What `EmbeddingTables` and the FBGEMM drop-in share: tables as a module's own tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from opforge.api.batches import checked_sizes
from opforge.api.embedding import EmbeddingOp
from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.lowering.embedding import hooks
from opforge.runtime.embedding.cache import CacheStats
from opforge.runtime.torch_device import TORCH_DTYPES, torch_device
from opforge.torch.embedding_ops import look_up
from opforge.torch.tables import BatchSizes, Lookups, Tables, storages

_DRAWN_AT_ONCE = 2**26  # Elements.


def resolved(op: EmbeddingOp, where: torch.device) -> ir.Embedding:
    """`op` with the FP8 formats that it has on `where`. No kernel is needed to learn them."""
    if where.type == "cuda":
        return op._resolve(torch_device(where, op._target).target.name)
    return replace(op, _emulate=True)._expected


def check_tensors(**given: Any) -> None:
    """All but the first two may be None."""
    for position, (name, tensor) in enumerate(given.items()):
        if not isinstance(tensor, Tensor) and (tensor is not None or position < 2):
            raise ArgumentError(f"{name} is a {type(tensor).__name__}; expected a tensor")


def draw(weights: Tensor, low: float, high: float, generator: torch.Generator | None) -> None:
    """Uniformly. PyTorch cannot draw FP8 itself."""
    if weights.element_size() > 1:
        weights.uniform_(low, high, generator=generator)
        return
    for part in weights.view(-1).split(_DRAWN_AT_ONCE):
        wide = torch.empty_like(part, dtype=torch.float32)
        part.copy_(wide.uniform_(low, high, generator=generator))


class TableModule(nn.Module):
    """A subclass registers the tensors that `tables.places` names."""

    _values: Tensor

    def __init__(self, op: ir.Embedding, tables: Tables, where: torch.device, sparse: bool) -> None:
        super().__init__()
        self._op = op
        self._tables, self._sparse, self._slots = tables, sparse, hooks.value_slots(op)
        self._pooled, self._output_dtype = op.pooled, TORCH_DTYPES[op.output]
        self._dims = tuple(tables.tables[table].dim for table in tables.features)
        self._width, self._learned = sum(self._dims), op.optimizer is None
        self._numbers: dict[str, float] = {}  # The parameters, as `_values` has them.
        self._initial = {storage.name: storage.initial for storage in storages(op)}
        names = {place.tensor for places in tables.places.values() for place in places if place}
        self._on_host = sorted(names - set(tables.on_device))
        values = torch.zeros(len(self._slots) + 1, dtype=torch.float32, device=where)
        self.register_buffer("_values", values, persistent=False)

    def flush(self) -> None:
        """Writes cached rows back to host memory and empties the cache. Waits, if there is one."""
        self._tables.flush()
        if self._on_host and self._values.is_cuda:
            torch.cuda.current_stream(self._values.device).synchronize()

    def cache_stats(self, *, reset: bool = False) -> CacheStats:
        """Since the tables were moved, or the last `reset`. Waits."""
        return self._tables.cache_stats(reset)

    def _allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if name in self._on_host:
            return _host_tensor(shape, dtype, self._values.device)
        return self._values.new_empty(shape, dtype=dtype)

    def _tensor(self, name: str) -> Tensor:
        found = self._buffers.get(name)
        return self._parameters[name] if found is None else found

    def _stored(self, step: Tensor) -> list[Tensor]:
        own = self._parameters if self._learned else self._buffers
        return [step, self._buffers["_values"], *[own[name] for name in self._tables.on_device]]

    def _set(self, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            if self._numbers.get(name) != number:
                # Through `data`, so that a backward that is waiting does not see it as changed.
                self._values.data[self._slots[name]].fill_(number)
                self._numbers[name] = number

    def _by_rank(self, name: str, batch_sizes: Any) -> BatchSizes:
        if batch_sizes is None:
            return None
        if torch.compiler.is_compiling():
            return [list(row) if isinstance(row, list | tuple) else [row] for row in batch_sizes]
        try:
            return checked_sizes(batch_sizes, len(self._dims))
        except ArgumentError as error:
            raise ArgumentError(str(error).replace("batch_sizes", name)) from None

    def _look_up(self, anchor: Tensor | None, step: Tensor, lookups: Lookups) -> Tensor:
        shape: tuple[int, ...]
        if not self._pooled:
            shape = (lookups.ids.numel(), self._dims[0])
        elif lookups.batch_sizes is None:
            shape = (max(lookups.offsets.numel() - 1, 0) // len(self._dims), self._width)
        else:
            pairs = zip(lookups.batch_sizes, self._dims, strict=True)
            shape = (sum([sum(row) * dim for row, dim in pairs]),)
        stored = self._stored(step)
        return look_up(
            self._tables, anchor, stored, lookups, shape, self._output_dtype, self._sparse
        )

    def _link(self) -> None:
        """Takes up the tensors, after any of them may have been replaced."""
        if self._values.is_meta:  # Tensors may have been loaded with `assign`.
            tensors = self._parameters | self._buffers
            loaded = (
                t for name, t in tensors.items() if t is not None and name not in self._on_host
            )
            self._leave_meta(next((t for t in loaded if not t.is_meta), self._values).device)
        where = self._values.device
        for name in self._on_host:
            tensor = self._buffers[name]
            if not _reachable(tensor, where):
                self._buffers[name] = _host_tensor(tensor.shape, tensor.dtype, where)
                if not tensor.is_meta:
                    self._buffers[name].copy_(tensor)
            if self._buffers[name] is not self._tables.on_host.get(name):
                self._tables.release()
                self._tables.on_host[name] = self._buffers[name]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves tensors, but keeps the spec's dtypes, and host tables on the host."""
        self.flush()
        before = [tensor.data_ptr() for tensor in self._stored(self._values)]
        staying = {id(self._buffers[name]) for name in self._on_host}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) in staying:
                return tensor
            wanted = fn(tensor.new_empty(0))
            return fn(tensor) if wanted.dtype == tensor.dtype else tensor.to(wanted.device)

        was_meta = self._values.is_meta
        super()._apply(move, recurse)
        if before != [tensor.data_ptr() for tensor in self._stored(self._values)]:
            self._tables.release()
        if was_meta:
            self._leave_meta(self._values.device)
        self._link()
        return self

    def _leave_meta(self, where: torch.device) -> None:
        """Makes what no state_dict will fill."""
        for name in self._non_persistent_buffers_set:
            self._buffers[name] = torch.zeros_like(self._buffers[name], device=where)
        self._rewrite_values()

    def _rewrite_values(self) -> None:
        numbers, self._numbers = self._numbers, {}
        self._values.data.zero_()
        self._set(numbers)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return dict(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._link()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.flush()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        self.flush()
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._link()


def _reachable(tensor: Tensor, where: torch.device) -> bool:
    """Whether kernels on `where` can use `tensor` as host memory."""
    if where.type == "meta":
        return bool(tensor.is_meta)
    return bool(tensor.is_cpu and (where.type == "cpu" or not tensor.numel() or tensor.is_pinned()))


def _host_tensor(shape: Sequence[int], dtype: torch.dtype, where: torch.device) -> Tensor:
    """PyTorch's own pinned memory comes in powers of two, which would waste up to half."""
    nbytes = math.prod(shape) * dtype.itemsize
    if where.type != "cuda" or not nbytes:
        return torch.empty(shape, dtype=dtype, device="meta" if where.type == "meta" else "cpu")
    device = torch_device(where)
    with device.on():
        return torch.from_numpy(device.host_memory(nbytes)).view(dtype).view(shape)

"""A module's batch of lookups, and its gradient, as a table group takes them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.api.batches import sizes_of
from opforge.api.table_group import TableGroup
from opforge.errors import ArgumentError
from opforge.runtime.arguments import Arguments
from opforge.runtime.embedding.batch import Batch, new_batch
from opforge.runtime.torch_device import torch_view
from opforge.runtime.torch_tensors import address_of, plain
from opforge.runtime.views import View

GRADIENT = "the output's gradient"
INDEX_TYPES, WEIGHT_TYPES = (torch.int64, torch.int32), (torch.float32,)

BatchSizes = Sequence[Sequence[int]] | None  # By feature and rank.


class Lookups(NamedTuple):
    ids: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    batch_sizes: BatchSizes


new_lookups: Callable[[tuple[Any, ...]], Lookups] = partial(tuple.__new__, Lookups)


def batch_of(group: TableGroup, lookups: Lookups, where: torch.device, stream: int) -> Batch:
    """Tensors that kernels cannot read as they are take the long way, which copies or refuses."""
    ids, offsets, weights, batch_sizes = lookups
    first, second = address_of(ids, where, INDEX_TYPES), address_of(offsets, where, INDEX_TYPES)
    third = 0 if weights is None else address_of(weights, where, WEIGHT_TYPES)
    plan = group._plan
    weighs = weights is not None and third and weights.shape == ids.shape
    flat = first and second and ids.ndim == offsets.ndim == 1
    if flat and (weighs if plan.weighted else weights is None):
        sizes = sizes_of(plan, count := ids.numel(), offsets.numel(), batch_sizes)
        shape, owners = group._engine.workspace.shaped(sizes, stream), lookups[:3]
        types = ids.itemsize, offsets.itemsize
        return new_batch((first, second, third, count, *types, sizes, shape, owners, True, None))
    batch = group._batch(Arguments(group._device, stream), *views_of(lookups, where), batch_sizes)
    return batch._replace(owners=tuple(view and view.owner for view in batch.owners))


def views_of(lookups: Lookups, where: torch.device) -> list[Any]:
    ids, offsets, weights, _ = lookups
    return [
        _checked_view("ids", ids, where),
        _checked_view("offsets", offsets, where),
        None if weights is None else _checked_view("sample_weights", weights, where),
    ]


def _checked_view(name: str, tensor: Tensor, where: torch.device) -> View:
    if tensor.device != where:
        raise ArgumentError(f"{name} is on {tensor.device}, but the tables are on {where}")
    try:
        return torch_view(plain(name, tensor).contiguous())
    except KeyError:
        raise ArgumentError(f"{name} has dtype {tensor.dtype}; expected int64 or int32") from None


def upstream(grad: Tensor) -> View:
    return torch_view(plain(GRADIENT, grad).contiguous())


def with_batch(group: TableGroup, lookups: Lookups, grad: Tensor) -> tuple[Any, ...]:
    """Only the batch of the last forward lets a prefetch overlap, and reports nothing again."""
    if (last := group._forwards.waiting()) and is_batch_of(last[0], lookups):
        return upstream(grad), None, None, None, None
    return upstream(grad), *views_of(lookups, grad.device), lookups.batch_sizes


def is_batch_of(batch: Batch, lookups: Lookups) -> bool:
    (sizes,), given = batch.sizes, lookups.batch_sizes
    own = None if isinstance(sizes, int) else sizes
    if own is not given and [*(own or ())] != [*(given or ())]:
        return False
    return has_arrays_of(batch, lookups)


def has_arrays_of(batch: Batch, lookups: Lookups) -> bool:
    """The same tensors, or others over their memory. Assigning `data` may have moved them since."""
    (ids, offsets, weights, _), (own_ids, own_offsets, own_weights) = lookups, batch.owners
    same = (own_ids is ids and own_offsets is offsets and own_weights is weights) or all(
        own is other or (own is not None and other is not None and own.is_set_to(other))
        for own, other in zip(batch.owners, lookups, strict=False)
    )
    third = weights.data_ptr() if same and weights is not None else 0
    return same and batch[:3] == (ids.data_ptr(), offsets.data_ptr(), third)

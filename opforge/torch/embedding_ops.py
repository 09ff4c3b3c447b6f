"""The embedding ops that PyTorch knows, and a shorter way to the same kernels for eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.errors import ArgumentError
from opforge.torch.tables import LIVE, BatchSizes, Lookups, Tables

_LIBRARY = torch.library.Library("opforge", "FRAGMENT")
# They keep scratch memory between calls, which the compiler's own graphs do not allow for.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_LOOKUPS = "Tensor ids, Tensor offsets, Tensor? sample_weights, SymInt[] batch_sizes"
_ops = torch.ops.opforge


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opforge::{name}", fake, lib=_LIBRARY)


def traced() -> bool:
    """Whether anything is watching the dispatcher. If not, calls skip it, to save its time."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())


def flat(batch_sizes: BatchSizes) -> list[int]:
    return [size for row in batch_sizes or () for size in row]


def nested(sizes: Sequence[int], features: int) -> BatchSizes:
    ranks = len(sizes) // features
    rows = (tuple(sizes[f * ranks : (f + 1) * ranks]) for f in range(features))
    return tuple(rows) if sizes else None


def look_up(
    tables: Tables,
    anchor: Tensor | None,
    stored: list[Tensor],
    lookups: Lookups,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    sparse: bool,
) -> Tensor:
    """If `anchor` requires a gradient, backward updates `stored`. With none, they get gradients."""
    if traced() or stored[0].is_meta:
        if sparse and torch.is_grad_enabled():
            raise ArgumentError("sparse gradients cannot be traced or compiled")
        sizes = flat(lookups.batch_sizes)
        return _ops.embedding_forward(
            tables.handle, stored, *lookups[:3], sizes, anchor, shape, dtype
        )
    out = stored[0].new_empty(shape, dtype=dtype)
    if not torch.is_grad_enabled():
        return tables.forward(stored, lookups, out)
    call = (tables, stored, lookups, out, sparse)
    return _LookUp.apply(call, anchor, lookups.sample_weights, *stored[2:] * (anchor is None))


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *differentiable: Tensor | None) -> Tensor:
        tables, stored, lookups, out, sparse = call
        ctx.call = tables, stored, lookups.batch_sizes, sparse
        ctx.save_for_backward(*lookups[:3])
        return tables.forward(stored, lookups, out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        tables, stored, batch_sizes, sparse = ctx.call
        lookups = Lookups._make((*ctx.saved_tensors, batch_sizes))
        _, updates, weighs, *wanted = ctx.needs_input_grad
        weight_grad = tables.weight_gradient(stored, lookups, grad) if weighs else None
        grads = wanted and [None] * len(wanted)
        if updates:
            tables.update(stored, lookups, grad)
        elif any(wanted):
            gradients = tables.sparse_gradients if sparse else tables.dense_gradients
            grads = _those(wanted, gradients(stored, lookups, grad))
        return None, None, weight_grad, *grads


def _those(wanted: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [grad if want else None for want, grad in zip(wanted, grads, strict=True)]


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise ArgumentError("table lookups have no second derivative; leave create_graph off")


def live(handle: str) -> Any:
    if handle not in LIVE:
        raise ArgumentError("the module that this graph was traced from no longer exists")
    return LIVE[handle]


def _real(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(handle: str, stored: list[Tensor], *arguments: Any) -> Any:
        tables, (ids, offsets, weights, sizes, *rest) = live(handle), arguments
        lookups = Lookups(ids, offsets, weights, nested(sizes, len(tables.features)))
        return method(tables, stored, lookups, *rest)

    return run


def _output(stored: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return stored[0].new_empty(shape, dtype=dtype)


def _gradients(tables: Tables, stored: Any, lookups: Lookups, grad: Tensor, wanted: Any) -> Any:
    return [
        g for g in _those(wanted, tables.dense_gradients(stored, lookups, grad)) if g is not None
    ]


define(
    f"embedding_forward(str tables, Tensor[] stored, {_LOOKUPS}, Tensor? anchor, SymInt[] shape, "
    "ScalarType dtype) -> Tensor",
    _real(
        lambda tables, stored, lookups, _, *kind: tables.forward(
            stored, lookups, _output(stored, *kind)
        )
    ),
    lambda _, stored, *arguments: _output(stored, *arguments[-2:]),
)
define(
    f"embedding_update(str tables, Tensor(a!)[] stored, {_LOOKUPS}, Tensor grad) -> ()",
    _real(Tables.update),
    lambda *arguments: None,
)
define(
    f"embedding_weight_gradient(str tables, Tensor[] stored, {_LOOKUPS}, Tensor grad) -> Tensor",
    _real(Tables.weight_gradient),
    lambda _, stored, ids, *arguments: _output(stored, ids.shape, torch.float32),
)
define(
    f"embedding_gradients(str tables, Tensor[] stored, {_LOOKUPS}, Tensor grad, bool[] wanted) "
    "-> Tensor[]",
    _real(_gradients),
    lambda _, stored, *arguments: [
        _output(stored, like.shape, torch.float32)
        for like, want in zip(stored[2:], arguments[-1], strict=True)
        if want
    ],
)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    handle, stored, ids, offsets, weights, sizes, anchor, *_ = inputs
    needs = [tensor is not None and tensor.requires_grad for tensor in (anchor, weights, *stored)]
    ctx.call = handle, stored, sizes, needs
    ctx.save_for_backward(ids, offsets, weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    _refuse_second_order()
    handle, stored, sizes, (updates, weighs, *wanted) = ctx.call
    call = (handle, stored, *ctx.saved_tensors, sizes, grad)
    weight_grad = _ops.embedding_weight_gradient(*call) if weighs else None
    found = iter(_ops.embedding_gradients(*call, wanted[2:]) if any(wanted) else ())
    grads = [next(found) if want else None for want in wanted]
    if updates:
        _ops.embedding_update(*call)
    anchor_grad = grad.new_zeros(0, dtype=torch.float32) if updates else None
    return None, grads, None, None, weight_grad, None if sizes else [], anchor_grad, None, None


torch.library.register_autograd(
    "opforge::embedding_forward", _backward, setup_context=_remember, lib=_LIBRARY
)

"""The embedding ops that PyTorch knows, and a shorter way to the same kernels for eager calls."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opforge.errors import ArgumentError
from opforge.runtime.torch_tensors import plain
from opforge.torch.lookups import GRADIENT, BatchSizes, Lookups, new_lookups
from opforge.torch.loop import Gradient, Loop, Uses, in_backward, trains
from opforge.torch.tables import Tables

_LIBRARY = torch.library.Library("opforge", "FRAGMENT")
# They keep scratch memory between calls, which the compiler's own graphs do not allow for.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_LOOKUPS = "Tensor ids, Tensor offsets, Tensor? sample_weights, SymInt[] batch_sizes"
_ops = torch.ops.opforge
_POOLING = "its pooling's gradient"
_NUMBERS = itertools.count(1)


class Owner(Protocol):
    """The module whose tables an op works on."""

    _tables: Tables
    _loop: Loop
    _uses: Uses
    _sparse: bool
    _output_dtype: torch.dtype

    def _anchor(self) -> Tensor | None:
        """The empty parameter that makes autograd call backward, if that updates the tables."""

    def _stored(self) -> list[Tensor]: ...

    def _output_shape(self, lookups: Lookups) -> tuple[int, ...]: ...

    def _check_use(self, training: bool) -> None: ...


LIVE: "weakref.WeakValueDictionary[str, Owner]" = weakref.WeakValueDictionary()  # By handle.


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opforge::{name}", fake, lib=_LIBRARY)


def traced() -> bool:
    """Whether anything is watching the dispatcher. If not, calls skip it, to save its time."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())


def handle_of(tables: Tables) -> str:
    """Inductor caches a graph by its text. Any other may be saved, and run in another process."""
    compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    return tables.handle if compiled else tables.unique_handle


def flat(batch_sizes: BatchSizes) -> list[int]:
    return [size for row in batch_sizes or () for size in row]


def nested(sizes: Sequence[int], features: int) -> BatchSizes:
    ranks = len(sizes) // features
    rows = (tuple(sizes[f * ranks : (f + 1) * ranks]) for f in range(features))
    return tuple(rows) if sizes else None


def look_up(owner: Owner, lookups: Lookups, wanted: Tensor | None = None) -> Tensor:
    """Backward updates the tables if they have an anchor, and else gives them gradients.

    `wanted` says which features' sample weights get one.
    """
    tables, stored, anchor = owner._tables, owner._stored(), owner._anchor()
    recorded = torch.is_grad_enabled()
    training = recorded and anchor is not None and anchor.requires_grad
    if training or (recorded and anchor is None and tables.clips):
        owner._loop.check_scaling(stored[0])
    if traced() or stored[0].is_meta:
        if owner._sparse and recorded:
            raise ArgumentError("sparse gradients cannot be traced or compiled")
        sizes, use = flat(lookups.batch_sizes), (anchor, _number()) if training else (None, 0)
        kind = owner._output_shape(lookups), owner._output_dtype
        return _ops.embedding_forward(
            handle_of(tables), stored, *lookups[:3], sizes, wanted, *use, *kind
        )[0]
    _begin(owner, training, False)
    if not recorded and forward_ad._current_level < 0:  # Autograd refuses a tangent.
        return tables.forward(stored, lookups, False)[0]
    apply = _LookUp.apply if torch._C._are_functorch_transforms_active() else _APPLY
    call = owner, stored, lookups, wanted, training
    if anchor is None:
        return apply(call, None, lookups[2], *stored[2:])
    return apply(call, anchor, lookups[2])


def _number() -> int:
    """Keeps the compiler from merging lookups that are alike, since each has its own update."""
    return next(_NUMBERS)


# What `torch.compiler.assume_constant_result` does, without the seconds that its imports take.
vars(_number)["_dynamo_marked_constant"] = True


def _begin(owner: Owner, training: bool, traced: bool) -> None:
    owner._check_use(training)
    if in_backward():
        # The nodes of a checkpoint inside another are numbered by another thread.
        if owner._loop.current() is None and owner._uses.outdated(_updates(owner)):
            raise _later_rows("its recomputation")
        owner._loop.join().recomputed = True
    elif traced or not training:
        owner._uses.open_unseen(training, _updates(owner))
        if training:
            owner._tables.counts_writes = False


def _updates(owner: Owner) -> int:
    anchor = owner._anchor()
    return 0 if anchor is None or anchor.is_inference() else anchor._version


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, anchor: Any, *others: Tensor | None) -> Tensor:
        owner, stored, lookups, wanted, training = call
        tables, updates_before = owner._tables, None
        if training:
            updates_before = anchor._version
            owner._uses.open(ctx)
        elif anchor is None and tables.rereads:
            ctx.versions = [tensor._version for tensor in stored[2:]]
        out, (ids, offsets, weights, batch_sizes) = tables.forward(stored, lookups, True)
        ctx.call = owner, stored, anchor, batch_sizes, updates_before
        ctx.save_for_backward(ids, offsets, weights, wanted)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        owner, stored, anchor, batch_sizes, updates_before = ctx.call
        tables, loop = owner._tables, owner._loop
        ids, offsets, weights, features = ctx.saved_tensors
        lookups = new_lookups((ids, offsets, weights, batch_sizes))
        _, updates, weighs, *wanted = ctx.needs_input_grad
        if updates and anchor._version != updates_before:
            if tables.rereads:
                raise _later_rows(_POOLING)
            if weighs or loop.recomputed():
                raise _later_rows("its sample weights' gradient" if weighs else "its recomputation")
        elif anchor is None and tables.rereads and ctx.versions != [t._version for t in stored[2:]]:
            raise _later_rows(_POOLING)
        weight_grad = _weight_gradient(owner, stored, lookups, grad, features) if weighs else None
        grads = wanted and [None] * len(wanted)
        if updates and trains(anchor):
            if owner._uses.close(ctx) and not loop.waits():
                tables.update(stored, lookups, grad, anchor)
            else:
                loop.hold(Gradient(tables, stored, anchor, lookups, plain(GRADIENT, grad)))
        elif any(wanted):
            grads = _those(wanted, _gradients(owner, stored, lookups, grad))
        return None, None, weight_grad, *grads


_APPLY = super(torch.autograd.Function, _LookUp).apply  # Past the Python that serves `torch.func`.


def _later_rows(what: str) -> ArgumentError:
    return ArgumentError(
        f"the tables have been updated since this lookup, and {what} needs the rows that it "
        "read. Add the losses and call backward once, or run the earlier backward under "
        "accumulate()"
    )


def _with_scale(owner: Owner, stored: Sequence[Tensor]) -> Tensor | None:
    """Kernels unscale a gradient before the spec sees it. What autograd gets is scaled again."""
    if not owner._tables.unscales:
        return None
    scale = owner._loop.scale(stored[1])
    owner._tables.unscale_by(stored, scale.reciprocal())
    return scale


def _weight_gradient(
    owner: Owner, stored: Any, lookups: Lookups, grad: Tensor, wanted: Any, *_: Any
) -> Tensor:
    with owner._tables.lock:
        scale = _with_scale(owner, stored)
        found = owner._tables.weight_gradient(stored, lookups, grad, wanted)
    return found if scale is None else found.mul_(scale)


def _gradients(owner: Owner, stored: Any, lookups: Lookups, grad: Tensor) -> Sequence[Any]:
    with (tables := owner._tables).lock:
        scale = _with_scale(owner, stored)
        gradients = tables.sparse_gradients if owner._sparse else tables.dense_gradients
        found = gradients(stored, lookups, grad)
    return found if scale is None else [None if g is None else g.mul_(scale) for g in found]


def _those(wanted: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [grad if want else None for want, grad in zip(wanted, grads, strict=True)]


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise ArgumentError("table lookups have no second derivative; leave create_graph off")


def live(handle: str) -> Any:
    if handle not in LIVE:
        raise ArgumentError(
            "the module that this graph was traced from no longer exists, or is in another "
            "process; trace or export it here"
        )
    return LIVE[handle]


def _real(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(handle: str, stored: list[Tensor], *arguments: Any) -> Any:
        owner, (ids, offsets, weights, sizes, *rest) = live(handle), arguments
        lookups = Lookups(ids, offsets, weights, nested(sizes, len(owner._tables.features)))
        return method(owner, stored, lookups, *rest)

    return run


def _output(stored: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return stored[0].new_empty(shape, dtype=dtype)


def _forward(
    owner: Owner, stored: Any, lookups: Lookups, _: Any, anchor: Any, *__: Any
) -> tuple[Tensor, ...]:
    _begin(owner, anchor is not None, True)
    out, kept = (tables := owner._tables).forward(stored, lookups, True)
    return out, *(kept[:2] if tables.copies else _copies(tables, *lookups[:2]))


def _copies(tables: Tables, *tensors: Tensor) -> list[Tensor]:
    """Like those of the ids and offsets that a forward gives. They are empty if it makes none."""
    return [tensor.new_empty(tensor.numel() if tables.copies else 0) for tensor in tensors]


def _update(owner: Owner, stored: Any, lookups: Lookups, grad: Tensor) -> None:
    """The compiler reuses its arguments' memory, and `stored` may be copies of the tables."""
    tables, loop, anchor = owner._tables, owner._loop, owner._anchor()
    if (tables.rereads or loop.recomputed()) and owner._uses.outdated(_updates(owner)):
        _close_traced(owner)
        raise _later_rows(_POOLING if tables.rereads else "its recomputation")
    if in_backward() and not trains(anchor):
        return
    if in_backward() and (not _close_traced(owner) or loop.waits()):
        loop.hold(Gradient(tables, owner._stored(), anchor, lookups, grad).copied())
    else:
        with tables.lock:
            _with_scale(owner, stored)
            tables.update(stored, lookups, grad, anchor)


def _close_traced(owner: Owner) -> bool:
    alone = owner._uses.close(None)
    owner._tables.counts_writes = not owner._uses.traced
    return alone


def _wanted_gradients(owner: Owner, stored: Any, lookups: Any, grad: Tensor, wanted: Any) -> Any:
    return [g for g in _those(wanted, _gradients(owner, stored, lookups, grad)) if g is not None]


define(
    f"embedding_forward(str tables, Tensor[] stored, {_LOOKUPS}, Tensor? wanted, Tensor? anchor, "
    "int number, SymInt[] shape, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    _real(_forward),
    lambda handle, stored, *given: (
        _output(stored, *given[-2:]),
        *_copies(live(handle)._tables, *given[:2]),
    ),
)
define(
    f"embedding_update(str tables, Tensor(a!)[] stored, {_LOOKUPS}, Tensor grad) -> ()",
    _real(_update),
    lambda *arguments: None,
)
define(
    # Since this takes the anchor, autograd refuses it once the tables have been updated.
    f"embedding_weight_gradient(str tables, Tensor[] stored, {_LOOKUPS}, Tensor grad, "
    "Tensor? wanted, Tensor? anchor=None) -> Tensor",
    _real(_weight_gradient),
    lambda _, stored, ids, *arguments: _output(stored, ids.shape, torch.float32),
)
define(
    f"embedding_gradients(str tables, Tensor[] stored, {_LOOKUPS}, Tensor grad, bool[] wanted) "
    "-> Tensor[]",
    _real(_wanted_gradients),
    lambda _, stored, *arguments: [
        _output(stored, like.shape, torch.float32)
        for like, want in zip(stored[2:], arguments[-1], strict=True)
        if want
    ],
)


def _remember(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    handle, stored, ids, offsets, weights, sizes, features, anchor, *_ = inputs
    if live(handle)._tables.copies:
        _, ids, offsets = output
    needs = [tensor is not None and tensor.requires_grad for tensor in (anchor, weights, *stored)]
    ctx.call = handle, stored, sizes, needs
    ctx.save_for_backward(ids, offsets, weights, features, anchor if needs[1] else None)


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Any, ...]:
    _refuse_second_order()
    handle, stored, sizes, (updates, weighs, *wanted) = ctx.call
    *lookups, features, anchor = ctx.saved_tensors
    call = (handle, stored, *lookups, sizes, grad)
    weight_grad = _ops.embedding_weight_gradient(*call, features, anchor) if weighs else None
    found = iter(_ops.embedding_gradients(*call, wanted[2:]) if any(wanted) else ())
    grads = [next(found) if want else None for want in wanted]
    if updates:
        _ops.embedding_update(*call)
    return None, grads, None, None, weight_grad, None if sizes else [], *[None] * 5


torch.library.register_autograd(
    "opforge::embedding_forward", _backward, setup_context=_remember, lib=_LIBRARY
)

"""When a backward pass updates fused tables, and with what.

The tables' only lookup updates them at once. Otherwise gradients wait for the end of the pass, so
that every other use, and every recomputation, sees the rows that its forward saw.
"""

import ctypes
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from opforge.errors import ArgumentError
from opforge.torch.lookups import Lookups
from opforge.torch.tables import Tables

_UNPICKLED = "unpickled"  # A scaler's copy would never follow the loop's.
_MARK = object()


class Gradient(NamedTuple):
    """Of one lookup. The version of `anchor` counts the updates of its tables."""

    tables: Tables
    stored: Sequence[Tensor]
    anchor: Tensor
    lookups: Lookups
    grad: Tensor

    def copied(self) -> "Gradient":
        """With arrays that the caller cannot refill."""
        *arrays, grad = (None if t is None else t.clone() for t in (*self.lookups[:3], self.grad))
        return self._replace(lookups=Lookups._make((*arrays, self.lookups[3])), grad=grad)


class Pass:
    """One backward pass. If it fails, its gradients are dropped."""

    def __init__(self, loop: "Loop") -> None:
        self.gradients: list[Gradient] = []
        self.streams: set[Any] = set()
        self.recomputed = False
        self.task = torch._C._current_graph_task_id()
        self._loop = loop

    @torch.no_grad()
    def end(self) -> None:
        pairs = [(torch.cuda.current_stream(s.device), s) for s in self.streams]
        pairs = [(here, other) for here, other in pairs if here != other]
        for here, other in pairs:
            here.wait_stream(other)
        try:
            self._loop.finish(self.gradients)
        finally:
            for here, other in pairs:
                other.wait_stream(here)


class Loop:
    """What a training loop has said. The tables of one sharded module share it, and `ranks`."""

    def __init__(self, ranks: Any = None, device: torch.device | None = None) -> None:
        self.told: Any = None  # A GradScaler, False for none, or None if nothing was said.
        self.scales = False
        self.accumulated: list[Gradient] = []
        self._ranks, self._device = ranks, device
        self._lock = threading.RLock()
        self._contexts: dict[object, bool] = {}  # Of `accumulate`, in any thread. The last counts.
        # By autograd's task. Only autograd keeps each one's callback: a traceback may keep a pass.
        self._passes: dict[int, weakref.ref[partial[None]]] = {}
        self._witnesses: list[_Witness] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loop":
        copy = Loop(self._ranks, self._device)
        copy.told, copy.scales = self.told, self.scales
        if self.scales:  # A loop that is copied along must go on with the same one.
            copy.told = memo.setdefault(id(self.told), self.told)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        told = _UNPICKLED if self.scales else None if self.told is None else False
        return Loop, (), {"told": told, "scales": self.scales}

    def tell(self, scaler: Any) -> None:
        if not (scaler is None or scaler is False or isinstance(scaler, torch.amp.GradScaler)):
            raise ArgumentError(f"scaler is {scaler!r:.60}; expected a GradScaler, or False")
        self.told, self.scales = scaler, bool(scaler and scaler.is_enabled())

    def check_scaling(self, like: Tensor) -> None:
        """Before a lookup that is to be trained."""
        if self.told is None:
            if torch._C._is_any_autocast_enabled() and _casts_to_f16(like.device.type):
                raise ArgumentError(
                    "these tables take their gradient inside backward, before a GradScaler could "
                    "unscale it. Under f16 autocast, give them scaler=your GradScaler, or "
                    "scaler=False if the loss is not scaled"
                )
        elif isinstance(self.told, str):
            raise ArgumentError("a pickle does not keep the GradScaler; set `scaler` again")

    def scale(self, like: Tensor) -> Tensor:
        return self.told.scale(like.new_ones((), dtype=torch.float32))

    @contextmanager
    def accumulate(self, enabled: bool) -> Iterator[None]:
        context = object()
        try:
            self._contexts[context] = bool(enabled)
            yield
        finally:
            self._contexts.pop(context, None)

    def _accumulating(self) -> bool:
        return bool(self._contexts) and any([*self._contexts.values()][-1:])

    def current(self) -> Pass | None:
        """The running backward pass, or one that it is nested in. Other threads have their own."""
        for task, reference in sorted(self._passes.copy().items()) if self._passes else ():
            if _is_running(task) and (callback := reference()):
                found: Pass = callback.args[0]
                return found
        return None

    def recomputed(self) -> bool:
        """Whether this backward pass has looked up again. Not within a reentrant checkpoint."""
        current, task = self.current(), torch._C._current_graph_task_id()
        return current is not None and current.recomputed and current.task == task

    def join(self) -> Pass:
        """The outermost backward pass that has been seen: a reentrant checkpoint runs its own."""
        if (current := self.current()) is None:
            current, passes = Pass(self), self._passes
            callback = partial(Pass.end, current)
            try:
                torch.autograd.Variable._execution_engine.queue_callback(callback)
                passes[current.task] = weakref.ref(callback, partial(passes.pop, current.task))
            finally:
                del callback
        _mark_running()
        return current

    def waits(self) -> bool:
        """Whether even the tables' only lookup cannot update them at once."""
        return bool(self.scales or self._accumulating() or self.accumulated or self.current())

    def hold(self, gradient: Gradient) -> None:
        current = self.join()
        current.gradients.append(gradient)
        if gradient.grad.is_cuda:
            current.streams.add(torch.cuda.current_stream(gradient.grad.device))

    def finish(self, gradients: list[Gradient]) -> None:
        self._passes.pop(torch._C._current_graph_task_id(), None)
        if not gradients and self._ranks is None:  # It only recomputed.
            return
        with self._lock:
            if self._accumulating():
                self.accumulated += [gradient.copied() for gradient in gradients]
                return
            joined, gradients = bool(self.accumulated), self.accumulated + gradients
            factor = self._unscaling(gradients) if self.scales else None
            gradients.sort(key=lambda gradient: gradient.tables.handle)
            if joined:
                left = [list(own) for _, own in groupby(gradients, lambda each: each.tables)]
            else:
                left = [[gradient] for gradient in gradients]
            count = len(left)
            try:
                self._update(left, joined, factor)
            except BaseException:  # Once one update is made, an interrupt waits for the others.
                if len(left) < count:
                    self._update(left, joined, factor)
                raise

    def _update(self, left: list[list[Gradient]], joined: bool, factor: Tensor | None) -> None:
        """Makes one update of each item, which takes it off the list."""
        while left:
            tables, stored, anchor, lookups, grad = left[0][-1]
            others = [each for each in self.accumulated if each.tables is not tables]
            then = (operator.delitem, left, 0), (setattr, self, "accumulated", others)
            with tables.lock:
                if factor is not None:
                    tables.unscale_by(stored, factor)
                if joined:
                    tables.update_once(stored, [each[3:] for each in left[0]], anchor, *then)
                else:
                    tables.update(stored, lookups, grad, anchor, *then)

    def _unscaling(self, gradients: list[Gradient]) -> Tensor:
        """1 / scale, or 0 if a gradient has overflowed, which the scaler then learns. No wait."""
        device = gradients[0].grad.device if gradients else self._device
        total = torch.zeros(1, device=device)
        for gradient in gradients:
            total += gradient.grad.sum(dtype=torch.float32) * 0
        if self._ranks is not None:
            dist.all_reduce(total, group=self._ranks)
        witness, known = _Witness(total + 1), self.told._per_optimizer_states
        self._witnesses = [*(w for w in self._witnesses if id(w) in known), witness]
        self.told.unscale_(witness)
        return witness.grad.nan_to_num(0)


class _Witness:
    """To a GradScaler, an optimizer with one gradient. It knows them by id, so they are kept."""

    def __init__(self, grad: Tensor) -> None:
        parameter = torch.empty_like(grad)
        self.grad = parameter.grad = grad
        self.param_groups = [{"params": [parameter]}]


class Uses:
    """A module's lookups whose backward may still come."""

    def __init__(self) -> None:
        self._eager: set[weakref.ref[Any]] = set()  # Their nodes. A WeakSet is slower.
        self.traced = 0  # These cannot be seen to die, so one with no backward always counts.
        self._unrecorded = False  # As the first run of a reentrant checkpoint is.
        # Autograd numbers its nodes. These are its counts at the last lookup that has no node of
        # ours, and at the last such before an update.
        self._latest = self._outdated = self._updates = 0
        self._trainer: int | None = None  # The thread whose counts they are.

    def __reduce__(self) -> tuple[Any, ...]:
        return Uses, ()

    def open(self, node: Any) -> None:
        self._eager.add(weakref.ref(node, self._eager.discard))

    def open_unseen(self, traced: bool, updates: int) -> None:
        """A traced lookup, or else an unrecorded one. `updates` is the anchor's version."""
        # Within an autograd function, such as a reentrant checkpoint, forward mode is off too.
        if traced or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            self._trainer = threading.get_ident()
        elif self._trainer not in (None, threading.get_ident()):  # It only evaluates.
            return
        outdated, self._latest = self._before(updates), torch.autograd._get_sequence_nr()
        self._outdated = outdated if outdated <= self._latest else 0  # Each thread has its count.
        self._updates = updates
        self.traced += traced
        self._unrecorded |= not traced

    def outdated(self, updates: int) -> bool:
        """Whether the node that backward is running was made before one of these updates."""
        node = torch._C._current_autograd_node()
        return node is not None and node._sequence_nr() < self._before(updates)

    def _before(self, updates: int) -> int:
        return self._outdated if updates == self._updates else self._latest

    def close(self, node: Any | None) -> bool:
        """Ends an eager lookup, or else a traced one. Whether it was the only one."""
        alone = len(self._eager) + self.traced == 1 and not self._unrecorded
        self._unrecorded = False
        if node is None:  # With no call between reading and writing it, no other thread runs.
            alone, self.traced = alone and self.traced == 1, self.traced and self.traced - 1
        elif (reference := weakref.ref(node)) in self._eager:
            self._eager.discard(reference)
        else:
            return False
        return alone


def _mark_running() -> None:
    """Autograd hands a nested pass the thread's state, and restores that after each node."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_MARK))  # PyTorch 2.11 steals a reference.
    torch._C._stash_obj_in_tls(f"opforge.pass{torch._C._current_graph_task_id()}", _MARK)


def _is_running(task: int) -> bool:
    own = task == torch._C._current_graph_task_id()
    return bool(own or torch._C._is_key_in_tls(f"opforge.pass{task}"))


def _casts_to_f16(device_type: str) -> bool:
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return bool(enabled and torch.get_autocast_dtype(device_type) is torch.float16)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def trains(anchor: Tensor) -> bool:
    """Whether this pass would fill `anchor.grad`, unlike `autograd.grad` or other `inputs`."""
    if torch.autograd._is_checkpoint_valid():  # It is a plain backward().
        return True
    for node, _ in torch._C._current_autograd_node().next_functions:
        if getattr(node, "variable", None) is anchor:
            try:
                return bool(torch._C._will_engine_execute_node(node))
            except RuntimeError:  # `autograd.grad` asks for it.
                return False
    return False

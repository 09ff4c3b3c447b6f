"""A group of tables that are looked up and trained together."""

import numbers
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from opforge.api import batches, checkpoint
from opforge.api.export import export
from opforge.api.host_rows import HostRows
from opforge.api.parameters import checked_parameters
from opforge.dsl.dtypes import F32, DType
from opforge.dsl.reference.embedding import initial_values
from opforge.errors import ArgumentError, CheckpointError
from opforge.lowering.embedding import programs
from opforge.lowering.embedding.layout import lay_out
from opforge.lowering.embedding.plan import GroupPlan, PlacedTable
from opforge.lowering.embedding.pools import CachePlan
from opforge.runtime.arguments import Arguments, real_number, refuse_other_fp8, whole_number
from opforge.runtime.device import Array, Command, Device
from opforge.runtime.embedding.batch import Batch, Forwards, Held
from opforge.runtime.embedding.cache import CacheStats
from opforge.runtime.embedding.engine import Engine, Mending
from opforge.runtime.embedding.memory import Adopted
from opforge.runtime.expressions import scratch_bytes
from opforge.runtime.order import Order
from opforge.runtime.standalone import standalone
from opforge.runtime.views import View, view_of


class SparseGradient(NamedTuple):
    """A table's touched rows in rising order, and the f32 gradient of each."""

    rows: Array
    values: Array


class TableGroup:
    """Made by `EmbeddingOp.tables`. Calls from any thread or stream take effect in order.

    A call that takes a gradient uses the batch of the last `forward`, unless it is given one. That
    is the calling thread's own, if it has one waiting.
    """

    def __init__(
        self,
        device: Device,
        plan: GroupPlan,
        inits: Sequence[Any],
        seed: int,
        strict: bool,
        parameters: Mapping[str, float],
        cache: CachePlan | None,
        adopted: Adopted,
    ) -> None:
        self._device, self._plan, self._strict = device, plan, strict
        self._lock, self._order, self._forwards = threading.RLock(), Order(device), Forwards()
        self._held: Held | None = None
        self._parameters = dict(parameters)
        self._half_loaded = False
        initials = initial_values(plan.op, parameters)
        with device.on():
            self._engine = Engine(device, plan, seed, cache, adopted, initials)
            self._memory = self._engine.memory
            device.submit(self._memory.setting(self._parameters))
            for number, init in enumerate(inits):
                if self._memory.is_adopted("w", number):
                    continue
                if isinstance(init, numbers.Real):
                    self._memory.draw(number, real_number(f"tables[{number}].init", init), seed)
                else:
                    self._write(f"tables[{number}].init", init, "w", number)
            device.wait()  # So that the first call may come on any stream.

    def __repr__(self) -> str:
        plan = self._plan
        return f"<TableGroup {plan.op.name}: {len(plan.tables)} on {self._device.name}>"

    def source(self) -> str:
        """The kernels of a training step on these tables, as one file that compiles."""
        return standalone(programs.step_programs(self._plan))

    def forward(
        self,
        ids: Any,
        offsets: Any,
        sample_weights: Any = None,
        *,
        batch_sizes: Any = None,
        out: Any = None,
        presort: bool = False,
        stream: Any = None,
    ) -> Array:
        """Looks up and pools. `presort` starts the next backward's sort on a side stream."""
        with self._lock, self._device.on(stream, (ids, offsets, out)) as handle:
            waiting, arguments = self._forwards.begin(), Arguments(self._device, handle)
            batch = self._batch(arguments, ids, offsets, sample_weights, batch_sizes)
            shape = batches.io_shape(self._plan, batch)
            view, result = self._output(arguments, "out", out, self._plan.op.output, shape)
            later = self._engine.copy_of(handle, batch)
            self._look_up(handle, batch, later, (view.pointer, view.nbytes), waiting, presort)
            self._finish(arguments)
        return result

    def _look_up(
        self,
        stream: int,
        batch: Batch,
        later: Batch,
        out: tuple[int, int],
        waiting: list[Batch],
        presort: bool = False,
        mending: Mending | None = None,
        saves: bool = True,
    ) -> None:
        """With checked arguments, and the lock held."""
        engine, presort = self._engine, presort and self._held is None
        writes = bool(presort or engine.cache or engine.early)
        self._begin(stream, batch, writes)
        commands = engine.forward(stream, batch, later, out, presort, mending, saves)
        commands.append((waiting.append, later))
        self._end(stream, commands, writes)

    def prefetch(
        self, ids: Any, offsets: Any, *, batch_sizes: Any = None, stream: Any = None
    ) -> None:
        """Starts to bring a later batch's rows into the cache, beside the step under way."""
        engine = self._engine
        with self._lock, self._device.on(stream, (ids, offsets)) as handle:
            arguments, cache = Arguments(self._device, handle), engine.cache
            batch = batches.checked_batch(
                arguments, self._plan, engine.workspace, ids, offsets, None, batch_sizes, True
            )
            self._begin(handle, None)
            self._end(handle, cache.prefetch(handle, batch, engine.seed) if cache else [])

    def backward(
        self,
        grad: Any,
        ids: Any = None,
        offsets: Any = None,
        sample_weights: Any = None,
        *,
        batch_sizes: Any = None,
        accumulate: bool = False,
        stream: Any = None,
    ) -> None:
        """Updates each touched row once. With `accumulate`, only adds to the next update."""
        if self._plan.op.optimizer is None and not accumulate:
            raise ArgumentError(f"{self._plan.op.name} has no `update`; ask for its `gradient`")
        given = ids, offsets, sample_weights, batch_sizes
        self._backward(grad, *given, accumulate=accumulate, stream=stream)

    def _backward(
        self,
        grad: Any,
        *given: Any,
        accumulate: bool = False,
        stream: Any = None,
        reports: bool = True,
        then: Sequence[Command] = (),
    ) -> None:
        """`then` happens in the same instant."""
        with self._lock, self._device.on(stream, (grad,)) as handle:
            arguments = Arguments(self._device, handle)
            batch, view, used = self._with_grad(arguments, grad, *given)
            batch = batch if reports else batch._replace(reports=False)
            self._update(handle, batch, view.pointer, view.nbytes, accumulate, [used, *then])

    def _update(
        self,
        stream: int,
        batch: Batch,
        grad: int,
        nbytes: int,
        accumulate: bool,
        then: list[Command],
    ) -> None:
        """With checked arguments, and the lock held."""
        self._memory.refuse_overlap("grad", grad, nbytes)
        self._begin(stream, batch)
        if accumulate:
            commands, held = self._hold(stream, batch, grad, nbytes)
        else:
            held, (commands, batch, grad) = None, self._gathered(stream, batch, grad, nbytes)
            commands += self._engine.update(stream, batch, grad)
        self._end(stream, [*commands, (setattr, self, "_held", held), *then])

    def gradient(
        self,
        grad: Any,
        ids: Any = None,
        offsets: Any = None,
        sample_weights: Any = None,
        *,
        batch_sizes: Any = None,
        dense: bool = False,
        out: Sequence[Any] | None = None,
        stream: Any = None,
    ) -> list[Any]:
        """In place of an update: each table's `SparseGradient`, or None if it is frozen.

        With `dense` or `out`, an f32 array of the table's shape instead. The sparse form waits.
        """
        tables, engine = self._plan.tables, self._engine
        if out is not None and len(out) != len(tables):
            raise ArgumentError(
                f"out has {len(out)} arrays; expected one for each of {len(tables)} tables"
            )
        results: list[Any] = [None] * len(tables)
        targets = [0] * len(tables)
        trained = [(slot, table) for slot, table in enumerate(tables) if table.trained]
        with self._lock, self._device.on(stream, (grad,)) as handle:
            arguments = Arguments(self._device, handle)
            batch, view, used = self._with_grad(
                arguments, grad, ids, offsets, sample_weights, batch_sizes
            )
            self._begin(handle, batch)
            commands, batch, pointer = self._gathered(handle, batch, view.pointer, view.nbytes)
            rows, numbered = list[Any](), None
            if not dense and out is None:
                self._device.submit(commands)
                commands, (rows, numbered) = [], engine.distinct_rows(handle, batch, pointer)
            for slot, table in trained:
                if numbered:
                    target, results[table.number] = self._sparse(arguments, rows[slot], table.dim)
                else:
                    array = None if out is None else out[table.number]
                    target, results[table.number] = self._dense(arguments, array, table)
                    commands.append(
                        self._device.fill_command(target.pointer, target.nbytes, handle)
                    )
                targets[slot] = target.pointer
            commands += engine.gradient(handle, batch, pointer, targets, numbered)
            self._end(handle, [*commands, used, (setattr, self, "_held", None)])
            self._finish(arguments)
        return results

    def _dense(self, arguments: Arguments, out: Any, table: PlacedTable) -> tuple[View, Array]:
        name, align = f"out[{table.number}]", np.gcd(16, 4 * table.dim)
        view, result = self._output(arguments, name, out, F32, (table.rows, table.dim))
        if view.pointer % align:
            raise ArgumentError(f"{name} is not aligned to {align} bytes")
        return view, result

    def _sparse(self, arguments: Arguments, rows: Array, dim: int) -> tuple[View, SparseGradient]:
        view, values = arguments.output("values", None, F32, (len(rows), dim))
        found = self._device.download(view_of("rows", rows)) if arguments.from_host else rows
        return view, SparseGradient(found, values)

    def sample_weight_gradient(
        self,
        grad: Any,
        ids: Any = None,
        offsets: Any = None,
        sample_weights: Any = None,
        *,
        batch_sizes: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Array:
        """The gradient of each sample weight. Call it before `backward` changes the rows."""
        if not self._plan.weighted:
            raise ArgumentError("this variant's coef does not read sample_weight")
        with self._lock, self._device.on(stream, (grad,)) as handle:
            arguments = Arguments(self._device, handle)
            batch, view, _ = self._with_grad(
                arguments, grad, ids, offsets, sample_weights, batch_sizes
            )
            target, result = self._output(arguments, "out", out, F32, (batch.id_count,))
            self._weigh(handle, batch, view.pointer, target.pointer, 0, False)
            self._finish(arguments)
        return result

    def _weigh(self, stream: int, batch: Batch, *given: Any) -> None:
        self._begin(stream, batch)
        self._end(stream, self._engine.weight_grad(stream, batch, *given))

    def check(self, stream: Any = None) -> None:
        """Waits, and raises `BatchError` if a kernel has skipped a lookup."""
        self._need_whole()
        with self._lock, self._turn(stream):
            self._device.wait()
            self._engine.faults.raise_any()

    def flush(self, stream: Any = None) -> None:
        """Writes the cache's rows back to host memory, and empties it. Waits."""
        self._settle(True, stream)

    def cache_stats(self, *, reset: bool = False, stream: Any = None) -> CacheStats:
        """Since the group was made, or the last `reset`. Waits."""
        with self._lock, self._turn(stream) as handle:
            return self._engine.cache.stats(handle, reset) if self._engine.cache else CacheStats()

    @property
    def weights(self) -> tuple[Array, ...]:
        """The tables themselves, not copies."""
        return self._exposed("w")

    @property
    def state(self) -> Mapping[str, tuple[Array, ...]]:
        """The optimizer's state itself, by name and then by table."""
        return {name: self._exposed(name) for name in self._memory.arrays if name != "w"}

    def read(self, table: int, state: str | None = None) -> np.ndarray[Any, Any]:
        """A NumPy copy of a table, or of one of its states. Waits."""
        self._need_whole()
        name, number = self._stored(state, table)
        with self._lock, self._turn():
            if self._memory.on_host[number]:
                self._settle(False)
            return self._device.download(self._memory.view(name, number))

    def write(self, table: int, values: Any, state: str | None = None) -> None:
        """Replaces a table, or one of its states. NumPy values are rounded to its dtype."""
        with self._lock, self._turn(None, values):
            self._write("values", values, *self._stored(state, table))

    def save(self, path: str | os.PathLike[str], *, stream: Any = None) -> None:
        """Writes a checkpoint, which replaces `path` only once it is whole. Waits."""
        with self._lock, self._turn(stream):
            self._need_whole()
            if self._held is not None:
                raise ArgumentError(
                    "accumulated gradients would be lost; save after the next update"
                )
            checkpoint.save(path, self._engine, self._parameters)

    def load(self, path: str | os.PathLike[str], *, stream: Any = None) -> None:
        """Takes the tables, state, step, seed and parameters of a checkpoint. Waits."""

        def begin() -> None:
            self._half_loaded, self._forwards, self._held = True, Forwards(), None

        with self._lock, self._turn(stream):
            self._parameters = checkpoint.load(path, self._engine, self._parameters, begin)
            self._half_loaded = False

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | Mapping[int, str] = "f16",
        *,
        exponent_bias: int = 7,
        stream: Any = None,
    ) -> None:
        """Writes rows for serving, as lookups see them, in f16, fp8, int8 or int4. Waits.

        A dict gives the format of each table to write. `exponent_bias` is that of fp8.
        """
        with self._lock, self._turn(stream):
            self._need_whole()
            export(path, self._engine, self._parameters, format, exponent_bias)

    @property
    def parameters(self) -> Mapping[str, Any]:
        return dict(self._parameters)

    def set(
        self, parameters: Mapping[str, Any] | None = None, /, *, stream: Any = None, **more: Any
    ) -> None:
        """Changes parameters for all later work on the stream, replays of graphs included."""
        given = {**(parameters or {}), **more}
        with self._lock, self._turn(stream):
            checked = checked_parameters(self._plan.op, given, self._parameters, stacklevel=3)
            self._device.submit(
                [*self._memory.setting(checked), (self._parameters.update, checked)]
            )

    @property
    def step(self) -> int:
        """How many updates have finished. Reading it waits."""
        with self._lock, self._turn():
            return self._memory.read_step()

    @step.setter
    def step(self, step: int) -> None:
        with self._lock, self._turn():
            self._memory.set_step(whole_number("step", step, 0, 2**62))

    def workspace_bytes(self, id_count: int, batch_size: int | Sequence[Any]) -> int:
        """The scratch memory that `forward` and `backward` keep for such a batch."""
        ids, features = (
            whole_number("id_count", id_count, 0, batches.MOST_IDS),
            len(self._plan.feature_slots),
        )
        size = (
            batches.checked_sizes(batch_size, features)
            if hasattr(batch_size, "__len__")
            else whole_number("batch_size", batch_size, 0, batches.MOST_IDS)
        )
        layout, inputs = lay_out(self._plan, [size]), programs.constants(self._plan)
        inputs |= {"id_count": ids, "span_count": layout.span_count, "bag_count": layout.bag_count}
        inputs["class_blocks"] = layout.class_blocks
        kept = self._engine.workspace.kept_bytes(ids, layout.bag_count)
        saved = self._engine.saves.nbytes(ids, layout.io_size) if self._engine.saves else ()
        return scratch_bytes(programs.training_scratch(self._plan), inputs) + sum(kept + saved)

    def _need_whole(self) -> None:
        if self._half_loaded:
            raise CheckpointError("a load was cut short, so only some tables are new; load again")

    def _exposed(self, name: str) -> tuple[Array, ...]:
        self._need_whole()
        arrays = zip(self._memory.arrays[name], self._memory.on_host, strict=True)
        return tuple(HostRows(array, self._settle) if host else array for array, host in arrays)

    def _settle(self, changing: bool, stream: Any = None) -> None:
        with self._lock, self._turn(stream):
            self._engine.settle(changing)

    @contextmanager
    def _turn(self, stream: Any = None, *arrays: Any) -> Iterator[int]:
        """For a call that takes no batch. An interrupt can leave it open, so it holds no lock."""
        with self._device.on(stream, arrays) as handle:
            self._order.wait(handle, True)
            try:
                yield handle
            finally:
                self._device.submit(self._order.done(handle, True))

    def _begin(self, stream: int, batch: Batch | None, writes: bool = True) -> None:
        faults = self._engine.faults
        if self._half_loaded or faults.arrived[0]:
            self._need_whole()
            faults.raise_any("an earlier call skipped it, and this call did nothing")
        if stream or not self._order.default_only:
            self._order.wait(stream, writes)
            self._engine.workspace.note_use(stream, *[batch.shape] if batch else ())
        if self._strict and batch and batch.reports:
            if self._device.recording(stream):
                raise ArgumentError(
                    "a strict group waits for each batch, so no graph can record it"
                )
            with self._device.on(stream):
                self._device.submit(self._engine.inspect(stream, batch))
                self._device.wait()
                faults.raise_any("nothing was changed")

    def _end(self, stream: int, commands: list[Command], writes: bool = True) -> None:
        if stream or not self._order.default_only:
            commands += self._order.done(stream, writes)
        self._device.submit(commands)
        if self._device.gpu is None:
            self._engine.faults.raise_any()

    def _finish(self, arguments: Arguments) -> None:
        if arguments.finish():
            self._engine.faults.raise_any()

    def _output(
        self, arguments: Arguments, name: str, out: Any, dtype: DType, shape: tuple[int, ...]
    ) -> tuple[View, Array]:
        view, result = arguments.output(name, out, dtype, shape)
        if out is not None:
            given = view_of(name, out, arguments.stream)
            self._memory.refuse_overlap(name, given.pointer, given.nbytes)
        return view, result

    def _batch(self, arguments: Arguments, *given: Any) -> Batch:
        return batches.checked_batch(arguments, self._plan, self._engine.workspace, *given)

    def _with_grad(
        self, arguments: Arguments, grad: Any, *given: Any
    ) -> tuple[Batch, View, Command]:
        """And the command that uses up a forward, which only a call that succeeds may do."""
        if any(argument is not None for argument in given):
            waiting = [self._batch(arguments, *given)]
        elif not (waiting := self._forwards.waiting()):
            raise ArgumentError(
                "no forward is waiting for its grad; call it, or pass ids and offsets"
            )
        shape = batches.io_shape(self._plan, waiting[0])
        view = arguments.input("grad", grad, (self._plan.op.output,), shape)
        return waiting[0], view, (waiting.clear,)

    def _gathered(
        self, stream: int, batch: Batch, grad: int, nbytes: int
    ) -> tuple[list[Command], Batch, int]:
        """`batch` after those that are held, and where the gradient of them all is."""
        if self._held:
            commands, held = self._hold(stream, batch, grad, nbytes)
            return commands, *self._engine.joined(stream, held)
        if nbytes > batches.NEAR_BYTES:
            batches.check_reach(self._plan, batch.id_count, nbytes, self._engine.align_of(grad))
        return [], batch, grad

    def _hold(
        self, stream: int, batch: Batch, grad: int, nbytes: int
    ) -> tuple[list[Command], Held]:
        held = self._held or Held()
        sizes = held.id_count + batch.id_count, held.gradient_bytes + nbytes
        batches.check_reach(self._plan, *sizes, self._plan.io_align)
        return self._engine.hold(stream, held, batch, grad, nbytes)

    def _stored(self, state: str | None, table: int) -> tuple[str, int]:
        if state is not None and state not in self.state:
            raise ArgumentError(
                f"state is {state!r}; this variant has {', '.join(self.state) or 'none'}"
            )
        return state or "w", whole_number("table", table, 0, len(self._plan.tables) - 1)

    def _write(self, argument: str, values: Any, name: str, table: int) -> None:
        target, dtype = self._memory.view(name, table), self._memory.dtypes[name]
        if isinstance(values, HostRows):
            values = np.asarray(values)
        if isinstance(values, np.ndarray):  # Rounding would clip it.
            refuse_other_fp8(argument, values.dtype, (dtype,))
        with self._device.on() as handle:
            source = Arguments(self._device, handle).checked(
                argument, _rounded(values, dtype), (dtype,), target.shape
            )
            if self._memory.on_host[table]:
                self._settle(True)
            self._device.copy(target.pointer, source)
            if source.gpu is None:
                self._device.wait()


def _rounded(values: Any, dtype: DType) -> Any:
    """NumPy numbers in `dtype`. Raw FP8 bytes, and arrays of other libraries, stay as they are."""
    if not isinstance(values, np.ndarray) or (dtype.is_fp8 and values.dtype == np.uint8):
        return values
    if values.dtype == dtype.numpy or values.dtype.kind not in "fiV":
        return np.ascontiguousarray(values)
    return np.ascontiguousarray(dtype.round(values))

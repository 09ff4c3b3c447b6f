"""The GPU's time for one call of an op, or one training step, on made-up data."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opforge.api.embedding import EmbeddingOp
from opforge.api.op import Op
from opforge.api.parameters import placeholders
from opforge.api.tensor_op import TensorOp
from opforge.bench.timing import recorded, shuffled_ms
from opforge.dsl import ir, shapes
from opforge.errors import ArgumentError, DeviceError
from opforge.inspection.subject import subject_of
from opforge.runtime.device import Device
from opforge.runtime.views import View, view_of
from opforge.verify.tensors import as_groups, drawn_ints

_ROUNDS = 25
_DRAWN = 1_048_573  # A prime number of random values, repeated, so that no two rows are alike.


def measure(*ops: Op[Any], sizes: Mapping[str, int] | None = None) -> list[float]:
    """Each op's median time in milliseconds. They take turns, at the same sizes.

    Sizes that are left out are those that `explain` takes for the first op.
    """
    if not ops:
        raise ArgumentError("there is no op to measure")
    sizes = subject_of(ops[0], None, sizes, real=True).account.sizes
    for op in ops:
        subject_of(op, None, sizes, real=True)  # Refuses an op of other sizes.
        if op._device.gpu is None:
            raise DeviceError(f"timing needs a GPU, and {op.name} runs on the emulator")
    works = [one_call(op, sizes) for op in ops]  # They own the memory that the graphs use.
    samples = shuffled_ms([recorded(work) for work in works], _ROUNDS, warm=3)
    return [statistics.median(times) for times in samples]


def one_call(op: Op[Any], sizes: Mapping[str, int]) -> Callable[[], object]:
    """It has been made once, so its kernels are loaded and its memory is there."""
    with op._device.on():
        if isinstance(op, EmbeddingOp):
            work = _step(op, sizes)
        else:
            assert isinstance(op, TensorOp)
            work = _call(op, sizes)
        work()
    return work


def _call(op: TensorOp, sizes: Mapping[str, int]) -> Callable[[], object]:
    spec, device, rng = op._ir, op._device, np.random.default_rng(0)
    given = shapes.with_extents(spec, {"g": 1, **sizes}, sizes["m"])
    views = [_filled(device, _values(spec, t, given, rng), t.shape(given)) for t in spec.inputs]
    views += [device.scratch(math.prod(t.shape(given)) * t.dtype.size) for t in spec.outputs]
    values: dict[str, Any] = {p.name: p.default for p in spec.params} | placeholders(spec)
    parameters = [values[param.name] for param in spec.params if param.used]
    ordered = tuple(given[name] for name in shapes.size_names(spec))

    def work() -> None:
        with device.on() as stream:
            op._run(stream, ordered, *(view.pointer for view in views), *parameters)

    return work


def _values(
    op: ir.TensorOp, tensor: ir.Tensor, sizes: Mapping[str, int], rng: np.random.Generator
) -> np.ndarray[Any, Any]:
    if tensor == op.group_sizes:
        return as_groups(tensor, [(sizes["m"] + at) // sizes["g"] for at in range(sizes["g"])])
    if tensor.dtype.is_integer:
        return tensor.dtype.round(drawn_ints(op, tensor, sizes, rng)).ravel()
    count = min(math.prod(tensor.shape(sizes)), _DRAWN)
    drawn = rng.standard_normal(count) if tensor.sets_sizes else rng.uniform(0.1, 0.4, count)
    return tensor.dtype.round(drawn)


def _step(op: EmbeddingOp, sizes: Mapping[str, int]) -> Callable[[], object]:
    tables, rows, dim, batch, bag = (sizes[s] for s in ("tables", "rows", "dim", "batch", "bag"))
    spec, device, rng = op._ir, op._device, np.random.default_rng(0)
    group = op.tables([(rows, dim)] * tables, parameters=placeholders(spec))
    ids = rng.integers(0, rows, tables * batch * bag)
    arrays: list[Any] = [ids, np.arange(tables * batch + 1) * bag]
    arrays += [rng.random(ids.size, np.float32)] * group._plan.weighted
    placed = [device.upload(array).owner for array in arrays]
    out = group.forward(*placed)
    grad = _filled(device, spec.output.round(rng.standard_normal(_DRAWN)), out.shape).owner

    def work() -> None:
        group.forward(*placed, out=out)
        if spec.optimizer:
            group.backward(grad)

    return work


def _filled(device: Device, values: np.ndarray[Any, Any], shape: tuple[int, ...]) -> View:
    """With `values` over and over."""
    view, count = view_of("filled", device.empty(shape, values.dtype)), math.prod(shape)
    drawn = device.upload(values)
    for first in range(0, count, values.size):
        part = drawn._replace(shape=(min(values.size, count - first),))
        device.copy(view.pointer + first * values.itemsize, part)
    return view

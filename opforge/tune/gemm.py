"""Trials of a GEMM."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, cached_property

import numpy as np

from opforge.api.gemm import GemmOp
from opforge.api.parameters import placeholders
from opforge.dsl import ir
from opforge.dsl.dtypes import DType
from opforge.dsl.shapes import size_names, with_extents
from opforge.lowering.gemm.plan import aligned_rows, legal_layouts
from opforge.lowering.gemm.sizes import Sizes, size_class
from opforge.lowering.tunable import narrowed
from opforge.runtime.views import View
from opforge.tune.trials import Array, Knobs, Shape, Trial, Trials, WrongResult
from opforge.verify.tensors import as_groups, checker, drawn_ints

# Of the weights, to keep them out of the last cache, which on AMD has 256 MiB.
_ROTATED_BYTES, _MOST_COPIES = {"cuda": 200_000_000, "hip": 800_000_000}, 64
_HOPELESS = 1.6  # No schedule wins that is predicted to take so many times the best.
_DRAWN = 1_048_573  # A prime number of random values, repeated, so that no two rows are alike.
_SAMPLES, _SAMPLE = 16, 4096  # The stretches of each output that are compared, and their length.


def gemm_trials(op: GemmOp) -> Callable[[Shape], Trials]:
    """Each schedule is held against the float64 reference once, for all shapes."""
    defaults = {p.name: p.default for p in op._ir.params if p.default is not None}
    parameters = defaults | placeholders(op._ir)
    check = checker(op._ir, None, parameters, seed=0)

    @cache
    def checked(knobs: tuple[tuple[str, int], ...]) -> GemmOp:
        pinned = narrowed(op._ir, dict(knobs))
        candidate = GemmOp(lambda _: pinned, op._target, op._emulate)
        if wrong := [result.name for result in check(candidate) if not result.ok]:
            raise WrongResult(f"{wrong[0]} does not match the reference")
        return candidate

    # Each trial gets a copy of its op, so that its scratch memory goes when it does.
    return lambda shape: _GemmTrials(
        op, Sizes(**shape), parameters, lambda knobs: replace(checked(tuple(knobs.items())))
    )


class _GemmTrials(Trials):
    at_once = 12

    def __init__(
        self, op: GemmOp, sizes: Sizes, parameters: dict[str, float], pin: Callable[[Knobs], GemmOp]
    ) -> None:
        self._op, self._device = op._ir, op._device
        self._sizes, self._parameters, self._pin = sizes, parameters, pin
        self._named = with_extents(self._op, sizes._asdict(), sizes.m)

    def candidates(self) -> list[Knobs]:
        """By the cost model, with a handicap for each further schedule of one tile."""
        op, target = self._op, self._device.target
        sizes = size_class(op.schedule, self._sizes)
        layouts = legal_layouts(op, target, aligned_rows(op, self._sizes.n))[1][0]
        costs = {layout.tiling: layout.cycles(sizes, target) for layout in layouts}
        ranked, least = sorted(costs, key=costs.__getitem__), min(costs.values())
        weighted, seen = {}, list[tuple[int, int]]()
        for tiling in ranked:
            if costs[tiling] < _HOPELESS * least:
                tile = (tiling.tile_m, tiling.tile_n)
                weighted[tiling] = costs[tiling] * (1 + 0.03 * seen.count(tile))
                seen.append(tile)
        return [asdict(tiling) for tiling in sorted(weighted, key=weighted.__getitem__)]

    def prepare(self, knobs: Knobs) -> Trial:
        candidate, device, op = self._pin(knobs), self._device, self._op
        parameters = [self._parameters[param.name] for param in op.params if param.used]
        calls = [[view.pointer for view in views.values()] + parameters for views in self._arrays]
        sizes = tuple(self._named[name] for name in size_names(op))

        def work(count: int = len(calls)) -> None:
            with device.on() as stream:
                for values in calls[:count]:
                    candidate._run(stream, sizes, *values)

        outputs = [self._arrays[0][tensor.name] for tensor in self._op.outputs]
        with device.on():
            for view in outputs:
                device.zero(view.pointer, view.nbytes)
            work(1)
            self._agree([sample for view in outputs for sample in self._samples(view)])
        return Trial(knobs, work, len(calls))

    @cached_property
    def _arrays(self) -> list[dict[str, View]]:
        """For each call of a trial. They differ only in their copies of the weights."""
        op, rights = self._op, {product.right for product in self._op.products}
        with self._device.on():
            shared = {t.name: self._filled(t) for t in op.inputs + op.outputs}
            rotated = _ROTATED_BYTES[self._device.target.vendor]
            count = rotated // sum(shared[name].nbytes for name in rights)
            weights = [tensor for tensor in op.inputs if tensor.name in rights]
            more = range(min(max(count, 2), _MOST_COPIES) - 1)
            return [shared, *(shared | {t.name: self._filled(t) for t in weights} for _ in more)]

    def _filled(self, tensor: ir.Tensor) -> View:
        device, size, (m, _, _, g) = self._device, tensor.dtype.size, self._sizes
        rng = np.random.default_rng(0)
        if tensor == self._op.group_sizes:
            return device.upload(as_groups(tensor, rng.multinomial(m, [1 / g] * g)))
        if tensor.dtype.is_integer:
            ints = drawn_ints(self._op, tensor, self._named, rng)
            return device.upload(tensor.dtype.round(ints).ravel())
        count = math.prod(tensor.shape(self._named))
        view = device.scratch(count * size)._replace(shape=(count,), dtype=tensor.dtype.numpy)
        seed = (self._op.inputs + self._op.outputs).index(tensor)
        drawn = device.upload(_drawn(tensor.dtype, ir.K in tensor.indices, seed)[:count])
        for first in range(0, count, _DRAWN):
            device.copy(
                view.pointer + first * size, drawn._replace(shape=(min(_DRAWN, count - first),))
            )
        return view

    def _samples(self, view: View) -> list[Array]:
        length = min(_SAMPLE, view.shape[0])
        starts = {at * (view.shape[0] - length) // (_SAMPLES - 1) for at in range(_SAMPLES)}
        pointers = [view.pointer + start * view.dtype.itemsize for start in sorted(starts)]
        return [self._device.download(view._replace(pointer=p, shape=(length,))) for p in pointers]


@cache
def _drawn(dtype: DType, operand: bool, seed: int) -> Array:
    """Equal operands would give sums of squares, where right schedules differ by a tenth."""
    rng = np.random.default_rng(seed)
    return dtype.round(rng.standard_normal(_DRAWN) if operand else rng.uniform(0.1, 0.4, _DRAWN))

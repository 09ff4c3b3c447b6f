"""Calling an op that takes arrays and gives arrays: a GEMM or a quantizer."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self, TypeVar

import numpy as np

from opforge.api.op import Op
from opforge.api.parameters import check_ranges
from opforge.api.scratch import Borrowed, Scratch
from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.runtime.arguments import Arguments, real_number
from opforge.runtime.device import Device
from opforge.runtime.views import View, view_of

_LARGEST_SIZE = 2**31 - 2**17  # Kernels count m, n and k in 32 bits, and a block past the end.
_MOST_ACCEPTED = 4096

IR = TypeVar("IR", ir.Gemm, ir.Quantizer)


@dataclass(frozen=True, repr=False)
class TensorOp(Op[IR]):
    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Computes the outputs: one array, or a tuple in their declared order.

        Inputs go by position, in their declared order, or by name; parameters go by name. One that
        the spec calls `out` or `stream` takes a trailing underscore. `out` is the array to fill, or
        a tuple with an array or None for each output.
        """
        arrays: list[Any]
        arrays, values = self._bind(inputs, named)
        given: tuple[Any, ...] = self._outputs(out)
        with self._device.on(stream, (*arrays, *given)) as handle:
            if out is not None and self._repeat([*arrays, *given], values, handle):
                results = list(given)
            else:
                results = self._check_and_run(arrays, given, values, handle)
        return results[0] if len(results) == 1 else tuple(results)

    def _placed(self, device: Device) -> Self:
        """A copy that runs on `device`, and keeps none of its memory between calls."""
        placed = self._on(device)
        vars(placed)["_scratch"] = Borrowed(device)
        return placed

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self._device)

    def _check_and_run(
        self, arrays: list[Any], given: tuple[Any, ...], values: dict[str, float], stream: int
    ) -> list[Any]:
        op, arguments = self._ir, Arguments(self._device, stream)
        views, sizes = self._views(arguments, arrays)
        if arguments.from_host:
            self._refuse_values(arrays, sizes)
        results: list[Any] = []
        for tensor, array in zip(op.outputs, given, strict=True):
            label = "out" if len(given) == 1 else f"out[{len(results)}] ({tensor.name})"
            view, result = arguments.output(label, array, tensor.dtype, tensor.shape(sizes))
            if array is not None:
                _refuse_overlap(label, view, views)
            views[tensor.name] = view
            results.append(result)
        for name, view in views.items():
            values[name] = view.pointer
        self._run(sizes, values, stream)
        if arguments.finish():
            self._raise_reported()
        if len(self._accepted) == _MOST_ACCEPTED:
            self._accepted.clear()
        if given[0] is not None and (seen := self._look_at([*arrays, *given], stream)):
            self._accepted[seen[0]] = sizes, [view.nbytes for view in seen[1]]
        return results

    def _repeat(self, arrays: list[Any], values: dict[str, float], stream: int) -> bool:
        """Runs a call if its arrays are like those of an accepted one, and tells whether it did.

        Only the addresses are left to check, which saves much of the host's time.
        """
        seen = self._look_at(arrays, stream) if self._accepted else None
        if seen is None or (accepted := self._accepted.get(seen[0])) is None:
            return False
        (sizes, lengths), starts = accepted, [view.pointer for view in seen[1]]
        for at, start in enumerate(starts):
            if start % seen[1][at].dtype.itemsize:
                return False
        for at in range(len(self._ir.inputs), len(starts)):
            start, end = starts[at], starts[at] + lengths[at]
            for other in range(at):
                if starts[other] < end and start < starts[other] + lengths[other]:
                    return False
        if self._device.gpu is None:
            self._refuse_values(arrays, sizes)
        values.update(zip(self._names, starts, strict=True))
        self._run(sizes, values, stream)
        return True

    def _look_at(self, arrays: list[Any], stream: int) -> tuple[Hashable, list[View]] | None:
        """All that the checks see but addresses, if every array is given and on the op's device."""
        gpu, views = self._device.gpu, []
        for name, array in zip(self._names, arrays, strict=True):
            if array is None or (isinstance(array, np.ndarray) and not array.flags.writeable):
                return None
            views.append(view := view_of(name, array, stream))
            if view.gpu != gpu:
                return None
        return tuple([view[1:4] for view in views]), views

    @cached_property
    def _accepted(self) -> dict[Hashable, tuple[dict[str, int], list[int]]]:
        """The sizes of the indices, and the bytes of each array."""
        return {}

    @cached_property
    def _names(self) -> list[str]:
        return [tensor.name for tensor in self._ir.inputs + self._ir.outputs]

    @abstractmethod
    def _run(self, sizes: Mapping[str, int], arguments: Mapping[str, float], stream: int) -> None:
        """`arguments` holds each tensor's address and each parameter. `stream` is current."""

    def _refuse_values(
        self,
        arrays: Sequence[Any],
        sizes: Mapping[str, int],
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Checks what the inputs in host memory hold. `labels` are the caller's names for them."""

    def _raise_reported(self) -> None:
        """Raises what kernels have found wrong in inputs on the device. It does not wait."""

    @cached_property
    def _keywords(self) -> dict[str, str]:
        """The keyword for each input and parameter."""
        names = [value.name for value in self._ir.inputs + self._ir.params]
        keywords = {}
        for name in names:
            keyword = name
            while keyword in ("out", "stream") or (keyword != name and keyword in names):
                keyword += "_"
            keywords[name] = keyword
        return keywords

    @cached_property
    def _checking_order(self) -> list[tuple[int, ir.Tensor]]:
        return checking_order(self._ir)

    def _bind(
        self, inputs: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[list[Any], dict[str, float]]:
        """The arrays in declared order, and the parameters by name."""
        op, keywords = self._ir, self._keywords
        if len(inputs) > len(op.inputs):
            raise self._misuse(f"takes {len(op.inputs)} inputs, not {len(inputs)}")
        for keyword in named:
            if keyword not in keywords.values():
                raise self._misuse(f"has no input or parameter {keyword}")
        arrays, values = list(inputs), {}
        for tensor in op.inputs[len(inputs) :]:
            if keywords[tensor.name] not in named:
                raise self._misuse(f"needs the input {keywords[tensor.name]}")
            arrays.append(named.pop(keywords[tensor.name]))
        for param in op.params:
            value = named.pop(keywords[param.name], param.default)
            if value is not None:
                values[param.name] = real_number(param.name, value)
            elif param.used:
                raise self._misuse(f"needs the parameter {keywords[param.name]}")
        if named:
            raise self._misuse(f"got {next(iter(named))} both by position and by name")
        if op.constraints:
            self._check_ranges(**values)
        return arrays, values

    @cached_property
    def _check_ranges(self) -> Callable[..., None]:
        """Takes the parameters by name. Values that it has passed lately cost only a look-up."""
        op = self._ir
        return lru_cache(_MOST_ACCEPTED)(lambda **values: check_ranges(op, values))

    def _misuse(self, problem: str) -> ArgumentError:
        op, keywords = self._ir, self._keywords
        names = [keywords[tensor.name] for tensor in op.inputs]
        names += [f"{keywords[param.name]}=..." for param in op.params if param.used]
        return ArgumentError(f"{op.name} {problem}; call it with ({', '.join(names)})")

    def _outputs(self, out: Any) -> tuple[Any, ...]:
        outputs = self._ir.outputs
        if out is None:
            return (None,) * len(outputs)
        given = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(given) != len(outputs):
            names = ", ".join(tensor.name for tensor in outputs)
            raise ArgumentError(f"out has {len(given)} array(s); expected one for each of {names}")
        return given

    def _views(
        self, arguments: Arguments, arrays: list[Any]
    ) -> tuple[dict[str, View], dict[str, int]]:
        """Each input by name, and the size of each index."""
        sizes: dict[str, int] = {}
        views = {}
        for position, tensor in self._checking_order:
            shape = tuple(
                [
                    None if (size := sizes.get(index.name)) is None else -(-size // index.block)
                    for index in tensor.axes
                ]
            )
            if not shape and tuple(getattr(arrays[position], "shape", ())) == (1,):
                shape = (1,)
            view = arguments.input(tensor.name, arrays[position], (tensor.dtype,), shape)
            views[tensor.name] = view
            if None in shape:
                for index, size in zip(tensor.axes, view.shape, strict=True):
                    if index.block == 1:
                        sizes[index.name] = size
        refuse_too_large(self._ir, sizes)
        return views, sizes


def checking_order(op: ir.TensorOp) -> list[tuple[int, ir.Tensor]]:
    """Operands come first, then other matrices, since they set the sizes."""
    return sorted(
        enumerate(op.inputs), key=lambda x: (ir.K not in x[1].indices, not x[1].sets_sizes)
    )


def refuse_too_large(op: ir.TensorOp, sizes: Mapping[str, int]) -> None:
    for tensor in op.inputs + op.outputs:
        if tensor.sets_sizes:
            shape = tensor.shape(sizes)
            if (side := max(shape)) > _LARGEST_SIZE:
                raise ArgumentError(
                    f"{tensor.name} has a side of {side}; the most is {_LARGEST_SIZE}"
                )
            if (rows := math.prod(shape[:-1])) > _LARGEST_SIZE:
                raise ArgumentError(
                    f"{tensor.name} has {rows} rows in all; the most is {_LARGEST_SIZE}"
                )


def _refuse_overlap(label: str, output: View, others: dict[str, View]) -> None:
    start = output.pointer
    end = start + output.nbytes
    for name, other in others.items():
        if other.pointer < end and max(start, other.pointer) < min(
            end, other.pointer + other.nbytes
        ):
            raise ArgumentError(f"{label} shares memory with {name}; pass a separate array")

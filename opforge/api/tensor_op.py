"""Calling an op that takes arrays and gives arrays: a GEMM or a quantizer."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from opforge.api.op import Op
from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.runtime.arguments import Arguments, real_number
from opforge.runtime.views import View

_LARGEST_SIZE = 2**31 - 2**17  # Kernels count m, n and k in 32 bits, and a block past the end.

IR = TypeVar("IR", ir.Gemm, ir.Quantizer)


@dataclass(frozen=True, repr=False)
class TensorOp(Op[IR]):
    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Computes the outputs: one array, or a tuple in their declared order.

        Inputs go by position, in their declared order, or by name; parameters go by name. One that
        the spec calls `out` or `stream` takes a trailing underscore. `out` is the array to fill, or
        a tuple with an array or None for each output.
        """
        op, device = self._ir, self._device
        arrays: list[Any]
        arrays, values = self._bind(inputs, named)
        given: tuple[Any, ...] = self._outputs(out)
        with device.on(stream, (*arrays, *given)) as handle:
            arguments = Arguments(device, handle)
            views, sizes = self._views(arguments, arrays)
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
            self._run(sizes, values, handle)
            arguments.finish()
        return results[0] if len(results) == 1 else tuple(results)

    @abstractmethod
    def _run(self, sizes: Mapping[str, int], arguments: Mapping[str, float], stream: int) -> None:
        """`arguments` holds each tensor's address and each parameter. `stream` is current."""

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
        """Operands come first, then other matrices, since they set the sizes."""
        return sorted(
            enumerate(self._ir.inputs),
            key=lambda x: (ir.K not in x[1].indices, not x[1].sets_sizes),
        )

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
        return arrays, values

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
                    if size > _LARGEST_SIZE:
                        raise ArgumentError(
                            f"{tensor.name} has a side of {size}; the most is {_LARGEST_SIZE}"
                        )
                    if index.block == 1:
                        sizes[index.name] = size
        if "g" in sizes:
            for tensor in self._ir.inputs + self._ir.outputs:
                if (
                    tensor.sets_sizes
                    and (rows := math.prod(tensor.shape(sizes)[:-1])) > _LARGEST_SIZE
                ):
                    raise ArgumentError(
                        f"{tensor.name} has {rows} rows in all; the most is {_LARGEST_SIZE}"
                    )
        return views, sizes


def _refuse_overlap(label: str, output: View, others: dict[str, View]) -> None:
    start = output.pointer
    end = start + output.nbytes
    for name, other in others.items():
        if other.pointer < end and max(start, other.pointer) < min(
            end, other.pointer + other.nbytes
        ):
            raise ArgumentError(f"{label} shares memory with {name}; pass a separate array")

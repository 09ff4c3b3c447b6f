"""Checks a call's arrays, and moves those in host memory to the device and back."""

import math
import numbers
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from opforge.dsl.dtypes import F32, FNUZ_OF, OCP_OF, DType
from opforge.errors import ArgumentError
from opforge.runtime.device import Array, Device
from opforge.runtime.views import View, note_write, overlap, row_strides, view_of

Shape = tuple[int | None, ...] | None  # None takes any size, or any shape.

_LARGEST = F32.largest


def real_number(name: str, value: Any) -> float:
    if type(value) is float and abs(value) <= _LARGEST:
        return value
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} is a {type(value).__name__}; expected a real number")
    number = float(value)
    if math.isnan(number) or _LARGEST < abs(number) < math.inf:
        raise ArgumentError(f"{name} is {value}; expected a number that f32 can hold")
    return number


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ArgumentError(
            f"{name} is {value!r:.60}; expected an integer from {least} to {most:,}"
        )
    return int(value)


def refuse_other_fp8(name: str, given: np.dtype[Any], dtypes: Sequence[DType]) -> None:
    """Raises if `given` is OCP where FNUZ is expected, or the other way around."""
    for dtype in dtypes:
        twin = FNUZ_OF.get(dtype) or OCP_OF.get(dtype)
        if twin and given == twin.numpy:
            raise ArgumentError(
                f"{name} has dtype {given}; expected {dtype.numpy}, in which the same bytes have "
                f'other values. Convert it with opforge.convert_fp8(array, "{twin}", "{dtype}")'
            )


def no_memory(name: str) -> ArgumentError:
    return ArgumentError(f"{name} has no memory; its storage has been freed")


def shared_memory(name: str, other: str) -> ArgumentError:
    return ArgumentError(f"{name} shares memory with {other}; pass a separate array")


def refuse_sharing(
    name: str, view: View, others: Iterable[tuple[str, View]], updates: Container[str] = ()
) -> None:
    """An output may be the very array of an input that it `updates`."""
    for other, seen in others:
        if overlap(view, seen):
            same = (view.pointer, view.shape, strides_of(view)) == (
                seen.pointer,
                seen.shape,
                strides_of(seen),
            )
            if not (same and other in updates):
                raise shared_memory(name, other)


def strides_of(view: View, written: bool = False) -> tuple[int, ...]:
    """Its `row_strides`."""
    size = view.dtype.itemsize
    if not view.strides or any(stride % size for stride in view.strides):
        return ()
    return row_strides(view.shape, [stride // size for stride in view.strides], written)


def refuse_strides(name: str, written: bool) -> ArgumentError:
    kinds = (
        "a transposed, reversed or broadcast view" if written else "a transposed or reversed view"
    )
    return ArgumentError(
        f"{name} has the strides of {kinds}; pass an array whose last axis is contiguous"
    )


class Arguments:
    """The arrays of one call. Use it inside `device.on(...)`, which gives `stream`."""

    def __init__(self, device: Device, stream: int, strided: bool = False) -> None:
        """With `strided`, an array's rows and matrices may lie apart."""
        self.device, self.stream, self._strided = device, stream, strided
        self.from_host = False  # Whether any input came in host memory.
        self._returns: list[tuple[View, View]] = []
        self._seen: list[tuple[str, View]] = []

    def input(self, name: str, array: Any, dtypes: Sequence[DType], shape: Shape) -> View:
        """`array` on the device. The view has the dtype that matched, also for FP8 as uint8."""
        view = self.checked(name, array, dtypes, shape)
        self._seen.append((name, view))
        if view.gpu is not None:
            return view
        self.from_host = True
        return view if self.device.gpu is None else self.device.upload(view.host_array())

    def output(
        self,
        name: str,
        array: Any,
        dtype: DType,
        shape: tuple[int, ...],
        updates: Container[str] = (),
    ) -> tuple[View, Array]:
        """Where the kernel writes, and what the caller gets once `finish` has run.

        With no `array` given, that is a NumPy array if `from_host`, else a device array.
        """
        if not (given := array is not None):
            host = self.from_host and self.device.gpu is not None
            array = np.empty(shape, dtype.numpy) if host else self.device.empty(shape, dtype.numpy)
        view = self.checked(name, array, (dtype,), shape)
        if given:
            if view.read_only:
                raise ArgumentError(f"{name} is read-only; pass a plain array that may be written")
            if view.strides and not strides_of(view, written=True):
                raise refuse_strides(name, written=True)
            refuse_sharing(name, view, self._seen, updates)
            self._seen.append((name, view))
            note_write(array)
        if view.gpu == self.device.gpu:
            return view, array
        staged = self.device.scratch(view.nbytes)._replace(shape=shape, dtype=view.dtype)
        self._returns.append((staged, view))
        return staged, array

    def finish(self) -> bool:
        """Fills the outputs that are in host memory. Only if there are any does it wait: True."""
        for staged, host in self._returns:
            host.host_array()[...] = self.device.download(staged)
        return bool(self._returns)

    def checked(self, name: str, array: Any, dtypes: Sequence[DType], shape: Shape) -> View:
        view = view_of(name, array, self.stream)
        for dtype in dtypes:
            if view.dtype == dtype.numpy:
                break
            if view.dtype == (np.uint8 if dtype.is_fp8 else np.bool_) and dtype.size == 1:
                view = view._replace(dtype=dtype.numpy)
                break
        else:
            refuse_other_fp8(name, view.dtype, dtypes)
            expected = " or ".join(dtype.numpy.name for dtype in dtypes)
            raise ArgumentError(f"{name} has dtype {view.dtype}; expected {expected}")
        if (
            shape is not None
            and view.shape != shape
            and (
                len(view.shape) != len(shape)
                or any(
                    want not in (None, size) for size, want in zip(view.shape, shape, strict=True)
                )
            )
        ):
            expected = str(shape).replace("None", "any")
            raise ArgumentError(f"{name} has shape {view.shape}; expected {expected}")
        if self._strided and not (view.contiguous or strides_of(view)):
            raise refuse_strides(name, written=False)
        if not (view.contiguous or self._strided):
            raise ArgumentError(
                f"{name} has the strides of a sliced, transposed or broadcast view; pass a "
                "C-contiguous array"
            )
        if not view.pointer and view.nbytes:
            raise no_memory(name)
        if view.pointer % view.dtype.itemsize:
            raise ArgumentError(f"{name} is not aligned to its {view.dtype.itemsize}-byte elements")
        if view.gpu not in (None, self.device.gpu):
            here = self.device.name if self.device.gpu is None else f"GPU {self.device.gpu}"
            raise ArgumentError(f"{name} is on device GPU {view.gpu}, but the op runs on {here}")
        return view

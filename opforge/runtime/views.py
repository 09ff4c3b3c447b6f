"""One description for every kind of array: NumPy, CuPy, and anything with DLPack."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opforge.errors import ArgumentError

_MOST_WORK: Any = 1000  # In the search for an element that two views share.


class View(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    contiguous: bool
    gpu: int | None  # None for host memory.
    owner: Any  # Keeps the memory alive.
    read_only: bool = False
    strides: tuple[int, ...] = ()  # In bytes, unless it is contiguous.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def host_array(self) -> np.ndarray[Any, Any]:
        """The same memory as a NumPy array, valid while this view lives."""
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        if self.strides:
            return np.asarray(_Foreign(self)).view(self.dtype)
        memory = (ctypes.c_char * self.nbytes).from_address(self.pointer)
        return np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape)


class _Foreign:
    """Shows a view's memory to NumPy, which reads none of it to tell an overlap."""

    def __init__(self, view: View) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (view.pointer, False),
            "shape": view.shape,
            "strides": view.strides or None,
            "typestr": f"|V{view.dtype.itemsize}",
        }


def overlap(one: View, other: View) -> bool:
    """Whether they share an element. Slices of one matrix's columns do not."""
    if not (one.nbytes and other.nbytes):
        return False
    if not (one.strides or other.strides):
        return (
            one.pointer < other.pointer + other.nbytes and other.pointer < one.pointer + one.nbytes
        )
    try:
        return bool(
            np.shares_memory(np.asarray(_Foreign(one)), np.asarray(_Foreign(other)), _MOST_WORK)
        )
    except np.exceptions.TooHardError:
        return True


def row_strides(shape: Sequence[int], strides: Sequence[int], written: bool) -> tuple[int, ...]:
    """Those of all axes but the last, in elements. None at all, if kernels cannot take it."""
    if len(shape) < 2 or (shape[-1] > 1 and strides[-1] != 1):
        return ()
    found, span = list[int](), shape[-1]
    for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        found.insert(0, stride if size > 1 else span)
        span = size * found[0]
    if min(found) < 0 or found[-1] >= 2**31:
        return ()
    span = shape[-1]
    for stride, size in sorted(zip(found, shape, strict=False)) if written else ():
        if size > 1 and stride < span:  # Two elements could share their memory.
            return ()
        span += (size - 1) * stride
    return tuple(found)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_READ_ONLY, _COPIED = 1, 2
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")  # Their capsules do not say so.
_HOST_DEVICES, _GPU_DEVICES = (1, 3, 11), (2, 10, 13)
_ROCM, _CUDA_DEFAULT_STREAM = 10, 1  # On ROCm, DLPack calls the default stream 0.
_DLPACK_DTYPES: dict[tuple[int, int], Any] = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): ml_dtypes.bfloat16,
    (6, 8): np.bool_,
    (10, 8): ml_dtypes.float8_e4m3fn,
    (11, 8): ml_dtypes.float8_e4m3fnuz,
    (12, 8): ml_dtypes.float8_e5m2,
    (13, 8): ml_dtypes.float8_e5m2fnuz,
}


def view_of(name: str, array: Any, stream: int = 0) -> View:
    """Describes `array` without copying it. Work on `stream` will see its contents."""
    if isinstance(array, View):
        return array
    if isinstance(array, np.ndarray):
        dense, fixed = array.flags.c_contiguous, not array.flags.writeable
        strides = () if dense else array.strides
        return View(array.ctypes.data, array.shape, array.dtype, dense, None, array, fixed, strides)
    if type(array).__module__ == "cupy":
        memory, dense = array.data, array.flags.c_contiguous
        strides = () if dense else array.strides
        return View(
            memory.ptr, array.shape, array.dtype, dense, memory.device_id, array, False, strides
        )
    if not hasattr(array, "__dlpack__"):
        raise ArgumentError(
            f"{name} is a {type(array).__name__}; expected a NumPy, CuPy or DLPack array"
        )
    try:
        if not is_tensor(array):
            return _from_dlpack(name, array, stream)
        from opforge.runtime.torch_tensors import shareable

        view = _from_dlpack(name, tensor := shareable(name, array, stream), stream)
        return view if tensor is array else view._replace(read_only=True)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"{name} cannot be shared through DLPack: {error}") from None


def is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def note_write(array: Any) -> None:
    """Lets autograd know that the values which it has saved of a tensor are gone."""
    if is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def _capsule(array: Any, **options: int) -> tuple[Any, _DLTensor, bool]:
    """And what it describes, and whether that is not to be written."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # It is older than DLPack 1.0.
        capsule = array.__dlpack__(**options)
    kind, fixed = _capsule_name(capsule), type(array).__module__.partition(".")[0] in _IMMUTABLE
    if kind != b"dltensor_versioned":
        return capsule, _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), fixed
    managed = _DLVersioned.from_address(_capsule_pointer(capsule, kind))
    if managed.version[0] != 1:
        raise BufferError(f"its capsule is of version {managed.version[0]}, not 1")
    return capsule, managed.tensor, fixed or bool(managed.flags & (_READ_ONLY | _COPIED))


def _from_dlpack(name: str, array: Any, stream: int) -> View:
    """Reads the capsule directly, since CuPy and NumPy refuse FP8. It is left unconsumed."""
    device_type = int(array.__dlpack_device__()[0])
    on_gpu = device_type in _GPU_DEVICES
    if not on_gpu and device_type not in _HOST_DEVICES:
        raise ArgumentError(f"{name} is on a device of DLPack type {device_type}, not a GPU or CPU")
    if not stream and device_type != _ROCM:
        stream = _CUDA_DEFAULT_STREAM
    capsule, tensor, fixed = _capsule(array, stream=stream) if on_gpu else _capsule(array)
    dtype = _DLPACK_DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise ArgumentError(f"{name} has an unsupported dtype (DLPack code {tensor.code})")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    contiguous, dense = True, 1
    if tensor.strides and 0 not in shape:
        for axis in reversed(range(tensor.ndim)):
            contiguous &= shape[axis] == 1 or tensor.strides[axis] == dense
            dense *= shape[axis]
    pointer = (tensor.data or 0) + tensor.byte_offset
    gpu = tensor.device_id if on_gpu else None
    strides = (
        () if contiguous else tuple(x * tensor.bits // 8 for x in tensor.strides[: tensor.ndim])
    )
    return View(pointer, shape, np.dtype(dtype), contiguous, gpu, (array, capsule), fixed, strides)

"""The numbers of any array, in host memory."""

from typing import Any

import numpy as np

from opforge.dsl.dtypes import BF16, DType
from opforge.errors import ArgumentError
from opforge.runtime.arguments import refuse_other_fp8
from opforge.runtime.choose import choose_device
from opforge.runtime.views import is_tensor, view_of


def host_copy(name: str, array: Any, stream: Any = None) -> np.ndarray[Any, Any]:
    """Of a NumPy, CuPy or DLPack array. It waits for the stream."""
    if isinstance(array, np.ndarray | np.generic):
        return np.array(array, order="C")
    if is_tensor(array):
        array = array.detach().contiguous()
    if (view := view_of(name, array)).gpu is None:
        return view.host_array().copy()
    if not view.contiguous:
        raise ArgumentError(f"{name} has the strides of a view; pass a C-contiguous array")
    device = choose_device(emulate=False)
    with device.on(stream, [array]) as handle:
        return device.download(view_of(name, array, handle))


def numbers_of(name: str, array: Any, dtype: DType, stream: Any = None) -> np.ndarray[Any, Any]:
    """It has `dtype`, or is FP8 as bytes; or it has other reals or ints, which are not rounded."""
    values = host_copy(name, array, stream)
    if dtype.is_fp8 and values.dtype == np.uint8:
        return values.view(dtype.numpy)
    refuse_other_fp8(name, values.dtype, [dtype])
    real = (values.dtype.kind == "f" and values.itemsize > 1) or values.dtype == BF16.numpy
    if values.dtype != dtype.numpy and not (
        values.dtype.kind in "ib" if dtype.is_integer else real
    ):
        wider = "ints" if dtype.is_integer else "floats of 16 bits or more"
        raise ArgumentError(f"{name} has dtype {values.dtype}; expected {dtype.numpy}, or {wider}")
    return values

"""A user's inputs and sizes for `opforge run`."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.paths import check_regular
from opforge.runtime.arguments import whole_number

Array = np.ndarray[Any, Any]


def read_arrays(path: Path) -> dict[str, np.ndarray[Any, Any]]:
    """The arrays of an .npz file, row-major and in this machine's byte order."""
    try:
        check_regular(path)
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ArgumentError(f"{path} is not an .npz file; write one with numpy.savez")
            file.seek(0)
            arrays = {name: np.asarray(array) for name, array in np.load(file).items()}
    except ArgumentError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(f"cannot read arrays from {path}: {error}") from None
    return {name: np.asarray(a, a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}


def chosen_sizes(given: Mapping[str, int], usual: Mapping[str, int]) -> dict[str, int]:
    for name in given:
        if name not in usual:
            raise ArgumentError(f"this op has no size {name!r}; its sizes are {', '.join(usual)}")
    return {name: whole_number(name, given.get(name, x), 1, 2**31 - 1) for name, x in usual.items()}


def given_tensor(tensor: ir.Tensor, arrays: Mapping[str, Array]) -> Array:
    """FP8 and bf16 may come as raw bytes or as floats."""
    if tensor.name not in arrays:
        raise ArgumentError(f"the input {tensor.name} is not among the arrays {', '.join(arrays)}")
    array, dtype = np.asarray(arrays[tensor.name], order="C"), tensor.dtype
    if array.dtype == dtype.numpy:
        return array
    raw = array.dtype.type is np.void or array.dtype.kind == "u"
    if raw and array.itemsize == dtype.size and dtype.size < 4:
        return array.view(dtype.numpy)
    if array.dtype.kind in ("iub" if dtype.is_integer else "fi"):
        rounded = dtype.round(array)
        if np.array_equal(rounded.astype(np.float64), array, equal_nan=True):
            return rounded
    raise ArgumentError(
        f"{tensor.name} has dtype {array.dtype}; expected {dtype.numpy.name}, its raw bytes, or "
        "numbers that it holds exactly"
    )

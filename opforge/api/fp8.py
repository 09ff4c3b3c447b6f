"""The converter between the OCP and FNUZ formats of FP8."""

from functools import cache, partial
from typing import Any

import numpy as np

from opforge.dsl.dtypes import FNUZ_OF, OCP_OF, DType
from opforge.dsl.recoding import recoding
from opforge.errors import ArgumentError
from opforge.lowering import recode
from opforge.lowering.program import Program
from opforge.runtime.arguments import Arguments
from opforge.runtime.bound import run
from opforge.runtime.calls import Call
from opforge.runtime.choose import choose_device
from opforge.runtime.device import Array, Device
from opforge.runtime.programs import program_for
from opforge.runtime.views import view_of

_FORMATS = {dtype.name: dtype for dtype in (*FNUZ_OF, *OCP_OF)}


def convert_fp8(array: Any, old: str, new: str, *, stream: Any = None) -> tuple[Array, float]:
    """A copy of `array` in the format `new`, and the factor by which to multiply its scales.

    `"e4m3"` converts to and from `"e4m3fnuz"`, and `"e5m2"` to and from `"e5m2fnuz"`. To FNUZ the
    factor is 2 and finite values are exact. To OCP it is 1, and only subnormal results are rounded.
    Equal formats give a plain copy. A host array gives a NumPy array, and needs no GPU.
    """
    before, after = _format("old", old), _format("new", new)
    if (twin := FNUZ_OF.get(before) or OCP_OF[before]) != after != before:
        raise ArgumentError(f"{before} converts only to {twin}, not to {after}")
    view = view_of("array", array)
    if view.dtype not in (before.numpy, np.uint8):
        raise ArgumentError(f"array has dtype {view.dtype}; expected {before.numpy} or uint8")
    table = recoding(before, after)
    if view.gpu is not None:
        return _on_gpu(array, view.shape, before, after, stream), table.factor
    if not isinstance(array, np.ndarray):
        if not view.contiguous:
            raise ArgumentError("array has the strides of a view; pass a C-contiguous array")
        array = view.host_array()
    codes = np.frombuffer(table.codes, np.uint8)[array.view(np.uint8)]
    return np.asarray(codes, order="C").view(after.numpy), table.factor


def _format(role: str, name: Any) -> DType:
    if not isinstance(name, str) or name not in _FORMATS:
        raise ArgumentError(f"{role} is {name!r:.60}; expected one of {', '.join(_FORMATS)}")
    return _FORMATS[name]


def _on_gpu(array: Any, shape: tuple[int, ...], old: DType, new: DType, stream: Any) -> Array:
    device = choose_device(emulate=False)
    with device.on(stream, [array]) as handle:
        arguments = Arguments(device, handle)
        given = arguments.input("array", array, [old], shape)
        converted, result = arguments.output("result", None, new, shape)
        program = _program(device, old, new)
        run(device, program, handle, given=given.pointer, to=converted.pointer, count=given.nbytes)
    return result


@cache
def _program(device: Device, old: DType, new: DType) -> Program:
    lower = partial(recode.program, recoding(old, new).codes, device.target)
    return program_for(device, Call(None, f"recode {old} {new}"), lower)

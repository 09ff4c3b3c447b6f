"""Small kernels over the generated prelude."""

import numpy as np

from opforge.lowering.functions import with_functions
from opforge.lowering.program import one_launch
from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, Source, _environment, render
from opforge.lowering.targets import TARGETS
from opforge.runtime.bound import run

AMD = ("gfx90a", "gfx942", "gfx950")
THREADS = 128
ARGUMENTS = Record("Probe", (Field("const void*", "x"), Field("void*", "y"), Field("int", "n")))


def probe(target, given, results, **bodies):
    """A kernel for each body. Thread `i` of `n` has `x`, an array of `given`, and fills `y`."""
    text = f"{render('prelude/all.j2', 'probe', TARGETS[target], {})}\n{ARGUMENTS.declaration}\n"
    for name, body in bodies.items():
        text += f"""
extern "C" __global__ void __launch_bounds__({THREADS}) {name}(const __grid_constant__ Probe a) {{
  const int i = blockIdx.x * blockDim.x + threadIdx.x, n = a.n;
  const auto* x = static_cast<const {given}*>(a.x);
  auto* y = static_cast<{results}*>(a.y);
  {body}
}}
"""
    kernels = tuple((name, Kernel(name, ARGUMENTS, THREADS)) for name in bodies)
    text = with_functions(text, TARGETS[target], _environment())
    return Source("probe", TARGETS[target], kernels, text)


def launch(device, source, name, x, dtype, rows=1):
    """`y`, as `rows` rows that are as long as the last axis of `x`."""
    n = x.shape[-1]
    assert n % THREADS == 0
    with device.on() as stream:
        given, y = device.upload(x), device.upload(np.zeros((rows, n), dtype))
        program = one_launch(source, name, [f"n // {THREADS}"])
        run(device, program, stream, x=given.pointer, y=y.pointer, n=n)
        return device.download(y)

"""Times a GEMM with an activation, beside the same GEMM with none and a peer's two kernels."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opforge.api.gemm import GemmOp
from opforge.api.spec import load
from opforge.bench import gemm, gemm_peers
from opforge.bench.gemm_race import floor, operand, race, require, rotated
from opforge.bench.result import Result
from opforge.dsl.dtypes import BF16
from opforge.lowering.gemm.sizes import Sizes

ACTIVATIONS = ("gelu", "gelu_tanh")
ACCUMULATIONS = ("fast", "precise")
SPEC = Path(__file__).with_name("activation.op")


def measure(name: str, shape: Sequence[int], activation: str, accumulation: str) -> Result:
    op, plain, (m, n, k) = _op(activation, accumulation), _op("none", accumulation), shape
    import cupy

    rng, unit = np.random.default_rng(0), np.float32(0.02 * k**-0.25)  # Sums come out near 1.
    host = {"a": operand(m, k, 0), "w": operand(n, k, 1)}
    host |= {"sa": unit * rng.random(m, np.float32), "sw": unit * rng.random(n, np.float32)}
    a, w, sa, sw = map(cupy.asarray, host.values())
    y = cupy.empty((m, n), BF16.numpy)
    for checked in (plain, op):
        cupy.cuda.runtime.memset(y.data.ptr, 0xFF, y.nbytes)  # NaN
        error = gemm.error_of(checked, host, checked(a, w, sa, sw, out=y).get())
        require(f"{name} with {checked.variant['activation']}", error, gemm.MOST_ERROR)

    def call(which: GemmOp) -> gemm_peers.Call:
        return lambda copy: which(a, copy, sa, sw, out=y)

    rivals = gemm_peers.activation_peers(activation, f"row-{accumulation}", a, sa, sw)
    ms, times, raced = race(call(op), rivals, rotated(w), plain=call(plain))
    flops, schedule = 2 * m * n * k, asdict(op._planner.plan(Sizes(m, n, k)).layouts[0].tiling)
    extra: dict[str, Any] = {"shape": [m, n, k], "tflops": flops / ms / 1e9, "schedule": schedule}
    return Result(name, ms, floor(op, flops, m * k + n * k + 2 * m * n), times, extra | raced)


@cache
def _op(activation: str, accumulation: str) -> GemmOp:
    op: GemmOp = load(SPEC, emulate=False).op(activation=activation, accumulation=accumulation)
    return op

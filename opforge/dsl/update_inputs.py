"""What an update can read under a name that its spec does not use: counts, the dim and noise."""

import math
from typing import Any

import numpy as np

from opforge.dsl import ir, nodes

COUNT = "@count"
# Each is uniform in (0, 1). By name: its stream, and whether each element has its own.
NOISE = {
    f"@{name}{of}": (3 * row + number, not row)
    for row, of in enumerate(("", " of row"))
    for number, name in enumerate(("uniform", "normal radius", "normal angle"))
}


def update_inputs(loc: ir.Loc) -> dict[str, tuple[ir.Expr, ...]]:
    """The forms of each name."""

    def noise(name: str) -> ir.Expr:
        return ir.Ref("real", frozenset([ir.D] * NOISE[name][1]), loc, name)

    def of(function: str, factor: float, value: ir.Expr) -> ir.Expr:
        return nodes.call(function, loc, nodes.call("*", loc, nodes.const(factor, loc), value))

    def normal(suffix: str) -> ir.Expr:  # By Box and Muller.
        radius = of("sqrt", -2.0, nodes.call("log", loc, noise(f"@normal radius{suffix}")))
        return nodes.call("*", loc, radius, of("cos", math.tau, noise(f"@normal angle{suffix}")))

    return {
        "count": (ir.Ref("int", nodes.NOWHERE, loc, COUNT),),
        "dim": (ir.Ref("int", nodes.NOWHERE, loc, ir.DIM),),
        "uniform": (noise("@uniform"), noise("@uniform of row")),
        "normal": (normal(""), normal(" of row")),
    }


def noise_values(name: str, seed: int, step: int, table: int, rows: Any, dim: int) -> Any:
    """What the kernels draw for these rows, bit for bit."""
    key, (stream, per_element) = np.zeros(1, np.uint32), NOISE[name]
    for number in (seed, step, table):
        key = _scramble(_scramble(key + np.uint32(number % 2**32)) ^ np.uint32(number >> 32))
    own = _scramble(rows.astype(np.uint32)[:, None] + np.uint32(0x9E3779B9 * (stream + 1) % 2**32))
    columns = np.arange(1, (dim if per_element else 1) + 1, dtype=np.uint32)
    return ((_scramble(_scramble(own ^ key) ^ _scramble(columns)) >> 9) + 0.5) * 2.0**-23


def _scramble(x: Any) -> Any:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16

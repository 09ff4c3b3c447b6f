"""Trains tables that the GPU cannot hold, and checks every touched row bit for bit.

The check is a second group, on the device, that has only the rows which the batches use.
"""

import argparse
import time
from dataclasses import replace

import cupy
import numpy as np

import opforge
from opforge.bench.workloads import draw_batch, read_workloads

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=42_000_000, help="of each table")
parser.add_argument("--cache-bytes", type=int, default=2 * 10**9)
arguments = parser.parse_args()
TABLES, DIM, BATCH, BAG, STEPS = 4, 128, 8192, 20, 80


def train(group, batches, prefetch):
    """The time of each step."""
    times = []
    for step, ids in enumerate(batches):
        start = time.perf_counter()
        out = group.forward(ids.ravel(), offsets)
        if prefetch and step + 1 < len(batches):
            group.prefetch(batches[step + 1].ravel(), offsets)
        group.backward(out)  # The gradient of half the squared output.
        cupy.cuda.Device().synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return times


case = replace(
    read_workloads().embedding["host-cache16"],
    rows=(arguments.rows,) * TABLES,
    bag=(BAG,) * TABLES,
    batch=BATCH,
)
batches = cupy.asarray(np.array([draw_batch(case, seed)[0] for seed in range(STEPS)]))
offsets = cupy.arange(TABLES * BATCH + 1) * BAG
op = opforge.load("std.rowwise_adagrad", emulate=False).op()

start = time.perf_counter()
tables = [opforge.Table(arguments.rows, DIM, placement="cached")] * TABLES
group = op.tables(tables, cache_bytes=arguments.cache_bytes, lr=0.01)
nbytes = sum(array.nbytes for array in (*group.weights, *group.state["v"]))
print(f"{nbytes / 1e9:.1f} GB made in {time.perf_counter() - start:.0f} s", end="; ")
print(f"the GPU has {cupy.cuda.runtime.memGetInfo()[1] / 1e9:.1f} GB", flush=True)

used = [cupy.unique(batches[:, table]) for table in range(TABLES)]
renumbered = cupy.stack([cupy.searchsorted(used[t], batches[:, t]) for t in range(TABLES)], axis=1)
used = [rows.get() for rows in used]
starts = [weights[rows] for weights, rows in zip(group.weights, used, strict=True)]
plain = op.tables([opforge.Table(*rows.shape, init=rows) for rows in starts], lr=0.01)
on_device = train(plain, renumbered, False)

train(group, batches[: STEPS // 2], False)
for prefetch, part in enumerate(cupy.split(batches[STEPS // 2 :], 2)):
    group.cache_stats(reset=True)
    times, stats = train(group, part, prefetch), group.cache_stats()
    print(f"prefetch={bool(prefetch)}: {np.median(times):.2f} ms a step", end=", ")
    print(
        f"hit rate {stats.hit_rate:.1%}, {stats.bytes_filled / len(part) / 1e6:.0f} MB in", end=""
    )
    print(f" and {stats.bytes_written_back / len(part) / 1e6:.0f} MB out")
print(
    f"only the {sum(map(len, used)):,} touched rows, on the device: {np.median(on_device):.2f} ms"
)
for table, rows in enumerate(used):
    np.testing.assert_array_equal(group.state["v"][table][rows], plain.read(table, "v"))
    if not np.array_equal(trained := group.weights[table][rows], plain.read(table)):
        raise SystemExit(f"table {table} differs from the device's")
    if np.array_equal(trained, starts[table]):
        raise SystemExit(f"table {table} did not train")
print("every touched row has the same bits")

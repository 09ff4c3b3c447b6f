"""Clocks for GPU work."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from opforge.runtime.choose import choose_device

Work = Callable[[int], object]  # Takes the number of the repeat.

_COPIED_BYTES = 2**30
_FILL_BYTES = 2**29  # Filling so many takes a GPU far longer than asking for it takes the host.


@dataclass(frozen=True, order=True)
class Timing:
    """`spread` is the range of the middle half of the samples, as a share of `ms`, their median."""

    ms: float
    spread: float | None = field(default=None, compare=False)

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        if len(samples) == 1:
            return cls(samples[0])
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, (high - low) / median if median > 0 else None)

    def __sub__(self, other: "Timing") -> "Timing":
        ms = self.ms - other.ms
        if self.spread is None or other.spread is None or ms <= 0:
            return Timing(ms)
        return Timing(ms, math.hypot(self.spread * self.ms, other.spread * other.ms) / ms)

    def named(self, prefix: str) -> dict[str, float | None]:
        """As keys of a result."""
        return {f"{prefix}_ms": self.ms, f"{prefix}_spread": self.spread}


def elapsed_ms(work: Work, repeats: int = 20, rounds: int = 5) -> float:
    return elapsed(work, repeats, rounds).ms


def elapsed(work: Work, repeats: int = 20, rounds: int = 5) -> Timing:
    """Wall time of one call, with the gaps that Python leaves. Each round is a sample."""
    device, times = choose_device(emulate=False), []
    for _ in range(rounds):
        device.wait()
        start = time.perf_counter()
        for repeat in range(repeats):
            work(repeat)
        device.wait()
        times.append((time.perf_counter() - start) * 1e3 / repeats)
    return Timing.of(times)


def torch_has_gpu() -> bool:
    """A build of PyTorch for the CPU, or for the other vendor, gives no profiler and no peer."""
    if find_spec("torch") is None:
        return False
    import torch

    return bool(torch.cuda.is_available())


def kernel_time(work: Work, repeats: int, rounds: int) -> Timing:
    """GPU time of one call: its kernels, copies and fills, whoever launched them. Needs PyTorch.

    Each round is a sample, and gets its share of each kernel's launches.
    """
    totals = np.zeros(rounds)
    for each in _launches(work, repeats * rounds).values():
        ends = np.linspace(0, len(each), rounds + 1)
        totals += np.diff(np.interp(ends, range(len(each) + 1), np.cumsum([0, *each])))
    return Timing.of((totals / repeats).tolist())


def _launches(work: Work, repeats: int) -> dict[str, list[float]]:
    """The time of each, in order, by the kernel's name."""
    import torch

    cuda = torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[cuda], acc_events=True) as profile:
        for repeat in range(repeats):
            work(repeat)
        torch.cuda.synchronize()
    times: dict[str, list[float]] = {}
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_time_total:
            times.setdefault(event.key, []).append(event.device_time_total / 1e3)
    return times


@cache
def copy_rate() -> float:
    """Bytes read plus bytes written in a millisecond, by a large copy on the device."""
    device = choose_device(emulate=False)
    source, target = device.scratch(_COPIED_BYTES), device.scratch(_COPIED_BYTES)
    return 2 * source.nbytes / elapsed_ms(lambda _: device.copy(target.pointer, source))


def recorded(work: Callable[[], object]) -> Callable[[], object]:
    """What replays a warm piece of work: a graph, or where there are none, the work itself."""
    if not choose_device(emulate=False).has_graphs:
        return work
    import cupy

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    replay: Callable[[], object] = graph.launch
    return replay


def shuffled_ms(
    replays: Sequence[Callable[[], object]], rounds: int, warm: int
) -> list[list[float]]:
    """The times of each. Clocks follow the power that the last kernel drew, so the order varies."""
    import cupy

    marks: list[list[Any]] = [[] for _ in replays]
    head_starts = _head_starts(replays)
    cupy.cuda.Device().synchronize()
    for _ in range(warm + rounds):
        for which in random.sample(range(len(replays)), len(replays)):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            head_starts[which]()
            start.record()
            replays[which]()
            end.record()
            marks[which].append((start, end))
    cupy.cuda.Device().synchronize()
    return [[cupy.cuda.get_elapsed_time(*pair) for pair in pairs[warm:]] for pairs in marks]


def _head_starts(replays: Sequence[Callable[[], object]]) -> list[Callable[[], None]]:
    """For each replay, fills that occupy the GPU twice as long as the host takes to queue it.

    With neither these nor a graph, short kernels would be timed at the pace of Python. A graph gets
    an emptied cache: a kernel that evicts nothing would else find the last one's weights in it.
    """
    device = choose_device(emulate=False)
    if device.has_graphs:
        return [device.evictor()] * len(replays)
    filled = device.scratch(_FILL_BYTES)

    def fill(times: int) -> None:
        for _ in range(times):
            device.zero(filled.pointer, filled.nbytes)

    def queueing_ms(replay: Callable[[], object]) -> float:
        device.wait()
        start = time.perf_counter()
        replay()
        return (time.perf_counter() - start) * 1e3

    fill_ms = elapsed_ms(lambda _: fill(1), rounds=3)
    counts = [2 * min(queueing_ms(replay) for _ in range(2)) / fill_ms for replay in replays]
    return [partial(fill, math.ceil(count)) for count in counts]

"""Clocks for GPU work."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from opforge.runtime.choose import choose_device

Work = Callable[[int], object]  # Takes the number of the repeat.


def elapsed_ms(work: Work, repeats: int = 20, rounds: int = 5) -> float:
    """Wall time of one call, with the gaps that Python leaves: the median of several rounds."""
    device, times = choose_device(emulate=False), []
    for _ in range(rounds):
        device.wait()
        start = time.perf_counter()
        for repeat in range(repeats):
            work(repeat)
        device.wait()
        times.append((time.perf_counter() - start) * 1e3 / repeats)
    return statistics.median(times)


def kernel_ms(work: Work, repeats: int = 8) -> dict[str, float]:
    """GPU time of one call, by kernel, copy and fill, whoever launched it. Needs PyTorch."""
    import torch

    cuda = torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[cuda], acc_events=True) as profile:
        for repeat in range(repeats):
            work(repeat)
        torch.cuda.synchronize()
    times = {e.key: e.device_time_total / repeats / 1e3 for e in profile.key_averages()}
    return {name: ms for name, ms in times.items() if ms}


@cache
def copy_rate() -> float:
    """Bytes read plus bytes written in a millisecond, by a large copy on the device."""
    device = choose_device(emulate=False)
    source, target = device.scratch(2**30), device.scratch(2**30)
    return 2 * source.nbytes / elapsed_ms(lambda _: device.copy(target.pointer, source))


def recorded(work: Callable[[], object]) -> Callable[[], object]:
    """What replays a warm piece of work, as a CUDA graph."""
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
    cupy.cuda.Device().synchronize()
    for _ in range(warm + rounds):
        for which in random.sample(range(len(replays)), len(replays)):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            replays[which]()
            end.record()
            marks[which].append((start, end))
    cupy.cuda.Device().synchronize()
    return [[cupy.cuda.get_elapsed_time(*pair) for pair in pairs[warm:]] for pairs in marks]

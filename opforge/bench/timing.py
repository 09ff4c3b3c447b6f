"""Clocks for GPU work."""

import statistics
import time
from collections.abc import Callable
from functools import cache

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

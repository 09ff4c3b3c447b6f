"""Interrupts at one place after another, and threads that switch often."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from inspect import CO_GENERATOR
from itertools import count
from pathlib import Path
from threading import Barrier

import opforge

_ROOT = str(Path(opforge.__file__).parent)
_EVERYWHERE = "--every-interrupt" in sys.argv  # This takes minutes.
# Otherwise, at each end of these, which change state.
_CHANGING = {
    *("Device.submit", "uninterrupted", "Forwards.begin", "Workspace.extend", "TableGroup._write"),
    *("Engine.settle", "Uses.open", "Uses.close", "Loop.join", "Loop.hold", "Pass.end"),
    *("Tables.group", "Gradient.copied", "Workspace.shaped"),
}


class Interrupt(BaseException):
    pass


def _interrupted(call, seen):
    """Raises at the first place that is not yet `seen`, among those where Python takes signals."""
    visits = {}

    def hook(frame, event, _):
        code = frame.f_code
        changing = code.co_qualname in _CHANGING and event in ("call", "return")
        if not code.co_filename.startswith(_ROOT) or not (changing or _EVERYWHERE):
            return
        if event == "c_call" or (code.co_flags & CO_GENERATOR and event != "c_return"):
            return
        place = code, frame.f_lasti, event
        visit = place, changing and next(visits.setdefault(place, count()))
        if visit not in seen:
            seen.add(visit)
            raise Interrupt

    try:
        sys.setprofile(hook)
        call()
    except Interrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)


def check_all_or_nothing(prepare, call, outcome):
    """After `prepare` and an interrupted `call`, `outcome` is as with no call, or a whole one."""
    prepare()
    before = outcome()
    prepare(), call()
    after, seen, found = outcome(), set(), set()
    while True:
        prepare()
        interrupt = _interrupted(call, seen)  # Its traceback lives on, as in an `except` clause.
        if interrupt is None:
            break
        result = outcome()
        if result not in (before, after):
            raise AssertionError("this interrupt left the call half done") from interrupt
        found.add(result == after)
        del interrupt
    outcome()
    assert found == {True, before == after}


@contextmanager
def _switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def together(work, threads=4):
    """Each thread's result of `work`, which takes the thread's number."""
    gate = Barrier(threads, timeout=60)

    def run(number):
        gate.wait()
        return work(number)

    with _switching_often(), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, range(threads)))

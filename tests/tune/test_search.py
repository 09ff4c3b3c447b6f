"""The search, on made-up candidates and times."""

import itertools

import pytest

from opforge import OpforgeError
from opforge.tune.search import Clock, search
from opforge.tune.trials import Trial, Trials, WrongResult


class Listed(Trials):
    at_once = 4

    def __init__(self, times):
        self.times = times

    def candidates(self):
        return [{"at": at} for at in range(len(self.times))]

    def prepare(self, knobs):
        if isinstance(time := self.times[knobs["at"]], Exception):
            raise time
        return Trial(knobs, lambda: time, 1)


def find(times, spread=0.0, seconds=1000):
    def race(trials, rounds):
        assert len(trials) <= 5
        return [[t.work() + spread * (r % 3 - 1) for r in range(rounds)] for t in trials]

    trials, clock = Listed(times), Clock(itertools.count().__next__, race)
    return search(trials, trials.candidates(), lambda batch: None, clock, seconds)


@pytest.mark.parametrize("fastest", [0, 3, 12, 29])
def test_the_fastest_wins(fastest):
    found = find([5 if at == fastest else 10 + at for at in range(30)])
    assert (found.best, found.best_ms, found.timed) == ({"at": fastest}, 5, 30)


@pytest.mark.parametrize(("rival", "spread", "best"), [(9.95, 0, 0), (9.5, 1, 0), (9.5, 0.1, 1)])
def test_a_gain_must_be_beyond_the_noise(rival, spread, best):
    assert find([10, rival], spread).best == {"at": best}


def test_failures_are_dropped():
    found = find([WrongResult("wrong"), 10, RuntimeError("no launch"), 8])
    assert (found.first, found.best) == ({"at": 1}, {"at": 3})
    assert [reason for _, reason in found.dropped] == ["wrong", "no launch"]
    with pytest.raises(OpforgeError, match="no schedule works"):
        find([WrongResult("wrong")])


def test_the_deadline_ends_the_search_after_a_heat():
    found = find(range(100, 70, -1), seconds=0)
    assert (found.timed, found.best) == (5, {"at": 4})

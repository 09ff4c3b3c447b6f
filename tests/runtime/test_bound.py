"""A bound program gives the commands that its steps describe, whichever inputs are constants."""

from itertools import product

import pytest

from opforge.lowering.program import Builder
from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, Source
from opforge.lowering.targets import TARGETS
from opforge.runtime.bound import bind
from opforge.runtime.expressions import evaluate
from opforge.runtime.views import View

ARGUMENTS = Record("Arguments", (Field("int", "x"),))
MODULE = Source("m", TARGETS["sm_90"], (("k", Kernel("k", ARGUMENTS, 32)),), "")
# The condition of each launch, and its argument.
LAUNCHES = [("a and b", "1"), ("a", "1"), ("a and not c", "2"), ("b or c", "2"), ("", "2")]
LAUNCHES += [("c and (a or b) and a", "1"), ("c", "a + b")]


class Listing:
    """A device whose commands only say what they are."""

    processors, counters, copy_command = 2, None, None

    def load(self, *_):
        return [{"k": lambda x, y, z, packed, stream: (x, ARGUMENTS.unpack(packed)["x"])}]

    def fill_command(self, to, nbytes, stream):
        return to, nbytes


def split(inputs, fixed):
    given = {name: x for name, x in inputs.items() if name not in fixed}
    return given, {name: inputs[name] for name in fixed}


@pytest.mark.parametrize("fixed", ["", "a", "bc", "abc"])
def test_each_launch_that_is_due_gets_its_own_arguments(fixed):
    build = Builder("launches")
    for number, (when, x) in enumerate(LAUNCHES):
        build.launch(MODULE, "k", [number], {"x": x}, when)
    for values in product((0, 1), repeat=3):
        inputs = dict(zip("abc", values, strict=True))
        given, constants = split(inputs, fixed)
        bound = bind(Listing(), build.build(), list(given), constants)
        assert bound(0, None, *given.values()) == [
            (number, evaluate(x, inputs))
            for number, (when, x) in enumerate(LAUNCHES)
            if evaluate(when or "True", inputs)
        ]


@pytest.mark.parametrize("fixed", ["", "b", "abc"])
def test_scratch_buffers_are_aligned_parts_of_one(fixed):
    build, taken = Builder("scratch"), []
    for name in "abc":
        build.fill(build.scratch(f"of_{name}", name), name)

    def commands(**inputs):
        def take(nbytes, stream):
            taken.append(nbytes)
            return View(4096, (nbytes,), None, True, None, None)

        given, constants = split(inputs, fixed)
        return bind(Listing(), build.build(), list(given), constants)(0, take, *given.values())

    assert commands(a=257, b=0, c=1)[1:] == [(4096, 257), (4608, 0), (4608, 1)]
    assert commands(a=0, b=0, c=0) == [(0, 0)] * 3
    assert taken == [768]


def test_what_follows_from_steady_names_is_worked_out_once_for_each_of_their_values():
    build, read = Builder("steady"), []

    class Rates:
        def __getitem__(self, room):
            read.append(room)
            return 10 * room

    build.let("room", "ceil(count, 4)")
    build.let("blocks", "rates[room] + spans")
    build.let("last", "blocks + count")
    build.fill(build.scratch("first", "blocks"), "last")
    build.fill(build.scratch("second", "count"), "room")
    bound = bind(
        Listing(), build.build(), ["count", "spans"], {"rates": Rates()}, ["room", "spans"]
    )

    def commands(*given):
        return bound(0, lambda size, _: View(size, (), None, True, None, None), *given)[1:]

    assert commands(5, 1) == [(512, 26), (768, 2)]
    assert commands(8, 1) == [(512, 29), (768, 2)]
    assert commands(8, 300) == [(768, 328), (1280, 2)]
    assert commands(9, 1) == [(512, 40), (768, 3)]
    assert read == [2, 2, 3]

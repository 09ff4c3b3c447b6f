"""The sort's own result, and its blocks' waits for each other."""

from dataclasses import replace

import numpy as np
import pytest

from opforge import Table
from opforge.lowering.embedding import programs
from opforge.lowering.embedding.sources import BatchTypes
from opforge.runtime.arguments import Arguments
from opforge.runtime.bound import bind
from opforge.runtime.scratch import Scratch
from tests.embedding.helpers import draw, everything, make

# One, two and three passes. Most ids of the last are padding, which empties its later tiles.
TABLES = [Table(3, 4), Table(70_000, 4), Table(2**21, 4), Table(2000, 4, padding_id=5)]
FEATURES = [0, 1, 2, 1, 3]


def sort(group, batch, **tuning):
    """Each pair's row and value, from the second of two launches."""
    device, engine = group._device, group._engine
    plan = replace(group._plan, tuning=replace(group._plan.tuning, **tuning))
    program = programs.program(plan, "sort", BatchTypes(4))
    program = replace(program, scratch=tuple(x for x in program.scratch if x[0] != "pairs"))
    pairs = device.scratch(8 * len(batch.ids))
    constants = engine._jobs.constants | {"pairs": pairs.pointer}
    bound = bind(device, program, programs.JOBS["sort"].inputs, constants)
    with device.on() as stream:
        checked = group._batch(Arguments(device, stream), batch.ids, batch.offsets, None, None)
        given = *checked.shape.inputs, 0, 0, *engine.memory.pointers, 0, *checked[:4]
        for _ in range(2):
            device.zero(pairs.pointer, pairs.nbytes)
            device.submit(bound(stream, Scratch(device).take, *given, device.counters(stream)))
        return device.download(pairs).view(np.uint32).reshape(-1, 2)


def check(emulate, lengths, tables=TABLES, features=FEATURES, skew=True, **tuning):
    group = make(emulate, tables, "std.sgd", features=features)
    rng, size = np.random.default_rng(0), len(lengths[0])
    batch, _ = draw(rng, group, lengths, features, skew=skew)
    feature, sample = np.divmod(np.repeat(np.arange(size * len(features)), np.ravel(lengths)), size)
    table = np.take(features, feature)
    batch.ids[(table == 3) & (rng.random(len(table)) < 0.8)] = 5
    found, places = sort(group, batch, **tuning), sample * len(features) + feature
    for number, own in enumerate(tables):
        live = np.flatnonzero((table == number) & (batch.ids != own.padding_id))
        order, start = live[np.argsort(batch.ids[live], kind="stable")], (table < number).sum()
        expected = np.stack([batch.ids[order], places[order]], 1)
        assert np.array_equal(found[start:][: len(order)], expected)


@pytest.mark.parametrize("least_sort_tiles", [1, 10, 128])
def test_it_is_stable_with_tiles_of_every_size(emulate, least_sort_tiles):
    """One table's pairs take two words between passes, since it has two features."""
    lengths = np.random.default_rng(1).poisson([[9], [20], [3], [16], [7]], (5, 1000))
    check(emulate, lengths, least_sort_tiles=least_sort_tiles)


@pytest.mark.parametrize("skew", [False, True])
def test_tiles_look_back_through_several_eras(emulate, skew):
    """An era has 16 tiles here, and the tables have about 17, 36, 34 and 18."""
    lengths = np.random.default_rng(1).poisson([[34], [39], [68], [33], [36]], (5, 1000))
    check(emulate, lengths, skew=skew, fan_bits=1)


@pytest.mark.parametrize("bags", [2**16, 2**16 + 1])
def test_pairs_that_just_fit_a_word_and_just_do_not(emulate, bags):
    """Two digits of eight bits, and the number of a bag."""
    check(emulate, np.ones((1, bags), int), [Table(2**21 + 1, 4, init=0)], [0], skew=False)


def test_it_is_stable_in_waves_of_64():
    lengths = np.random.default_rng(1).poisson([[5], [36], [3], [0], [7]], (5, 1000))
    check("gfx942", lengths, least_sort_tiles=128)
    check("gfx942", lengths, least_sort_tiles=1)


@pytest.mark.gpu
def test_it_is_stable_with_far_more_tiles_than_blocks():
    check(False, np.random.default_rng(1).poisson([[9], [130], [30], [9], [20]], (5, 65536)))


@pytest.mark.gpu
@pytest.mark.parametrize("bags", [2**11, 2**13])
def test_four_passes_with_pairs_of_one_word_and_of_two(bags):
    check(False, np.full((1, bags), 300), [Table(2**27 + 9, 4, init=0)], [0], skew=False)


@pytest.mark.nvidia
@pytest.mark.parametrize("presort", [False, True])
def test_graphs_that_sort_at_once_share_nothing(presort):
    """Together they have more blocks than the card holds."""
    import cupy

    alone, *others = (make(False, [(5000, 4), (2**21, 4)], "std.sgd") for _ in range(5))
    batch, grad = draw(np.random.default_rng(0), alone, np.full((2, 8192), 60), skew=True)
    ids, offsets, grad = map(cupy.asarray, (batch.ids, batch.offsets, grad))
    outputs, graphs = [cupy.empty_like(grad) for _ in range(5)], []
    cupy.cuda.Device().synchronize()

    def step(group, out):
        group.forward(ids, offsets, out=out, presort=presort)
        group.backward(grad)

    for group, out in zip(others, outputs, strict=False):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            step(group, out)
            stream.begin_capture()
            step(group, out)
            graphs.append((stream.end_capture(), stream))
    for graph, stream in graphs * 30:
        graph.launch(stream)
    for _ in range(31):
        step(alone, outputs[-1])
    cupy.cuda.Device().synchronize()
    assert all(everything(group) == everything(alone) for group in others)

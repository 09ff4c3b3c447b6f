import numpy as np

import opforge
from opforge.dsl import platforms
from opforge.dsl.dtypes import DTYPES
from opforge.dsl.reference import Batch
from opforge.runtime.choose import choose_device
from opforge.verify.embedding import Checker


def placed(emulate):
    """The options of `load`. `emulate` is a bool, or the name of a target to emulate."""
    return {"emulate": bool(emulate), "target": emulate if isinstance(emulate, str) else None}


def native(emulate, name):
    """The dtype that a spec's `name` means there."""
    return platforms.native(DTYPES[name], choose_device(**placed(emulate)).target.name)


def make(emulate, shapes, spec="std.rowwise_adagrad", variant=None, **options):
    """A group with weights in [-1, 1). `spec` is a name, a path or a spec's text."""
    load = opforge.loads if "{" in str(spec) else opforge.load
    op = load(spec, **placed(emulate)).op(**(variant or {}))
    tables = [t if isinstance(t, opforge.Table) else opforge.Table(*t, init=1) for t in shapes]
    unset = {name: 0.1 for name, default in op.parameters.items() if default is None}
    return op.tables(tables, **(unset | options))


def draw(rng, group, lengths, features=None, skew=False, id_type=np.int64):
    """A batch with these bag lengths for each feature, and a gradient for it."""
    plan, tables = group._plan, sorted(group._plan.tables, key=lambda table: table.number)
    features = features or range(len(tables))
    ids = []
    for table, bags in zip(features, lengths, strict=True):
        count, rows = int(np.sum(bags)), tables[table].rows
        ids.append(rng.zipf(1.3, count) * 7919 % rows if skew else rng.integers(0, rows, count))
    ids = np.concatenate(ids).astype(id_type)
    offsets = np.concatenate([[0], *lengths]).cumsum().astype(id_type)
    sizes = [len(bags) for bags in lengths]
    weights = rng.uniform(0.5, 1.5, len(ids)).astype(np.float32) if plan.weighted else None
    padding = [table.padding if table.padding < table.rows else None for table in tables]
    dims = [tables[table].dim for table in features]
    if not plan.op.pooled:
        shape = (len(ids), dims[0])
    else:
        shape = (sizes[0], sum(dims)) if len(set(sizes)) == 1 else (np.dot(sizes, dims),)
    grad = plan.op.output.round(rng.standard_normal(shape))
    return Batch(ids, offsets, features, sizes, weights, padding), grad


def train(group, lengths, steps=2, seed=0, **options):
    """Takes steps on random ids, and holds each against the reference."""
    rng, checker = np.random.default_rng(seed), Checker(group)
    for _ in range(steps):
        batch, grad = draw(rng, group, lengths, **options)
        sizes = {"batch_sizes": batch.batch_sizes} if len(set(batch.batch_sizes)) > 1 else {}
        results = checker.step(batch, grad, **sizes)
        assert len(results) > 1
        assert [result for result in results if not result.ok] == []


def ragged(features, bags=24, longest=9, seed=1):
    return np.random.default_rng(seed).integers(0, longest, (features, bags))


def everything(group):
    """The bytes of every table and state."""
    names = [None, *group.state]
    return [group.read(t, name).tobytes() for name in names for t in range(len(group.weights))]


def arrays(batch):
    return batch.ids, batch.offsets, batch.sample_weights

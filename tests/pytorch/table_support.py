"""Batches for the table modules. Their tables are the recorded runs', to share those kernels."""

from itertools import zip_longest

import pytest

from tests.needs import need

torch = need("torch")

from torch.utils._python_dispatch import TorchDispatchMode

import opforge
from opforge.compat import fbgemm
from opforge.torch import EmbeddingTables

TABLES = [(23, 8), (7, 20)]
WIDTH = 28
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
for_each_module = pytest.mark.parametrize("kind", ["own", "drop-in"])
_LOCATIONS = {"device": "DEVICE", "host": "MANAGED", "cached": "MANAGED_CACHING"}


def module_of(kind, device, spec="std.adam", weighted=False, placement="device", **options):
    """`EmbeddingTables` or the drop-in, with the same weights and a rate of 0.1."""
    spec = opforge.load(spec) if isinstance(spec, str) else spec
    if kind == "own":
        tables = [opforge.Table(*shape, placement=placement) for shape in TABLES]
        options |= {"cache_bytes": 4000} if placement == "cached" else {}
        op = spec.op(rounding="nearest", weighted=weighted)
        module = EmbeddingTables(op, tables, device=device, lr=0.1, seed=3, **options)
    else:
        where = fbgemm.EmbeddingLocation[_LOCATIONS[placement]], fbgemm.ComputeDevice.CUDA
        module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, *where) for shape in TABLES],
            optimizer=spec,
            learning_rate=0.1,
            stochastic_rounding=False,
            device=device,
            **options,
        )
    rng = torch.Generator().manual_seed(0)
    for weights in weights_of(module):
        weights.detach().copy_(torch.randn(weights.shape, generator=rng))
    return module


def weights_of(module):
    own = isinstance(module, EmbeddingTables)
    return list(module.weights) if own else module.split_embedding_weights()


def trained(module):
    """A copy of each table with its state, and the step."""
    own = isinstance(module, EmbeddingTables)
    states = zip(*module.state.values(), strict=True) if own else module.split_optimizer_states()
    pairs = zip_longest(weights_of(module), states, fillvalue=())
    tables = [[tensor.clone() for tensor in (weights, *state)] for weights, state in pairs]
    return tables, int(module.step if own else module.iter)


def batch(seed, device="cpu", bags=(5, 5), longest=4, rows=(23, 7)):
    """Ids, offsets, and a gradient for as many bags as the first feature has."""
    rng = torch.Generator().manual_seed(seed)
    lengths = [torch.randint(longest + 1, (count,), generator=rng) for count in bags]
    ids = [
        torch.randint(top, (int(some.sum()),), generator=rng)
        for top, some in zip(rows, lengths, strict=True)
    ]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    grad = torch.randn(bags[0], WIDTH, generator=rng)
    return torch.cat(ids).to(device), offsets.to(device), grad.to(device)


def pooled(tables, ids, offsets, weights=None):
    """By PyTorch's own op, with one feature for each table."""
    size, results = (len(offsets) - 1) // len(tables), []
    for number, table in enumerate(tables):
        own = offsets[number * size : (number + 1) * size + 1]
        part = slice(int(own[0]), int(own[-1]))
        results.append(
            torch.nn.functional.embedding_bag(
                ids[part],
                table,
                own[:-1] - own[0],
                mode="sum",
                per_sample_weights=None if weights is None else weights[part],
            )
        )
    return torch.cat(results, 1)


def train(module, seeds, device):
    for seed in seeds:
        ids, offsets, grad = batch(seed, device)
        module(ids, offsets).backward(grad)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, check_device=False)


class Calls(TorchDispatchMode):
    """Notes the last call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "opforge":
            self.seen[op] = arguments
        return op(*arguments, **(keywords or {}))


def check_ops(step, names):
    """Runs `opcheck` on the ops that `step` reaches, which must be those named."""
    with Calls() as calls:
        step()
    assert {op.name().removeprefix("opforge::embedding_") for op in calls.seen} == names
    for op, arguments in calls.seen.items():
        trains = op is torch.ops.opforge.embedding_forward.default

        def leaf(tensor, trains=trains):
            return tensor.detach().clone().requires_grad_(trains and tensor.requires_grad)

        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, arguments))


def replayed(step, warm):
    """`step` as a CUDA graph, after `warm` has run on a side stream."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warm()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay

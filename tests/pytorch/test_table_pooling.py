"""Pooling by equations in `EmbeddingTables`, against autograd."""

from contextlib import nullcontext

import numpy as np
import pytest

import opforge
from opforge.torch import EmbeddingTables
from tests.embedding.test_pooling import pooling
from tests.pytorch.table_support import Calls, on_each_device, replayed, torch

PADDING = 4
BAGS = [[], [1], [3, 3, 5], [PADDING], [6, PADDING, 2, 0, 6], [2, 7, 1, PADDING]]
POOLINGS = {
    "sum(j: sample_weight[j] * w[j, d]) / sum(j: sample_weight[j])": lambda w, s: s @ w / s.sum(),
    "sum(j: exp(sample_weight[j]) * w[j, d]) / sum(j: exp(sample_weight[j]))": (
        lambda w, s: s.softmax(0) @ w
    ),
    "sum(j: fade^j * w[j, d] / sqrt(sum(d: w[j, d]^2)))": (
        lambda w, s: 0.9 ** torch.arange(len(w)).double() @ (w / w.norm(dim=1, keepdim=True))
    ),
    "min(j: sample_weight[j] * w[j, d])": lambda w, s: (s[:, None] * w).min(0).values,
}


def batch(device):
    ids = torch.tensor([row for bag in BAGS for row in bag], device=device)
    return ids, torch.tensor(np.cumsum([0, *map(len, BAGS)]), device=device)


def rows():
    """Rows 2 and 6 tie, and so do some columns of others."""
    found = (torch.randn(8, 12, generator=torch.Generator().manual_seed(0)) * 2).round() + 0.5
    found[6] = found[2]
    return found


def module_of(op, device, **options):
    table = opforge.Table(8, 12, init=rows(), padding_id=PADDING)
    return EmbeddingTables(op, [table], device=device, **options)


def with_max(device, spec="std.sgd", **options):
    return module_of(opforge.load(spec).op(pooling="max"), device, **options)


@on_each_device
@pytest.mark.parametrize("equation", POOLINGS)
def test_gradients_match_autograd(device, equation):
    module = module_of(opforge.loads(pooling(f"y[d] = {equation}")).op(), device)
    (ids, offsets), grad = batch("cpu"), torch.linspace(-1, 2, 72).view(6, 12)
    weights = (0.5 + torch.arange(len(ids)) / 8).double().requires_grad_()
    own = weights.detach().float().to(device).requires_grad_() if "weight" in equation else None
    found = module(*batch(device), own)
    found.backward(grad.to(device))

    table, wanted = rows().double().requires_grad_(), torch.zeros(6, 12, dtype=torch.float64)
    for bag in range(len(BAGS)):
        at = [i for i in range(offsets[bag], offsets[bag + 1]) if ids[i] != PADDING]
        if at:
            wanted[bag] = POOLINGS[equation](table[ids[at]], weights[at])
    wanted.backward(grad.double())
    pairs = [(found, wanted), (module.weights[0].grad, table.grad)]
    pairs += [] if own is None else [(own.grad, weights.grad)]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=1e-5, atol=1e-5)


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
def test_max_trains_as_embedding_bag_does(device, compiled):
    module = with_max(device, lr=0.25)
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    bag = torch.nn.EmbeddingBag.from_pretrained(
        rows(), freeze=False, mode="max", padding_idx=PADDING, include_last_offset=True
    )
    optimizer = torch.optim.SGD(bag.parameters(), lr=0.25)
    for _ in range(3):
        found, wanted = run(*batch(device)), bag(*batch("cpu"))
        assert torch.equal(found.cpu(), wanted)
        for output in (found, wanted):
            (output**2 / 2).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(module.weights[0].cpu(), bag.weight)


@pytest.mark.parametrize("mode", [nullcontext, Calls])
def test_a_backward_after_the_rows_have_changed_is_refused(mode):
    module = with_max("cpu", lr=0.25)
    with mode():
        first, second = module(*batch("cpu")), module(*batch("cpu"))
    first.sum().backward()
    before = module.weights[0].clone()
    with pytest.raises(opforge.ArgumentError, match="pooling's gradient"):
        second.sum().backward()
    assert torch.equal(module.weights[0], before)


def test_so_is_one_after_another_optimizer_has_stepped():
    module = with_max("cpu", "std.tables")
    output = module(*batch("cpu"))
    with torch.no_grad():
        module.weights[0].neg_()
    with pytest.raises(opforge.ArgumentError, match="pooling's gradient"):
        output.sum().backward()


def test_two_uses_and_accumulation_make_one_update():
    once, twice = with_max("cpu", lr=0.75), with_max("cpu", lr=0.25)
    once(*batch("cpu")).sum().backward()
    with twice.accumulate():
        twice(*batch("cpu")).sum().backward()
    (twice(*batch("cpu")) + twice(*batch("cpu"))).sum().backward()
    assert torch.equal(once.weights[0], twice.weights[0])


@on_each_device
def test_a_loss_scale_and_a_sparse_gradient_change_nothing(device):
    scaler = torch.amp.GradScaler(device)
    plain, scaled = with_max(device, lr=1), with_max(device, lr=1, scaler=scaler)
    learned = with_max(device, "std.tables", sparse=True)
    for module in (plain, learned):
        module(*batch(device)).sum().backward()
    scaler.scale(scaled(*batch(device)).sum()).backward()
    assert torch.equal(plain.weights[0], scaled.weights[0])
    assert torch.equal(plain.weights[0], learned.weights[0] - learned.weights[0].grad.to_dense())


@pytest.mark.gpu
def test_a_graph_replays_a_step():
    eager, graphed, arguments = with_max("cuda", lr=0.25), with_max("cuda", lr=0.25), batch("cuda")

    def step():
        graphed(*arguments).sum().backward()

    replay = replayed(step, step)
    replay()
    replay()
    for _ in range(3):
        eager(*arguments).sum().backward()
    assert torch.equal(eager.weights[0], graphed.weights[0])

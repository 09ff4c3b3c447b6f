"""Tensors whose memory does not simply hold their values, and autograd's view of our writes."""

from functools import cache

import pytest

import opforge
from opforge import ArgumentError
from tests.embedding.helpers import everything, make
from tests.pytorch.table_support import (
    TABLES,
    batch,
    for_each_module,
    module_of,
    same,
    torch,
    train,
    trained,
    weights_of,
)

# isort: split
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.two_tensor import TwoTensor

from opforge.compat import fbgemm

IDS, OFFSETS, GRAD = batch(0)
WEIGHTS = torch.linspace(1, 2, len(IDS))


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def freed(tensor):
    copy = tensor.clone()
    copy.untyped_storage().resize_(0)
    return copy


@pytest.fixture(params=["collective", "replicated", "negative", "zero"])
def disguise(request, mesh):
    """From a tensor, an odd one, and a plain one of the same values."""
    odd = {
        "collective": lambda t: all_to_all_single(t, None, None, dist.group.WORLD),
        "replicated": lambda t: DTensor.from_local(t, mesh, [Replicate()]),
        "negative": lambda t: torch._neg_view(-t),
        "zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    }[request.param]
    return lambda t: (odd(t), torch.zeros_like(t) if request.param == "zero" else t)


@pytest.fixture(params=["DTensor with placements", "TwoTensor", "no memory"])
def unreadable(request, mesh):
    """Makes such a tensor, and what its refusal says."""
    return {
        "DTensor with placements": lambda t: DTensor.from_local(t, mesh, [Shard(0)]),
        "TwoTensor": lambda t: TwoTensor(t, t),
        "no memory": freed,
    }[request.param], request.param


@for_each_module
@pytest.mark.parametrize("uses", [1, 2])
def test_a_module_takes_them_as_ids_weights_and_gradients(kind, uses, disguise):
    results, pairs = [], (disguise(IDS), disguise(WEIGHTS), disguise(GRAD))
    for ids, weights, grad in zip(*pairs, strict=True):
        module = module_of(kind, "cpu", "std.sgd", weighted=True)
        outputs = [module(ids, OFFSETS, weights), module(ids, OFFSETS, WEIGHTS)][-uses:]
        torch.autograd.backward(outputs, [grad] * uses)
        results.append((module(IDS, OFFSETS, weights), outputs, trained(module)))
    same(*results)


@for_each_module
def test_gradients_reach_sample_weights_through_wrappers(kind, mesh):
    grads = []
    for wrap in (
        lambda t: t,
        lambda t: DTensor.from_local(t, mesh, [Replicate()]),
        lambda t: all_to_all_single(t, None, None, dist.group.WORLD),
    ):
        module, leaf = module_of(kind, "cpu", "std.sgd", True), WEIGHTS.clone().requires_grad_()
        module(IDS, OFFSETS, wrap(leaf)).backward(GRAD)
        grads.append(leaf.grad + 0)
    same(grads[1:], grads[:1] * 2)


def test_a_sparse_gradient_of_the_output():
    results, rows = [], torch.tensor([0, 3])
    for sparse in (True, False):
        module = module_of("own", "cpu", "std.sgd")
        torch.nn.functional.embedding(rows, module(IDS, OFFSETS), sparse=sparse).sum().backward()
        results.append(trained(module))
    same(*results)


@for_each_module
def test_a_module_refuses_what_it_cannot_read(kind, unreadable):
    module, (spoil, reason) = module_of(kind, "cpu", "std.sgd", weighted=True), unreadable
    before = trained(module)
    for ids, weights in ((spoil(IDS), WEIGHTS), (IDS, spoil(WEIGHTS))):
        with pytest.raises(ArgumentError, match=reason):
            module(ids, OFFSETS, weights)
    with pytest.raises(ArgumentError, match=reason):
        module(IDS, OFFSETS, WEIGHTS).backward(spoil(GRAD))
    same(trained(module), before)


def group():
    return make(True, TABLES, "std.sgd", {"rounding": "nearest", "weighted": True})


def test_a_group_takes_them_as_inputs_and_not_as_outputs(disguise):
    results, pairs = [], (disguise(IDS), disguise(WEIGHTS), disguise(GRAD))
    for ids, weights, grad in zip(*pairs, strict=True):
        tables = group()
        y = tables.forward(IDS, OFFSETS, weights)
        tables.backward(grad, ids, OFFSETS, WEIGHTS)
        results.append((y.tobytes(), everything(tables)))
    assert results[0] == results[1]
    with pytest.raises(ArgumentError, match="out is read-only"):
        tables.forward(IDS, OFFSETS, WEIGHTS, out=disguise(GRAD)[0])


def test_a_group_refuses_what_it_cannot_read(unreadable):
    with pytest.raises(ArgumentError, match=f"ids .*{unreadable[1]}"):
        group().forward(unreadable[0](IDS), OFFSETS, WEIGHTS)


@cache
def operands():
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    return x, *fbgemm.quantize_fp8_per_row(x)


def test_gemms_and_quantizers_take_them(disguise):
    x, xq, scales = operands()
    same(*(fbgemm.quantize_fp8_per_row(each)[1] for each in disguise(x)))
    same(*(fbgemm.f8f8bf16_rowwise(xq, xq, scales, each) for each in disguise(scales)))


def test_a_gemm_refuses_a_shard_and_freed_memory(mesh):
    _, xq, scales = operands()
    with pytest.raises(ArgumentError, match="DTensor with placements"):
        fbgemm.f8f8bf16_rowwise(xq, xq, scales, DTensor.from_local(scales, mesh, [Shard(0)]))
    with pytest.raises(ArgumentError, match="no memory"):
        fbgemm.f8f8bf16_rowwise(xq, freed(xq), scales, scales)


def saving(tensor):
    """A loss whose backward needs the values that `tensor` has now."""
    return (tensor * torch.ones((), requires_grad=True)).sum()


def refused(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@for_each_module
@pytest.mark.parametrize("placement", ["device", "cached"])
def test_autograd_refuses_tables_and_state_that_were_updated(kind, placement):
    module = module_of(kind, "cpu", placement=placement)
    state = module.state["m"][0] if kind == "own" else module.split_optimizer_states()[0][0]
    losses = [saving(weights_of(module)[0]), saving(state)]
    train(module, [0, 1], "cpu")
    for loss in losses:
        refused(loss)


def test_a_frozen_table_may_be_saved_across_updates():
    module = module_of("own", "cpu")
    module.freeze(1)
    updated, frozen = map(saving, module.weights)
    train(module, [0], "cpu")
    frozen.backward(), refused(updated)


def test_autograd_refuses_outputs_that_were_overwritten():
    tables, (_, xq, scales) = group(), operands()
    gemm, batch = opforge.load("std.gemm", emulate=True).op(), (IDS, OFFSETS, WEIGHTS)
    product, dense = torch.zeros(16, 16, dtype=torch.bfloat16), [*map(torch.zeros, TABLES)]
    for out, call in (
        (GRAD * 0, lambda out: tables.forward(*batch, out=out)),
        (WEIGHTS * 0, lambda out: tables.sample_weight_gradient(GRAD, *batch, out=out)),
        (dense[1], lambda _: tables.gradient(GRAD, *batch, out=dense)),
        (product, lambda out: gemm(xq, xq, scales, scales, out=out)),
        (product, lambda out: fbgemm.f8f8bf16_rowwise_out(xq, xq, scales, scales, out)),
    ):
        loss = saving(out)
        call(out)
        refused(loss)

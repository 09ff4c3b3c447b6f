"""Fused tables in a loop with a `GradScaler`."""

import copy
import pickle

import pytest

from tests.needs import need

torch = need("torch")

import opforge
from opforge.torch import EmbeddingTables
from tests.pytorch.table_support import (
    TABLES,
    batch,
    close,
    for_each_module,
    module_of,
    on_each_device,
    same,
    train,
    trained,
)

pytestmark = on_each_device


def loss_of(module, seed, device):
    ids, offsets, grad = batch(seed, device)
    return (module(ids, offsets) * grad).sum()


def scaled_step(scaler, loss, optimizer=None):
    scaler.scale(loss).backward()
    if optimizer:
        scaler.step(optimizer)
    scaler.update()


@for_each_module
@pytest.mark.parametrize("how", ["eager", "compiled", "accumulated", "cached"])
def test_an_overflow_is_skipped_and_other_steps_are_unscaled(device, kind, how):
    scaler = torch.amp.GradScaler(device, growth_interval=1)
    placement = "cached" if how == "cached" else "device"
    module, plain = (
        module_of(kind, device, placement=placement, scaler=scaler),
        module_of(kind, device),
    )
    torch.compiler.reset()
    run = torch.compile(module, fullgraph=True, backend="aot_eager")
    run, scales = run if how == "compiled" else module, []
    for factor in (1, float("inf"), 1):
        if how == "accumulated":
            with module.accumulate():
                scaler.scale(loss_of(run, 1, device) * factor).backward()
        with torch.autocast(device, torch.float16):
            loss = loss_of(run, 0, device) * (1 if how == "accumulated" else factor)
        scaled_step(scaler, loss)
        scales.append(scaler.get_scale() / 2**16)
    for _ in range(2):
        with plain.accumulate():
            train(plain, [1] * (how == "accumulated"), device)
        train(plain, [0], device)
    same(trained(module), trained(plain))
    assert scales == [2, 1, 2]


@pytest.mark.parametrize("overflows", ["first", "second", "dense"])
def test_modules_skip_their_steps_as_separate_optimizers_do(device, overflows):
    scaler, bias = torch.amp.GradScaler(device), torch.zeros((), device=device, requires_grad=True)
    first, second = (module_of(kind, device, scaler=scaler) for kind in ("own", "drop-in"))
    losses = {"first": loss_of(first, 0, device), "second": loss_of(second, 0, device)}
    losses["dense"] = bias
    losses[overflows] = losses[overflows] * float("inf")
    optimizer = torch.optim.SGD([bias, *first.parameters(), *second.parameters()], lr=1)
    scaled_step(scaler, sum(losses.values()), optimizer)
    for name, module in (("first", first), ("second", second)):
        plain = module_of("own", device)
        train(plain, [0] * (name != overflows), device)
        same(trained(module), trained(plain))
    assert (bias, scaler.get_scale()) == (-(overflows != "dense"), 2**15)


def test_a_scheduler_works_through_the_scaler(device):
    scaler = torch.amp.GradScaler(device)
    module, plain = module_of("own", device, scaler=scaler), module_of("own", device)
    optimizer = module.optimizer()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for rate in (0.1, 0.05):
        scaled_step(scaler, loss_of(module, 0, device), optimizer)
        scheduler.step()
        plain.set(lr=rate)
        train(plain, [0], device)
    same(trained(module), trained(plain))


@pytest.mark.parametrize("spec", ["std.sgd", "std.tables"])
def test_clipping_sees_the_true_gradient_and_autograd_the_scaled_one(device, spec):
    op = opforge.load(spec).op(weighted=True, clip=True)
    numbers = {"max_gradient": 0.5} | ({"lr": 0.1} if spec == "std.sgd" else {})
    (ids, offsets, grad), found = batch(0, device), []
    for scale in (1, 2**16):
        scaler = torch.amp.GradScaler(device, init_scale=scale, enabled=scale > 1)
        module = EmbeddingTables(op, TABLES, device=device, seed=0, scaler=scaler, **numbers)
        weights = torch.ones(len(ids), device=device, requires_grad=True)
        scaler.scale((module(ids, offsets, weights) * grad).sum()).backward()
        grads = [t.grad / scale for t in (weights, *module.parameters()) if t.numel()]
        found.append((grads, module.weights))
    close(*found)


@for_each_module
def test_f16_autocast_needs_a_word_about_the_scaler(device, kind):
    module, (ids, offsets, _) = module_of(kind, device), batch(0, device)
    torch.compiler.reset()
    with torch.autocast(device, torch.float16):
        for run in (module, torch.compile(module, backend="aot_eager")):
            with pytest.raises(opforge.ArgumentError, match="scaler=your GradScaler"):
                run(ids, offsets)
        with torch.no_grad():
            module(ids, offsets)
        module.scaler = False
        train(module, [0], device)
    assert trained(module)[1] == 1
    with pytest.raises(opforge.ArgumentError, match="scaler is True"):
        module.scaler = True


@for_each_module
def test_copies_follow_the_scaler_or_ask_for_it(device, kind):
    module, scaler = module_of(kind, device), torch.amp.GradScaler(device)
    for _ in range(3):  # So that it is warm when it gets the scaler.
        train(module, [0], device)
    plain, module.scaler = copy.deepcopy(module), scaler
    twin, its_scaler = copy.deepcopy((module, scaler))
    unpickled = pickle.loads(pickle.dumps(module))
    with pytest.raises(opforge.ArgumentError, match="set `scaler` again"):
        loss_of(unpickled, 0, device)
    unpickled.scaler = scaler
    train(plain, [0], device)
    for each, own in ((module, scaler), (twin, its_scaler), (unpickled, scaler)):
        own.scale(loss_of(each, 0, device)).backward()
        own.update(own.get_scale() / 2)
        same(trained(each), trained(plain))

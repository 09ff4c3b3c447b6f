"""A parameter with a value for each table, in `EmbeddingTables`."""

import copy

import pytest

import opforge
from opforge.torch import EmbeddingTables
from tests.pytorch.table_support import on_each_device, torch


def module_of(device, **options):
    tables = [opforge.Table(4, 8, init=0)] * 2
    op = opforge.load("std.momentum_sgd").op()
    return EmbeddingTables(op, tables, device=device, momentum=[0, 0], **options)


def moved(module, scale=torch.clone):
    """How far a step with a gradient of 1 moves each table."""
    before, ids = [w[0, 0].item() for w in module.weights], module.step.new_zeros(2)
    scale(module(ids, torch.arange(3, device=ids.device)).sum()).backward()
    return [old - w[0, 0].item() for old, w in zip(before, module.weights, strict=True)]


@on_each_device
def test_each_table_has_its_rate_its_group_and_its_place_in_a_state_dict(device):
    module = module_of(device, lr=[0.5, 2])
    optimizer = module.optimizer()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    assert moved(module) == [0.5, 2]
    optimizer.step()
    schedule.step()
    assert module.hyperparameters["lr"] == (0.25, 1)
    assert moved(module) == [0.25, 1]
    saved, of_optimizer = copy.deepcopy((module.state_dict(), optimizer.state_dict()))
    assert saved["parameter_lr"].tolist() == [0.25, 1]
    for load in (
        lambda: module.load_state_dict(saved),
        lambda: optimizer.load_state_dict(of_optimizer),
    ):
        module.set(lr=4)
        assert [group["lr"] for group in optimizer.param_groups] == [4, 4]
        load()
        assert [group["lr"] for group in optimizer.param_groups] == [0.25, 1]
        assert moved(copy.deepcopy(module)) == [0.25, 1]
    with pytest.raises(opforge.ArgumentError, match="refuses lr=-1"):
        optimizer.param_groups[1]["lr"] = -1
    with pytest.raises(RuntimeError, match="size mismatch for parameter_lr"):
        module_of(device, lr=1).load_state_dict(saved)


@on_each_device
def test_a_loss_scale_leaves_the_rates_alone(device):
    scaler = torch.amp.GradScaler(device)
    assert moved(module_of(device, lr=[0.5, 2], scaler=scaler), scaler.scale) == [0.5, 2]

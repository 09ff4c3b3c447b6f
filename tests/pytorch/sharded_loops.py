"""Cases for `torchrec_ranks.py`: the training loop around sharded tables."""

import pytest
import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward

import opforge
import opforge.compat.fbgemm
import opforge.torchrec
from tests.pytorch.sharded_models import (
    ADAGRAD,
    INITIAL,
    KIND,
    RANK,
    ROWS,
    SHARDINGS,
    TABLES,
    WORLD,
    assert_close,
    assert_same_step,
    batch,
    jagged,
    kernels,
    passed,
    sharded,
    train,
    whole,
)


def in_backward(kind, **arguments):
    return lambda model: _apply_optimizer_in_backward(kind, model.parameters(), arguments)


def torch_optimizers():
    """Every row is touched at each step, so a dense optimizer is the reference."""
    features = jagged([[list(range(rows))] for rows in ROWS.values()])
    counts = {name: len(of) for name, (_, of) in TABLES.items()}
    for kind, scale, arguments in [
        (torch.optim.SGD, 0.01, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (torch.optim.Adagrad, 1e-9, {"lr_decay": 0.5}),
        (torch.optim.Adam, 1e-3, {"weight_decay": 0.1, "betas": (0.8, 0.5), "amsgrad": True}),
    ]:
        prepare = in_backward(kind, lr=0.1, **arguments)
        model = sharded(True, SHARDINGS["row"], "sums", {}, prepare)
        dense = {name: rows.clone().requires_grad_() for name, rows in INITIAL.items()}
        optimizer = kind(dense.values(), lr=0.1, **arguments)
        for _ in range(3):
            (scale * model(features).square().sum()).backward()
            optimizer.zero_grad()
            sum(scale * counts[n] * w.sum(0).square().sum() for n, w in dense.items()).backward()
            optimizer.step()
        assert_close(whole(model), {name: rows.detach() for name, rows in dense.items()})
    passed("torch's optimizers")


def tables_own_options():
    own = {"optimizer": "std.adam", "optimizer_options": {"b1": 0.8}}
    arguments = own | {"lr": 0.1}
    shared = {"optimizer": "std.ftrl", "optimizer_options": {"l1": 1.0}}
    for kind in ("sums", "sequences"):
        prepare = in_backward(torchrec.optim.SGD, **arguments)
        model = sharded(True, SHARDINGS["row"], kind, shared, prepare)
        assert len(kernels(model)) == 1
        alike = sharded(True, SHARDINGS["row"], kind, own | {"learning_rate": 0.1})
        assert_same_step(train(model, 1), train(alike, 1))
    for options, kind, message in [
        (shared, torch.optim.SGD, "shared has SGD .* and a spec from fused_params"),
        ({"weight_decay": 0.1}, torch.optim.Adam, "fused_params has weight_decay"),
        ({}, torch.optim.RMSprop, "RMSprop cannot be fused"),
    ]:
        with pytest.raises(opforge.ArgumentError, match=message):
            sharded(True, SHARDINGS["row"], "sums", options, in_backward(kind, lr=0.1))
    passed("a table's own options")


def loss_scaling():
    """Only the last rank's loss overflows, and only the first has tables."""

    def on_first(at):
        return SHARDINGS["table"](0)

    plain, scaler = sharded(True, on_first), torch.amp.GradScaler(KIND, init_scale=1024)
    with torch.autocast(KIND, torch.float16), pytest.raises(opforge.ArgumentError, match="scaler"):
        plain(jagged(*batch(0, 5)))
    model = sharded(True, on_first, options=ADAGRAD | {"scaler": scaler})
    for seed, factor in [(1, 1), (2, torch.inf if RANK == WORLD - 1 else 1), (3, 1)]:
        loss = model(jagged(*batch(seed, 2, longest=2))).square().sum()
        scaler.scale(factor * loss).backward()
        scaler.update()
    assert scaler.get_scale() == 512
    assert_close(whole(model), whole(train(plain, 1, 3)))
    passed("loss scaling")


def accumulation():
    """Two batches under `accumulate` make the update of both in one."""
    model, stock = sharded(True, SHARDINGS["row"]), sharded(False, SHARDINGS["row"])
    halves = [batch(seed, 2, longest=2)[0] for seed in (1, 2)]
    with opforge.torchrec.accumulate(model):
        train(model, 1)
    assert_close(whole(model), INITIAL)
    stock(jagged([a + b for a, b in zip(*halves, strict=True)])).square().sum().backward()
    assert_close(whole(train(model, 2)), whole(stock))
    passed("accumulation")


def freezing():
    model = sharded(True, SHARDINGS["row"])
    opforge.torchrec.freeze(model, "shared")
    after = whole(train(model, 1))
    assert [torch.equal(after[name], INITIAL[name]) for name in TABLES] == [True, False, False]
    opforge.torchrec.thaw(model, "shared")
    assert not torch.equal(whole(train(model, 1))["shared"], INITIAL["shared"])
    with pytest.raises(opforge.ArgumentError, match="no table 'shard'"):
        opforge.torchrec.freeze(model, "shard")
    passed("freezing")


CASES = [torch_optimizers, tables_own_options, loss_scaling, accumulation, freezing]

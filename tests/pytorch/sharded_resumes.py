"""Cases for `torchrec_ranks.py`: saving, loading, serving and resharding."""

from unittest import mock

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import sharding_plan

import opforge
import opforge.compat.fbgemm
import opforge.torchrec
from tests.pytorch.sharded_models import (
    ADAGRAD,
    DEVICE,
    INITIAL,
    KIND,
    SHARDINGS,
    TABLES,
    WORLD,
    Model,
    assert_close,
    assert_same_step,
    batch,
    jagged,
    passed,
    resumed,
    sharded,
    step,
    train,
    whole,
)

ADAM = {"optimizer": EmbOptimType.ADAM, "learning_rate": 0.1}
FADING = """optimizer fading(lr, fade = 0.5) {
  state last: i64 = 0
  gamma = if last > 0 then fade^(step - last - 1) else 1
  read gamma * w[d]
  last' = step
  w'[d] = gamma * w[d] - lr * g[d]
}"""
WITH_A_GLOBAL = """optimizer by_the_most(lr) {
  state v[d]: f32 = 0
  state seen: f32 = 0
  global most = max(row: seen) every 2
  seen' = seen + 1
  v'[d] = v[d] + abs(g[d])
  w'[d] = w[d] - lr * g[d] / (1 + most + v'[d])
}"""


def checkpoints():
    """From one sharding to another, and between the two sets of kernels."""
    saved = sharded(True, SHARDINGS["table"])
    saved(jagged(*batch(5, 5))).sum().backward()
    for seed, (ours, sharding) in enumerate([(True, "row"), (False, "table"), (True, "table")]):
        model = resumed(saved, sharded(ours, SHARDINGS[sharding]), f"checkpoint-{seed}")
        assert_same_step(saved, model)
        saved = model
    passed("checkpoints")


def a_spec():
    """Adam reads the step, which a checkpoint must therefore hold."""
    adam = {"learning_rate": 0.1, "eps": 1e-8}
    options = adam | {"optimizer": opforge.load("std.adam"), "optimizer_options": {"b1": 0.8}}
    saved = sharded(True, SHARDINGS["table"], options=options)
    features = jagged(*batch(5, 5))
    before = saved(features)
    before.sum().backward()
    # Its first step moves each element that has a gradient by the rate.
    assert_close((before - saved(features))[0, 16:24].cpu(), torch.full((8,), 3 * 0.1))
    assert_same_step(
        saved, resumed(saved, sharded(True, SHARDINGS["column"], options=options), "adam")
    )
    passed("a spec")


def steps_and_globals():
    table, row = SHARDINGS["table"], SHARDINGS["row"]
    saved = train(sharded(True, table, options=ADAM), 1, 2)
    assert_same_step(saved, resumed(saved, sharded(True, row, options=ADAM), "step"))
    direct = sharded(True, table, options=ADAM)
    direct.load_state_dict(saved.state_dict())
    direct.fused_optimizer.load_state_dict(saved.fused_optimizer.state_dict())
    assert_same_step(saved, direct)

    options = {"optimizer": opforge.loads(WITH_A_GLOBAL), "learning_rate": 0.1}
    saved = train(sharded(True, row, options=options), 1, 2)
    assert_same_step(saved, resumed(saved, sharded(True, row, options=options), "global"))
    passed("steps and globals")


def rewritten(model, names):
    """Its checkpoint, with the states at the key TABLE renamed or else left out."""
    saved = model.fused_optimizer.state_dict()
    for key, states in saved["state"].items():
        table = key.split(".")[2]
        states |= {f"{table}.{names[n]}": t for n, t in states.pop(table).items() if n in names}
    return mock.Mock(
        state_dict=model.state_dict, fused_optimizer=mock.Mock(state_dict=lambda: saved)
    )


def stock_checkpoints():
    """They have no step, and name Adam's second moment otherwise than the spec does.

    The stock kernels have no Adam on a CPU, so its checkpoint is made from ours.
    """
    spec, table = ADAM | {"optimizer": "std.adam"}, SHARDINGS["table"]
    stock = train(sharded(False, table), 1)
    model = sharded(True, table, options=ADAGRAD | {"optimizer": "std.rowwise_adagrad"})
    assert_same_step(resumed(stock, model, "stock"), stock)

    for number, options in enumerate([ADAM, spec]):
        saved = train(sharded(True, table, options=ADAM), 1, 2)
        stock = rewritten(saved, {})
        with pytest.warns(opforge.OpforgeWarning, match="has no step"):
            model = resumed(stock, sharded(True, table, options=options), f"stock-{number}")
        model.fused_optimizer.set_optimizer_step(2)
        model.fused_optimizer.load_state_dict(stock.fused_optimizer.state_dict())
        assert_same_step(model, saved)
    with pytest.raises(opforge.CheckpointError, match="exp_avg_sq, and this table's optimizer has"):
        sharded(True, table).fused_optimizer.load_state_dict(stock.fused_optimizer.state_dict())

    # As 01120d2 saved a standard spec.
    older = rewritten(model, {"exp_avg_sq": "v", "iter": "iter"})
    assert_same_step(resumed(older, sharded(True, table, options=spec), "older"), model)
    passed("stock checkpoints")


def serving():
    """The saved weights are what lookups give, and saving them changes no later step."""
    options = {"optimizer": opforge.loads(FADING), "learning_rate": 0.01}
    ways = [SHARDINGS["row"], lambda _: sharding_plan.row_wise(compute_kernel="fused_uvm_caching")]
    for number, way in enumerate(ways):
        model, unsaved = (train(sharded(True, way, "sums", options), 1, 2, 3) for _ in range(2))
        served = sharded(False, SHARDINGS["table"], "sums")
        weights = whole(model)
        served.load_state_dict({k: weights[k.split(".")[2]].to(DEVICE) for k in model.state_dict()})
        with torch.no_grad():
            assert_close(*[each(jagged(*batch(4, 20))) for each in (served, unsaved)])
        model = resumed(train(model, 5), sharded(True, way, "sums", options), f"read-{number}")
        assert_same_step(model, train(unsaved, 5))
    bounded = opforge.loads(
        FADING.replace("fade^(step - last - 1)", "max(0.1, fade^(step - last - 1))")
    )
    with pytest.raises(opforge.ArgumentError, match="`read` cannot be written into them"):
        sharded(True, SHARDINGS["row"], options={"optimizer": bounded})
    passed("serving")


def reshard(model, name, way):
    ways = dict.fromkeys(TABLES, way)
    plan = sharding_plan.construct_module_sharding_plan(
        Model("sums").tables, ways, device_type=KIND
    )
    model.module.tables.update_shards({name: plan[name]}, model._env, DEVICE)


def resharding():
    last, columns = WORLD - 1, sharding_plan.column_wise
    for options, before, after in [
        (ADAGRAD, SHARDINGS["table"], SHARDINGS["table"](last)),
        (ADAM, SHARDINGS["column"], columns([last], compute_kernel="fused")),
    ]:
        moved, unbroken = (sharded(True, before, options=options) for _ in range(2))
        optimizer = moved.fused_optimizer
        for model in (moved, unbroken):
            step(train(model, 1), jagged(*batch(2, 5)))
            opforge.torchrec.freeze(model, "tiny")
        reshard(moved, "shared", after)
        for model in (moved, unbroken):
            step(model, jagged(*batch(3, 5)))
        assert moved.fused_optimizer is optimizer
        assert_same_step(moved, unbroken)
        assert_same_step(resumed(train(unbroken, 4), moved, f"moved-{len(options)}"), unbroken)
    for options, before, after, message in [
        (ADAGRAD, "column", columns([0], compute_kernel="fused"), "columns must split as before"),
        (ADAGRAD, "table", SHARDINGS["row"](0), "from table_wise to row_wise"),
        ({"optimizer": opforge.loads(WITH_A_GLOBAL)}, "table", SHARDINGS["table"](1), "a global"),
    ]:
        model = sharded(True, SHARDINGS[before], options=options)
        with pytest.raises(opforge.ArgumentError, match=message):
            reshard(model, "shared", after)
        assert_close(whole(model), INITIAL)
    passed("resharding")


CASES = [checkpoints, a_spec, steps_and_globals, stock_checkpoints, serving, resharding]

"""`opforge.torch.EmbeddingTables`."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest

from tests.needs import need

torch = need("torch")

import opforge
from opforge.torch import EmbeddingTables
from tests.pytorch.table_support import (
    TABLES,
    batch,
    check_ops,
    close,
    on_each_device,
    pooled,
    replayed,
    same,
    train,
)

DATA = Path(__file__).parents[1] / "data"


def make(device, spec="std.rowwise_adagrad", tables=TABLES, variant=None, **options):
    op = opforge.load(spec).op(**{"rounding": "nearest"} | (variant or {}))
    rate = {"lr": 0.1} if "lr" in op.parameters else {}
    tables = [t if isinstance(t, opforge.Table) else opforge.Table(*t, init=1) for t in tables]
    return EmbeddingTables(op, tables, device=device, **{"seed": 3} | rate | options)


def on_host(*placements):
    pairs = zip(TABLES, placements, strict=True)
    return [opforge.Table(*shape, init=1, placement=placement) for shape, placement in pairs]


@on_each_device
def test_trains_as_a_table_group_does(device):
    module = make(device, "std.adam")
    op = opforge.load("std.adam", emulate=device == "cpu").op(rounding="nearest")
    group = op.tables(
        [opforge.Table(*w.shape, init=w.cpu().numpy()) for w in module.weights], lr=0.1
    )
    for seed in range(2):
        ids, offsets, grad = batch(seed)
        output = module(ids.to(device), offsets.to(device))
        same(output.detach(), torch.from_numpy(group.forward(ids.numpy(), offsets.numpy())))
        output.backward(grad.to(device))
        group.backward(grad.numpy())
    for table in range(2):
        same(module.weights[table], torch.from_numpy(group.read(table)))
        same(module.state["v"][table], torch.from_numpy(group.read(table, "v")))
    assert module.step == 2


@on_each_device
def test_several_forwards_before_their_backwards(device):
    module = make(device, "std.sgd")
    tables = [weights.clone().requires_grad_() for weights in module.weights]
    batches = [batch(0, device), batch(1, device, bags=(3, 3))]
    outputs = [module(ids, offsets) for ids, offsets, _ in batches]
    with torch.no_grad():
        module(*batch(2, device)[:2])
    for output, (ids, offsets, grad) in zip(outputs, batches, strict=True):
        output.backward(grad)
        pooled(tables, ids, offsets).backward(grad)
    close(list(module.weights), [table.detach() - 0.1 * table.grad for table in tables])
    assert module.step == 2


@on_each_device
def test_sample_weights_under_autocast(device):
    module = make(device, variant={"weighted": True})
    before = [weights.clone() for weights in module.weights]
    ids, offsets, grad = batch(0, device)
    weights = torch.linspace(0.5, 2, len(ids), device=device).bfloat16().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        output = module(ids, offsets, weights)
    output.backward(grad)
    exact = weights.detach().float().requires_grad_()
    pooled(before, ids, offsets, exact).backward(grad)
    close(output.detach(), pooled(before, ids, offsets, exact.detach()))
    close(weights.grad, exact.grad.bfloat16(), 1e-2)
    assert not torch.equal(module.weights[0], before[0])


@on_each_device
@pytest.mark.parametrize("sparse", [False, True])
def test_tables_without_an_optimizer_get_gradients(device, sparse):
    tables = [opforge.Table(*TABLES[0], init=1, frozen=True), TABLES[1]]
    module = make(device, "std.tables", tables, sparse=sparse)
    copies = [weights.detach().clone().requires_grad_() for weights in module.weights]
    for seed in range(2):
        ids, offsets, grad = batch(seed, device)
        module(ids, offsets).backward(grad)
        pooled(copies, ids, offsets).backward(grad)
    frozen, trained = module.parameters()
    assert frozen.grad is None and trained.grad.is_sparse == sparse
    close(trained.grad.to_dense(), copies[1].grad)


@on_each_device
def test_a_scheduler_sets_the_rate(device):
    module, by_hand = make(device), make(device)
    optimizer = module.optimizer()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for seed, rate in enumerate((0.1, 0.05, 0.025)):
        by_hand.set(lr=rate)
        for each in (module, by_hand):
            train(each, [seed], device)
        optimizer.step()
        scheduler.step()
    same(module.weights, by_hand.weights)
    saved = io.BytesIO()
    torch.save(optimizer.state_dict(), saved)
    other = by_hand.optimizer()
    other.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert by_hand.hyperparameters["lr"] == 0.0125
    other.param_groups[0]["lr"] = 2
    module.set(eps=0.5)
    assert (by_hand.hyperparameters["lr"], optimizer.param_groups[0]["eps"]) == (2, 0.5)
    twin, its_own = copy.deepcopy((module, optimizer))
    its_own.param_groups[0]["lr"] = 3
    assert (twin.hyperparameters["lr"], module.hyperparameters["lr"]) == (3, 0.0125)


def rounding_module(device, **options):
    return make(device, variant={"wt": "f16", "rounding": "stochastic"}, **options)


@on_each_device
@pytest.mark.parametrize("how", ["copy", "assign", "deepcopy", "pickle"])
def test_training_resumes_with_the_same_bits(device, how):
    module = rounding_module(device, seed=2**64 - 5)
    train(module, [0], device)
    module.set(lr=0.25)
    saved = io.BytesIO()
    torch.save(module if how == "pickle" else module.state_dict(), saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=how != "pickle")
    if how in ("deepcopy", "pickle"):
        resumed = loaded if how == "pickle" else copy.deepcopy(module)
    else:
        resumed = rounding_module("meta" if how == "assign" else device, seed=1)
        resumed.load_state_dict(loaded, assign=how == "assign")
    for each in (module, resumed):
        train(each, [1], device)
    same(resumed.state_dict(), module.state_dict())
    assert resumed.step == 2 and resumed.hyperparameters["lr"] == 0.25


def test_opens_a_state_dict_of_version_1():
    saved = need("safetensors.torch").load_file(DATA / "state-dict-1.safetensors")
    module = rounding_module("cpu")
    module.load_state_dict(saved)
    assert (module.step, module.seed, module.hyperparameters["lr"]) == (2, 7, 0.5)
    same(module.state["v"][1], saved["state_v_1"])
    with pytest.raises(opforge.CheckpointError, match="version is 3, and this opforge reads"):
        module.load_state_dict(saved | {"version": torch.tensor(3)})


@on_each_device
def test_moving_keeps_the_training_and_the_dtypes(device):
    module, unmoved = make("cpu"), make(device)
    unmoved.load_state_dict(module.state_dict())
    train(module, [0], "cpu")
    module.to(device, torch.bfloat16)
    train(module, [1], device)
    train(unmoved, [0, 1], device)
    close(module.state_dict(), unmoved.state_dict())
    late = make("meta").to_empty(device=device)
    late.reset_parameters()
    same(late.state_dict(), make(device).state_dict())


def test_a_frozen_module_stays_as_it_is():
    module = make("cpu", variant={"weighted": True}).requires_grad_(False)
    before = copy.deepcopy(module.state_dict())
    ids, offsets, grad = batch(0)
    weights = torch.ones(len(ids), requires_grad=True)
    module(ids, offsets, weights).backward(grad)
    same(module.state_dict(), before)
    assert weights.grad.any()


def test_initial_weights():
    given = np.arange(140.0).reshape(7, 20)
    tables = [opforge.Table(500, 8, init=2), opforge.Table(7, 20, init=given)]
    drawn, copied = make("cpu", tables=tables, variant={"wt": "fp8"}).weights
    assert drawn.dtype == torch.float8_e4m3fn
    assert drawn.float().abs().max() == 2 and abs(drawn.float().std() - 2 / 3**0.5) < 0.05
    same(copied.float(), torch.from_numpy(given).to(copied.dtype).float())
    torch.manual_seed(0)
    first, second = (make("cpu", seed=None) for _ in range(2))
    torch.manual_seed(0)
    same(make("cpu", seed=None).weights, first.weights)
    assert first.seed != second.seed


@on_each_device
def test_variable_batch_sizes(device):
    module = make(device)
    ids, offsets, _ = batch(0, device, bags=(3, 3))
    whole = module(ids, offsets).detach()
    parts = [whole[:1, :8], whole[:3, 8:], whole[1:, :8]]
    output = module(ids, offsets, batch_sizes=[[1, 2], [3, 0]])
    same(output.detach(), torch.cat([part.flatten() for part in parts]))
    output.sum().backward()
    assert module.step == 1


@on_each_device
def test_host_tables_train_as_those_on_the_device(device):
    plain = make(device)
    module = make("cpu", tables=on_host("cached", "host"), cache_bytes=500).to(device)
    module.load_state_dict(plain.state_dict())
    for seed in range(3):
        ids, offsets, grad = batch(seed, device)
        output = module(ids, offsets)
        module.prefetch(*batch(seed + 1, device)[:2])
        output.backward(grad)
    train(plain, range(3), device)
    assert module.cache_stats().hits > 0
    same(copy.deepcopy(module).state_dict(), plain.state_dict())
    assert all(weights.is_cpu for weights in module.weights)


@on_each_device
def test_ops_pass_opcheck(device):
    fused, plain = make(device, variant={"weighted": True}), make(device, "std.tables")
    ids, offsets, grad = batch(0, device)
    weights = torch.ones(len(ids), device=device, requires_grad=True)
    check_ops(
        lambda: fused(ids, offsets, weights).backward(grad),
        {"forward", "weight_gradient", "update"},
    )
    check_ops(lambda: plain(ids, offsets).backward(grad), {"forward", "gradients"})


@on_each_device
def test_compiles_whole_and_updates_in_place(device):
    def loss(module, first, second):
        return module(*first) @ module(*second).T  # Inductor needs no kernel of its own for this.

    module, eager = make(device), make(device)
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    groups = set()
    for step, each in ((compiled, module), (loss, eager)):
        losses = [step(each, batch(s, device)[:2], batch(s + 2, device)[:2]) for s in range(2)]
        for one in losses:
            groups.add(module._tables.current)
            each.set(lr=each.hyperparameters["lr"] / 2)
            one.backward(torch.eye(5, device=device))
    close(module.state_dict(), eager.state_dict())
    assert module.step == 4 and groups == {module._tables.current}


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_graph_follows_its_inputs_and_the_scheduler():
    module, eager = make("cuda", "std.adam"), make("cuda", "std.adam")
    ids, offsets, grad = batch(0, "cuda")

    def step():
        module(ids, offsets).backward(grad)

    replay, optimizer = replayed(step, step), module.optimizer()
    eager(ids, offsets).backward(grad)
    for rate in (0.5, 0.25):
        ids.copy_((ids + 1) % 7)
        optimizer.param_groups[0]["lr"] = rate
        replay()
        eager.set(lr=rate)
        eager(ids, offsets).backward(grad)
    same(module.state_dict(), eager.state_dict())


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_graph_holds_updates_and_unscales_them():
    scaler = torch.amp.GradScaler("cuda")
    module, eager = make("cuda", "std.adam", scaler=scaler), make("cuda", "std.adam")
    (ids, offsets, grad), factor = batch(0, "cuda"), torch.ones((), device="cuda")

    def loss(module):
        return ((module(ids, offsets) + module(ids, offsets)) * grad).sum()

    def step():
        scaler.scale(loss(module) * factor).backward()
        scaler.update()

    replay = replayed(step, step)
    for value in (float("inf"), 1):
        factor.fill_(value)
        replay()
    for _ in range(2):
        loss(eager).backward()
    same(module.state_dict(), eager.state_dict())
    assert scaler.get_scale() == 2**15
    with pytest.raises(opforge.ArgumentError, match="CUDA graphs would not follow"):
        module.freeze(0)


@pytest.mark.gpu
@pytest.mark.nvidia
def test_the_compilers_own_graphs_leave_the_ops_out():
    def loss(module, ids, offsets):
        return module(ids, offsets).sin().sum()

    module, eager, (ids, offsets, _) = make("cuda"), make("cuda"), batch(0, "cuda")
    compiled = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        compiled(module, ids, offsets).backward()
        loss(eager, ids, offsets).backward()
    close(module.state_dict(), eager.state_dict(), 1e-4)


@pytest.mark.gpu
def test_uses_the_current_stream_and_allocator():
    import cupy

    module, eager = make("cuda"), make("cuda")
    train(eager, [0, 1], "cuda")
    pool, ids, offsets, grad = cupy.get_default_memory_pool().total_bytes(), *batch(1, "cuda")
    train(module, [0], "cuda")
    late = torch.zeros_like(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        module(late.copy_(ids), offsets).backward(grad)
    torch.cuda.synchronize()
    same(module.weights, eager.weights)
    assert cupy.get_default_memory_pool().total_bytes() == pool


@on_each_device
def test_a_bad_id_is_reported(device):
    module = make(device)
    ids, offsets, _ = batch(0, device)
    with pytest.raises(opforge.BatchError, match=r"ids\[\d+\] is \d+, but table"):
        module(ids + 100, offsets)
        module.check()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, i, o: m(i.numpy(), o), "ids is a ndarray; expected a tensor"),
        (lambda m, i, o: m(i.double(), o), "ids has dtype torch.float64"),
        (lambda m, i, o: m(i.to("meta"), o), "ids is on meta, but the tables are on cpu"),
        (lambda m, i, o: m(i, o[1:]), "offsets has 10 entries"),
        (lambda m, i, o: m(i, o, i.float()), "sample_weights is given"),
        (lambda m, i, o: m(i, o, batch_sizes=[10]), "batch_sizes must hold"),
        (lambda m, i, o: m.set(rl=1), "no parameter rl"),
        (lambda m, i, o: make("cpu", sparse=True), "updates its tables itself"),
        (lambda m, i, o: make("cpu", cache_bytes=9), "cache_bytes"),
        (lambda m, i, o: make("cpu", "std.tables").optimizer(), "has no `update`"),
        (lambda m, i, o: EmbeddingTables(opforge.load("std.sgd"), TABLES), "op is a Spec"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(opforge.ArgumentError, match=message):
        call(make("cpu"), *batch(0)[:2])


def test_ids_may_not_change_before_backward():
    ids, offsets, grad = batch(0)
    output = make("cpu")(ids, offsets)
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward(grad)


@on_each_device
@pytest.mark.parametrize(
    ("variant", "tables"),
    [
        ({"weighted": True, "pooling": "mean"}, TABLES),
        ({"pooling": "none"}, [(23, 8), (7, 8)]),
        ({"wt": "f16", "rounding": "stochastic"}, TABLES),
    ],
)
def test_warm_calls_give_the_bits_of_first_ones(device, variant, tables):
    module, planned = (make(device, tables=tables, variant=variant) for _ in range(2))
    rng, kept = torch.Generator().manual_seed(0), []
    for number, count in enumerate((67, 65, 68, 66, 67, 3, 200, 200, 66, 65, 68)):
        ids = torch.randint(7, (count,), generator=rng).to(device)
        offsets = torch.randint(count, (5,), generator=rng).sort().values.to(device)
        offsets[-1], found = count, []
        for each in (module, planned):
            each.set(lr=1 / (number + 2))
            if number == 10:
                each.load_state_dict(each.state_dict() | {"seed": torch.tensor(9)})
            planned._tables.release()
            weights = [torch.linspace(1, 2, count, device=device).requires_grad_()]
            output = each(ids, offsets, *weights[: "weighted" in variant])
            output.backward(output.detach().sin())
            found.append((output.detach(), weights[0].grad, each.state_dict()))
        same(*found)
        kept.append((ids, offsets, found))  # So that each call has new addresses.
        if number == 4:
            with pytest.raises(opforge.BatchError):
                module(ids + 100, offsets, *weights[: "weighted" in variant])
                module.check()

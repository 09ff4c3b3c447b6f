"""What each rank runs under torchrun: opforge's sharders beside TorchRec's, on the same batches.

Its arguments are the device type and a folder. Rank 0 prints each case that passed.
"""

import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import embedding, embeddingbag, sharding_plan
from torchrec.distributed.types import ShardingEnv2D, ShardingPlan

import opforge
import opforge.compat.fbgemm
import opforge.torchrec

KIND, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK) if KIND == "cuda" else torch.device("cpu")
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1, "eps": 1e-3}
TABLES = {"shared": (11, ["a", "b"]), "tiny": (2, ["c"]), "mean": (14, ["d"])}
ROWS = {feature: rows for rows, features in TABLES.values() for feature in features}
torch.manual_seed(0)
INITIAL = {name: torch.randn(rows, 8) for name, (rows, _) in TABLES.items()}
SHARDINGS = {
    "table": lambda at: sharding_plan.table_wise(at % WORLD, compute_kernel="fused"),
    "row": lambda at: sharding_plan.row_wise(compute_kernel="fused"),
    # The last table has both of its shards on one rank.
    "column": lambda at: sharding_plan.column_wise(
        [0, WORLD - 1] if at < 2 else [0, 0], compute_kernel="fused"
    ),
}


class Model(torch.nn.Module):
    """`kind` is "sequences", "sums", "weighted", or "means", whose last table takes means."""

    def __init__(self, kind):
        super().__init__()
        self.pooled, meta = kind != "sequences", torch.device("meta")
        config = torchrec.EmbeddingBagConfig if self.pooled else torchrec.EmbeddingConfig
        tables = [config(rows, 8, name, feature_names=of) for name, (rows, of) in TABLES.items()]
        if kind == "means":
            tables[-1].pooling = torchrec.PoolingType.MEAN
        self.tables = (
            torchrec.EmbeddingBagCollection(tables, kind == "weighted", meta)
            if self.pooled
            else torchrec.EmbeddingCollection(tables, meta)
        )

    def forward(self, features):
        found = self.tables(features)
        if self.pooled:
            return torch.cat([found[feature] for feature in ROWS], 1)
        return torch.cat([found[feature].values() for feature in ROWS])


def sharded(ours, sharding, kind="means", options=ADAGRAD, prepare=None):
    """With no `sharding`, the planner chooses. Every model starts from the same weights."""
    if kind != "sequences":
        sharder = (opforge.torchrec if ours else embeddingbag).EmbeddingBagCollectionSharder(
            options
        )
    else:
        sharder = (opforge.torchrec if ours else embedding).EmbeddingCollectionSharder(options)
    model, plan = Model(kind), None
    if prepare:
        prepare(model)
    if sharding:
        ways = {name: sharding(at) for at, name in enumerate(TABLES)}
        made = sharding_plan.construct_module_sharding_plan(model.tables, ways, device_type=KIND)
        plan = ShardingPlan({"tables": made})
    model = torchrec.distributed.DistributedModelParallel(
        model, device=DEVICE, plan=plan, sharders=[sharder]
    )
    model.load_state_dict(
        {key: INITIAL[key.split(".")[2]].to(DEVICE) for key in model.state_dict()}
    )
    return model


def kernels(model):
    lookups = model.module.tables._lookups
    return [m.emb_module for lookup in lookups for m in getattr(lookup, "_emb_modules", [])]


def batch(seed, size, longest=4, weighted=False):
    """Each feature's first bag holds its table's first and last rows, and so spans ranks."""
    draw, bags = torch.Generator().manual_seed(seed * WORLD + RANK), []
    for rows in ROWS.values():
        lengths = torch.randint(longest + 1, (size,), generator=draw).tolist()
        bags.append([torch.randint(rows, (n,), generator=draw).tolist() for n in lengths])
        if size and longest:
            bags[-1][0] = [0, rows - 1, rows - 1]
    return bags, draw if weighted else None


def jagged(bags, draw=None, **more):
    ids = torch.tensor([i for feature in bags for bag in feature for i in bag], dtype=torch.int64)
    lengths = torch.tensor([len(bag) for feature in bags for bag in feature], dtype=torch.int32)
    weights = draw and torch.rand(ids.shape, generator=draw).requires_grad_()
    return torchrec.KeyedJaggedTensor(list(ROWS), ids, weights, lengths, **more).to(DEVICE)


def deduplicated(expanded):
    """Each feature has its own batch size on each rank; `expanded` gives the same samples whole.

    The stock kernels get those, since on a CPU they cannot merge variable batches.
    """
    bags = [feature[: 1 + (at + RANK) % 3] for at, feature in enumerate(batch(7, 4)[0])]
    picks = [[sample % len(feature) for sample in range(5)] for feature in bags]
    if expanded:
        return jagged([[f[i] for i in pick] for f, pick in zip(bags, picks, strict=True)])
    sizes = [[len(feature)] for feature in bags]
    inverse = (list(ROWS), torch.tensor(picks))
    return jagged(bags, stride_per_key_per_rank=sizes, inverse_indices=inverse)


def step(model, features):
    output = model(features)
    (output * output).sum().backward()
    for group in model.fused_optimizer.param_groups:
        group["lr"] *= 0.7
    model.fused_optimizer.step()
    return output.detach()


def state(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def local(tree):
    if isinstance(tree, dict):
        return {name: local(value) for name, value in tree.items()}
    return (
        [shard.tensor for shard in tree.local_shards()] if hasattr(tree, "local_shards") else tree
    )


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def assert_alike(sharding, kind, batches):
    """A batch is a function, of whether the stock model asks."""
    ours, stock = sharded(True, sharding, kind), sharded(False, sharding, kind)
    drop_in = opforge.compat.fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    assert kernels(ours) and all(type(kernel) is drop_in for kernel in kernels(ours))
    assert not any(type(kernel) is drop_in for kernel in kernels(stock))
    for features in batches:
        assert_close(step(ours, features(False)), step(stock, features(True)))
    assert_close(local(state(ours)), local(state(stock)))


def passed(case):
    if RANK == 0:
        print(f"passed: {case}", flush=True)


def shardings():
    last = RANK == WORLD - 1
    batches = [
        lambda _: jagged(*batch(0, 5)),
        lambda _: jagged(*batch(1, 3 + 4 * RANK)),
        lambda _: jagged(*batch(2, 5, longest=0 if last else 4)),
    ]
    no_samples = [batches[0], lambda _: jagged(*batch(3, 0 if last and WORLD > 1 else 5))]
    for name, sharding in SHARDINGS.items():
        assert_alike(sharding, "means", batches)
        assert_alike(sharding, "means", [deduplicated] * 2)
        # With no samples, TorchRec itself can neither divide row-wise sums nor rebuild sequences.
        assert_alike(sharding, "sums" if name == "row" else "means", no_samples)
        bags, _ = batch(0, 5)
        means = [INITIAL["mean"][bag].sum(0) / max(len(bag), 1) for bag in bags[-1]]
        assert_close(step(sharded(True, sharding), jagged(bags))[:, -8:].cpu(), torch.stack(means))
        passed(f"{name}-wise bags")
        assert_alike(sharding, "sequences", batches)
        passed(f"{name}-wise sequences")


def sample_weights():
    assert_alike(SHARDINGS["row"], "weighted", [lambda _: jagged(*batch(4, 5, weighted=True))] * 2)
    passed("sample weights")


def empty_shards():
    """The stock kernels cannot train a shard with no rows on a CPU, so their tables stay whole."""
    with (
        mock.patch.dict(TABLES, tiny=(1, ["c"])),
        mock.patch.dict(ROWS, c=1),
        mock.patch.dict(INITIAL, tiny=INITIAL["tiny"][:1]),
    ):
        assert_same_step(sharded(True, SHARDINGS["row"]), sharded(False, SHARDINGS["table"]))
    passed("empty shards")


def resumed(saved, model, name):
    checkpoint.save(state(saved), checkpoint_id=FOLDER / name)
    loaded = state(model)
    checkpoint.load(loaded, checkpoint_id=FOLDER / name)
    model.load_state_dict(loaded["model"])
    model.fused_optimizer.load_state_dict(loaded["optimizer"])
    return model


def assert_same_step(*models):
    for model in models:
        model(jagged(*batch(8, 5))).square().sum().backward()
    with torch.no_grad():
        assert_close(*[model(jagged(*batch(9, 5))) for model in models])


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


def the_planner():
    """It would replicate such small tables, and the spec would then not train them."""
    options = ADAGRAD | {"optimizer": opforge.load("std.rowwise_adagrad")}
    ours = sharded(True, None, options=options)
    stock = sharded(False, SHARDINGS["table"])
    assert_same_step(ours, stock)
    passed("the planner")


def mixed_plans():
    """A replicated table keeps TorchRec's kernel, and each table may name its own optimizer."""

    def mixed(at):
        if at == 1 and WORLD > 1:
            return sharding_plan.data_parallel()
        return SHARDINGS["row" if at else "column"](at)

    def with_sgd(model):
        table = model.tables.embedding_bags["mean"]
        _apply_optimizer_in_backward(torch.optim.SGD, table.parameters(), {"lr": 0.02})

    assert_same_step(*[sharded(ours, mixed, "sums", prepare=with_sgd) for ours in (True, False)])
    for cut in [sharding_plan.table_row_wise(0), sharding_plan.grid_shard([0])] * (WORLD > 1):

        def fused(*table, cut=cut):
            return replace(cut(*table), compute_kernel="fused")

        assert_alike(lambda _, fused=fused: fused, "means", [lambda _: jagged(*batch(0, 5))] * 2)
    passed("mixed plans")


def host_tables():
    """Each kernel has tables of both kinds. The cache is dirty whenever state is read or loaded."""

    def hosted(at):
        kernel = ("fused_uvm_caching", "fused_uvm", "fused_uvm_caching")[at]
        return sharding_plan.row_wise(compute_kernel=kernel)

    options = ADAGRAD | {"cache_load_factor": 0.5}
    for kind in ("sequences", "sums"):
        ours, stock = sharded(True, hosted, kind, options), sharded(False, SHARDINGS["row"], kind)
        assert_same_step(ours, stock)
        assert all(kernel.weights_uvm.numel() for kernel in kernels(ours))
        assert_close(*[local(model.fused_optimizer.state_dict()) for model in (ours, stock)])
        assert_same_step(ours, stock)
        ours.load_state_dict(stock.state_dict())
        assert_same_step(ours, stock)
    other = sharded(True, hosted, "sums", options)
    other(jagged(*batch(0, 5))).sum().backward()
    assert_same_step(resumed(ours, other, "hosted"), stock)
    passed("host tables")


def refusals():
    for kernel in ("dense", "key_value"):
        with pytest.raises(opforge.ArgumentError, match=f"shared is table_wise .* '{kernel}'"):
            sharded(True, lambda _, kernel=kernel: sharding_plan.table_wise(0, None, kernel))
    with pytest.raises(opforge.ArgumentError, match="DMPCollection"):
        sharder = opforge.torchrec.EmbeddingBagCollectionSharder()
        sharder.shard(Model("sums").tables, {}, object.__new__(ShardingEnv2D))
    passed("refusals")


def all_gather(parts, tensor, group=None, async_op=False):
    """For parts of different sizes, which NCCL takes and gloo does not."""
    parts[RANK].copy_(tensor)
    for rank, part in enumerate(parts):
        (work := dist.broadcast(part, rank, group, async_op=True)).wait()
    return work


def expand(inputs, indices, select=torch.ops.fbgemm.batch_index_select_dim0, **sizes):
    """TorchRec's step after a variable batch, on the CPU, as slim builds of FBGEMM require."""
    return select(inputs.cpu(), indices.cpu(), **sizes).to(inputs.device)


if __name__ == "__main__":
    if KIND == "cuda":
        torch.cuda.set_device(DEVICE)
    else:
        dist.all_gather = all_gather
    torch.ops.fbgemm.batch_index_select_dim0 = expand
    backend = "nccl" if KIND == "cuda" else "gloo"
    dist.init_process_group(backend, (FOLDER / "rendezvous").as_uri(), rank=RANK, world_size=WORLD)
    for cases in (
        shardings,
        sample_weights,
        checkpoints,
        empty_shards,
        a_spec,
        the_planner,
        mixed_plans,
        host_tables,
        refusals,
    ):
        try:
            cases()
        except Exception:
            if WORLD > 1:  # The other rank would wait.
                raise
            traceback.print_exc(limit=-8)
    dist.destroy_process_group()

"""What each rank runs under torchrun: opforge's sharders beside TorchRec's, on the same batches.

Its arguments are the device type and a folder. Rank 0 prints each case that passed.
"""

import traceback
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import embeddingbag, sharding_plan
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.types import ShardingEnv2D, ShardingPlan
from torchrec.distributed.utils import EmbeddingQuantizationUtils
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import opforge
import opforge.compat.fbgemm
import opforge.torchrec
from tests.pytorch import sharded_loops, sharded_resumes
from tests.pytorch.sharded_models import (
    ADAGRAD,
    DEVICE,
    FOLDER,
    INITIAL,
    KIND,
    RANK,
    ROWS,
    SHARDINGS,
    TABLES,
    WORLD,
    Model,
    assert_close,
    assert_same_step,
    batch,
    deduplicated,
    jagged,
    kernels,
    local,
    passed,
    resumed,
    sharded,
    state,
    step,
)


def assert_alike(sharding, kind, batches):
    """A batch is a function, of whether the stock model asks."""
    ours, stock = sharded(True, sharding, kind), sharded(False, sharding, kind)
    drop_in = opforge.compat.fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    assert kernels(ours) and all(type(kernel) is drop_in for kernel in kernels(ours))
    assert not any(type(kernel) is drop_in for kernel in kernels(stock))
    for features in batches:
        assert_close(step(ours, features(False)), step(stock, features(True)))
    assert_close(local(state(ours)), local(state(stock)))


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


def the_planner():
    """It would replicate such small tables, and the spec would then not train them."""
    options = ADAGRAD | {"optimizer": opforge.load("std.rowwise_adagrad")}
    ours = sharded(True, None, options=options)
    stock = sharded(False, SHARDINGS["table"])
    assert_same_step(ours, stock)
    passed("the planner")


def a_pooling():
    """Each bag stays whole, and so does each row if the pooling reduces over it."""
    text = "import std.sgd (sgd)\nembedding own {\n table w[d]: f32\n y[d] = %s\n update sgd\n}"
    top, scaled = (
        {"optimizer": opforge.loads(text % y), "learning_rate": 0.1}
        for y in ("max(j: w[j, d])", "sum(j: w[j, d] / max(d: w[j, d]))")
    )
    models = [sharded(True, way, "sums", top) for way in (None, SHARDINGS["column"])]
    bags, _ = batch(0, 5)
    rows = INITIAL["shared"]
    wanted = [rows[bag].amax(0) if bag else torch.zeros(8) for bag in bags[0]]
    with torch.no_grad():
        assert_close(models[0](jagged(bags))[:, :8].cpu(), torch.stack(wanted))
    assert_same_step(*models)
    with pytest.raises(opforge.ArgumentError, match=r"shared is row_wise, but .* each bag whole"):
        sharded(True, SHARDINGS["row"], "sums", top)
    sharder, tables = opforge.torchrec.EmbeddingBagCollectionSharder(), Model("sums").tables
    assert "row_wise" in sharder.sharding_types("cuda")
    _apply_optimizer_in_backward(torchrec.optim.SGD, tables.parameters(), scaled)
    sharder.shardable_parameters(tables)
    assert set(sharder.sharding_types("cuda")) == {"table_wise"}
    passed("a pooling")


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
    model = sharded(True, lambda _: SHARDINGS["table"](0))
    with pytest.raises(opforge.ArgumentError, match="EmbeddingQuantizationUtils is not supported"):
        EmbeddingQuantizationUtils().quantize_embedding_modules(model, torchrec.DataType.FP16)
    with pytest.raises(opforge.ArgumentError, match="model trackers are not supported"):
        ModelDeltaTrackerTrec(model)
    passed("refusals")


def wrapped(module, sharder, names, way):
    ways = {name: SHARDINGS[way](at) for at, name in enumerate(names)}
    plan = sharding_plan.construct_module_sharding_plan(module, ways, sharder, device_type=KIND)
    return torchrec.distributed.DistributedModelParallel(
        module, device=DEVICE, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def with_collisions(bags_sharder):
    """Only the second table evicts. Its rows start anew at 0.5."""
    meta, fill = torch.device("meta"), lambda weights: weights.data.fill_(0.5)
    configs = [
        torchrec.EmbeddingBagConfig(32, 8, name, feature_names=list(features), init_fn=fill)
        for name, features in (("shared", "ab"), ("other", "c"))
    ]
    policy = mc_modules.LFU_EvictionPolicy
    maps = {
        name: mc_modules.MCHManagedCollisionModule(32, meta, policy(), eviction_interval=every)
        for name, every in (("shared", 1000), ("other", 1))
    }
    module = ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs, device=meta),
        mc_modules.ManagedCollisionCollection(maps, configs),
        allow_in_place_embed_weight_update=True,
    )
    model = wrapped(
        module, ManagedCollisionEmbeddingBagCollectionSharder(bags_sharder), maps, "row"
    )
    ids, lengths = 10**15 + torch.arange(12) * 7919, torch.full((6,), 2)
    return model, lambda n: torchrec.KeyedJaggedTensor([*"abc"], ids + n, lengths=lengths).to(
        DEVICE
    )


def with_positions(bags_sharder):
    meta, fill = torch.device("meta"), lambda weights: weights.data.fill_(0.5)
    configs = [
        torchrec.EmbeddingBagConfig(rows, 8, name, feature_names=features, init_fn=fill)
        for name, (rows, features) in TABLES.items()
    ]
    module = FeatureProcessedEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs, True, meta),
        PositionWeightedModuleCollection(dict.fromkeys(ROWS, 4), DEVICE),
    )
    sharder = FeatureProcessedEmbeddingBagCollectionSharder(bags_sharder)
    return wrapped(module, sharder, TABLES, "table")


def wrappers():
    """Managed collision, and position-weighted features."""
    model, features = with_collisions(opforge.torchrec.EmbeddingBagCollectionSharder(ADAGRAD))
    for number in range(3):
        model(features(number))[0].values().sum().backward()
        if not number:
            for sums in local(model.fused_optimizer.state_dict())["state"].values():
                next(iter(sums.values()))[0].fill_(100)
    sums = local(model.fused_optimizer.state_dict())["state"]
    shared, other = (next(iter(each.values()))[0] for each in sums.values())
    dist.all_reduce(least := other.min(), dist.ReduceOp.MIN)
    assert shared.min() >= 100 > least

    found = []
    for library in (opforge.torchrec, embeddingbag):
        model = with_positions(library.EmbeddingBagCollectionSharder(ADAGRAD))
        model(jagged(*batch(0, 5))).values().square().sum().backward()
        grads = [p.grad for name, p in model.named_parameters() if "position" in name]
        found.append([local(model.state_dict()), grads])
    assert any(grad is not None and grad.any() for grad in grads)
    assert_close(*found)
    passed("wrappers")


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
        empty_shards,
        the_planner,
        a_pooling,
        mixed_plans,
        host_tables,
        refusals,
        wrappers,
        *sharded_loops.CASES,
        *sharded_resumes.CASES,
    ):
        try:
            cases()
        except Exception:
            if WORLD > 1:  # The other rank would wait.
                raise
            traceback.print_exc(limit=-8)
    dist.destroy_process_group()

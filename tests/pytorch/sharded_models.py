"""Small TorchRec models and batches, for a rank whose arguments are a device type and a folder."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import embedding, embeddingbag, sharding_plan
from torchrec.distributed.types import ShardingPlan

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


def passed(case):
    if RANK == 0:
        print(f"passed: {case}", flush=True)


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


def whole(model):
    """Each table's weights, as its state_dict has them."""
    found = {}
    for key, weights in model.state_dict().items():
        found[key.split(".")[2]] = full = torch.zeros(weights.size(), device=DEVICE)
        for shard in weights.local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
            full[row : row + rows, column : column + columns] = shard.tensor
        dist.all_reduce(full)
    return {name: full.cpu() for name, full in found.items()}


def train(model, *seeds):
    for seed in seeds:
        model(jagged(*batch(seed, 2, longest=2))).square().sum().backward()
    return model

"""Times a whole step of TorchRec's DLRM, in its train pipeline, on our sharder and the stock one.

    torchrun --standalone --nproc-per-node 1 benchmarks/torchrec_dlrm.py

Both start from the same weights and see the same batches, and their losses and tables must agree.
Ranks that outnumber the GPUs share them, over Gloo: that checks results, and its times mean little.
"""

import argparse
import gc
import itertools
import os
import statistics
import time
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain

import opforge.torchrec
from opforge.bench.workloads import draw_batch, read_workloads

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=16384, help="on each rank")
parser.add_argument("--most-rows", type=int, default=10_000_000, help="of a table")
parser.add_argument("--steps", type=int, default=20, help="in each of five rounds")
arguments = parser.parse_args()

RANK, RANKS, GPUS = (
    int(os.environ["RANK"]),
    int(os.environ["WORLD_SIZE"]),
    torch.cuda.device_count(),
)
DEVICE = torch.device("cuda", RANK % GPUS) if GPUS else torch.device("cpu")
SHIPPED = read_workloads().embedding["dlrm"]
ROWS = tuple(min(rows, arguments.most_rows) for rows in SHIPPED.rows)
CASE = replace(SHIPPED, rows=ROWS, batch=arguments.batch)
NAMES = [f"table{number}" for number in range(len(ROWS))]
OPTIONS = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01, "eps": 1e-4}
DENSE, CHECKED_STEPS = 13, 4


def drawn(seed):
    ids, offsets = draw_batch(CASE, seed * RANKS + RANK, 0.9 + 0.03 * seed)
    generator = torch.Generator().manual_seed(seed * RANKS + RANK)
    values, lengths = (
        torch.tensor(a, dtype=torch.int32) for a in (np.hstack(ids), np.diff(offsets))
    )
    batch = Batch(
        torch.rand(CASE.batch, DENSE, generator=generator),
        torchrec.KeyedJaggedTensor(NAMES, values, lengths=lengths),
        torch.randint(2, (CASE.batch,), generator=generator),
    )
    return batch.pin_memory() if GPUS else batch


def own_tables(model):
    found = [model.state_dict()[key] for key in sorted(model.state_dict()) if "table" in key]
    return [shard.tensor for table in found for shard in table.local_shards()]


def built(library):
    torch.manual_seed(0)
    tables = [
        torchrec.EmbeddingBagConfig(rows, dim, name, feature_names=[name])
        for rows, dim, name in zip(ROWS, CASE.dim, NAMES, strict=True)
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    dlrm = DLRM(bags, DENSE, [512, 256, 128], [1024, 1024, 512, 256, 1], DEVICE)
    sharder = library.EmbeddingBagCollectionSharder(fused_params=OPTIONS)
    ways = {
        name: sharding_plan.table_wise(at % RANKS, compute_kernel="fused")
        for at, name in enumerate(NAMES)
    }
    cuts = sharding_plan.construct_module_sharding_plan(bags, ways, device_type=DEVICE.type)
    for cut in cuts.values() if GPUS else ():  # TorchRec would give each rank a GPU of its own.
        for shard in cut.sharding_spec.shards:
            shard.placement._device = torch.device("cuda", shard.placement.rank() % GPUS)
    plan = ShardingPlan({"model.sparse_arch.embedding_bag_collection": cuts})
    model = DistributedModelParallel(DLRMTrain(dlrm), device=DEVICE, plan=plan, sharders=[sharder])
    torch.manual_seed(RANK)
    for table in own_tables(model):
        table.uniform_(-0.05, 0.05)
    return model


def clock():
    if GPUS:
        torch.cuda.synchronize()
    return time.perf_counter()


def trained(library, batches):
    """The first losses, a sample of the tables after those steps, and a step's time in ms."""
    model = built(library)
    dense = [p for name, p in model.named_parameters() if "embedding_bags" not in name]
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(dense, lr=0.01), DEVICE)
    source = itertools.cycle(batches)
    torch.backends.cuda.matmul.allow_tf32 = False  # It would magnify every difference in rounding.
    losses = torch.stack([pipeline.progress(source)[0] for _ in range(CHECKED_STEPS)])
    sample = torch.cat([table[:: len(table) // 50_000 + 1] for table in own_tables(model)])
    torch.backends.cuda.matmul.allow_tf32, times = True, []
    for _ in range(5):
        start = clock()
        for _ in range(arguments.steps):
            pipeline.progress(source)
        times.append((clock() - start) / max(arguments.steps, 1) * 1e3)
    return losses, sample, statistics.median(times)


if GPUS:
    torch.cuda.set_device(DEVICE)
dist.init_process_group("nccl" if GPUS >= RANKS else "gloo")
batches, results = [drawn(seed) for seed in range(7)], []
for library in (opforge.torchrec, embeddingbag):
    results.append(trained(library, batches))
    gc.collect()
(*ours, our_ms), (*stock, stock_ms) = results
torch.testing.assert_close(ours, stock, rtol=1e-3, atol=2e-4)
apart = [float((a - b).abs().max()) for a, b in zip(ours, stock, strict=True)]
print(
    f"rank {RANK}: opforge {our_ms:.2f} ms, stock {stock_ms:.2f} ms, {stock_ms / our_ms:.2f}x; "
    f"losses within {apart[0]:.1e} and tables within {apart[1]:.1e}"
)
dist.destroy_process_group()

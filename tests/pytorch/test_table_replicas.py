"""Tables inside PyTorch's data-parallel wrappers. The other rank is only pretended."""

import pytest

from tests.needs import need

torch = need("torch")

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import opforge
from opforge.torch import EmbeddingTables
from tests.pytorch.table_support import (
    TABLES,
    WIDTH,
    batch,
    for_each_module,
    module_of,
    same,
    trained,
)


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.gain = tables, torch.nn.Parameter(torch.ones(WIDTH))

    def forward(self):
        return (self.tables(*batch(0)[:2]) * self.gain).sum()


@pytest.fixture
def ranks(request):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=request.param)
    yield
    dist.destroy_process_group()


def replicated(model):
    return DistributedDataParallel(model, init_sync=False)


def sharded(model):
    return fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))


@for_each_module
@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize("how", ["wrapper", "inner model", "FSDP"])
def test_replicas_do_not_train(ranks, kind, how):
    model = Model(module_of(kind, "cpu"))
    before, wrapper = trained(model.tables), (sharded if how == "FSDP" else replicated)(model)
    with pytest.raises(opforge.ArgumentError, match=r"cannot train these tables.*TorchRec"):
        (model if how == "inner model" else wrapper)()
    same(trained(model.tables), before)
    with torch.no_grad():
        model.tables(*batch(0)[:2])


@pytest.mark.parametrize("ranks", [1], indirect=True)
def test_one_rank_is_no_replica(ranks):
    model = Model(module_of("own", "cpu"))
    replicated(model)().backward()
    assert model.tables.step == 1


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_tables_without_an_optimizer_may_be_replicated(ranks):
    model = Model(EmbeddingTables(opforge.load("std.tables").op(), TABLES, seed=0))
    replicated(model)().backward()
    assert model.tables.weight_0.grad.any()

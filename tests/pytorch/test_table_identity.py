"""A module goes on with the tensors that it has now, and a saved graph with no other module."""

import copy
import itertools
import pickle

import pytest

from opforge import ArgumentError
from opforge.torch import tables
from tests.needs import need
from tests.pytorch.table_support import (
    batch,
    for_each_module,
    module_of,
    on_each_device,
    same,
    torch,
    train,
    trained,
)

NAMES = {"own": ("weight_0", "step"), "drop-in": ("weights_uvm", "iter")}
MOVES = {
    "shared": lambda module, name: getattr(module, name).share_memory_(),
    "data": lambda module, name: setattr(t := getattr(module, name), "data", t.clone()),
    "attribute": lambda module, name: setattr(module, name, getattr(module, name).clone()),
}


def pair(kind, device, placement):
    modules = [module_of(kind, device, placement=placement) for _ in range(2)]
    for module in modules:
        train(module, [0], device)
    return modules


@for_each_module
@on_each_device
@pytest.mark.parametrize("placement", ["host", "cached"])
@pytest.mark.parametrize("move", MOVES)
def test_a_host_table_follows_its_tensor(kind, device, placement, move):
    (module, still), (ids, offsets, grad) = pair(kind, device, placement), batch(1, device)
    y = module(ids, offsets)
    MOVES[move](module, NAMES[kind][0])
    y.backward(grad)
    train(module, [2], device), train(still, [1, 2], device)
    same(trained(module), trained(still))


def test_cached_rows_are_written_back_to_where_a_kept_tensor_has_moved():
    module, still = pair("own", "cpu", "cached")
    kept = module.weight_0
    train(module, [1], "cpu"), train(still, [1], "cpu")
    kept.share_memory_()
    same(trained(module), trained(still))
    train(module, [2], "cpu")
    kept.data = torch.zeros_like(kept)
    with pytest.raises(ArgumentError, match="kept from before"):
        module.flush()


@for_each_module
@pytest.mark.parametrize("through", ["attribute", "data"])
def test_the_step_may_be_assigned(kind, through):
    (module, filled), name = pair(kind, "cpu", "device"), NAMES[kind][1]
    seven = torch.full_like(getattr(module, name), 7)
    setattr(*((module, name) if through == "attribute" else (getattr(module, name), "data")), seven)
    getattr(filled, name).fill_(7)
    train(module, [1], "cpu"), train(filled, [1], "cpu")
    same(trained(module), trained(filled))
    assert trained(module)[1] == 8


def test_a_functional_call_reads_other_host_tables_and_leaves_the_module_alone():
    (module, still), other = pair("own", "cpu", "cached"), module_of("own", "cpu")
    given = batch(1)[:2]
    with torch.no_grad():
        same(torch.func.functional_call(module, dict(other.state_dict()), given), other(*given))
    train(module, [1], "cpu"), train(still, [1], "cpu")
    same(trained(module), trained(still))


def test_a_parameter_s_buffer_may_be_assigned():
    module, told = pair("own", "cpu", "device")
    module.parameter_lr = torch.tensor(0.5)
    told.set(lr=0.5)
    assert module.hyperparameters == told.hyperparameters
    train(module, [1], "cpu"), train(told, [1], "cpu")
    same(trained(module), trained(told))


@pytest.mark.parametrize("name", ["weight_0", "step"])
@pytest.mark.parametrize("value", [torch.zeros(3), None])
def test_a_tensor_of_another_form_is_refused_before_anything_changes(name, value):
    module, still = pair("own", "cpu", "cached")
    with pytest.raises(ArgumentError, match=f"{name} must be a plain tensor of"):
        setattr(module, name, value)
    same(trained(module), trained(still))


@for_each_module
@pytest.mark.parametrize("placement", ["device", "cached"])
def test_safetensors_saves_and_loads_a_model(kind, placement, tmp_path):
    safetensors, path = need("safetensors.torch"), str(tmp_path / "model.safetensors")
    module, resumed = pair(kind, "cpu", placement)
    train(module, [1], "cpu")
    safetensors.save_model(torch.nn.Sequential(module), path)
    safetensors.load_model(torch.nn.Sequential(resumed), path)
    train(module, [2], "cpu"), train(resumed, [2], "cpu")
    same(trained(resumed), trained(module))


@for_each_module
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_on_its_own(kind, copied):
    module, still = pair(kind, "cpu", "cached")
    train(twin := copied(module), [1], "cpu")
    same(trained(module), trained(still))
    train(still, [1], "cpu")
    same(trained(twin), trained(still))


def first_of_its_process(monkeypatch, kind):
    monkeypatch.setattr(tables, "_HANDLES", map("first{}".format, itertools.count()))
    return module_of(kind, "cpu", "std.sgd").requires_grad_(False)


@for_each_module
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_with_no_other_module(monkeypatch, kind, strict):
    module, given = first_of_its_process(monkeypatch, kind), batch(0)[:2]
    program = torch.export.export(module, given, strict=strict).module()
    same(program(*given), module(*given))
    assert module._tables.unique_handle in program.code
    other = first_of_its_process(monkeypatch, kind)
    assert other._tables.handle not in program.code
    assert other._tables.unique_handle not in program.code


def test_equal_runs_compile_equal_graphs_which_inductor_can_cache(monkeypatch):
    texts = []

    def backend(graph, _):
        texts.append(graph.code)
        return graph

    for _ in range(2):
        torch.compiler.reset()
        module = first_of_its_process(monkeypatch, "drop-in")
        torch.compile(module, backend=backend, fullgraph=True)(*batch(0)[:2])
    assert len(texts) == 2 and texts[0] == texts[1]

"""What a `state_dict` carries, and which ones the table modules take."""

import copy
import io
from pathlib import Path

import pytest

from tests.needs import need

torch = need("torch")

import opforge
from opforge.compat import fbgemm
from opforge.torch import EmbeddingTables
from tests.pytorch.table_support import (
    TABLES,
    batch,
    close,
    for_each_module,
    module_of,
    on_each_device,
    same,
    train,
    trained,
    weights_of,
)
from tests.pytorch.test_fbgemm_tables import make

DATA = Path(__file__).parents[1] / "data"
SQUARES = """optimizer mine(lr) {
  state h: f32 = 0
  h' = h + mean(d: g[d]^2)
  w'[d] = w[d] - lr * g[d] / (sqrt(h') + 1e-8)
}"""
REWORDED = SQUARES.replace("h + mean(d: g[d]^2)", "mean(d: g[d] * g[d]) + h")
ROOTS = SQUARES.replace("h + mean(d: g[d]^2)", "sqrt(h^2 + mean(d: g[d]^2))").replace(
    "sqrt(h')", "h'"
)
DROP_INS = {
    "adam": {"optimizer": fbgemm.OptimType.ADAM},
    "counter": {
        "weight_decay": 0.1,
        "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
        "counter_based_regularization": fbgemm.CounterBasedRegularizationDefinition(
            fbgemm.CounterWeightDecayMode.DECOUPLE,
            counter_halflife=2,
            learning_rate_mode=fbgemm.LearningRateMode.TAIL_ID_LR_INCREASE,
            max_counter_update_freq=3,
        ),
    },
    "spec": {
        "optimizer": "std.rowwise_adagrad_counter",
        "optimizer_options": {"lr_mode": "tail_increase", "max_count_period": 3},
    },
}


def write_into(module, saved):
    """As `torch.distributed.checkpoint.load` does."""
    for key, tensor in module.state_dict().items():
        tensor.copy_(saved[key])


@pytest.mark.parametrize("name", DROP_INS)
def test_the_drop_in_goes_on_from_a_state_dict_without_metadata(name):
    """These were written before there was any, with the weights of the step that followed."""
    saved = need("safetensors.torch").load_file(DATA / "drop-in-state-dicts-1.safetensors")
    module = make("cpu", **DROP_INS[name])
    prefix = f"{name}."
    module.load_state_dict({k.removeprefix(prefix): t for k, t in saved.items() if prefix in k})
    train(module, [3], "cpu")
    close(module.weights_host, saved[f"{name}-next"])
    assert module.iter == 4


@on_each_device
@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("how", ["file", "tensors alone", "in place", "rolled back"])
def test_the_drop_in_resumes_at_its_step(device, name, how):
    module, resumed = (make(device, **DROP_INS[name]) for _ in range(2))
    train(module, range(3), device)
    train(resumed, range(5 * (how == "rolled back")), device)
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    if how in ("in place", "rolled back"):
        write_into(resumed, saved)
    else:
        resumed.load_state_dict(saved if how == "file" else dict(saved))
    for each in (module, resumed):
        train(each, [3], device)
    same(trained(resumed), trained(module))


@on_each_device
def test_the_drop_in_resumes_its_stochastic_rounding(device):
    options = {"weights_precision": fbgemm.SparseType.FP16, "stochastic_rounding": True}
    modules = []
    with torch.random.fork_rng():
        for seed in range(2):
            torch.manual_seed(seed)
            modules.append(make(device, **options))
    train(modules[0], range(2), device)
    modules[1].load_state_dict(copy.deepcopy(modules[0].state_dict()))
    for each in modules:
        train(each, [2], device)
    same(*map(trained, modules))


@on_each_device
@pytest.mark.parametrize("then", ["nothing", "move", "load of nothing"])
def test_a_load_in_place_is_taken_up(device, then):
    saved, module = module_of("own", device), module_of("own", device)
    saved.set(lr=0.25)
    write_into(module, saved.state_dict() | {"seed": torch.tensor(8)})
    if then == "move":
        module.to(device)
    elif then == "load of nothing":
        module.load_state_dict({}, strict=False)
    assert (module.hyperparameters["lr"], module.state_dict()["seed"]) == (0.25, 8)
    module.set(lr=0.1)
    plain = module_of("own", device)
    for each in (module, plain):
        train(each, [0], device)
    same(trained(module), trained(plain))


@on_each_device
def test_averaging_all_buffers_gives_a_model_that_runs_and_saves(device):
    module, seen = module_of("own", device, placement="cached"), []
    averaged = torch.optim.swa_utils.AveragedModel(
        module, avg_fn=lambda mean, new, _: (mean + new) / 2, use_buffers=True
    )
    for seed in range(2):
        train(module, [seed], device)
        averaged.update_parameters(module)
        seen.append(module.weights[0].clone())
    averaged(*batch(0, device)[:2])
    module.load_state_dict(averaged.module.state_dict())
    close(module.weights[0], sum(seen) / 2)


@for_each_module
def test_state_from_other_equations_is_refused(kind):
    old, reworded, other = (
        module_of(kind, "cpu", opforge.loads(text)) for text in (SQUARES, REWORDED, ROOTS)
    )
    for tensor in old.state_dict().values():
        if tensor.is_floating_point() and tensor.dim():
            tensor.fill_(2)
    reworded.load_state_dict(old.state_dict())
    same(trained(reworded), trained(old))
    before = trained(other)
    with pytest.raises(opforge.CheckpointError, match="other equations"):
        other.load_state_dict(old.state_dict())
    same(trained(other), before)
    weights = {key: t for key, t in old.state_dict().items() if key.startswith("weight")}
    other.load_state_dict(weights, strict=False)
    same(weights_of(other), weights_of(old))


def test_other_equations_that_are_loaded_in_place_block_all_use():
    old, other = (module_of("own", "cpu", opforge.loads(text)) for text in (SQUARES, ROOTS))
    own = copy.deepcopy(other.state_dict())
    write_into(other, old.state_dict())
    for use in (other.state_dict, lambda: other(*batch(0)[:2]), other.cpu):
        with pytest.raises(opforge.CheckpointError, match="other equations"):
            use()
    other.load_state_dict(own)
    same(other.state_dict(), own)


@for_each_module
def test_a_load_that_is_cut_short_blocks_all_use(kind):
    class Interrupting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            if function is torch.Tensor.copy_:
                raise KeyboardInterrupt
            return super().__torch_function__(function, types, arguments, keywords)

    old, module = module_of(kind, "cpu"), module_of(kind, "cpu")
    train(old, [0], "cpu")
    saved, key = old.state_dict(), "state_v_1" if kind == "own" else "state_v_dev"
    with pytest.raises(KeyboardInterrupt):
        module.load_state_dict(saved | {key: saved[key].as_subclass(Interrupting)})
    for use in (module.state_dict, lambda: module(*batch(0)[:2])):
        with pytest.raises(opforge.CheckpointError, match="cut short"):
            use()
    module.load_state_dict(saved)
    same(trained(module), trained(old))


@for_each_module
def test_a_state_dict_of_other_shapes_changes_nothing(kind):
    old, module = module_of(kind, "cpu"), module_of(kind, "cpu")
    train(old, [0], "cpu")
    before, key = trained(module), "state_v_1" if kind == "own" else "state_v_dev"
    with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
        module.load_state_dict(old.state_dict() | {key: torch.zeros(3)})
    same(trained(module), before)


@on_each_device
@pytest.mark.parametrize("name", DROP_INS)
def test_the_drop_in_starts_afresh_after_to_empty(device, name):
    direct = make(device, **DROP_INS[name])
    late = make(device, **DROP_INS[name]).to("meta")
    late._apply(lambda tensor: torch.full_like(tensor, 77, device=device))  # `to_empty`, at worst.
    for weights, given in zip(weights_of(late), weights_of(direct), strict=True):
        weights.copy_(given)
    for each in (direct, late):
        train(each, [0], device)
    same(late.state_dict(), direct.state_dict())


@on_each_device
def test_a_table_that_was_made_frozen_gets_its_state_when_thawed(device):
    plain = module_of("own", device)
    tables = [opforge.Table(*w.shape, init=w, frozen=len(w) == TABLES[0][0]) for w in plain.weights]
    op = opforge.load("std.adam").op(rounding="nearest")
    module = EmbeddingTables(op, tables, device=device, lr=0.1)
    plain.freeze(0)
    for each in (module, plain):
        train(each, [0], device)
        each.thaw(0)
        train(each, [1], device)
    same(trained(module), trained(plain))

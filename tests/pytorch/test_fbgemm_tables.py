"""The drop-in for FBGEMM's training module, against recorded runs and against FBGEMM itself."""

import copy
import dataclasses
import enum
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.needs import need

torch = need("torch")


import opforge
from opforge import cli
from opforge.compat import fbgemm as ours
from opforge.compat.fbgemm import BoundsCheckMode, OptimType, SparseType
from opforge.torch import EmbeddingTables
from tests import fbgemm_cases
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

with np.load(Path(__file__).parents[1] / "data" / "fbgemm-runs.npz") as _file:
    RECORDED = json.loads(str(_file["cases"]))
ENUMS = {
    "optimizer": OptimType,
    "weight_decay_mode": ours.WeightDecayMode,
    "counter_weight_decay_mode": ours.CounterWeightDecayMode,
    "pooling_mode": ours.PoolingMode,
    "weights_precision": SparseType,
    "output_dtype": SparseType,
}
CLASSES = {
    "counter_based_regularization": ours.CounterBasedRegularizationDefinition,
    "cowclip_regularization": ours.CowClipDefinition,
}


@pytest.fixture(scope="module")
def theirs():
    return need("fbgemm_gpu.split_table_batched_embeddings_ops_training")


def make(device, tables=TABLES, library=ours, enums=None, locations=None, **options):
    enums = enums or library
    compute = enums.ComputeDevice["CPU" if device == "cpu" and not locations else "CUDA"]
    locations = locations or ["HOST" if device == "cpu" else "DEVICE"] * len(tables)
    specs = [
        (*shape, enums.EmbeddingLocation[location], compute)
        for shape, location in zip(tables, locations, strict=True)
    ]
    usual = {
        "optimizer": enums.OptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": 0.1,
        "stochastic_rounding": False,
    }
    module = library.SplitTableBatchedEmbeddingBagsCodegen(specs, device=device, **usual | options)
    rng = torch.Generator().manual_seed(0)
    for weights in module.split_embedding_weights():
        weights.copy_(torch.randn(weights.shape, generator=rng))
    return module


def everything(module):
    return module.split_embedding_weights(), module.split_optimizer_states()


def decoded(arguments):
    def value(name, x):
        return CLASSES[name](**decoded(x)) if name in CLASSES else ENUMS[name][x]

    return {n: value(n, x) if n in ENUMS | CLASSES else x for n, x in arguments.items()}


def recorded_module(name, device):
    return make(device, RECORDED[name]["tables"], **decoded(RECORDED[name]["arguments"]))


@on_each_device
@pytest.mark.parametrize("name", fbgemm_cases.NAMES)
def test_recorded_runs(device, name):
    case, module = fbgemm_cases.case(name), recorded_module(name, device)

    def tensor(array):
        return None if array is None else torch.tensor(array, device=device)

    for weights, initial in zip(module.split_embedding_weights(), case.initial, strict=True):
        weights.copy_(tensor(initial))
    for step in case.steps:
        weights = tensor(step.sample_weights)
        if weights is not None:
            weights.requires_grad_()
        output = module(tensor(step.ids), tensor(step.offsets), weights)
        close(output.detach(), tensor(step.output), case.tolerance)
        output.backward(tensor(step.grad_output))
        if weights is not None:
            close(weights.grad, tensor(step.grad_sample_weights))
    states = [[*map(tensor, each)] for each in zip(*case.final_states.values(), strict=True)]
    close(everything(module), ([*map(tensor, case.final)], states), case.tolerance)


def test_signatures_and_options_are_fbgemms(theirs):
    def plain(value):
        return value.name if isinstance(value, enum.Enum) else value

    def signature(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, plain(p.default)) for p in listed if p.kind is not p.KEYWORD_ONLY]

    real, own = (each.SplitTableBatchedEmbeddingBagsCodegen for each in (theirs, ours))
    shared = [name for name in dir(own) if callable(vars(real).get(name)) and name[0] != "_"]
    assert len(shared) >= 16
    for name in ("__init__", *shared):  # An older FBGEMM has fewer arguments.
        expected = signature(getattr(real, name))
        assert signature(getattr(own, name))[: len(expected)] == expected, name
    for name in set(ours.__all__) & set(vars(theirs)):
        real, own = getattr(theirs, name), getattr(ours, name)
        if issubclass(real, enum.Enum):
            assert {m.name: m.value for m in real}.items() <= {m.name: m.value for m in own}.items()
        elif dataclasses.is_dataclass(real):
            assert dataclasses.astuple(real()) == dataclasses.astuple(own())[: len(signature(real))]
    for kind in theirs.SparseType:
        own = SparseType[kind.name]
        assert (own.as_int(), own.as_dtype()) == (kind.as_int(), kind.as_dtype())
        assert (own.bit_rate(), own.is_float()) == (kind.bit_rate(), kind.is_float())


@on_each_device
def test_each_library_resumes_from_the_others_state_dict(theirs, device):
    real, own = make(device, library=theirs), make(device, enums=theirs)
    for source, target in ((real, own), (own, real)):
        train(source, [0], device)
        scratch = {key: x for key, x in real.state_dict().items() if key.startswith("res_")}
        target.load_state_dict(scratch | source.state_dict())
        for module in (source, target):
            module.set_learning_rate(0.25)
            module.update_hyper_parameters({"eps": 0.5, "beta1": 0.1})
            train(module, [1], device)
        close(own.get_optimizer_state(), real.get_optimizer_state())
        close(own.get_all_states(), real.get_all_states())
    assert own.get_learning_rate() == real.get_learning_rate()
    with pytest.raises(RuntimeError, match="D_offsets is"):
        make(device, TABLES[::-1]).load_state_dict(real.state_dict())


@on_each_device
def test_variable_batch_sizes_match_fbgemm(theirs, device):
    sizes, results = [[2, 0, 3], [1, 4, 0]], []
    for library, where in ((theirs, "cpu"), (ours, device)):
        module, (ids, offsets, grad) = make(where, library=library), batch(0, where)
        output = module(ids, offsets, batch_size_per_feature_per_rank=sizes)
        output.backward(grad.flatten())
        results.append((output.detach(), everything(module)))
    close(*results)


@on_each_device
def test_blocks_go_to_the_callers_buffer(device):
    sizes, (ids, offsets, grad) = [[2, 3], [5, 0]], batch(0, device)
    module, plain = make(device), make(device)
    expected = plain(ids, offsets, batch_size_per_feature_per_rank=sizes)
    starts = torch.tensor([[130, 0], [100, 0]], device=device)
    buffer = torch.full((150,), 7.0, device=device)
    output = module(ids, offsets, None, None, sizes, vbe_output=buffer, vbe_output_offsets=starts)
    gathered = torch.cat([output[130:146], output[:124]])
    same(gathered.detach(), expected.detach())
    assert output is buffer and (buffer[124:130] == 7).all()
    for result in (gathered, expected):
        result.backward(grad.flatten())
    same(everything(module), everything(plain))


BAD = {
    "ids": ([1, 99, -4, 3, 7, 6], [0, 2, 3, 4, 6], [1, 3, 6], [0, 1, 1, 2, 3], 3),
    "falling": ([1, 2, 20, 4, 9, 2], [0, 3, 1, 4, 6], [1, 2, 20, 4, 2], [0, 3, 3, 4, 5], 2),
    "outside": ([1, 2, 3, 4, 9, 2], [-1, 2, 99, 4, 6], [1, 2, 3, 4, 9, 2], [0, 2, 6, 6, 6], 3),
    "short": ([1, 2, 3, 4, 1, 2], [1, 1, 2, 3, 4], [1, 2, 3, 4, 1, 2], [1, 1, 2, 3, 6], 1),
    "pruned": ([1, -1, 3, 4, -1, 2], [0, 2, 3, 4, 6], [1, 3, 4, 2], [0, 1, 2, 3, 4], 0),
}


@on_each_device
@pytest.mark.parametrize("case", BAD)
@pytest.mark.filterwarnings("ignore::opforge.OpforgeWarning")
def test_bad_batches_are_mended_in_a_copy(device, case):
    *arrays, count = BAD[case]
    ids, offsets, *mended = (torch.tensor(values, device=device) for values in arrays)
    module, plain, grad = make(device), make(device), batch(0, device)[2][:2]
    outputs = module(ids, offsets), plain(*mended)
    for output in outputs:
        output.backward(grad)
    same((outputs[0].detach(), everything(module)), (outputs[1].detach(), everything(plain)))
    assert [ids.tolist(), offsets.tolist()] == arrays[:2]
    assert (module.bounds_check_warning, plain.bounds_check_warning) == (count, 0)


@pytest.mark.parametrize(
    ("device", "target"),
    [("cpu", None), ("cpu", "gfx942"), pytest.param("cuda", None, marks=pytest.mark.gpu)],
)
@pytest.mark.filterwarnings("ignore:.*bad ids are skipped")
def test_mending_spans_many_blocks(device, target):
    rng, spec = np.random.default_rng(0), opforge.load("std.sgd", target=target)
    module = make(
        device,
        feature_table_map=[0, 1, 1, 0, 1],
        optimizer=spec,
    )
    sizes = ((1300,), (0,), (1,), (2,), (1400,))
    lengths = rng.integers(0, 3, 2703)
    lengths[[5, 2000]] = 300, 2100
    offsets = np.concatenate([[0], lengths.cumsum()])
    ids = rng.integers(-3, 26, offsets[-1]).astype(np.int32)
    for falls in (False, True):
        ids = ids[1:] + 1
        offsets[[1299, 2640]] += 50 * falls
        rising = np.minimum(np.maximum.accumulate(offsets), len(ids))
        rows = np.repeat([23, 7, 7, 23, 7], np.diff(rising[[0, 1300, 1300, 1301, 1303, 2703]]))
        bad = (ids < -1) | (ids >= rows)
        outputs, counts = [], []
        for arrays in ((ids, offsets), (np.where(bad, -1, ids), rising)):
            given = [torch.tensor(array, device=device) for array in arrays]
            outputs.append(module(*given, batch_size_per_feature_per_rank=sizes).detach())
            counts.append(int(module.bounds_check_warning))
        close(*outputs)
        clamped = np.minimum(offsets, len(ids))
        assert counts == [bad.sum() + (clamped != offsets).sum() + (np.diff(clamped) < 0).sum(), 0]


@on_each_device
@pytest.mark.filterwarnings("ignore:.*bad ids are skipped")
def test_a_bad_id_counts_once_however_wide_its_row(device):
    module = make(device, [(5, 8), (5, 1024)], feature_table_map=[0, 1])
    ids = torch.arange(400, device=device) % 8
    module(ids, torch.tensor([0, 200, 400], device=device))
    assert module.bounds_check_warning == 150


@on_each_device
def test_bounds_modes(device, recwarn):
    ids, offsets, _ = batch(0, device)

    def twice(mode):
        module = make(device, bounds_check_mode=mode, table_names=["users", "ads"])
        for _ in range(3):
            module(ids + 100, offsets).cpu()

    twice(BoundsCheckMode.IGNORE)
    twice(BoundsCheckMode.V2_WARNING)
    told = [str(w.message) for w in recwarn if w.category is opforge.OpforgeWarning]
    assert len(told) == 1 and "bad ids are skipped" in told[0]
    assert "users" in told[0] or "ads" in told[0]
    with pytest.raises(opforge.BatchError, match="but table"):
        twice(BoundsCheckMode.FATAL)


@on_each_device
def test_only_updates_advance_the_step(device):
    module, plain = (recorded_module("adam", device) for _ in range(2))
    batches = [batch(seed, device) for seed in range(2)]
    with torch.no_grad():
        module(*batches[0][:2])
    module.eval()(*batches[0][:2])
    outputs = [module.train()(*each[:2]) for each in batches]
    for number in (1, 0):
        outputs[number].backward(batches[number][2])
    train(plain, [1, 0], device)
    same(everything(module), everything(plain))
    assert module.iter == 2 and set(module.get_optimizer_state()[0]) == {"exp_avg", "exp_avg_sq"}


@on_each_device
@pytest.mark.parametrize("how", ["state_dict", "assign", "pickle"])
def test_the_counter_optimizer_resumes(device, how):
    module, resumed = (recorded_module("rowwise_adagrad_counter", device) for _ in range(2))
    resumed.to("meta" if how == "assign" else device)
    train(module, [0, 1], device)
    assert module.state_dict()["max_counter"] == 2
    resumed.load_state_dict(copy.deepcopy(module.state_dict()), assign=how == "assign")
    if how == "pickle":
        resumed = pickle.loads(pickle.dumps(module))
    for each in (module, resumed):
        train(each, [2], device)
    same(resumed.state_dict(), module.state_dict())


@on_each_device
def test_global_decay_acts_only_in_training(device):
    module = make(
        device,
        weight_decay=1.0,
        weight_decay_mode=ours.WeightDecayMode.DECOUPLE_GLOBAL,
        global_weight_decay=ours.GlobalWeightDecayDefinition(),
    )
    ids, offsets, _ = batch(0, device)
    train(module, [0], device)
    module.set_optimizer_step(2)
    stored = pooled(module.split_embedding_weights(), ids, offsets)
    close(module.eval()(ids, offsets).detach(), stored)
    close(module.train()(ids, offsets).detach(), 0.9 * stored)
    assert list(module.get_optimizer_state()[0]) == ["sum", "prev_iter", "iter"]


@on_each_device
def test_a_feature_can_go_without_weight_gradients(device):
    ids, offsets, grad = batch(0, device)
    found = []
    for wanted in (None, torch.tensor([0, 1], dtype=torch.int32, device=device)):
        weights = torch.ones(len(ids), device=device, requires_grad=True)
        make(device)(ids, offsets, weights, wanted).backward(grad)
        found.append(weights.grad)
    assert found[0].all()
    same(found[1], found[0] * (torch.arange(len(ids), device=device) >= offsets[5]))


@on_each_device
def test_no_optimizer_gives_a_sparse_gradient(device):
    module = make(device, [(23, 20), (7, 20)], optimizer=OptimType.NONE)
    tables = [weights.clone().requires_grad_() for weights in module.split_embedding_weights()]
    ids, offsets, _ = batch(0, device)
    module(ids, offsets, total_unique_indices=1).square().sum().backward()
    pooled(tables, ids, offsets).square().sum().backward()
    grad = (module.weights_host if device == "cpu" else module.weights_dev).grad
    assert grad.is_sparse
    close(grad.to_dense(), torch.cat([table.grad for table in tables]))


@on_each_device
def test_a_spec_as_the_optimizer(device):
    options = {"optimizer_options": {"l1": 0.5}, "stochastic_rounding": True}
    module = make(device, optimizer="std.ftrl", **options)
    tables = [opforge.Table(*w.shape, init=w) for w in module.split_embedding_weights()]
    plain = EmbeddingTables(opforge.load("std.ftrl").op(), tables, device=device, lr=0.1, l1=0.5)
    module.update_hyper_parameters({"l2": 2})
    plain.set(l2=2)
    for each in (module, plain):
        train(each, [0, 1], device)
    same(module.split_embedding_weights(), list(plain.weights))
    same(module.get_optimizer_state()[1], {name: each[1] for name, each in plain.state.items()})


def test_a_spec_keeps_its_own_defaults():
    assert make("cpu", optimizer="std.lion")._numbers["b2"] == 0.99
    assert make("cpu", optimizer=opforge.load("std.lion"), beta2=0.999)._numbers["b2"] == 0.999


def test_storage_follows_the_arguments():
    module = make(
        "cpu",
        [(3, 4), (3, 4), (1, 4), (2, 8)],
        weights_precision=SparseType.FP16,
        optimizer=OptimType.PARTIAL_ROWWISE_ADAM,
        optimizer_state_dtypes={"momentum1": SparseType.BF16, "momentum2": SparseType.BF16},
    )
    assert module.weights_physical_offsets == [0, 12, 24, 32]
    assert [(s.dtype, s.dim()) for s in module.split_optimizer_states()[0]] == [
        (torch.bfloat16, 2),
        (torch.bfloat16, 1),
    ]
    module = make("cpu", weights_precision=SparseType.NFP8)
    module.init_embedding_weights_uniform(1, 2)
    assert 1 <= module.weights_host.float().min() < module.weights_host.float().max() <= 2


@on_each_device
def test_empty_tables_and_batches(device):
    module = make(device, [(23, 8), (0, 20)], bounds_check_mode=BoundsCheckMode.IGNORE)
    ids, offsets, grad = batch(0, device)
    output = module(ids, offsets)
    output.backward(grad)
    assert output[:, :8].any() and not output[:, 8:].any()
    before = copy.deepcopy(everything(module))
    assert before[0][1].shape == (0, 20)
    for entries in (1, 5):
        output = module(ids[:0], offsets.new_zeros(entries))
        output.sum().backward()
        assert output.shape == (entries // 2, 28) and not output.any()
    same(everything(module), before)


@on_each_device
def test_managed_tables_train_as_those_on_the_device(device):
    locations = ["MANAGED_CACHING", "MANAGED"]
    module, plain = make(device, locations=locations, prefetch_pipeline=True), make(device)
    views, streams = module.split_embedding_weights(), {}
    for seed in range(3):
        ids, offsets, grad = batch(seed, device)
        output, following = module(ids, offsets), batch(seed + 1, device)[:2]
        if device == "cuda":
            streams["forward_stream"] = torch.cuda.current_stream()
        module.prefetch(*following, **streams)
        output.backward(grad)
    train(plain, range(3), device)
    assert module.cache_stats().hits > 0 and len(module.weights_uvm) == 23 * 8 + 7 * 20
    module.flush()
    same(views, plain.split_embedding_weights())
    train(module, [3], device)
    train(plain, [3], device)
    module.reset_cache_states()
    same(views, plain.split_embedding_weights())


def test_resetting_rows():
    module = make("cpu")
    train(module, [0, 1], "cpu")
    weights, states = copy.deepcopy(everything(module))
    arguments = [5, 6, 2], [0, 2, 3], [1, 0], [0, 1]
    module.reset_embedding_weight_momentum(*map(torch.tensor, arguments))
    for table, rows in ((1, [5, 6]), (0, [2])):
        weights[table][rows] = states[table][0][rows] = 0
    same(everything(module), (weights, states))


@on_each_device
def test_ops_pass_opcheck_and_compile(device):
    module, eager = (recorded_module("adam", device) for _ in range(2))
    train(torch.compile(module, fullgraph=True), [0, 0], device)
    train(eager, [0, 0], device)
    same(module.state_dict(), eager.state_dict())
    check_ops(lambda: train(module, [0], device), {"forward", "update"})


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_graph_advances_the_step():
    module, eager = (recorded_module("adam", "cuda") for _ in range(2))
    ids, offsets, grad = batch(0, "cuda")

    def step():
        module(ids, offsets).backward(grad)

    replay = replayed(step, step)
    for _ in range(2):
        replay()
    train(eager, [0, 0, 0], "cuda")
    same(module.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    "arguments",
    [
        {"optimizer": OptimType.ENSEMBLE_ROWWISE_ADAGRAD},
        {"optimizer": 1.5},
        {"weights_precision": SparseType.INT8},
        {"output_dtype": SparseType.INT8},
        {"pooling_mode": ours.BoundsCheckMode.NONE},
        {"record_cache_metrics": ours.RecordCacheMetrics(True, False)},
        {"gather_uvm_cache_stats": True},
        {"ensemble_mode": ours.EnsembleModeDefinition()},
        {"enable_raw_embedding_streaming": True},
        {"weight_decay_mode": ours.WeightDecayMode.COUNTER},
        {"cowclip_regularization": ours.CowClipDefinition()},
        {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
        {"optimizer_options": {"l1": 1}},
        {"feature_table_map": [0, 0]},
        {"learning_rate": float("nan")},
        {"embedding_table_index_type": torch.int16},
        {"beta1": 0.9, "optimizer": "std.ftrl"},
        {"cache_precision": SparseType.FP16, "locations": ["MANAGED_CACHING"] * 2},
        {
            "gradient_clipping": True,
            "optimizer": Path(__file__).parents[2] / "examples" / "rowwise_adagrad.op",
        },
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments):
    with pytest.raises(opforge.OpforgeError, match=next(iter(arguments))):
        make("cpu", **arguments)


@pytest.mark.parametrize(
    ("mode", "rules", "named"),
    [
        ("COWCLIP", {"cowclip_regularization": {}}, "weight_norm_coefficient"),
        *(
            ("COUNTER", {"counter_based_regularization": {"counter_weight_decay_mode": x}}, "half")
            for x in ("L2", "DECOUPLE")
        ),
    ],
)
def test_defaults_that_do_not_train_are_refused(mode, rules, named):
    arguments = decoded({"weight_decay_mode": mode} | rules)
    with pytest.raises(opforge.ArgumentError, match=named):
        make("cpu", weight_decay=0.1, **arguments)
    if mode == "COUNTER":
        module = make("cpu", **arguments)
        with pytest.raises(opforge.ArgumentError, match=named):
            module.update_hyper_parameters({"weight_decay": 0.1})


@pytest.mark.parametrize(
    ("arguments", "warns"),
    [
        ({"use_experimental_tbe": True}, False),
        ({"uvm_non_rowwise_momentum": True}, True),
        ({"cache_algorithm": ours.CacheAlgorithm.LFU}, True),
        ({"multipass_prefetch_config": ours.MultiPassPrefetchConfig()}, True),
    ],
)
def test_choices_among_fbgemms_kernels_change_no_result(recwarn, arguments, warns):
    module, plain = make("cpu", locations=["MANAGED_CACHING", "DEVICE"], **arguments), make("cpu")
    told = [str(w.message) for w in recwarn if w.category is opforge.OpforgeWarning]
    assert [message.split()[0] for message in told] == [*arguments] * warns
    for each in (module, plain):
        train(each, [0], "cpu")
    same(everything(module), everything(plain))


def test_numpy_integers_are_taken():
    place = ours.EmbeddingLocation.HOST, ours.ComputeDevice.CPU
    specs = np.array([(*shape, *place) for shape in TABLES])
    module = ours.SplitTableBatchedEmbeddingBagsCodegen(
        list(map(tuple, specs)), feature_table_map=np.arange(2), pooling_mode=np.int64(1)
    )
    assert module.weights_host.shape == (23 * 8 + 7 * 20,) and module.max_counter == 1


@on_each_device
@pytest.mark.parametrize(
    "arguments",
    [
        {"optimizer": OptimType.EXACT_SGD, "weights_precision": SparseType.NFP8},
        {
            "optimizer": OptimType.PARTIAL_ROWWISE_ADAM,
            "optimizer_state_dtypes": {"momentum1": SparseType.BF16},
            "beta1": 0.999,
        },
    ],
    ids=["table", "moment"],
)
def test_narrow_storage_keeps_a_small_update_on_average(device, arguments):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = make(device, [(256, 64)], stochastic_rounding=True, **arguments)
    (weights,), states = everything(module)
    narrow, change = (states[0][0], -0.0009) if states else (weights, -0.01)
    narrow.fill_(1)
    module(torch.arange(256, device=device), torch.tensor([0, 256], device=device)).backward(
        torch.full((1, 64), 0.1, device=device)
    )
    assert narrow.float().mean().item() - 1 == pytest.approx(change, rel=0.1)


@on_each_device
def test_evaluation_does_not_age_a_lazy_decay(device):
    spec = opforge.loads("""optimizer fading(lr) {
      state last: i64 = 0
      gamma = if last > 0 then 0.5^(step - last - 1) else 1
      read gamma * w[d]
      last' = step
      w'[d] = gamma * w[d] - lr * g[d]
    }""")
    module, (ids, offsets, _) = make(device, optimizer=spec), batch(0, device)
    train(module, [0], device)
    stored = pooled(module.split_embedding_weights(), ids, offsets)
    for _ in range(3):
        close(module.eval()(ids, offsets).detach(), stored)


def test_forward_refuses_by_name():
    module, (ids, offsets, _) = make("cpu"), batch(0)
    for name, value in {
        "indices": ids.float(),
        "offsets": offsets[1:],
        "per_sample_weights": torch.ones(3),
        "batch_size_per_feature_per_rank": [[1], [2, 3]],
        "hash_zch_identities": ids,
        "vbe_output": torch.ones(3),
    }.items():
        with pytest.raises(opforge.ArgumentError, match=name):
            module(**{"indices": ids, "offsets": offsets, name: value})


@pytest.mark.gpu
def test_the_benchmark_checks_and_times_it(tmp_path):
    flags = f"--rows 23,7 --dim 8,20 --batch 64 --bag 3 --weighted --json {tmp_path / 'run.json'}"
    assert cli.main(["bench", "dropin", *flags.split()]) == 0
    (row,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert row["ms"] == min(row["int32_ms"], row["int64_ms"]) > row["floor_ms"] > 0

"""Converting, fusing, generating, and building kernels ahead."""

import contextlib
import copy
import io
import weakref
from types import SimpleNamespace

import pytest

from tests.needs import need_that

from .fp8_support import BF16, assert_same, compiled, listed, normal, on_each_device, torch
from .model_support import EXPERTS, IDS, error, logits, model_of, transformers

# isort: split
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opforge
from opforge.bundle import builder
from opforge.bundle.model import _fill_cache, _sources
from opforge.bundle.usage import Usage
from opforge.lowering.targets import TARGETS
from opforge.runtime import nvrtc
from opforge.runtime.choose import choose_device
from opforge.runtime.emulator.device import Emulator
from opforge.torch import convert, products, report
from opforge.transformers import capture, generate, graphs

NEAR = 0.15  # Rounding the weights and the activations costs about 0.08.
LAYER = "model.layers.0"
GREEDY = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}
WINDOW = {"sliding_window": 3}
FAR = {"rope_type": "default", "rope_theta": 1e4, "original_max_position_embeddings": 2}
EVERY = EXPERTS | {"num_experts_per_tok": 3}  # So that rounding cannot change the routes.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW | {"num_attention_heads": 8, "num_key_value_heads": 2},
    "ministral": WINDOW,
    "ministral3": {"rope_parameters": FAR | {"llama_4_scaling_beta": 1.0}},
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 0},
    "qwen3": {},
    "mixtral": EVERY,
    "qwen2_moe": EVERY | {"num_experts": 3, "shared_expert_intermediate_size": 192},
    "qwen3_moe": EVERY,
}


@pytest.fixture(scope="module")
def llama():
    return convert(model_of())


@on_each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_fused(family, device):
    plain = model_of(family, **FAMILIES[family])
    model = convert(copy.deepcopy(plain).to(device))
    halves = ["self_attn"] if "num_experts_per_tok" in FAMILIES[family] else ["self_attn", "mlp"]
    assert list(report(model).fused) == [f"{LAYER}.{half}" for half in halves]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused = logits(model)
    assert "aten::neg" not in {event.name for event in profile.events()}  # As the plain one would.
    assert error(fused, logits(plain)) < NEAR
    assert error(fused, logits(convert(model, fuse=False))) < NEAR / 4


@on_each_device
def test_many_tokens_get_a_scale_for_each_row_of_swiglu(device, monkeypatch, tmp_path):
    plain = model_of(mlp_bias=True)
    model = convert(copy.deepcopy(plain).to(device), accumulation="fast")
    by_blocks = logits(model)
    monkeypatch.setattr(opforge.torch.decoder_ops, "MANY_TOKENS", IDS.numel())
    opforge.build_kernels(model, IDS.numel(), bundle=tmp_path)
    with only_from(tmp_path):
        by_rows = logits(model)
    unfused = logits(convert(model, fuse=False))
    assert error(by_rows, logits(plain)) < NEAR
    assert 0 < error(by_rows, by_blocks) < NEAR / 2
    assert error(by_rows, unfused) < NEAR / 4


@on_each_device
def test_generating_eagerly_and_compiled(device):
    plain = model_of()
    model, ids = convert(copy.deepcopy(plain)).to(device), IDS.to(device)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    for rows in (1, 2):  # One row has one position for each step.
        made = model.generate(ids[:rows], attention_mask=mask[:rows], **GREEDY)
        assert_follows(made, plain, mask[:rows])
    if device == "cpu":
        model.forward = compiled(model.forward, device)  # On a GPU, generate does that.
    again = model.generate(ids, attention_mask=mask, cache_implementation="static", **GREEDY)
    assert_follows(again, plain, mask)


def assert_follows(made, plain, mask):
    seen = nn.functional.pad(mask, (0, len(made.logits)), value=1).cpu()
    want = plain(made.sequences.cpu(), seen, seen.cumsum(1) - 1).logits[:, mask.shape[1] - 1 : -1]
    assert error(torch.stack(made.logits, 1), want) < NEAR


class Recording(TorchDispatchMode):
    """Stands for a CUDA graph. It replays ops on the same memory, and no Python between them."""

    def __init__(self):
        super().__init__()
        self.ops, self.changed = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op._opname not in ("_local_scalar_dense", "nonzero"), "it would wait for the GPU"
        self.changed += [(args[0], args[0].clone())] if op._schema.is_mutable else []
        self.ops.append((op, args, kwargs or {}, result := op(*args, **kwargs or {})))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.changed):
            tensor.copy_(before)

    def replay(self):
        for op, args, kwargs, result in self.ops:
            for old, new in zip(listed(result), listed(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@on_each_device
@pytest.mark.parametrize("family", ["mistral", "qwen3_moe"])
def test_generating_in_a_graph(family, device, monkeypatch):
    plain = model_of(family, **FAMILIES[family])
    model, mask, calls = convert(copy.deepcopy(plain).to(device)), torch.ones_like(IDS), []
    if device == "cpu":
        monkeypatch.setattr(graphs, "_check_devices", lambda _: None)
        for name, stand_in in [("CUDAGraph", Recording), ("graph", lambda it: it)]:
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    else:
        model.to(BF16)
    mask[1, :2] = 0
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    made = generate(model, IDS.to(device), attention_mask=mask.to(device), **GREEDY)
    assert_follows(made, plain, mask)
    assert len(calls) == 3  # The prompt, a first step, and the one that is recorded.
    with pytest.raises(opforge.ArgumentError, match="cannot decode with num_beams"):
        generate(model, IDS.to(device), num_beams=2)
    with pytest.raises(opforge.ArgumentError, match=r"needs a StaticCache .* got no cache"):
        capture(model)(input_ids=IDS.to(device))


def test_a_graph_needs_a_gpu(llama):
    for call in (capture, generate):
        with pytest.raises(opforge.ArgumentError, match="on one GPU, and it is on cpu"):
            call(llama)


def test_what_a_fused_layer_would_miss_is_run(llama):
    model, want = copy.deepcopy(llama), logits(llama)
    layer = model.get_submodule(LAYER)
    for name in ("input_layernorm", "self_attn.k_proj", "mlp", "mlp.act_fn", "mlp.down_proj"):
        with layer.get_submodule(name).register_forward_hook(lambda _, inputs, y: 0 * y):
            assert error(logits(model), want) > NEAR
    assert len(model(IDS, output_hidden_states=True).hidden_states) == 2
    assert_same(logits(model), want)
    layer.self_attn.v_proj.weight_scale = 0 * layer.self_attn.v_proj.weight_scale
    assert error(zeroed := logits(model), want) > NEAR
    layer.mlp.up_proj = nn.Sequential(layer.mlp.up_proj, nn.ReLU())
    assert error(logits(model), zeroed) > NEAR


def test_a_fused_model_is_copied_loaded_and_freed(llama):
    want, blank = logits(llama), model_of()
    nn.init.zeros_(blank.get_submodule(f"{LAYER}.self_attn.q_proj").weight)
    torch.save(llama, file := io.BytesIO())
    assert_same(logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), want)
    for assign in (False, True):
        model = convert(copy.deepcopy(blank))
        model.load_state_dict(copy.deepcopy(llama.state_dict()), assign=assign)
        assert_same(logits(model), want)
    address = model.get_submodule(f"{LAYER}.self_attn.k_proj").weight.data_ptr()
    assert model.to("cpu").get_submodule(f"{LAYER}.self_attn.k_proj").weight.data_ptr() == address
    layer = weakref.ref(model.get_submodule(LAYER))
    del model
    assert layer() is None


def test_layers_that_fp8_would_break_are_left():
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            names = ("plain", "read", "hooked", "tied", "wide", "named")
            self.parts = nn.ModuleDict({name: nn.Linear(128, 128) for name in names})
            self.twice, self.table = self.parts.plain, nn.Embedding(128, 128)
            self.table.weight = self.parts.tied.weight
            self.parts.hooked.register_forward_hook(lambda _, inputs, y: -y)
            self.parts.wide.double()
            self.encoder = nn.TransformerEncoderLayer(128, 2, 128, batch_first=True)

        def forward(self, x):
            return self.encoder(self.twice(x) @ self.parts.read.weight)

    plain, x = Custom().eval(), normal(0, 2, 5, 128)
    model = convert(copy.deepcopy(plain), skip=["named"])
    assert report(model).converted == ("parts.plain",) and model.twice is model.parts.plain
    reasons = ["forward reads", "hooks", "shares a parameter with table", "float64", "`skip`"]
    reasons += ["reads its weight"] * 3
    for reason, given in zip(reasons, report(model).skipped.values(), strict=True):
        assert reason in given and given in str(report(model))
    with torch.no_grad():
        assert 0 < error(model(x), plain(x)) < NEAR


def test_t5_keeps_the_layers_whose_dtype_it_reads():
    sizes = {"d_model": 128, "d_ff": 192, "d_kv": 32, "num_heads": 4, "num_layers": 1}
    torch.manual_seed(0)
    plain = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, **sizes)
    ).eval()
    model = convert(copy.deepcopy(plain))
    assert {name.rpartition(".")[2] for name in report(model).skipped} == {"wo", "lm_head"}
    got, want = (each(IDS, decoder_input_ids=IDS).logits for each in (model, plain))
    assert 0 < error(got, want) < NEAR


def test_bad_arguments_change_nothing():
    model = nn.Sequential(nn.Linear(128, 128))
    for call, message in [
        (lambda: convert(model, skip=["lm_haed"]), "'lm_haed', which names no module"),
        (lambda: convert(model, accumulation="slow"), "accumulation is 'slow'"),
        (lambda: convert(model[0]), "a lone Linear"),
        (lambda: report(model), "has not been converted"),
        (lambda: opforge.build_kernels(model, 4), "has no FP8 layer"),
        (lambda: opforge.build_kernels(model, 0), "tokens"),
        (lambda: opforge.build_kernels(model, 4, target="sm_90"), "a target needs a bundle"),
    ]:
        with pytest.raises(opforge.ArgumentError, match=message):
            call()
    assert type(model[0]) is nn.Linear


def forget_kernels():
    for file in (products, opforge.torch.decoder_ops, opforge.torch.expert_ops):
        for member in vars(file).values():
            getattr(member, "cache_clear", int)()


@contextlib.contextmanager
def only_from(bundle):
    forget_kernels()
    opforge.use_bundle(bundle, compile=False)
    try:
        yield
    finally:
        opforge.use_bundle()
        forget_kernels()


@on_each_device
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_bundle_holds_all_that_a_model_runs(family, device, tmp_path):
    model = convert(model_of(family, **EVERY)).to(device)
    want = logits(model)
    assert opforge.build_kernels(model, 10, bundle=tmp_path) > 0
    with only_from(tmp_path):
        assert_same(logits(model), want)
        assert logits(model, IDS[:1, :1]).isfinite().all()
        with pytest.raises(opforge.MissingKernelError):
            logits(model, IDS.repeat(4, 4))


@on_each_device
def test_after_building_nothing_is_compiled(device, tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builder, "needs_processes", lambda *_: True)
    monkeypatch.setattr(choose_device(emulate=device == "cpu"), "_modules", {})
    model = convert(nn.Sequential(nn.Linear(128, 128))).to(device)
    forget_kernels()
    assert opforge.build_kernels(model, 16, jobs=1) == 2
    built = set(tmp_path.rglob("*"))
    model(normal(0, 9, 256).to(device)[:, :128])
    assert built and set(tmp_path.rglob("*")) == built


def test_other_processes_compile_what_a_gpu_would(tmp_path, monkeypatch):
    """A GPU's binaries have a line table, and a bundle's have none."""

    def load(source):
        cached.append(nvrtc.loadable(source).cached)

    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builder, "needs_processes", lambda *_: True)
    cached, card = [], SimpleNamespace(target=TARGETS["sm_90"], gpu=0, compile=load)
    op = opforge.load("std.gemm", target="sm_90").op()
    source = op._sources(op._resolve("sm_90"), card.target)[0]
    assert _fill_cache([(card, source)], jobs=1) == 1 and cached == [True]


def test_devices_of_one_kind_share_their_modules():
    op = opforge.load("std.quantize_row", emulate=True).op()
    usage = Usage(shapes=[(range(1, 17), range(128, 129))])
    needed = [(op, Emulator(TARGETS["sm_90"]), usage) for _ in range(2)]
    assert len(_sources(needed)) == len(_sources(needed[:1])) > 0


def test_a_real_model_keeps_its_meaning():
    """A sentence encoder, since the emulator would take minutes for a language model."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        plain = transformers.AutoModel.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        need_that(False, f"the model {name}")
    words = tokenizer("A kernel multiplies two matrices.", return_tensors="pt")
    model = convert(copy.deepcopy(plain))
    assert len(report(model).converted) == 37
    with torch.no_grad():
        got, want = (each(**words).last_hidden_state.mean(1) for each in (model, plain))
    assert 0.99 < torch.cosine_similarity(got, want) < 1

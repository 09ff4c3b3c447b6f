"""Loading and saving FP8 checkpoints."""

import copy
import json

import pytest

from tests.needs import need, need_installed

from .fp8_support import E4M3, assert_same, on_each_device, torch
from .model_support import (
    EXPERTS,
    FP8,
    LAYOUTS,
    compressed,
    configure,
    error,
    logits,
    model_of,
    publish,
    tensors_in,
    transformers,
)

# isort: split
import opforge
from opforge.torch import FP8Experts, FP8Linear, convert, fp8_buffers, report
from opforge.transformers import load

NEAR = 0.09  # Rounding the activations costs about 0.05.
DOWN = "model.layers.0.mlp.down_proj"


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def assert_saved_as_it_came(model, folder):
    model.save_pretrained(again := folder / "again")
    saved, first = tensors_in(again), tensors_in(folder)
    assert saved.keys() == first.keys() and settings_in(again) == settings_in(folder)
    assert_same([saved[key] for key in first], list(first.values()))


@on_each_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_loads_fuses_and_is_saved_as_it_came(layout, device, tmp_path):
    reference = publish(tmp_path, layout, model_of(tie_word_embeddings=layout == "block"))
    model = load(tmp_path).to(device)
    assert 0 < error(logits(model), logits(reference)) < NEAR
    assert len(report(model).converted) == 7 and len(report(model).fused) == 2
    assert_same(model.get_submodule(DOWN).weight.cpu(), tensors_in(tmp_path)[f"{DOWN}.weight"])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (layout == "block")
    assert_saved_as_it_came(model, tmp_path)


@on_each_device
@pytest.mark.parametrize(
    ("family", "layout"), [("mixtral", "channel"), ("qwen3_moe", "block"), ("mixtral", "static")]
)
def test_a_mixture_of_experts_loads_and_is_saved_as_it_came(family, layout, device, tmp_path):
    every = EXPERTS | {"num_experts_per_tok": 3}  # So that rounding cannot change the routes.
    reference = publish(tmp_path, layout, model_of(family, **every))
    model = load(tmp_path).to(device)
    assert isinstance(model.model.layers[0].mlp.experts, FP8Experts)
    assert 0 < error(logits(model), logits(reference)) < NEAR
    assert_saved_as_it_came(model, tmp_path)


@pytest.mark.parametrize("layout", ["block", "static"])
def test_each_method_may_use_the_names_of_the_other(layout, tmp_path):
    def rename(tensors):
        for key in list(tensors):
            tensors[key.removesuffix("_inv")] = tensors.pop(key)

    reference = publish(tmp_path, layout, model_of(), edit=rename)
    blocks = compressed("block", "group", True)
    blocks["config_groups"]["group_0"]["weights"]["block_structure"] = [128, 128]
    older = {"quant_method": "fp8", "activation_scheme": "static"}
    configure(tmp_path, blocks if layout == "block" else older)
    assert error(logits(load(tmp_path)), logits(reference)) < NEAR


def test_ignored_modules_biases_and_a_base_model(tmp_path):
    reference = publish(tmp_path, "channel", model_of("qwen2"), ignored=["o_proj"])
    model = load(tmp_path, attn_implementation="eager", use_cache=False)
    assert type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    assert error(logits(model), logits(reference)) < NEAR
    base = load(tmp_path, model_class=transformers.AutoModel, dtype=torch.bfloat16, fuse=False)
    assert {weight.dtype for weight in base.parameters()} == {torch.bfloat16}
    assert base.layers[0].mlp.up_proj.weight.dtype == E4M3 and not report(base).fused


@pytest.mark.parametrize("fuse", [True, False])
def test_static_scales_and_bounds_are_obeyed(fuse, tmp_path):
    def shrink(tensors):
        tensors[f"{DOWN}.input_scale"] = tensors[f"{DOWN}.input_scale"] / 256

    reference = publish(tmp_path / "static", "static", model_of(), edit=shrink)
    down = reference.get_submodule(DOWN)
    down.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(-1 / 16, 1 / 16))
    assert error(logits(load(tmp_path / "static", fuse=fuse)), logits(reference)) < NEAR
    reference = publish(tmp_path, "fbgemm", model_of())
    configure(tmp_path, LAYOUTS["fbgemm"] | {"activation_scale_ub": 0.5})
    for name, layer in reference.named_modules():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(-0.5, 0.5))
    assert error(logits(load(tmp_path, fuse=fuse)), logits(reference)) < NEAR


def test_a_layer_whose_weight_is_read_is_dequantized(tmp_path):
    reference = publish(
        tmp_path, "channel", model_of("mamba", state_size=4), ignored=["A_log", "s"]
    )
    model = load(tmp_path)
    name = "backbone.layers.0.mixer.dt_proj"
    assert "reads its weight, so it was dequantized" in report(model).skipped[name]
    assert_same(model.get_submodule(name).weight, reference.get_submodule(name).weight)
    assert error(logits(model), logits(reference)) < NEAR


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight_scale", None, "lacks .*down_proj.weight_scale"),
        ("input_scale", None, "lacks .*down_proj.input_scale"),
        ("weight", None, "scales for .*down_proj, but no weight"),
        (
            "weight_scale",
            torch.ones(3),
            r"down_proj.weight_scale has shape \(3,\); expected \(1,\)",
        ),
        ("weight_scale", torch.tensor([torch.nan]), "down_proj.weight_scale holds nan"),
        ("input_scale", torch.zeros(1), "down_proj.input_scale holds 0"),
        ("weight", torch.ones(128, 192), "down_proj.weight is F32; expected F8_E4M3"),
        ("weight", torch.ones(192, 128).to(E4M3), r"down_proj.weight has shape \(192, 128\)"),
    ],
)
def test_a_bad_tensor_is_named(key, value, message, tmp_path):
    def edit(tensors):
        del tensors[f"{DOWN}.{key}"]
        tensors.update({} if value is None else {f"{DOWN}.{key}": value})

    publish(tmp_path, "static", model_of(), edit=edit)
    with pytest.raises(opforge.ArgumentError, match=message):
        load(tmp_path)


def test_other_schemes_are_named(tmp_path):
    publish(tmp_path, "channel", model_of())
    weights_only, integers = compressed("channel", "token", True), compressed("channel", "token", 1)
    weights_only["config_groups"]["group_0"]["input_activations"] = None
    integers["config_groups"]["group_0"]["weights"]["type"] = "int"
    for settings, message in [
        (None, "is not quantized"),
        ({"quant_method": "awq"}, "quant_method = 'awq'"),
        (FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size = \[1, 32\]"),
        (FP8, "weight_scale has shape .* for each block"),
        (weights_only, "input_activations = None"),
        (integers, "weights.type = 'int'"),
        (compressed("group", "token", True), "strategy = 'group'"),
        (LAYOUTS["channel"] | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
    ]:
        configure(tmp_path, settings)
        with pytest.raises(opforge.ArgumentError, match=message):
            load(tmp_path)


def test_gfx942_gets_fnuz_and_saves_the_same_bits(tmp_path, monkeypatch):
    reference = publish(tmp_path, "mistral", model_of())
    monkeypatch.setattr(fp8_buffers, "format_on", lambda _: torch.float8_e4m3fnuz)
    model = load(tmp_path)
    down = model.get_submodule(DOWN)
    assert down.weight.dtype == torch.float8_e4m3fnuz
    assert_same(down.dequantized(), reference.get_submodule(DOWN).weight)
    assert down.input_scale == 2 * tensors_in(tmp_path)[f"{DOWN}.activation_scale"]
    assert_saved_as_it_came(model, tmp_path)
    codes = torch.arange(256, dtype=torch.uint8).view(E4M3)[None]
    every = FP8Linear.from_quantized(codes, torch.ones(1)).dequantized()
    torch.testing.assert_close(every, codes.float(), rtol=0, atol=0, equal_nan=True)


GPT2 = {"n_inner": 192, "bos_token_id": 0, "eos_token_id": 0}


@pytest.mark.parametrize(("family", "more"), [("qwen2", {}), ("mixtral", EXPERTS), ("gpt2", GPT2)])
def test_a_converted_model_is_read_back(family, more, tmp_path):
    need_installed("compressed_tensors")
    plain = model_of(family, **more)
    model = convert(copy.deepcopy(plain, {id(plain.config): plain.config}), skip=["0.*.[oc]_proj"])
    model.save_pretrained(tmp_path)
    assert not hasattr(plain.config, "quantization_config")
    loaded = load(tmp_path)
    assert report(loaded).converted == report(model).converted
    assert error(logits(loaded), logits(model)) < 1e-3 * (family == "gpt2") + 1e-30
    assert error(logits(type(plain).from_pretrained(tmp_path)), logits(plain)) < 2 * NEAR


def test_layers_swapped_by_hand_are_not_saved_as_plain_ones(tmp_path):
    model = model_of()
    model.set_submodule(DOWN, FP8Linear(model.get_submodule(DOWN)))
    with pytest.raises(opforge.ArgumentError, match=r"Call opforge\.torch\.convert"):
        model.save_pretrained(tmp_path)
    convert(model, skip="*").save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert report(loaded).converted == (DOWN,)
    assert_same(logits(loaded), logits(model))


def test_a_model_that_accelerate_has_placed_is_fused(tmp_path):
    accelerate, plain = need("accelerate"), model_of()
    want = logits(convert(copy.deepcopy(plain)))
    places = {"model": "cpu", "lm_head": "cpu"}
    model = convert(accelerate.dispatch_model(plain, places, force_hooks=True))
    assert len(report(model).fused) == 2 and hasattr(model.get_submodule(DOWN), "_hf_hook")
    assert_same(logits(model), want)
    model.save_pretrained(tmp_path)
    assert_same(logits(load(tmp_path, device_map="cpu")), want)
    with pytest.raises(opforge.ArgumentError, match="cannot be offloaded"):
        load(tmp_path, device_map=places | {"model": "disk"})

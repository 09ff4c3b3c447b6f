"""Tiny language models, and checkpoints of them in the layouts that FP8 models are published in."""

import json

from tests.needs import need

from .fp8_support import E4M3, torch

transformers = need("transformers")
safetensors = need("safetensors.torch")

IDS = torch.tensor([[1, 7, 3, 9, 4], [2, 8, 8, 5, 6]])
# All models have these sizes and are in f32, so that they share their kernels.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3, "moe_intermediate_size": 192}


def compressed(weights, activations, dynamic):
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": common | {"strategy": weights, "dynamic": False},
        "input_activations": common | {"strategy": activations, "dynamic": dynamic},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
LAYOUTS = {
    "channel": compressed("channel", "token", True),
    "static": compressed("tensor", "tensor", False),
    "block": FP8,
    "mistral": FP8 | {"activation_scheme": "static", "weight_block_size": None},
    "fbgemm": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
}


def model_of(family="llama", **settings):
    """No weight is left at 0 or 1, and attention is sharp enough for positions to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | {"pad_token_id": 0} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        spread = 0.3 if weight.dim() == 1 or "embed" in name else weight.shape[-1] ** -0.5
        weight.data.normal_("norm" in name, spread)
    return model


def _stored(layout, weight):
    """A layer's tensors by their suffixes, and the weights that they stand for."""
    if layout == "block":
        scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        scale = scale * torch.arange(1, scale.numel() + 1).view_as(scale) ** 2
        full = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        full = full[: weight.shape[0], : weight.shape[1]]
    else:
        top = weight.abs().amax(1, True) if layout in ("channel", "fbgemm") else weight.abs().max()
        scale = full = (top / 448).bfloat16()
    given = torch.tensor(16 / 448).bfloat16()
    extras = {
        "block": {"weight_scale_inv": scale},
        "mistral": {"weight_scale_inv": scale, "activation_scale": given},
        "static": {"weight_scale": scale[None], "input_scale": given[None]},
    }.get(layout, {"weight_scale": scale})
    values = (weight / full).clamp(-448, 448).to(E4M3)
    return {"weight": values} | extras, values.float() * full


def publish(folder, layout, model, ignored=(), edit=lambda tensors: None):
    """Writes two shards, and gives an unquantized model with the same values."""
    model.save_pretrained(folder)
    tensors, plain = {}, safetensors.load_file(folder / "model.safetensors")
    for key, weight in plain.items():
        stem = key.removesuffix(".weight")
        if weight.dim() == 2 and not stem.endswith(("embed_tokens", "lm_head", ".gate", *ignored)):
            parts, plain[key] = _stored(layout, weight)
            tensors |= {f"{stem}.{suffix}": tensor for suffix, tensor in parts.items()}
        else:
            tensors[key] = weight
    safetensors.save_file(plain, folder / "plain.safetensors")
    (folder / "plain.safetensors").replace(folder / "model.safetensors")
    reference = type(model).from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    edit(tensors)
    files = {key: f"part-{at % 2}.safetensors" for at, key in enumerate(tensors)}
    for file in set(files.values()):
        shard = {key: tensors[key].clone() for key in tensors if files[key] == file}
        safetensors.save_file(shard, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    configure(folder, LAYOUTS[layout])
    return reference


def configure(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {key: tensor for file in files for key, tensor in safetensors.load_file(file).items()}


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(model.device)).logits.float().cpu()


def error(got, want):
    return ((got.float().cpu() - want.float().cpu()).norm() / want.float().norm().cpu()).item()

"""Puts the projections of distilgpt2 in FP8, and reports its perplexity before and after.

    python examples/distilgpt2_fp8.py [TEXT] [--model NAME_OR_FOLDER] [--tokens N] [--device cpu]

It needs the `examples` extra, and downloads the model from Hugging Face. The default text is
Abraham Lincoln's Gettysburg Address (1863), which is in the public domain. On a CPU the generated
kernels run on the emulator, which takes about a minute.
"""

import argparse
import json
from pathlib import Path

import torch
from rich.progress import Progress
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import opforge
from opforge.torch import FP8Linear


def to_fp8(model: nn.Module) -> list[FP8Linear]:
    """Replaces every `Conv1D`, which is a linear layer that stores its weights transposed."""
    layers = []
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(*module.weight.shape, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.T), module.bias
            layers.append(FP8Linear(linear))
            model.set_submodule(name, layers[-1])
    return layers


def perplexity(model: nn.Module, tokens: torch.Tensor) -> float:
    logits = model(tokens[None]).logits[0, :-1]
    return float(nn.functional.cross_entropy(logits.float(), tokens[1:]).exp())


def megabytes(model: nn.Module) -> float:
    return float(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6)


def report(model: nn.Module, tokens: torch.Tensor) -> None:
    print(f"before: perplexity {perplexity(model, tokens):.3f}, {megabytes(model):.0f} MB")
    layers = to_fp8(model)
    if not layers:
        raise ValueError("this model has no Conv1D; expected one of the GPT-2 family")
    with Progress(transient=True) as progress:
        task = progress.add_task("FP8 projections", total=len(layers))
        for layer in layers:
            layer.register_forward_hook(lambda *_: progress.advance(task))
        after = perplexity(model, tokens)
    print(f"after:  perplexity {after:.3f}, {megabytes(model):.0f} MB")
    where = torch.cuda.get_device_name(tokens.device) if tokens.is_cuda else "the CPU emulator"
    print(f"{len(tokens)} tokens; {len(layers)} projections ran as generated kernels on {where}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "text", nargs="?", type=Path, default=Path(__file__).parent / "gettysburg.txt"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=512, help="the most that are read")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        data = options.text.read_bytes()
        text = data.decode(json.detect_encoding(data))
        model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device).eval()
        ids = AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
        ids = ids[: min(max(options.tokens, 0), model.config.max_position_embeddings)]
        if len(ids) < 2:
            raise ValueError(f"a perplexity needs two tokens, and {len(ids)} were read")
        with torch.no_grad():
            report(model, torch.tensor(ids, device=options.device))
    except (OSError, ValueError, opforge.OpforgeError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

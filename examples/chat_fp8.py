"""Turns a small chat model to FP8, reports its perplexity before and after, and has it answer.

    python examples/chat_fp8.py [TEXT] [--model NAME_OR_FOLDER] [--ask QUESTION] [--device cpu]

It needs the `examples` extra, and downloads the model from Hugging Face. The default text is a page
of opforge's manual, which the model cannot have seen. On a CPU the generated kernels run
on the emulator, which takes several minutes.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import opforge
from opforge.torch import convert, report


def losses(when: str, model: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[None]).logits[0, :-1]
    each = torch.nn.functional.cross_entropy(logits.float(), tokens[1:], reduction="none")
    megabytes = model.get_memory_footprint() / 1e6
    print(f"{when}: perplexity {each.mean().exp():.3f}, {megabytes:.0f} MB", flush=True)
    return each


def compare(model: Any, tokens: torch.Tensor) -> None:
    before = losses("before", model, tokens)
    print(report(convert(model)), flush=True)
    rise = losses("after", model, tokens) - before
    doubt = rise.std(correction=0) / len(rise) ** 0.5
    print(f"{rise.mean().expm1():+.1%} on {len(tokens)} tokens; standard error {doubt:.1%}")


def answer(model: Any, tokenizer: Any, question: str, most: int) -> None:
    print(f"> {question}")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        prompt = tokenizer(question, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt.to(model.device), max_new_tokens=most, streamer=streamer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add(
        "text", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs" / "architecture.md"
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--tokens", type=int, default=1024, help="the most of the text that are read")
    add("--ask", default="What is the capital of France?", metavar="QUESTION")
    add("--answer", type=int, default=16, metavar="TOKENS", help="the most that are generated")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        data = options.text.read_bytes()
        text = data.decode(json.detect_encoding(data))
        model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        ids = tokenizer.encode(text, verbose=False)
        ids = ids[: min(max(options.tokens, 0), model.config.max_position_embeddings)]
        if len(ids) < 2:
            raise ValueError(f"a perplexity needs two tokens, and {len(ids)} were read")
        with torch.no_grad():
            compare(model, torch.tensor(ids, device=options.device))
        if options.answer > 0:
            answer(model, tokenizer, options.ask, options.answer)
    except (OSError, ValueError, opforge.OpforgeError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

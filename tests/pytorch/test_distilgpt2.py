"""The FP8 language model example, on a small GPT-2 with random weights."""

import re
import runpy
from pathlib import Path

import pytest

from tests.needs import need

from .fp8_support import on_each_device, torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "distilgpt2_fp8.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    transformers, folder = need("transformers"), tmp_path_factory.mktemp("gpt2")
    vocabulary = {letter: at for at, letter in enumerate("?abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(vocabulary, [], "?", "?", "?").save_pretrained(folder)
    sizes = {"vocab_size": 32, "n_positions": 12, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@on_each_device
def test_perplexity_moves_a_little(folder, device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--model", str(folder), "--device", device])
    runpy.run_path(str(EXAMPLE))["main"]()
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"perplexity ([\d.]+)", printed))
    assert 0 < abs(after / before - 1) < 0.1
    assert "12 tokens; 8 projections" in printed and ("emulator" in printed) == (device == "cpu")

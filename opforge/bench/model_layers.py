"""Decoder layers as transformers runs them, with each side's linear layers and no KV cache."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

from opforge.bench.gemm_peers import fbgemm_ops
from opforge.torch import convert
from opforge.torch.fp8_buffers import format_on

LAYERS = 4  # So that no weight is found in L2.


@dataclass(frozen=True)
class Layers:
    """With random weights, and their input."""

    layers: nn.ModuleList
    x: Tensor
    angles: tuple[Tensor, Tensor]

    @classmethod
    def random(
        cls, width: int, inner: int, heads: int, shared: int, *tokens: int, device: str = "cuda"
    ) -> Self:
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": LAYERS}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared, "vocab_size": 128}
        torch.manual_seed(0)
        with torch.device(device):
            model = LlamaModel(LlamaConfig(**sizes, use_cache=False)).bfloat16().eval()
            x = torch.randn(*tokens, width).bfloat16()
            return cls(model.layers, x, model.rotary_emb(x, torch.arange(tokens[1])[None]))

    def __call__(self, count: int = LAYERS) -> Tensor:
        y = self.x
        with torch.no_grad():
            for layer in list(self.layers)[:count]:
                y = layer(y, position_embeddings=self.angles)
        return y

    def error(self, plain: Self) -> float:
        """Of what the first layer adds to its input."""
        got, want = (each(1).float() - self.x for each in (self, plain))
        return float((got - want).norm() / want.norm())

    def converted(self, **options: Any) -> Self:
        return replace(self, layers=convert(copy.deepcopy(self.layers), **options))

    def with_linears(self, make: Callable[[nn.Linear], nn.Module], compiled: bool) -> Self:
        shared = {id(weight): weight for weight in self.layers.parameters()}
        layers = copy.deepcopy(self.layers, shared)
        for name, module in list(layers.named_modules()):
            if isinstance(module, nn.Linear):
                layers.set_submodule(name, make(module))
        for layer in layers if compiled else ():
            layer.compile(dynamic=False)
        return replace(self, layers=layers)


def peers(compiled: bool) -> dict[str, Callable[[Layers], Layers]]:
    """Each makes its layers from plain ones. FBGEMM's operators leave nothing to compile."""
    torch.compiler.reset()  # Or many shapes would pass its limit, and run uncompiled.
    makers: dict[str, Any] = {"bf16": lambda linear: linear, "torch-fp8": _TorchFP8}
    found: dict[str, Callable[[Layers], Layers]] = {
        name + ", compiled" * compiled: partial(Layers.with_linears, make=make, compiled=compiled)
        for name, make in makers.items()
    }
    if fbgemm_ops():
        found["fbgemm"] = partial(Layers.with_linears, make=_FbgemmFP8, compiled=False)
    return found


def graphed(layers: Layers) -> Callable[[], object]:
    for _ in range(2):
        layers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layers()

    def replay(_owner: Layers = layers) -> None:  # Of the memory that the graph reads.
        graph.replay()

    return replay


class _TorchFP8(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.format = format_on(linear.weight.device)
        self.w, self.sw = map(nn.Buffer, self._quantize(linear.weight.detach()))

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scale = (
            x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(self.format).max
        )
        return (x / scale).to(self.format), scale

    def forward(self, x: Tensor) -> Tensor:
        q, s = self._quantize(x.flatten(0, -2))
        y = torch._scaled_mm(q, self.w.t(), s, self.sw.t(), out_dtype=x.dtype, use_fast_accum=True)
        return y.unflatten(0, x.shape[:-1])


class _FbgemmFP8(_TorchFP8):
    def forward(self, x: Tensor) -> Tensor:
        q, s = torch.ops.fbgemm.quantize_fp8_per_row(x.flatten(0, -2))
        return torch.ops.fbgemm.f8f8bf16_rowwise(q, self.w, s, self.sw).unflatten(0, x.shape[:-1])

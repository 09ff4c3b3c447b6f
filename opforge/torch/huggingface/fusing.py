"""Runs the decoder layers of known families on fused kernels.

A layer keeps its modules and their names, and gets a subclass whose `forward` takes their tensors.
Whatever that would miss, such as a hook, a module that was swapped since or a gradient, makes it
call them.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from opforge.torch.decoder_ops import fp8_norm_mlp, fp8_norm_qkv
from opforge.torch.linear import FP8Linear, output_dtype
from opforge.torch.products import BLOCK
from opforge.torch.surgery import is_patched, is_plain, set_class

# By the name of its file, what holds the size of a family's sliding window.
_WINDOWS: dict[str, str | None] = {"llama": None} | dict.fromkeys(
    ["mistral", "ministral3", "mixtral"], "config"
)
_WINDOWS |= dict.fromkeys(["ministral", "qwen2", "qwen3", "qwen3_moe"], "attention")
_WINDOWS |= {"qwen2_moe": None}
_FILES = {f"transformers.models.{family}.modeling_{family}": family for family in _WINDOWS}
_QKV, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")
_PACKED = ("weight", "weight_scale", "bias")
_FUSED = {
    "self_attn": "RMSNorm and quantizer; one QKV product; rotary embedding",
    "mlp": "residual, RMSNorm and quantizer; SwiGLU with FP8 output; residual in down_proj",
}


class _Unfusable(Exception):
    pass


class _Half(NamedTuple):
    """The attention or the MLP of a layer, with the norm before it, as they were when fused.

    `modules` and `tensors` each have an owner, the name of a member, and what that was. No owner
    means the layer, which would else be in a cycle.
    """

    norm: nn.Module
    block: nn.Module
    linears: tuple[FP8Linear, ...]
    modules: tuple[tuple[nn.Module | None, str, nn.Module], ...]
    tensors: tuple[tuple[nn.Module, str, Tensor | None], ...]
    packed: tuple[Any, ...] = ()

    def learns(self, *inputs: Tensor) -> bool:
        """Whether autograd would record it. The fused ops have no gradient."""
        if not torch.is_grad_enabled():
            return False
        return any(x.requires_grad for x in (*inputs, self.norm.weight, *self.block.parameters()))

    def holds(self, layer: nn.Module, dtype: torch.dtype) -> bool:
        for owner, name, module in self.modules:
            if (layer if owner is None else owner)._modules[name] is not module:
                return False
            if not (_takes(module) if name == "self_attn" else is_plain(module)):
                return False
        for owner, name, tensor in self.tensors:
            if owner._buffers[name] is not tensor:
                return False
        return bool(self.norm.weight.dtype == dtype)


def fuse(model: nn.Module, wanted: bool) -> tuple[dict[str, str], dict[str, str]]:
    """What was fused, and why the rest was not."""
    fused: dict[str, str] = {}
    unfused: dict[str, str] = {}
    for name, layer in model.named_modules():
        original = getattr(layer, "_original", layer.__class__)
        if not original.__name__.endswith("DecoderLayer"):
            continue
        if not wanted:
            set_class(layer, original)
            unfused[name] = "`fuse` is off"
        elif original.__module__ not in _FILES:
            unfused[name] = f"{original.__name__} is of no family that opforge fuses"
        else:
            set_class(layer, _subclass(_Layer, original))
            if _refresh not in layer._load_state_dict_post_hooks.values():
                layer.register_load_state_dict_post_hook(_refresh)
            reasons, prefix = layer._prepare(), f"{name}." * bool(name)
            unfused |= {prefix + half: reason for half, reason in reasons.items()}
            fused |= {prefix + half: what for half, what in _FUSED.items() if half not in reasons}
    return fused, unfused


def _refresh(layer: nn.Module, _: Any) -> None:
    if isinstance(layer, _Layer):
        layer._prepare()


@cache
def _subclass(mixin: type, original: Any) -> type:
    """With the same name, by which transformers knows what must stay on one device."""
    parameters = inspect.signature(original.forward).parameters
    names = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD][2:]
    file = sys.modules[original.__module__]
    members = {"_mixin": mixin, "_original": original, "_arguments": names, "_file": file}
    members |= {"_family": _FILES[file.__name__], "__module__": file.__name__}
    return type(original.__name__, (mixin, original), members)


def _blank(mixin: type, original: type) -> Any:
    return object.__new__(_subclass(mixin, original))


class _Subclass(nn.Module):
    _mixin: type
    _original: Any
    _file: Any  # The Python module that defines it.
    _family: str
    _arguments: list[str]  # Of the original `forward`, after the hidden states.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._mixin, self._original), self.__getstate__()


class _Layer(_Subclass):
    _attention: _Half | None
    _mlp: _Half | None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        x, attention, mlp = hidden_states, self._attention, self._mlp
        if (dtype := x.dtype) != output_dtype(x) or x.dim() != 3:
            return super().forward(x, *args, **kwargs)
        if args:
            kwargs.update(zip(self._arguments, args, strict=False))
        if attention and attention.holds(self, dtype) and not attention.learns(x):
            y, _ = attention.block(hidden_states=x, _fused=attention, **kwargs)
        else:
            y, _ = self.self_attn(hidden_states=self.input_layernorm(x), **kwargs)
        if mlp and mlp.holds(self, dtype) and y.dtype == dtype and not mlp.learns(x, y):
            return _mlp(mlp, y, x)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._attention = self._mlp = None
        super()._apply(fn, recurse)
        self._prepare()
        return self

    def _prepare(self) -> dict[str, str]:
        """Why either half is not fused."""
        reasons = {}
        for name, attribute, find in (
            ("self_attn", "_attention", _attention_of),
            ("mlp", "_mlp", _mlp_of),
        ):
            try:
                setattr(self, attribute, half := find(self))
                if not half.holds(self, half.norm.weight.dtype):
                    reasons[name] = "a module has hooks, or a forward of its own"
            except _Unfusable as reason:
                setattr(self, attribute, None)
                reasons[name] = str(reason)
        return reasons

    def _trace_uses(self, tokens: int) -> set[nn.Module]:
        """Makes the fused calls, on fake tensors, and gives the layers that they stand for."""
        gain, covered = self.input_layernorm.weight, set()
        x = torch.empty(1, tokens, len(gain), dtype=gain.dtype, device=gain.device)
        if (half := self._attention) and half.holds(self, x.dtype):
            angles = x.new_empty(1, tokens, half.block.head_dim)
            _project(half, x, angles, angles)
            covered |= {*half.linears}
        if (half := self._mlp) and half.holds(self, x.dtype):
            _mlp(half, x, x)
            covered |= {*half.linears}
        return covered


class _Attention(_Subclass):
    def forward(self, *args: Any, _fused: _Half | None = None, **kwargs: Any) -> Any:
        """With `_fused`, the hidden states have not been through the layer's norm."""
        if _fused is None:
            return super().forward(*args, **kwargs)
        x, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
        heads, shared = _fused.packed[-2:]
        plain, rotated = _project(_fused, x, *kwargs.pop("position_embeddings"))
        queries, keys = rotated.narrow(1, 0, heads), rotated.narrow(1, heads, shared)
        values, config = plain.narrow(1, heads + shared, shared), self.config
        if self._family == "ministral3":
            queries = queries * self._growth(kwargs["position_ids"]).to(queries.dtype)
        cache, newer = kwargs.pop("past_key_values", None), kwargs.pop("cache", None)
        if (cache := cache if newer is None else newer) is not None:
            more = {"kwargs": kwargs} if "cache" in self._arguments else {}
            keys, values = cache.update(keys, values, self.layer_idx, **more)
        if holder := _WINDOWS[self._family]:
            window = getattr(config if holder == "config" else self, "sliding_window", None)
            kwargs["sliding_window"] = window
        eager = self._file.eager_attention_forward
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
        dropout = self.attention_dropout if self.training else 0.0
        y, weights = attend(
            self, queries, keys, values, mask, dropout=dropout, scaling=self.scaling, **kwargs
        )
        return self.o_proj(y.flatten(2)), weights

    def _growth(self, positions: Tensor) -> Tensor:
        """Of the queries at far positions."""
        keys = ("llama_4_scaling_beta", "original_max_position_embeddings")
        settings = [self.config.rope_parameters.get(key) for key in keys]
        return self._file.get_llama_4_attn_scale(positions, *settings)


def _takes(attention: nn.Module) -> bool:
    """Hooks that see only its result, as transformers' own do, may stay."""
    sees_input = attention._forward_pre_hooks or attention._forward_hooks_with_kwargs
    return not (sees_input or is_patched(attention))


def _project(half: _Half, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    (weight, scale, bias, signs, queries, _), q = half.packed, half.linears[0]
    norm, members = half.norm, half.block._modules
    by_head: tuple[Any, ...] = (None, None, 0.0)
    if "q_norm" in members:
        q_norm = members["q_norm"]
        by_head = q_norm.weight, members["k_norm"].weight, q_norm.variance_epsilon
    if cos.dtype != x.dtype:
        cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return fp8_norm_qkv(
        *(x, norm.weight, norm.variance_epsilon, weight, scale, bias),
        *(q._buffers["input_scale"], q.input_bound, cos, sin, signs, queries, *by_head),
        *(q.accumulation, q.batch_invariant),
    )


def _mlp(half: _Half, x: Tensor, residual: Tensor) -> Tensor:
    (gate, _, down), norm = half.linears, half.norm
    return fp8_norm_mlp(
        *(x, residual, norm.weight, norm.variance_epsilon),
        *[linear._buffers[name] for linear in half.linears for name in _PACKED],
        *(gate._buffers["input_scale"], down._buffers["input_scale"], gate.input_bound),
        *(gate.accumulation, gate.batch_invariant),
    )


def _attention_of(layer: _Layer) -> _Half:
    block = _member(layer, layer, "self_attn", "Attention")
    norm, linears = _member(layer, layer, "input_layernorm", "RMSNorm"), _linears(block, _QKV)
    by_head = [name for name in ("q_norm", "k_norm") if name in block._modules]
    norms = [norm, *(_member(layer, block, name, "RMSNorm") for name in by_head)]
    if len({n.weight.dtype for n in norms}) > 1 or len({n.variance_epsilon for n in norms[1:]}) > 1:
        raise _Unfusable("its norms differ in dtype or epsilon")
    _check_alike(linears, _QKV)
    if linears[0].has_blocks and any(linear.out_features % BLOCK for linear in linears[:2]):
        raise _Unfusable("the blocks of q_proj or k_proj are ragged")
    if not isinstance(block, _Attention):
        set_class(block, _subclass(_Attention, block.__class__))
    packed, head = [_pack(linears, name) for name in _PACKED], block.head_dim
    counts = [linear.out_features // head for linear in linears[:2]]
    places = torch.arange(sum(counts) * head, device=linears[0].weight.device) % head
    signs = torch.where(places < head // 2, -1.0, 1.0).bfloat16()
    for tensor in (*packed, signs):
        if tensor is not None:  # Or a compiled graph would copy it on each replay.
            torch._dynamo.mark_static_address(tensor, guard=False)
    inner = [(block, name, block._modules[name]) for name in (*_QKV, *by_head)]
    modules = ((None, "input_layernorm", norm), (None, "self_attn", block), *inner)
    tensors = tuple(_tensors(linears, (*_PACKED, "input_scale")))
    return _Half(norm, block, linears, modules, tensors, (*packed, signs, *counts))


def _mlp_of(layer: _Layer) -> _Half:
    if "experts" in layer.mlp._modules:
        raise _Unfusable("it is a mixture of experts")
    block, norm_name = _member(layer, layer, "mlp", "MLP"), "post_attention_layernorm"
    norm, linears = _member(layer, layer, norm_name, "RMSNorm"), _linears(block, _MLP)
    if type(block._modules.get("act_fn")) not in (nn.SiLU, SiLUActivation):
        raise _Unfusable("its activation is not SiLU")
    _check_alike(linears[:2], _MLP[:2])
    if _settings(linears[0]) != _settings(linears[2]):
        raise _Unfusable("gate_proj and down_proj have different settings")
    inner = [(block, name, block._modules[name]) for name in (*_MLP, "act_fn")]
    modules = ((None, norm_name, norm), (None, "mlp", block), *inner)
    return _Half(norm, block, linears, modules, tuple(_tensors(linears[:2], ["input_scale"])))


def _member(layer: _Layer, owner: nn.Module, name: str, ending: str) -> nn.Module:
    """It must have the class that the layer's family gives it."""
    member = owner._modules[name]
    kind = getattr(member, "_original", type(member))
    if kind.__module__ != layer._original.__module__ or not kind.__name__.endswith(ending):
        raise _Unfusable(f"{name} is a {kind.__name__}")
    return member


def _linears(block: nn.Module, names: Sequence[str]) -> tuple[FP8Linear, ...]:
    for name in names:
        if type(block._modules[name]) is not FP8Linear:
            raise _Unfusable(f"{name} is no FP8Linear")
    return tuple(block._modules[name] for name in names)


def _settings(linear: FP8Linear) -> tuple[Any, ...]:
    return linear.accumulation, linear.batch_invariant, linear.input_bound


def _check_alike(linears: Sequence[FP8Linear], names: Sequence[str]) -> None:
    """They must quantize their input in one way."""

    def traits(linear: FP8Linear) -> tuple[Any, ...]:
        given, weight = linear.input_scale, linear.weight
        scale = given is not None and (given.is_meta or given.item())
        bias = getattr(linear.bias, "dtype", None)
        return *_settings(linear), linear.has_blocks, weight.device, weight.dtype, bias, scale

    if len(set(map(traits, linears))) > 1:
        raise _Unfusable(f"{', '.join(names)} differ in their input scales, biases or settings")


def _tensors(linears: Sequence[FP8Linear], names: Sequence[str]) -> Iterator[Any]:
    return ((linear, name, linear._buffers[name]) for linear in linears for name in names)


def _pack(linears: Sequence[FP8Linear], name: str) -> Tensor | None:
    """One tensor, of which each layer's becomes a view. If they are such views, none moves.

    All are detached, since `torch.compile` loses track of the sizes of a view's base.
    """
    parts = [linear._buffers[name] for linear in linears]
    if (first := parts[0]) is None:
        return None
    adjacent = all(
        one.untyped_storage() is other.untyped_storage()
        and one.storage_offset() + one.numel() == other.storage_offset()
        for one, other in pairwise(parts)
    )
    if adjacent and all(part.is_contiguous() for part in parts):
        return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride()).detach()
    whole = torch.cat([part.contiguous().view(torch.uint8) for part in parts]).view(first.dtype)
    for linear, part in zip(linears, whole.split(list(map(len, parts))), strict=True):
        linear._buffers.update({name: part.detach()})
    return whole.detach()

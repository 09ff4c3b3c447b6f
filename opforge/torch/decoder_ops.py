"""The two fused halves of a decoder layer, as custom ops."""

from functools import cache

import torch
from torch import Tensor

from opforge.api.spec import loads
from opforge.torch.inference_op import inference_op
from opforge.torch.linear import check_width
from opforge.torch.products import NO_BOUND, Kernel, kernel, multiply, quantizer
from opforge.torch.tensor_call import FLOATS, format_of, rows_of, shaped

# A row is one head of one token. `ahead` and `behind` are x, moved by half a head. The size of a
# block of rows is part of a spec's text.
_ROTARY = """
quantizer rotary(eps = 1e-6) {{
  variant x_format in {{bf16, f16, f32}}
  variant normed in {{false, true}}
  variant one_position in {{false, true}}
  input x[m, n], ahead[m, n], behind[m, n]: x_format
  input cosines[m // {heads}, n], sines[m // {heads}, n], cosine[n], sine[n]: x_format
  input first_half[n]: f32
  input gain[n], other_gain[n]: x_format
  output y[m, n]: x_format
  c[m, n] = if one_position then cosine[n] else cosines[m // {heads}, n]
  s[m, n] = if one_position then sine[n] else sines[m // {heads}, n]
  other[m, n] = if first_half[n] > 0 then -ahead[m, n] else behind[m, n]
  shrink[m] = rsqrt(mean(n: x[m, n]^2) + eps)
  gained[m, n] = x[m, n] * gain[n] * c[m, n] + other[m, n] * other_gain[n] * s[m, n]
  y[m, n] = if normed then gained[m, n] * shrink[m] else x[m, n] * c[m, n] + other[m, n] * s[m, n]
}}
"""


@cache
def _rotary(heads: int, dtype: torch.dtype, normed: bool, one_position: bool) -> Kernel:
    x_format, spec = format_of("hidden_states", dtype, FLOATS), loads(_ROTARY.format(heads=heads))
    return Kernel(spec.op(x_format=x_format, normed=normed, one_position=one_position))


@cache
def _swiglu(
    blocks: bool, bias: torch.dtype | None, static: bool, accumulation: str, batch_invariant: bool
) -> Kernel:
    return kernel(
        "std.swiglu_linear",
        accumulation="precise" if blocks else accumulation,
        w_scales="block" if blocks else "row",
        bias_format=format_of("bias", bias or torch.bfloat16, FLOATS),
        biased=bias is not None,
        static=static,
        batch_invariant=batch_invariant,
    )


def _normed(
    spec: str, inputs: list[Tensor], eps: float, given: Tensor | None, bound: float | None
) -> list[Tensor]:
    run = quantizer(spec, "hidden_states", inputs[0].dtype, static=given is not None)
    inputs = [each.contiguous() for each in inputs]  # As in `quantize`.
    if given is None:
        return run(*inputs, params={"eps": eps, "bound": bound or NO_BOUND})
    return run(*inputs, given, params={"eps": eps})


@inference_op(
    "fp8_norm_qkv(Tensor x, Tensor gain, float eps, Tensor weight, Tensor weight_scale, "
    "Tensor? bias, Tensor? input_scale, float? input_bound, Tensor cos, Tensor sin, "
    "Tensor first_half, Tensor? q_gain, Tensor? k_gain, float head_eps, str accumulation, "
    "bool batch_invariant) -> Tensor[]"
)
def fp8_norm_qkv(
    x: Tensor,
    gain: Tensor,
    eps: float,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    input_bound: float | None,
    cos: Tensor,
    sin: Tensor,
    first_half: Tensor,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    head_eps: float,
    accumulation: str,
    batch_invariant: bool,
) -> list[Tensor]:
    """RMSNorm of `[batch, length, width]`, one product for all heads, and their rotary embedding.

    Each result is `[batch, heads, length, head]` and has every head. The first is not rotated, the
    second serves for queries, and the last for keys. `first_half` is 1 in that half of a head.
    """
    check_width("hidden_states", x, weight)
    (batch, length, _), wide, head = x.shape, weight.shape[0], first_half.shape[0]
    tokens, heads, half, dtype = batch * length, wide // head, head // 2, x.dtype
    a, sa = _normed("std.rmsnorm_quantize", [x.flatten(0, 1), gain], eps, input_scale, input_bound)
    padded = x.new_empty(tokens * wide + 2 * head)  # So that moved views lie inside it.
    y = padded.as_strided((tokens, wide), (wide, 1), head)
    multiply(a, sa, weight, weight_scale, bias, dtype, accumulation, batch_invariant, out=y)

    rows = (tokens * heads, head), (head, 1)
    inputs = [padded.as_strided(*rows, head + by) for by in (0, half, -half)]
    if one_position := bool(cos.numel() == head):
        inputs += [cos.flatten(), sin.flatten(), first_half]
    else:
        inputs += [
            *(t.expand(batch, length, head).contiguous().flatten(0, 1) for t in (cos, sin)),
            first_half,
        ]
    rotate = _rotary(int(heads), dtype, q_gain is not None, one_position)
    if q_gain is None or k_gain is None:
        rotated = rotate(*inputs)
    else:
        params = {"eps": head_eps}
        rotated = [rotate(*inputs, g, g.roll(half), params=params)[0] for g in (q_gain, k_gain)]
    by_head = (batch, heads, length, head), (length * wide, head, wide, 1)
    return [each.as_strided(*by_head) for each in (y, *rotated)]


@inference_op(
    "fp8_norm_mlp(Tensor x, Tensor residual, Tensor gain, float eps, Tensor gate, "
    "Tensor gate_scale, Tensor? gate_bias, Tensor up, Tensor up_scale, Tensor? up_bias, "
    "Tensor down, Tensor down_scale, Tensor? down_bias, Tensor? input_scale, Tensor? inner_scale, "
    "float? input_bound, str accumulation, bool batch_invariant) -> Tensor"
)
def fp8_norm_mlp(
    x: Tensor,
    residual: Tensor,
    gain: Tensor,
    eps: float,
    gate: Tensor,
    gate_scale: Tensor,
    gate_bias: Tensor | None,
    up: Tensor,
    up_scale: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_bias: Tensor | None,
    input_scale: Tensor | None,
    inner_scale: Tensor | None,
    input_bound: float | None,
    accumulation: str,
    batch_invariant: bool,
) -> Tensor:
    """`h + mlp(rmsnorm(h))`, for `h = x + residual` and a SwiGLU MLP, in three kernels."""
    inputs = [rows_of("hidden_states", x), rows_of("hidden_states", residual), gain]
    a, sa, h = _normed("std.add_rmsnorm_quantize", inputs, eps, input_scale, input_bound)
    blocks, bias = gate_scale.dim() == 2, None if gate_bias is None else gate_bias.dtype
    swiglu = _swiglu(blocks, bias, inner_scale is not None, accumulation, batch_invariant)
    more = [tensor for tensor in (gate_bias, up_bias, inner_scale) if tensor is not None]
    params = {"bound": input_bound or NO_BOUND}
    z, sz = swiglu(a, gate, up, sa, gate_scale, up_scale, *more, params=params)
    sz = sz if inner_scale is None else inner_scale
    y = multiply(z, sz, down, down_scale, down_bias, x.dtype, accumulation, batch_invariant, h)
    return shaped(y, *x.shape)

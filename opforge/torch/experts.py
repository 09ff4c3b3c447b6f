"""The experts of a mixture, in FP8, for inference."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from opforge.errors import ArgumentError
from opforge.torch.fp8_buffers import FP8Weights, blocks_of, quantize_rows
from opforge.torch.inference_op import inference_op
from opforge.torch.linear import check_width, output_dtype
from opforge.torch.products import check_accumulation, checked_bound, kernel, quantize
from opforge.torch.tensor_call import FLOATS, format_of

Activation = Callable[[Tensor], Tensor]


@inference_op(
    "fp8_grouped_linear(Tensor input, Tensor sizes, Tensor weight, Tensor weight_scale, "
    "Tensor? row_scales, float? input_bound, ScalarType dtype, str accumulation, "
    "bool batch_invariant) -> Tensor"
)
def _fp8_grouped_linear(
    input: Tensor,
    sizes: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    row_scales: Tensor | None,
    input_bound: float | None,
    dtype: torch.dtype,
    accumulation: str,
    batch_invariant: bool,
) -> Tensor:
    blocks, y_format = weight_scale.dim() == 3, format_of("the output", dtype, FLOATS)
    a, sa = quantize(input, blocks, row_scales, input_bound)
    if blocks:
        gemm = kernel("std.gemm_grouped_block", y_format=y_format, batch_invariant=batch_invariant)
        sa = sa if row_scales is None else sa[:, None].expand(-1, weight_scale.shape[-1])
    else:
        gemm = kernel(
            "std.gemm_grouped",
            accumulation=accumulation,
            y_format=y_format,
            batch_invariant=batch_invariant,
        )
    return gemm(a, weight, sa, weight_scale, sizes)[0]


class FP8Experts(nn.Module):
    """Gated MLPs, of which each token takes a few: `down(activation(gate(x)) * up(x))`.

    `gate_up` is `[E, 2 I, H]`, with each expert's gate rows first, and `down` is `[E, H, I]`.
    Weights that come with no scales are quantized by rows. Those that do are e4m3, with a scale for
    each row, or for each 128 x 128 block; the blocks of the gate and of the up rows each start at
    their own first row. `top_k` is the number of a token's experts, for `build_kernels`.
    """

    gate: FP8Weights
    up: FP8Weights
    down: FP8Weights

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        *,
        activation: Activation = nn.functional.silu,
        top_k: int | None = None,
        input_bound: float | None = None,
        accumulation: str = "precise",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        check_accumulation(accumulation)
        if down.dim() != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
            raise ArgumentError(
                f"gate_up has shape {tuple(gate_up.shape)} and down {tuple(down.shape)}; expected "
                "(E, 2 I, H) and (E, H, I)"
            )
        if not callable(activation):
            raise ArgumentError(f"activation is {activation!r}; expected a function of a tensor")
        if gate_up_scale is None:
            gate_up, gate_up_scale = quantize_rows("gate_up, which has no scale,", gate_up)
        if down_scale is None:
            down, down_scale = quantize_rows("down, which has no scale,", down)
        halves, rows = gate_up.chunk(2, 1), tuple(gate_up.shape[:2])
        count, high, wide = blocks_of(halves[0].shape)
        if gate_up_scale.shape not in (rows, (*rows, 1), blocks := (count, 2 * high, wide)):
            raise ArgumentError(
                f"gate_up_scale has shape {tuple(gate_up_scale.shape)}; expected {rows} or "
                f"{(*rows, 1)} for rows, or {blocks} for 128 x 128 blocks"
            )
        self.gate, self.up = map(FP8Weights, halves, gate_up_scale.chunk(2, 1))
        self.down = FP8Weights(down, down_scale)
        self.activation, self.top_k, self.input_bound = (
            activation,
            top_k,
            checked_bound(input_bound),
        )
        self.accumulation, self.batch_invariant = accumulation, bool(batch_invariant)

    @classmethod
    def _of(cls, parts: Sequence[FP8Weights], **options: Any) -> Self:
        """On the weights of the gates, the ups and the downs."""
        nothing = torch.empty(0, 2, 1, device="meta"), torch.empty(0, 1, 1, device="meta")
        experts = cls(*nothing, **options)
        experts.gate, experts.up, experts.down = parts
        return experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """From `[..., H]`, and each token's experts and their weights, both `[..., top_k]`.

        An index that names no expert adds nothing.
        """
        count, _, width = self.gate.weight.shape
        _check_routing(hidden_states, top_k_index, top_k_weights, self.gate.weight)
        top_k, dtype = top_k_index.shape[-1], output_dtype(hidden_states)
        chosen = top_k_index.flatten().long()
        experts, order = chosen.masked_fill(chosen < 0, count).sort(stable=True)
        sizes = torch.searchsorted(experts, torch.arange(count + 1, device=chosen.device)).diff()

        def product(x: Tensor, part: FP8Weights) -> Tensor:
            given = part.input_scale
            scales = None if given is None else given[experts.clamp(max=count - 1)]
            how = self.input_bound, dtype, self.accumulation, self.batch_invariant
            return _fp8_grouped_linear(x, sizes, part.weight, part.weight_scale, scales, *how)

        x = hidden_states.reshape(-1, width)[order // top_k]
        y = product(self.activation(product(x, self.gate)) * product(x, self.up), self.down)
        y = torch.empty_like(y).index_copy_(0, order, y).view(*top_k_index.shape, width)
        return (y * top_k_weights.float()[..., None]).sum(-2).to(dtype)

    def extra_repr(self) -> str:
        count, inner, width = self.gate.weight.shape
        return f"experts={count}, hidden={width}, inner={inner}, accumulation={self.accumulation}"


def _check_routing(x: Tensor, index: Tensor, weights: Tensor, gate: Tensor) -> None:
    check_width("hidden_states", x, gate)
    if index.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"top_k_index has dtype {index.dtype}; expected int32 or int64")
    if index.dim() != x.dim() or index.shape[:-1] != x.shape[:-1] or weights.shape != index.shape:
        raise ArgumentError(
            f"top_k_index has shape {tuple(index.shape)} and top_k_weights {tuple(weights.shape)}; "
            f"expected both to be {(*x.shape[:-1], 'top_k')}".replace("'", "")
        )

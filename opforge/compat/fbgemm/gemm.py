"""FBGEMM's FP8 GEMMs and its row quantizer, as custom ops with its signatures."""

import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from opforge.api.gemm_spare_rows import clear_batch
from opforge.dsl.dtypes import DTYPES
from opforge.errors import ArgumentError
from opforge.runtime.faults import faults_of, refuse_bad_sizes
from opforge.runtime.torch_device import torch_device, torch_view
from opforge.runtime.torch_tensors import plain
from opforge.torch.inference_op import inference_op
from opforge.torch.tensor_call import (
    FLOATS,
    FP8,
    TensorCall,
    call_of,
    format_of,
    has_values,
    rows_of,
    shaped,
)

_SPECS = str(Path(__file__).with_suffix(".op"))
_LABELS = "a=XQ w=WQ sa=x_scale sa_t=x_scale sw=w_scale sizes=M_sizes"
_OPERANDS = "Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale"
_LISTS = _OPERANDS.replace("Tensor", "Tensor[]")
_OPTIONS = "Tensor? bias=None, bool use_fast_accum=True"
_BLOCK = 128


@cache
def _gemm(
    spec: str, a: torch.dtype, w: torch.dtype, name: str | None = None, **rest: object
) -> TensorCall:
    return call_of(spec, name, _LABELS, a_format=_fp8("XQ", a), w_format=_fp8("WQ", w), **rest)


def _fp8(name: str, dtype: torch.dtype) -> str:
    return "e4m3" if dtype == torch.uint8 else format_of(name, dtype, FP8)


def _as(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """FBGEMM takes scales of any shape. If their number is wrong, the op says so."""
    if tensor.shape == shape or tensor.numel() != math.prod(shape):
        return tensor
    return tensor.reshape(shape)


def _need_dims(name: str, tensor: Tensor, dims: int) -> None:
    if tensor.dim() != dims:
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; expected {dims} dimensions")


def _scaled_by_row(
    batched: bool,
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    fast: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    if batched or x_scale.dim() != 1 or w_scale.dim() != 1:
        x_scale, w_scale = _as(x_scale, XQ.shape[:-1]), _as(w_scale, WQ.shape[:-1])
    if bias is None or 0 in XQ.shape[-1:]:  # With no K, FBGEMM gives zeros.
        gemm = _by_rows(batched, XQ.dtype, WQ.dtype, None, fast)
        return gemm(XQ, WQ, x_scale, w_scale, out=output)[0]
    gemm = _by_rows(batched, XQ.dtype, WQ.dtype, bias.dtype, fast)
    return gemm(XQ, WQ, x_scale, w_scale, _as(bias, WQ.shape[:-1]), out=output)[0]


@cache
def _by_rows(
    batched: bool, a: torch.dtype, w: torch.dtype, bias: torch.dtype | None, fast: bool
) -> TensorCall:
    spec, accumulation = (
        "std.gemm_batched" if batched else "std.gemm",
        "fast" if fast else "precise",
    )
    if bias is None or format_of("bias", bias, ("bf16", "f32")) == "bf16":
        return _gemm(spec, a, w, accumulation=accumulation, biased=bias is not None)
    name = "batched_f32_bias" if batched else "rowwise_f32_bias"
    return _gemm(_SPECS, a, w, name, accumulation=accumulation)


@inference_op(f"f8f8bf16_rowwise({_OPERANDS}, {_OPTIONS}) -> Tensor")
def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    if XQ.ndim == 2:
        return _scaled_by_row(False, XQ, WQ, x_scale, w_scale, bias, use_fast_accum)
    y = _scaled_by_row(False, rows_of("XQ", XQ), WQ, x_scale, w_scale, bias, use_fast_accum)
    return shaped(y, *XQ.shape[:-1], WQ.shape[0])


@inference_op(f"f8f8bf16_rowwise_out({_OPERANDS}, Tensor(a!) output, {_OPTIONS}) -> ()")
def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    rows = rows_of("output", output) if output.is_contiguous() else output
    _scaled_by_row(False, rows_of("XQ", XQ), WQ, x_scale, w_scale, bias, use_fast_accum, rows)


@inference_op(f"f8f8bf16_rowwise_batched({_OPERANDS}, Tensor? bias, bool use_fast_accum) -> Tensor")
def _batched(*arguments: Tensor) -> Tensor:
    return _scaled_by_row(True, *arguments)


@inference_op(
    f"f8f8bf16_rowwise_batched_out({_OPERANDS}, Tensor? bias, bool use_fast_accum, "
    "Tensor(a!) output) -> ()"
)
def _batched_out(*arguments: Tensor) -> None:
    _scaled_by_row(True, *arguments)


def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """Two ops, since one that may return its argument cannot be compiled."""
    if output is None:
        return _batched(XQ, WQ, x_scale, w_scale, bias, use_fast_accum)
    _batched_out(XQ, WQ, x_scale, w_scale, bias, use_fast_accum, output)
    return output


def _groups(*lists: list[Tensor]) -> list[tuple[Tensor, ...]]:
    for name, tensors in zip(("WQ", "x_scale", "w_scale"), lists[1:], strict=True):
        if len(tensors) != len(lists[0]):
            raise ArgumentError(f"{name} has {len(tensors)} tensors, but XQ has {len(lists[0])}")
    return list(zip(*lists, strict=True))


@inference_op(f"f8f8bf16_rowwise_grouped({_LISTS}) -> Tensor[]")
def f8f8bf16_rowwise_grouped(*lists: list[Tensor]) -> list[Tensor]:
    return [_scaled_by_row(False, *group) for group in _groups(*lists)]


@inference_op(f"f8f8bf16_rowwise_grouped_cat({_LISTS}) -> Tensor")
def f8f8bf16_rowwise_grouped_cat(
    XQ: list[Tensor], WQ: list[Tensor], *scales: list[Tensor]
) -> Tensor:
    groups = _groups(XQ, WQ, *scales)
    for a, w, *_ in groups:
        _need_dims("XQ", a, 2)
        _need_dims("WQ", w, 2)
        if w.shape[0] != WQ[0].shape[0]:
            raise ArgumentError(f"WQ has {WQ[0].shape[0]} and {w.shape[0]} rows; expected one N")
    rows = [a.shape[0] for a in XQ]
    y = XQ[0].new_empty((sum(rows), WQ[0].shape[0]), dtype=torch.bfloat16)
    for (a, w, sa, sw), part in zip(groups, y.split(rows), strict=True):
        _scaled_by_row(False, a, w, sa, sw, output=part)
    return y


@inference_op(f"f8f8bf16_rowwise_grouped_stacked({_OPERANDS}, Tensor M_sizes) -> Tensor")
def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    sizes_format = format_of("M_sizes", M_sizes.dtype, ("i64", "i32"))
    gemm = _gemm(
        "std.gemm_grouped", XQ.dtype, WQ.dtype, accumulation="fast", sizes_format=sizes_format
    )
    return gemm(XQ, WQ, _as(x_scale, XQ.shape[:-1]), _as(w_scale, WQ.shape[:-1]), M_sizes)[0]


def _check_counts(name: str, counts: Tensor, WQ: Tensor) -> str:
    """Gives their format."""
    _need_dims("WQ", WQ, 3)
    if counts.shape != WQ.shape[:1] or counts.device != WQ.device:
        raise ArgumentError(
            f"{name} has shape {tuple(counts.shape)} on {counts.device}; expected "
            f"({WQ.shape[0]},) on {WQ.device}"
        )
    return format_of(name, counts.dtype, ("i64", "i32"))


@inference_op(
    f"f8f8bf16_rowwise_grouped_dynamic({_OPERANDS}, Tensor zero_start_index_M, "
    "bool zeroing_output_tensor=True) -> Tensor"
)
def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    """The unused rows are zeros, also where `zeroing_output_tensor` lets them be anything."""
    sizes_dtype = DTYPES[_check_counts("zero_start_index_M", zero_start_index_M, WQ)]
    _need_dims("XQ", XQ, 3)
    if not has_values(XQ):
        return _scaled_by_row(True, XQ, WQ, x_scale, w_scale)
    device, sizes = (
        torch_device(WQ.device),
        plain("zero_start_index_M", zero_start_index_M).contiguous(),
    )
    if sizes.is_cpu:
        refuse_bad_sizes("zero_start_index_M", sizes.tolist(), XQ.shape[1], shared=False)
    with device.on() as stream:
        faults_of(device, "sizes").raise_any(device)
        y = _scaled_by_row(True, XQ, WQ, x_scale, w_scale)
        clear_batch(device, torch_view(y), sizes.data_ptr(), sizes_dtype, stream)
    return y


@inference_op(
    f"f8f8bf16_blockwise({_OPERANDS}, int block_m=128, int block_n=128, int block_k=128) -> Tensor"
)
def f8f8bf16_blockwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, *blocks: int
) -> Tensor:
    for name, size in zip(("block_m", "block_n", "block_k"), blocks, strict=False):
        if size != _BLOCK:
            raise ArgumentError(f"{name} is {size}; only blocks of {_BLOCK} are supported")
    (y,) = _gemm("std.gemm_128x128", XQ.dtype, WQ.dtype)(rows_of("XQ", XQ), WQ, x_scale, w_scale)
    return shaped(y, *XQ.shape[:-1], WQ.shape[0])


def _blocks(size: int) -> int:
    return (size + _BLOCK - 1) // _BLOCK


def _need_k_first(name: str, scales: Tensor, *shape: int) -> None:
    """FBGEMM ignores strides here, so a transposed view could mean either layout."""
    if scales.shape != shape or not scales.is_contiguous():
        raise ArgumentError(
            f"{name} has shape {tuple(scales.shape)} and strides {scales.stride()}; expected a "
            f"contiguous {shape}, with the blocks of K first"
        )


@inference_op(f"f8f8bf16_groupwise({_OPERANDS}) -> Tensor")
def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    _need_dims("WQ", WQ, 2)
    a, (n, k) = rows_of("XQ", XQ), WQ.shape
    _need_k_first("x_scale", x_scale, _blocks(k), a.shape[0])
    _need_k_first("w_scale", w_scale, _blocks(k), _blocks(n))
    (y,) = _gemm("std.gemm_block", XQ.dtype, WQ.dtype, transposed_scales=True)(
        a, WQ, x_scale, w_scale.mT
    )
    return shaped(y, *XQ.shape[:-1], n)


@inference_op(f"f8f8bf16_groupwise_grouped({_OPERANDS}, Tensor M_sizes) -> Tensor")
def f8f8bf16_groupwise_grouped(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    sizes_format = _check_counts("M_sizes", M_sizes, WQ)
    _need_dims("XQ", XQ, 2)
    m, (g, n, k) = XQ.shape[0], WQ.shape
    if x_scale.numel() != m * _blocks(k) or x_scale.device != WQ.device:
        raise ArgumentError(
            f"x_scale has {x_scale.numel()} values on {x_scale.device}; expected "
            f"{m * _blocks(k)} on {WQ.device}"
        )
    sa = _by_row(x_scale, M_sizes, m, _blocks(k)) if g else x_scale.reshape(m, _blocks(k))
    _need_k_first("w_scale", w_scale, g, _blocks(k), _blocks(n))
    gemm = _gemm("std.gemm_grouped_block", XQ.dtype, WQ.dtype, sizes_format=sizes_format)
    return gemm(XQ, WQ, sa, w_scale.mT, M_sizes)[0]


def _by_row(scales: Tensor, sizes: Tensor, m: int, blocks: int) -> Tensor:
    """As `[m, blocks]`, from a run of `[blocks, size]` for each group. It does not wait."""
    sizes, rows = sizes.clamp(min=0), torch.arange(m, device=scales.device)
    ends = sizes.cumsum(0)
    group = torch.searchsorted(ends[:-1], rows, right=True)
    first = rows + (ends - sizes)[group] * (blocks - 1)
    places = first[:, None] + sizes[group, None] * torch.arange(blocks, device=scales.device)
    return scales.flatten()[places.clamp(0, m * blocks - 1)]


@inference_op(
    "quantize_fp8_per_row(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, "
    "ScalarType? output_dtype=None, bool stochastic_rounding=False) -> Tensor[]"
)
def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    if bs is not None:
        raise ArgumentError("bs is not supported: every row is quantized. Leave it out")
    if stochastic_rounding:
        raise ArgumentError("stochastic_rounding is not supported: values round to the nearest")
    if scale_ub is not None and scale_ub.is_cpu and has_values(scale_ub):
        for bound in scale_ub.flatten()[:1].tolist():
            if not bound > 0:
                raise ArgumentError(f"scale_ub is {bound}; expected a bound above 0")
    quantize, rows = (
        _per_row(input.dtype, output_dtype, scale_ub is not None),
        rows_of("input", input),
    )
    q, s = quantize(rows) if scale_ub is None else quantize(rows, scale_ub)
    if output_dtype is not None and output_dtype != q.dtype:
        raise ArgumentError(f"output_dtype is {output_dtype}, but {q.device} has {q.dtype}")
    return [q if rows is input else shaped(q, *input.shape), s]  # FBGEMM's scales are flat too.


@cache
def _per_row(given: torch.dtype, wanted: torch.dtype | None, bounded: bool) -> TensorCall:
    x_format = format_of("input", given, FLOATS)
    a_format = "e4m3" if wanted is None else format_of("output_dtype", wanted, FP8)
    return call_of(
        _SPECS, "per_row", "x=input", x_format=x_format, a_format=a_format, bounded=bounded
    )

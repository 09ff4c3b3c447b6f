"""A GEMM's or a quantizer's call on one device's tensors, as one straight-line Python function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from opforge.api.parameters import check_ranges
from opforge.api.tensor_op import Strided, TensorOp
from opforge.dsl import ir
from opforge.dsl.shapes import Measure, size_names
from opforge.errors import ArgumentError
from opforge.lowering.rows import checked
from opforge.runtime.arguments import no_memory, refuse_sharing, refuse_strides
from opforge.runtime.torch_device import TORCH_DTYPES, allocator, torch_view
from opforge.runtime.views import row_strides

Outs = Sequence[Tensor | None] | None  # For each output, the tensor to fill.
# From the inputs, the parameters and `out`. It gives None, and does nothing, unless the device is
# current, each input is in memory and of the spec's dtype, and just the expected tensors are views.
Run = Callable[[Sequence[Tensor], Mapping[str, float], Outs], list[Tensor] | None]


def runner(
    op: TensorOp, where: torch.device, measure: Measure, labels: Mapping[str, str], strided: Strided
) -> Run:
    signature, gpu, dispatcher = (
        op._ir.with_strides(strided),
        op._device.gpu,
        op._dispatcher(strided),
    )
    tensors = signature.inputs + signature.outputs
    scope: dict[str, Any] = {f"dtype{at}": TORCH_DTYPES[t.dtype] for at, t in enumerate(tensors)}
    scope |= {"where": where, "Fake": FakeTensor, "measure": measure, "empty": allocator(where)}
    scope |= {
        "check_ranges": partial(check_ranges, signature),
        "claim": partial(_claim, op),
        "op": op,
    }
    scope |= {"labels": labels, "take": op._scratch.take, "submit": op._device.submit}
    scope |= {
        "commands": dispatcher.commands,
        "recent": dispatcher.recent.get,
        "strides": strides_of,
    }
    scope["passed"] = [None]  # The last parameters that met the spec's rules.
    if gpu is not None:
        scope["current_gpu"] = torch._C._cuda_getDevice
        scope["current_stream"] = torch._C._cuda_getCurrentRawStream
    exec("\n ".join(["def run(tensors, params, out):", *_body(signature, gpu)]), scope)
    run: Run = scope.pop("run")
    return run


def _body(op: ir.TensorOp, gpu: int | None) -> Iterator[str]:
    inputs = range(len(op.inputs))
    outputs = range(len(inputs), len(inputs) + len(op.outputs))

    def each(form: str, numbers: Sequence[int], between: str = ", ") -> str:
        return between.join(form.replace("#", str(number)) for number in numbers)

    yield f"{each('t#', inputs)}, = tensors"
    views = [at for at, tensor in enumerate(op.inputs + op.outputs) if tensor.strided]

    def layout(at: int) -> str:
        return (
            f"(s{at} := strides(t{at}, {at in outputs}))"
            if at in views
            else f"t{at}.is_contiguous()"
        )

    unusual = (
        f"t{at}.dtype is not dtype{at} or t{at}.device != where or not {layout(at)}"
        for at in inputs
    )
    yield f"if type(t0) is Fake or {' or '.join(unusual)}: return None"
    yield "if out is not None:"
    yield f" {each('t#', outputs)}, = out"
    for at in outputs:
        given = f"t{at} is None or" if at in views else f"t{at} is not None and"
        yield f" if {given} not {layout(at)}: return None"
    if set(views) & set(outputs):
        yield "else: return None"
    yield each("p# = t#.data_ptr()", inputs, "; ")
    yield f"if {each('not p# and t#.numel()', inputs, ' or ')}: return None"
    if gpu is not None:
        yield f"if current_gpu() != {gpu}: return None"
    yield f"sizes, ({each('shape#', outputs)},) = measure({each('t#.shape', inputs)})"
    if op.constraints:
        yield "if params != passed[0]: check_ranges(params); passed[0] = dict(params)"
    if gpu is None:
        yield "op._refuse_values(tensors, sizes, labels)"
    elif op.group_sizes or checked(op):
        yield "op._raise_reported()"
    for at, tensor in zip(outputs, op.outputs, strict=True):
        sides = [f"(shape{at}[{axis}] or 1)" for axis in range(len(tensor.axes))]
        strides = "".join(f"{' * '.join(sides[axis + 1 :]) or 1}, " for axis in range(len(sides)))
        number, fresh = at - len(inputs), f"empty(shape{at}, ({strides}), dtype{at})"
        claimed = f"claim(out, {number}, shape{at}, dtype{at}, tensors)"
        yield f"t{at} = {fresh} if out is None or t{at} is None else {claimed}"
    stream = 0 if gpu is None else f"current_stream({gpu})"
    given = f"{each('p#', inputs)}, {each('t#.data_ptr()', outputs)}"
    given += ", *params.values()" * bool(op.params) + each(", *s#", views, "")
    sizes = ", ".join(size_names(op))
    yield f"{sizes} = sizes; stream = {stream}; bound = recent(sizes)"
    yield f"found = bound and bound(stream, take, {sizes}, {given})"
    yield f"submit(commands(stream, take, sizes, {given}) if found is None else found)"
    yield f"return [{each('t#', outputs)}]"


def strides_of(tensor: Tensor, written: bool) -> tuple[int, ...]:
    """Its `row_strides`, if it is a view that kernels take."""
    return () if tensor.is_contiguous() else row_strides(tensor.shape, tensor.stride(), written)


def _claim(
    op: TensorOp,
    outs: Sequence[Any],
    at: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    inputs: Sequence[Tensor],
) -> Tensor:
    out = fitting(outs[at], shape, dtype, inputs[0].device)
    if out.numel() and not out.data_ptr():
        raise no_memory("output")
    start, nbytes, dense = out.data_ptr(), out.nbytes, out.is_contiguous()
    for number, other in enumerate((*inputs, *outs[:at])):
        if other is None or (
            dense
            and other.is_contiguous()
            and not -other.nbytes < other.data_ptr() - start < nbytes
        ):
            continue
        spec, name = op._ir, "an input" if number < len(inputs) else "another output"
        updates = (
            number < len(inputs) and spec.inputs[number].name in op._updates[spec.outputs[at].name]
        )
        refuse_sharing("output", torch_view(out), [(name, torch_view(other))], [name] * updates)
    torch.autograd.graph.increment_version(out)
    return out


def fitting(
    out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if (out.shape, out.dtype, out.device) != (shape, dtype, device):
        raise ArgumentError(
            f"output is {out.dtype} {tuple(out.shape)} on {out.device}; expected {dtype} {shape} "
            f"on {device}"
        )
    if not (out.is_contiguous() or strides_of(out, written=True)):
        raise refuse_strides("output", written=True)
    return out

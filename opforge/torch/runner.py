"""A GEMM's or a quantizer's call on one device's tensors, as one straight-line Python function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from opforge.api.parameters import check_ranges
from opforge.api.tensor_op import TensorOp
from opforge.dsl import ir
from opforge.dsl.shapes import Measure, size_names
from opforge.errors import ArgumentError
from opforge.lowering.rows import checked
from opforge.runtime.arguments import no_memory, refuse_overlap
from opforge.runtime.torch_device import TORCH_DTYPES, allocator

# From the inputs, the parameters and `out`. It gives None, and does nothing, unless the device is
# current and each input is contiguous, in memory, and of the spec's dtype.
Run = Callable[[Sequence[Tensor], Mapping[str, float], Tensor | None], list[Tensor] | None]


def runner(op: TensorOp, where: torch.device, measure: Measure, labels: Mapping[str, str]) -> Run:
    signature, gpu = op._ir, op._device.gpu
    tensors = signature.inputs + signature.outputs
    scope: dict[str, Any] = {f"dtype{at}": TORCH_DTYPES[t.dtype] for at, t in enumerate(tensors)}
    scope |= {"where": where, "Fake": FakeTensor, "measure": measure, "empty": allocator(where)}
    scope |= {"check_ranges": partial(check_ranges, signature), "claim": _claim, "op": op}
    scope |= {"labels": labels, "take": op._scratch.take, "submit": op._device.submit}
    scope |= {"commands": op._dispatcher.commands, "recent": op._dispatcher.recent.get}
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
    unusual = "t#.dtype is not dtype# or t#.device != where or not t#.is_contiguous()"
    yield f"if type(t0) is Fake or {each(unusual, inputs, ' or ')}: return None"
    yield each("p# = t#.data_ptr()", inputs, "; ")
    yield f"if {each('not p# and t#.numel()', inputs, ' or ')}: return None"
    if gpu is not None:
        yield f"if current_gpu() != {gpu}: return None"
    yield f"sizes, ({each('shape#', outputs)},) = measure({each('t#.shape', inputs)})"
    if op.constraints:
        yield "check_ranges(params)"
    if gpu is None:
        yield "op._refuse_values(tensors, sizes, labels)"
    elif op.group_sizes or checked(op):
        yield "op._raise_reported()"
    for at, tensor in zip(outputs, op.outputs, strict=True):
        sides = [f"(shape{at}[{axis}] or 1)" for axis in range(len(tensor.axes))]
        strides = "".join(f"{' * '.join(sides[axis + 1 :]) or 1}, " for axis in range(len(sides)))
        yield f"t{at} = empty(shape{at}, ({strides}), dtype{at})" + (
            f" if out is None else claim(out, shape{at}, dtype{at}, tensors)" * (at == outputs[0])
        )
    stream = 0 if gpu is None else f"current_stream({gpu})"
    given = f"{each('p#', inputs)}, {each('t#.data_ptr()', outputs)}"
    given += ", *params.values()" * bool(op.params)
    sizes = ", ".join(size_names(op))
    yield f"{sizes} = sizes; stream = {stream}; bound = recent(sizes)"
    yield f"found = bound and bound(stream, take, {sizes}, {given})"
    yield f"submit(commands(stream, take, sizes, {given}) if found is None else found)"
    yield f"return [{each('t#', outputs)}]"


def _claim(
    out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, inputs: Sequence[Tensor]
) -> Tensor:
    fitting(out, shape, dtype, inputs[0].device)
    if out.numel() and not out.data_ptr():
        raise no_memory("output")
    others = [("an input", tensor.data_ptr(), tensor.nbytes) for tensor in inputs]
    refuse_overlap("output", out.data_ptr(), out.nbytes, others)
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
    if not out.is_contiguous():
        raise ArgumentError("output has the strides of a view; pass a contiguous tensor")
    return out

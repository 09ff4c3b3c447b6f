"""Any GEMM or quantizer as a function on torch tensors."""

import hashlib
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from opforge.api.tensor_op import TensorOp
from opforge.errors import ArgumentError, SpecError, VariantError
from opforge.lowering.targets import TARGETS
from opforge.runtime.arguments import real_number
from opforge.torch.inference_op import inference_op
from opforge.torch.tensor_call import TensorCall

_REGISTERING = threading.Lock()
_REGISTERED: dict[str, Any] = {}


def function(op: TensorOp) -> Callable[..., Any]:
    """A `GemmOp` or `QuantizerOp` as a function on torch tensors, for inference.

    It takes the op's inputs and parameters, runs on the tensors' device, and gives a new tensor or
    a tuple of them. Its attribute `op` is the custom op, which takes all arguments by position.
    """
    if not isinstance(op, TensorOp):
        raise ArgumentError(
            f"op is a {type(op).__name__}; expected a GemmOp or a QuantizerOp, such as "
            'opforge.load("std.gemm").op()'
        )
    registered, title, spec = _registered(op), op.name, op._expected
    inputs = tuple(tensor.name for tensor in spec.inputs)
    defaults, unused = dict(op.parameters), tuple(p.name for p in spec.params if not p.used)
    names = (*inputs, *defaults)
    usage = f"call it with ({', '.join([*inputs, *(f'{name}=...' for name in defaults)])})"

    def call(*tensors: torch.Tensor, **named: Any) -> Any:
        if len(tensors) > len(inputs):
            raise ArgumentError(f"{title} takes {len(inputs)} inputs, not {len(tensors)}; {usage}")
        rest = names[len(tensors) :]
        for name in named:
            if name in names and name not in rest:
                raise ArgumentError(f"{title} got {name} both by position and by name; {usage}")
            if name not in names and name not in unused:
                raise ArgumentError(f"{title} has no input or parameter {name}; {usage}")
        values = [*tensors, *[named.get(name, defaults.get(name)) for name in rest]]
        for name, value in zip(names, values, strict=True):
            if value is None:
                raise ArgumentError(f"{title} needs {name}; {usage}")
            if isinstance(value, torch.Tensor) == (name in defaults):
                wanted = "a real number" if name in defaults else "a tensor"
                raise ArgumentError(f"{name} is a {type(value).__name__}; expected {wanted}")
        return registered(*values)

    call.__name__, call.__doc__ = title, f"{spec.variant.of(title)}: {usage}."
    vars(call)["op"] = registered.default
    return call


def _registered(op: TensorOp) -> Any:
    name, spec, params = f"{op.name}_{_digest(op)}", op._expected, tuple(op.parameters)
    run, count = TensorCall(op), len(spec.inputs)

    def body(*arguments: Any) -> Any:
        values = {p: real_number(p, v) for p, v in zip(params, arguments[count:], strict=True)}
        results = run(*arguments[:count], params=values)
        return results[0] if len(results) == 1 else tuple(results)

    # With an underscore, no name is a keyword of Python or of schemas.
    takes = [f"Tensor {tensor.name}_" for tensor in spec.inputs] + [f"float {p}_" for p in params]
    gives = ", ".join(["Tensor"] * len(spec.outputs))
    with _REGISTERING:
        if name not in _REGISTERED:
            _REGISTERED[name] = inference_op(f"{name}({', '.join(takes)}) -> ({gives})")(body)
    return _REGISTERED[name]


def _digest(op: TensorOp) -> str:
    """Equal for equal ops in every process, since PyTorch caches compiled graphs by op name."""
    meanings: list[object] = [op._target, op._emulate, op._tuned.entries]
    for target in TARGETS:
        with suppress(SpecError, VariantError):
            meanings.append((target, op._resolve(target)))
    unordered = r"frozenset\(\{.*?\}\)"
    return hashlib.sha256(re.sub(unordered, "", repr(meanings)).encode()).hexdigest()[:12]

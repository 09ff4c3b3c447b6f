"""Checks the inputs, outputs and equations of a `gemm` or a `quantizer`."""

from collections.abc import Callable

from opforge.dsl import checked, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.dtypes import DType
from opforge.dsl.ir import Equation
from opforge.dsl.scopes import Symbol

_SIZES_ARE_NO_VALUE = ("an equation cannot read group sizes", "pass a copy as an f32 input")

Tensors = tuple[checked.Tensor, ...]
# Checks one declaration, and gives None once it has reported an error.
Declare = Callable[[Body, syntax.Name, syntax.Input | syntax.Output], checked.Tensor | None]


def is_float(dtype: DType) -> bool:
    return not dtype.is_integer


def check_tensors(body: Body, declare: Declare) -> tuple[Tensors, Tensors, tuple[Equation, ...]]:
    inputs, outputs, targets = [], [], {}
    for statement in body.all(syntax.Input):
        for target in statement.targets:
            symbol = Symbol("input", None)
            if tensor := declare(body, target, statement):
                inputs.append(tensor)
                symbol = Symbol("input", "real", tensor.indices)
                if not all(map(is_float, tensor.type.dtypes)):
                    symbol = Symbol("input", None, refusal=_SIZES_ARE_NO_VALUE)
            body.declare(target.text, target.loc, symbol)
    defined = {equation.target.text for equation in body.all(syntax.Equation)}
    for output in body.all(syntax.Output):
        if not output.targets:
            body.report.add(output.loc, "this output has no name", "write `output y[m, n]: bf16`")
        for target in output.targets:
            if target.text in targets:
                body.report.add(target.loc, f"`{target.text}` is already an output", "remove one")
            elif target.text not in defined:
                body.declare(target.text, target.loc, Symbol("output", None))
                if body.intact:
                    cause = f"the output `{target.text}` has no equation"
                    body.report.add(target.loc, cause, "define it, or remove it")
            targets[target.text] = Symbol("output", None)
            if tensor := declare(body, target, output):
                outputs.append(tensor)
                targets[target.text] = Symbol("output", "real", tensor.indices)
    equations = body.equations(targets, f"a {body.block.keyword} has no state: drop the prime")
    return tuple(inputs), tuple(outputs), equations

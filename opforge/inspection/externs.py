"""Compiles the C++ bodies of a spec's `extern fn`s, each in the smallest op that calls it."""

from collections.abc import Iterator

from opforge.dsl import ir, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.check_tensors import check_tensor_op
from opforge.dsl.checked import specificity
from opforge.dsl.diagnostics import Report, error_at, warning_at
from opforge.dsl.folding import Folder
from opforge.dsl.loader import File
from opforge.dsl.parser import parse
from opforge.dsl.scopes import FileScope, Function
from opforge.dsl.source import from_text
from opforge.dsl.specialize import specialize
from opforge.errors import CompileError, Diagnostic
from opforge.lowering.quantizer import emit
from opforge.lowering.quantizer.plan import plan
from opforge.lowering.targets import Target
from opforge.runtime.compilers import compile_source, toolchain_for


def extern_errors(file: File, target: Target) -> Iterator[Diagnostic]:
    """Each body that would run on the target is compiled, whichever variants call it."""
    for home in file.with_imports():
        for function in home.scope.functions.values():
            if function and function.home is home.scope:
                yield from _compiled(function, target)


def _compiled(function: Function, target: Target) -> Iterator[Diagnostic]:
    ranked = {specificity(code.platform, target.name): code for code in function.bodies}
    if not any(ranked) or (op := _caller(function, target)) is None:
        return
    loc = ranked[max(ranked)].loc
    try:
        toolchain_for(target).identity()
    except CompileError as error:
        yield warning_at(loc, "this body was not compiled", str(error))
        return
    try:
        compile_source(emit.source(plan(op, target)))
    except CompileError as error:
        yield error_at(loc, str(error).removeprefix(f"{loc.file}:{loc.line}: error: "))


def _caller(function: Function, target: Target) -> ir.TensorOp | None:
    """None if its meaning is wrong for this target. Any op that calls it is then told so."""
    fn, report = function.definition, Report()
    call = f"{fn.name}({', '.join(['x[m, n]'] * len(fn.params))})"
    text = f"quantizer q {{ input x[m, n]: f32; output y[m, n]: f32; y[m, n] = x[m, n] + {call} }}"
    (block,) = parse(from_text(text, fn.loc.file), report)
    assert isinstance(block, syntax.Block)
    with report.catching():
        if checked := check_tensor_op(Body(block, FileScope({fn.name: function}), report)):
            op = specialize(checked, ir.Variant((), ()), Folder({}, target.name))
            assert isinstance(op, ir.TensorOp)
            return op
    return None

"""Checks the fns and constants of a file, which may use each other in any order."""

from collections.abc import Iterator
from dataclasses import replace

from opforge.dsl import limits, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.diagnostics import Problem, Report
from opforge.dsl.expressions import fn_context, own_arguments
from opforge.dsl.ir import Code, Loc
from opforge.dsl.scopes import FileScope, Function, in_dependency_order, platform_of

Definition = syntax.Fn | syntax.Equation
_EXTERN = 'write `extern fn NAME(x) = MEANING`, and under it `on cuda """ return ...; """`'


def taken(name: str, loc: Loc, report: Report) -> None:
    report.add(loc, f"`{name}` is already defined or imported", "choose another name")


def check_definitions(statements: list[syntax.Node], file: FileScope, report: Report) -> None:
    """Adds them to `file`."""
    definitions, bodies = _declare(statements, file, report), _bodies(statements, report)
    bare = replace(file, shared=[])
    fix = "a `fn` cannot be recursive, nor can a constant"
    for node in in_dependency_order(definitions, _uses, report, fix):
        before = report.count
        if isinstance(node, syntax.Equation):
            body = Body(syntax.Block(node.loc, "constant", node.target.text), bare, report)
            file.constants[node.target.text] = body.static(node.value, None, "a constant")
            continue
        function = Function(node, file, tuple(bodies.get(node.loc, ())))
        body = Body(syntax.Block(node.loc, "fn", node.name), bare, report)
        body.distinct(node.params)
        context = fn_context(function, own_arguments(node))
        body.value(node.body, "real" if node.extern else None, context)
        if node.extern and not node.params:
            report.add(node.loc, "an `extern fn` takes one value or more", "make it a constant")
        calls = (call for call, _ in syntax.walk(node.body) if isinstance(call, syntax.Apply))
        callees_work = all(file.functions.get(call.function, True) for call in calls)
        if report.count == before and callees_work and bare.nodes <= limits.FILE_NODES:
            file.functions[node.name] = function
    file.nodes = bare.nodes


def _declare(
    statements: list[syntax.Node], file: FileScope, report: Report
) -> dict[str, Definition]:
    """A fn is under `NAME()`, since a value may have the same name."""
    definitions: dict[str, Definition] = {}
    for node in statements:
        if isinstance(node, syntax.Fn):
            if node.name in file.functions:
                taken(node.name, node.loc, report)
            else:
                definitions[f"{node.name}()"], file.functions[node.name] = node, None
        elif isinstance(node, syntax.Equation):
            name = node.target.text
            if node.target.subscripts or name.endswith("'"):
                fix = "move it into a block; outside one, a constant is `NAME = VALUE`"
                report.add(node.loc, "an equation is not allowed outside a block", fix)
                file.broken.add(name)
            elif name in ("true", "false"):
                cause = f"`{name}` is built in, and cannot be defined"
                report.add(node.loc, cause, "choose another name")
            elif name in file.constants:
                taken(name, node.loc, report)
            else:
                definitions[name], file.constants[name] = node, None
    return definitions


def _uses(definition: Definition) -> Iterator[tuple[str, Loc]]:
    if isinstance(definition, syntax.Fn):
        value, own = definition.body, {param.text for param in definition.params}
    else:
        value, own = definition.value, set()
    for node, _ in syntax.walk(value):
        if isinstance(node, syntax.Apply):
            yield f"{node.function}()", node.loc
        elif isinstance(node, syntax.Name) and node.text not in own:
            yield node.text, node.loc


def _bodies(statements: list[syntax.Node], report: Report) -> dict[Loc, list[Code]]:
    """By the place of their `extern fn`."""
    bodies: dict[Loc, list[Code]] = {}
    owner = None
    for node, following in zip(statements, [*statements[1:], None], strict=False):
        if not isinstance(node, syntax.Code):
            owner = node
            lacks_body = not isinstance(following, syntax.Code | syntax.Broken)
            if isinstance(node, syntax.Fn) and node.extern and lacks_body:
                report.add(node.loc, f"the extern fn `{node.name}` has no body", _EXTERN)
        elif isinstance(owner, syntax.Fn) and owner.extern:
            with report.catching():
                own = bodies.setdefault(owner.loc, [])
                own.append(_body(node, owner, own))
        elif not isinstance(owner, syntax.Broken):
            report.add(node.loc, "this body follows no `extern fn`", _EXTERN)
    return bodies


def _body(code: syntax.Code, fn: syntax.Fn, earlier: list[Code]) -> Code:
    platform = platform_of(code.platform)
    assert platform
    if any(other.platform == platform for other in earlier):
        raise Problem(
            code.platform.loc, f"`{fn.name}` already has a body on {platform}", "keep one"
        )
    if "return" not in code.text:  # Compilers only warn of this.
        fix = "a body is C++ statements: end it with `return VALUE;`"
        raise Problem(code.loc, f"this body of `{fn.name}` returns nothing", fix)
    return Code(platform, code.text, code.loc)

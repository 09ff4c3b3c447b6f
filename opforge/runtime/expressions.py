"""What a program's expressions may hold. Bundles store them, so a function keeps its meaning."""

import ast
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from opforge.lowering.embedding.layout import capacity
from opforge.lowering.gemm.last_wave import last_wave
from opforge.lowering.program import Copy, Fill, Program
from opforge.runtime.tensor_map import tensor_map


def _ceil(count: int, each: int) -> int:
    return -(-count // each)


FUNCTIONS: Mapping[str, Any] = {
    "ceil": _ceil,
    "min": min,
    "max": max,
    "round": round,
    "capacity": capacity,
    "last_wave": last_wave,
    "tensor_map": tensor_map,
}
_NODES = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Tuple, ast.Subscript, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


@lru_cache(4096)
def names_in(text: str) -> frozenset[str]:
    """Raises `ValueError` unless it is an expression of a program."""
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        nodes = []
    names = frozenset(node.id for node in nodes if isinstance(node, ast.Name))
    if not nodes or not all(isinstance(n, _NODES) for n in nodes) or set(text) & set("#\r\n'\""):
        raise ValueError(f"{text!r:.80} is not arithmetic")
    return names - FUNCTIONS.keys()


def inputs_of(program: Program) -> set[str]:
    """The names that it reads and does not define."""
    read = set[str]().union(*map(names_in, _expressions(program)))
    return read - {name for name, _ in program.values + program.scratch}


def evaluate(text: str, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(text), {"__builtins__": {}, **FUNCTIONS}, values)


def passes(program: Program, inputs: Mapping[str, Any]) -> bool:
    return all(evaluate(guard, inputs) for guard in program.guards)


def values_of(program: Program, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, and those of its values that need no others."""
    known = dict(inputs)
    for name, text in program.values:
        if names_in(text) <= known.keys():
            known[name] = evaluate(text, known)
    return known


def scratch_bytes(program: Program, inputs: Mapping[str, Any]) -> int:
    known = values_of(program, inputs)
    return sum(256 * _ceil(evaluate(text, known), 256) for _, text in program.scratch)


@lru_cache(4096)
def _compiled(text: str) -> CodeType:
    names_in(text)
    return compile(text, "<program>", "eval")


def _expressions(program: Program) -> Iterator[str]:
    yield from program.guards
    yield from (text for _, text in program.values + program.scratch)
    for step in program.steps:
        yield step.when or "True"
        if isinstance(step, Fill):
            yield from (step.to, step.nbytes)
        elif isinstance(step, Copy):
            yield from (step.to, step.source, step.nbytes)
        else:
            yield from step.grid + step.arguments

"""Finds the layers whose `weight` another module reads. It would get FP8 values with no scale."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_GENERIC = {
    "torch.nn.modules.module",
    "transformers.modeling_utils",
    "transformers.generation.utils",
}
_SETUP = {"init", "initialize", "reset", "tie", "resize", "prune", "load"}  # Words in a name.

Path = tuple[str, ...]  # The attributes that lead from a variable to a `weight`.


def weight_readers(model: nn.Module) -> dict[nn.Module, str]:
    """For each such layer, the method that reads it. Where code leaves a doubt, a layer counts."""
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        for method, path in _reads(module.__class__):
            found |= dict.fromkeys(_meant(module, path), method)
    return found


def _meant(module: nn.Module, path: Path) -> Iterator[nn.Module]:
    if path[:1] != ("self",):
        if path[1:]:  # As in `block.dense.weight`.
            yield from (m for n, m in module.named_modules() if n.rpartition(".")[2] == path[-1])
        else:
            yield from _members(module)
    elif path[1:]:
        owner: Any = module
        for name in path[1:]:
            owner = getattr(owner, name, None)
        if isinstance(owner, nn.Module):
            yield owner


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _members(child) if isinstance(child, _CONTAINERS) else [child]


@lru_cache(1024)
def _reads(kind: type) -> list[tuple[str, Path]]:
    """By a class's methods, and by the functions of their files that they name."""
    found, seen = [], set()
    pending = [
        member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        for base in kind.__mro__
        if base.__module__ not in _GENERIC and not base.__module__.startswith("opforge.")
        for name, member in vars(base).items()
        if not _SETUP & set(name.split("_"))
    ]
    methods = set(map(id, pending))
    while pending:
        member = pending.pop()
        if not inspect.isfunction(member) or member in seen:
            continue
        seen.add(member)
        function = inspect.unwrap(member)
        if not inspect.isfunction(function):
            continue
        code = function.__code__
        own = code.co_varnames[0] if id(member) in methods and code.co_argcount else None
        for inner in _nested(code):
            found += [(function.__qualname__, path) for path in _paths(inner, own)]
            named = (function.__globals__.get(name) for name in inner.co_names)
            pending += [
                f for f in named if inspect.isfunction(f) and f.__module__ == function.__module__
            ]
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _paths(code: CodeType, own: str | None) -> Iterator[Path]:
    """`own` is the variable that holds the module itself."""
    path: Path = ("",)
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_ATTR":
            if step.argval == "weight":
                yield path
            path += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            last = (
                step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
            )
            is_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            path = ("self" if is_variable and last == own else "",)

"""Rendering: a finished plan and a template give one stand-alone source file."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from opforge.lowering import integers
from opforge.lowering.functions import with_functions
from opforge.lowering.marks import Origin, unmark
from opforge.lowering.printer import c_type
from opforge.lowering.records import Record
from opforge.lowering.targets import Target

UNSPELLABLE = re.compile(r'[^ -~]|["\\]')  # ptxas refuses these in a file's name, or garbles them.


@dataclass(frozen=True)
class Kernel:
    """Every kernel is `extern "C"` and takes one struct by value."""

    name: str
    arguments: Record
    threads: int
    shared_bytes: int = 0  # Dynamic shared memory.
    overlaps: bool = False  # It may start early, and itself waits for the kernel ahead of it.


@dataclass(frozen=True)
class Source:
    """One module. `name` is the stem of its files, and `kernels` maps roles to kernels."""

    name: str
    target: Target
    kernels: tuple[tuple[str, Kernel], ...]
    text: str = field(repr=False)
    # The lines of `text` that came from a spec, by their numbers.
    origins: tuple[tuple[int, Origin], ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class Edited(Source):
    """A user's file, which stands in for a generated module."""

    path: str
    generated: Source = field(repr=False)

    @property
    def spelled(self) -> str:
        """Its path, as a line table can hold it."""
        return UNSPELLABLE.sub("_", self.path)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["c_type"] = c_type
    environment.filters["c_bool"] = lambda value: "true" if value else "false"
    environment.filters["lines"] = lambda lines, depth=0: f"\n{' ' * depth}".join(lines)
    for each in (integers.plus, integers.times, integers.over, integers.modulo, integers.grouped):
        environment.filters[each.__name__] = each
    return environment


def render(
    template: str, name: str, target: Target, kernels: dict[str, Kernel], **context: Any
) -> Source:
    """The template also sees `target`, and `kernels` by role."""
    text = _environment().get_template(template).render(target=target, kernels=kernels, **context)
    text = with_functions(text, target, _environment())
    return Source(name, target, tuple(kernels.items()), *unmark(text))


def prelude(target: Target) -> str:
    """The part that all of a target's modules share."""
    return _environment().get_template("prelude/all.j2").render(target=target)


def code_hash(*texts: str) -> str:
    """Comments and layout are left out, since comments cite the spec's line numbers."""
    code = re.sub(r"//.*", "", "".join(texts))
    return hashlib.sha256(" ".join(code.split()).encode()).hexdigest()[:16]

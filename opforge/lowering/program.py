"""A call's launches as a value.

Every text here is an expression in Python's syntax: arithmetic and comparisons over the call's
inputs, earlier values and scratch buffers, and calls of `runtime.expressions.FUNCTIONS`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from opforge.dsl import ir, shapes
from opforge.lowering.printer import Names
from opforge.lowering.source import Kernel, Source

Expression: TypeAlias = str | int


@dataclass(frozen=True)
class Launch:
    """`arguments` has an expression for each field of the kernel's struct."""

    module: int
    role: str
    grid: tuple[str, ...]
    arguments: tuple[str, ...]
    when: str = ""


@dataclass(frozen=True)
class Fill:
    """With zeros."""

    to: str
    nbytes: str
    when: str = ""


@dataclass(frozen=True)
class Copy:
    to: str
    source: str
    nbytes: str
    when: str = ""


Step: TypeAlias = Launch | Fill | Copy


@dataclass(frozen=True)
class Program:
    """It serves the calls that pass its `guards`. `scratch` gives each buffer's bytes."""

    name: str
    guards: tuple[str, ...]
    values: tuple[tuple[str, str], ...]
    scratch: tuple[tuple[str, str], ...]
    steps: tuple[Step, ...]
    modules: tuple[Source, ...] = field(repr=False)
    note: str = ""  # How it was planned, for people.
    # For each kernel that a schedule shapes, the values that the schedule's rules can read.
    knobs: tuple[tuple[tuple[str, int], ...], ...] = ()

    def kernel(self, step: Launch) -> Kernel:
        return dict(self.modules[step.module].kernels)[step.role]

    def __str__(self) -> str:
        """An argument that is left out is the input, value or buffer of its name."""
        return "\n  ".join([f"program {self.name}", *self._lines()])

    def _lines(self) -> Iterator[str]:
        yield from (f"guard {guard}" for guard in self.guards)
        yield from (f"{name} = {value}" for name, value in self.values)
        yield from (f"scratch {name}[{nbytes}]" for name, nbytes in self.scratch)
        for step in self.steps:
            when = f"if {step.when}: " if step.when else ""
            if isinstance(step, Fill):
                yield f"{when}fill {step.to}[{step.nbytes}]"
            elif isinstance(step, Copy):
                yield f"{when}copy {step.source}[{step.nbytes}] to {step.to}"
            else:
                kernel = self.kernel(step)
                fields = zip(kernel.arguments.fields, step.arguments, strict=True)
                given = [f"{f.name}={text}" for f, text in fields if f.name != text]
                yield f"{when}launch {kernel.name}<<<{', '.join(step.grid)}>>>({', '.join(given)})"


class Builder:
    def __init__(self, name: str, note: str = "") -> None:
        self._program = Program(name, (), (), (), (), (), note)
        self._guards: list[str] = []
        self._values: dict[str, str] = {}
        self._scratch: dict[str, str] = {}
        self._steps: list[Step] = []
        self._modules: list[Source] = []

    def guard(self, *conditions: str) -> None:
        self._guards += conditions

    def let(self, name: str, value: Expression) -> str:
        """Gives the name, which is numbered if it already stands for something else."""
        stem, count = name, 1
        while self._values.setdefault(name, str(value)) != str(value):
            count += 1
            name = f"{stem}{count}"
        return name

    def scratch(self, name: str, nbytes: Expression) -> str:
        """A buffer that is aligned to 256 bytes, and lasts for the call."""
        self._scratch[name] = str(nbytes)
        return name

    def launch(
        self,
        module: Source,
        role: str,
        grid: Sequence[Expression],
        arguments: Mapping[str, Expression] | None = None,
        when: str = "",
    ) -> None:
        """A field that `arguments` lacks gets the input, value or buffer of its name."""
        if module not in self._modules:
            self._modules.append(module)
        fields, given = dict(module.kernels)[role].arguments.fields, arguments or {}
        texts = tuple(str(given.get(each.name, each.name)) for each in fields)
        number = self._modules.index(module)
        self._steps.append(Launch(number, role, tuple(map(str, grid)), texts, when))

    def fill(self, to: str, nbytes: Expression, when: str = "") -> None:
        self._steps.append(Fill(to, str(nbytes), when))

    def copy(self, to: str, source: str, nbytes: Expression, when: str = "") -> None:
        self._steps.append(Copy(to, source, str(nbytes), when))

    def build(self) -> Program:
        return replace(
            self._program,
            guards=tuple(self._guards),
            values=tuple(self._values.items()),
            scratch=tuple(self._scratch.items()),
            steps=tuple(self._steps),
            modules=tuple(self._modules),
        )


def modules_of(programs: Sequence[Program]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(module for program in programs for module in program.modules))


def one_launch(
    module: Source, role: str, grid: Sequence[Expression], when: str = "", **arguments: Expression
) -> Program:
    builder = Builder(f"{module.name} {role}")
    builder.launch(module, role, grid, arguments, when)
    return builder.build()


def input_names(op: ir.TensorOp) -> dict[str, str]:
    """What programs call each tensor's address and each parameter that is used, in that order."""
    names, tensors = Names(), [tensor.name for tensor in op.inputs + op.outputs]
    return {name: names[name] for name in tensors + [p.name for p in op.params if p.used]}


def stride_names(tensor: ir.Tensor, address: str) -> list[str]:
    """What programs and kernels call its strides, in elements. The last is that of its rows."""
    return [f"{address}stride{at}" for at in range(len(tensor.axes) - 1) if tensor.strided]


def call_inputs(op: ir.TensorOp) -> list[str]:
    """All that a call gives its program, in order."""
    names = input_names(op)
    strides = (x for t in op.inputs + op.outputs for x in stride_names(t, names[t.name]))
    return [*shapes.size_names(op), *names.values(), *strides]


def tensor_names(op: ir.TensorOp) -> dict[str, str]:
    """`input_names`, and the scratch buffers of gathered rows and of terms to scatter."""
    names = {gather.tensor.name: f"gathered{at}" for at, gather in enumerate(op.gathers)}
    terms = op.scatter.terms if op.scatter else ()
    return input_names(op) | names | {tensor.name: f"terms{at}" for at, tensor in enumerate(terms)}


def aligned_inputs(op: ir.TensorOp, sizes: Sequence[int]) -> dict[str, int]:
    """Those of a call whose arrays are aligned. `sizes` may stop before the extents."""
    named = dict(zip(shapes.size_names(op), sizes, strict=False))
    named = shapes.with_extents(op, named, named["m"])
    return named | dict.fromkeys(input_names(op).values(), 0)


def holds(guard: str, inputs: Mapping[str, Any]) -> bool:
    """Of one that calls no function."""
    return bool(eval(guard, {"__builtins__": {}}, inputs))


def all_aligned(pointers: Sequence[str]) -> str:
    """To 16 bytes."""
    return f"not ({' | '.join(pointers)}) % 16" if pointers else "True"


def extent(index: ir.Index) -> str:
    return index.name if index.block == 1 else f"ceil({index.name}, {index.block})"


def elements(indices: Sequence[ir.Index]) -> str:
    return " * ".join(map(extent, indices)) or "1"

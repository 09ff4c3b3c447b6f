"""Writes a GEMM or a quantizer from IR, as the text of a spec that loads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from opforge.dsl import ir, nodes
from opforge.dsl.builtins import approximates, exact_name
from opforge.dsl.dtypes import OCP_OF, DType
from opforge.dsl.expressions import FUNCTIONS
from opforge.dsl.folding import fresh
from opforge.dsl.printing import format_block, format_expr, format_indexed, format_key

Indices = tuple[ir.Index, ...]


def dtype_name(dtype: DType) -> str:
    """One that means it on the target where it was found."""
    return OCP_OF.get(dtype, dtype).name


@dataclass(frozen=True)
class Written:
    """A block's lines, with those of its schedule and of the functions that it calls."""

    family: str
    name: str
    params: tuple[str, ...]
    lines: tuple[str, ...]
    schedule: tuple[str, ...]
    externs: tuple[str, ...]


def file_of(*specs: Written) -> str:
    parts = list(dict.fromkeys(extern for spec in specs for extern in spec.externs))
    for spec in specs:
        params = f"({', '.join(spec.params)})" * bool(spec.params)
        parts.append("\n".join(format_block(f"{spec.family} {spec.name}{params}", spec.lines)))
        if spec.schedule:
            parts.append("\n".join(format_block(f"schedule {spec.name}", spec.schedule)))
    return "\n\n".join(parts) + "\n"


class Writer:
    """One block. Each name is declared or defined before an equation reads it."""

    def __init__(self, family: str, name: str, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self.fast_math = False  # Even if no equation asks for it.
        self._family, self._name = family, name
        self._declared: dict[str, dict[str, str]] = {"input": {}, "output": {}}
        self._shapes: dict[str, Indices] = {}
        self._lines: list[str] = []
        self._exprs: list[ir.Expr] = []
        self._externs: dict[ir.ExternFn, str] = {}
        self._functions = set(FUNCTIONS)

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._declared["input"])

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self._declared["output"])

    def declare(self, word: str, name: str, indices: Indices, dtype: DType) -> str:
        """An `input` or an `output`. It gives the text of a use."""
        use = format_indexed(name, indices)
        self._declared[word][name] = f"{word} {use}: {dtype_name(dtype)}"
        self._shapes[name] = indices
        return use

    def use(self, name: str) -> str:
        return format_indexed(name, self._shapes[name])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def define(self, name: str, indices: Indices, text: str) -> str:
        self._shapes[name] = indices
        self.line(f"{format_indexed(name, indices)} = {text}")
        return format_indexed(name, indices)

    def equation(self, name: str, indices: Indices, expr: ir.Expr) -> str:
        self._exprs.append(expr)
        indices = tuple(ir.Index(*each) for each in ir.blocks_of(indices).items())
        return self.define(name, indices, format_expr(self._as_written(expr, name, indices)))

    def written(
        self, params: Iterable[ir.Param] = (), schedule: ir.Schedule | None = None
    ) -> Written:
        """Of `params`, it takes those that its equations read."""
        read = ir.names_in(*self._exprs)
        body = [line for lines in self._declared.values() for line in lines.values()]
        return Written(
            self._family,
            self._name,
            tuple(param.name for param in params if param.name in read),
            (*body, *["math fast"] * (self.fast_math or approximates(self._exprs)), *self._lines),
            tuple(_schedule(schedule or ir.Schedule())),
            tuple(self._extern_blocks()),
        )

    def _as_written(self, expr: ir.Expr, name: str, left: Indices) -> ir.Expr:
        """In a spec, the left side tells a reduction's block, and a use has its own order."""
        if isinstance(expr, ir.Reduce):
            block = next((i.block for i in left if i.name == expr.index), 1)
            if block == (expr.block or 1):
                return replace(expr, body=self._as_written(expr.body, name, left), block=None)
            own = fresh(f"{name}_{expr.op}", self.taken)
            self.equation(own, ir.ordered(expr.varies), expr)
            expr = ir.Ref(expr.kind, expr.varies, expr.loc, own)
        if type(expr) is ir.Ref and not expr.at:
            at = (nodes.position(index, expr.loc) for index in self._shapes.get(expr.name, ()))
            return nodes.subscripted(expr, at)
        expr = nodes.mapped(expr, lambda part: self._as_written(part, name, left))
        if isinstance(expr, ir.Extern):
            return replace(expr, callee=replace(expr.callee, name=self._extern(expr.callee)))
        return replace(expr, function=exact_name(expr)) if isinstance(expr, ir.Call) else expr

    def _extern(self, fn: ir.ExternFn) -> str:
        if fn not in self._externs:
            self._externs[fn] = fresh(fn.name, self._functions)
        return self._externs[fn]

    def _extern_blocks(self) -> Iterator[str]:
        done = 0
        while done < len(self._externs):  # A meaning may call another.
            fn, name = list(self._externs.items())[done]
            shapes, self._shapes = self._shapes, {}
            meaning = format_expr(self._as_written(fn.meaning, name, ()))
            self._shapes, done = shapes, done + 1
            bodies = (f'\non {body.platform} """{body.text}"""' for body in fn.bodies)
            yield f"extern fn {name}({', '.join(fn.params)}) = {meaning}{''.join(bodies)}"


def _schedule(schedule: ir.Schedule) -> Iterator[str]:
    for knob, values in schedule.knobs:
        yield f"tune {knob} in {{{', '.join(map(str, values))}}}"
    for rule in schedule.constraints:
        reason = f' because "{rule.reason}"' * bool(rule.reason)
        yield f"require {format_expr(rule.condition)}{reason}"
    if schedule.key:
        yield format_key(schedule)

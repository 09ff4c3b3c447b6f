"""Short ways to go from text to IR or errors, and a check of the IR's promises."""

import re
from pathlib import Path

import numpy as np
import pytest

from opforge.api.parameters import placeholders
from opforge.dsl import ir
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.loader import module_from_text
from opforge.dsl.printing import format_op
from opforge.dsl.reference.embedding import initial_values
from opforge.dsl.resolve import resolve
from opforge.dsl.update_inputs import COUNT, NOISE
from opforge.errors import SpecError

EXAMPLES = Path(__file__).parents[2] / "examples"
DOCS = Path(__file__).parents[2] / "docs"
DOC_EXAMPLES = re.findall(r"```op\n(.*?)```", (DOCS / "language.md").read_text("utf-8"), re.S)
GEMM_HEAD = "input a[m, k], b[n, k]: e4m3\noutput y[m, n]: bf16\n"


def op_of(text: str, arch: str = "sm_90", **choices: object) -> ir.Op:
    return resolve(module_from_text(text, "t.op"), None, arch, choices)


def optimizer(body: str, params: str = "lr") -> str:
    return f"optimizer o({params}) {{\n{body}\n}}\n"


def embedding(body: str) -> str:
    return f"embedding e {{\ntable w[d]: f32\n{body}\n}}\n"


def gemm(body: str) -> str:
    return f"gemm g {{\n{GEMM_HEAD}{body}\n}}\n"


def message_of(text: str) -> str:
    with pytest.raises(SpecError) as caught:
        module_from_text(text, "t.op")
    return str(caught.value)


def places(message: str) -> list[tuple[int, int]]:
    return [(int(a), int(b)) for a, b in re.findall(r"^\S+:(\d+):(\d+): error: ", message, re.M)]


def initial_states(op: ir.Embedding, tables) -> dict[str, list[np.ndarray]]:
    initials = initial_values(op, placeholders(op))
    return {
        s.name: [np.full(s.shape(*t.shape), initials[s.name]) for t in tables]
        for s in op.optimizer.states
    }


def assert_valid(op: ir.Op) -> None:
    """Every name is defined once and before its use, and kinds and indices agree."""
    assert op.name in format_op(op)
    params = {p.name: ("real", ()) for p in op.params if p.used}
    if isinstance(op, ir.TensorOp):
        inputs = params | {t.name: (t.kind, t.indices) for t in op.sources}
        for scale in filter(None, (product.block_scale for product in op.products)):
            _assert_typed(scale, inputs)
        names = {n: v for n, v in inputs.items() if all(i.name != "k" for i in v[1])}
        names |= {p.name: ("real", (ir.Index("m"), ir.Index("n"))) for p in op.products}
        names = _define(op.equations, names)
        assert all(names[t.name] == (t.kind, t.indices) for t in op.results)
        return
    row = ("real", (ir.D,))
    _assert_formula(op.coef, params | {"sample_weight": ("real", ()), "bag_len": ("int", ())})
    lookup = {"sample_weight": ("real", (ir.J,)), "w": ("real", (ir.J, ir.D))}
    _assert_formula(op.pooling, params | lookup | dict.fromkeys(("bag_len", ir.DIM), ("int", ())))
    _assert_formula(op.upstream, params | {"dy": row})
    if op.optimizer:
        states = {
            s.name: ("int" if s.dtype.is_integer else "real", s.indices)
            for s in op.optimizer.states
        }
        per_row = params | {name: value for name, value in states.items() if not value[1]}
        seen = per_row | {a.name: ("real", ()) for a in op.optimizer.aggregates}
        seen |= {"w": row, "step": ("int", ())}
        _assert_formula(op.optimizer.read, seen)
        for aggregate in op.optimizer.aggregates:
            _assert_formula(aggregate.body, per_row)
            _assert_formula(aggregate.period, params)
        seen |= dict.fromkeys((COUNT, ir.DIM), ("int", ()))
        seen |= {name: ("real", (ir.D,) * wide) for name, (_, wide) in NOISE.items()}
        names = _define(op.optimizer.equations, seen | states | {"g": row})
        assert "w'" in names
        assert all(names[name] == names[name[:-1]] for name in names if name.endswith("'"))


def _define(equations, inputs):
    names = dict(inputs)
    for equation in equations:
        _assert_typed(equation.expr, names)
        assert equation.name not in names
        for index in equation.expr.varies:
            assert any(
                i.name == index.name and index.block % i.block == 0 for i in equation.indices
            )
        names[equation.name] = (equation.expr.kind, equation.indices)
    return names


def _assert_formula(formula, inputs):
    if formula:
        _assert_typed(formula.result, _define(formula.equations, inputs))
        assert formula.result.kind == "real"


def _assert_typed(expr, names):
    for node in ir.walk(expr):
        assert type(node) in (ir.Const, ir.Ref, ir.Position, ir.Call, ir.Extern, ir.Reduce)
        if isinstance(node, ir.Const):
            assert type(node.value) is {"real": float, "int": int, "bool": bool}[node.kind]
        elif isinstance(node, ir.Position):
            assert node.kind == "int"
        elif isinstance(node, ir.Ref) and node.at:
            assert all(subscript.kind == "int" for subscript in node.at)
        elif isinstance(node, ir.Ref):
            kind, indices = names[node.name]
            assert (node.kind, node.varies) == (kind, frozenset(indices))
        elif isinstance(node, ir.Reduce):
            assert node.body.kind == "real" and node.index != "k"
        elif isinstance(node, ir.Extern):
            assert {node.kind, *(arg.kind for arg in node.args)} == {"real"}
            _assert_typed(node.callee.meaning, dict.fromkeys(node.callee.params, ("real", ())))
        else:
            builtin = BUILTINS[node.function]
            (kind,) = {arg.kind for arg in node.args[builtin.typing == "select" :]}
            assert len(node.args) == builtin.arity
            assert node.kind == {"compare": "bool", "convert": node.function}.get(
                builtin.typing, kind
            )
            assert kind == {"real": "real", "logic": "bool"}.get(builtin.typing, kind)

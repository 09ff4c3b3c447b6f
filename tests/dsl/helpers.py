"""Short ways to go from text to IR, errors and initial state."""

import re

import numpy as np
import pytest

from opforge.dsl import ir
from opforge.dsl.loader import module_from_text
from opforge.dsl.resolve import resolve
from opforge.errors import SpecError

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
    return {
        s.name: [np.full(t.shape if s.per_element else len(t), s.initial) for t in tables]
        for s in op.optimizer.states
    }

"""The quick meaning of a rule is the reference's."""

from itertools import product

import numpy as np
import pytest

import opforge
from opforge.dsl.reference.evaluator import evaluate
from opforge.dsl.reference.scalars import failing


@pytest.mark.parametrize(
    "condition",
    [
        "min(x, y) >= 0 and max(x, y) <= 0.1",
        "x * y != x - y or x + y == 0.1",
        "not min(x * y, 1) < 2 or max(y - x, 0) > 1",
        "sqrt(x) / y < 3 and (if x > y then int(x) // 2 + 1 else 0) != 1",
    ],
)
def test_a_rule_holds_where_the_reference_says(condition):
    text = f'optimizer o(x, y) {{ require {condition} because "so"\nw\'[d] = x * y * g[d] }}'
    op = opforge.loads(text, emulate=True).op()._ir
    rule = op.constraints[-1]
    numbers = np.float32([0, -1, 0.1, 0.5, 3, np.inf, -np.inf]).tolist()
    points = [{"x": x, "y": y} for x, y in product(numbers, numbers)]
    found = [len(op.constraints) - 1 not in failing(op, p, {"y": p["y"]}) for p in points]
    assert found == [evaluate(rule.condition, point) for point in points] and len(set(found)) == 2

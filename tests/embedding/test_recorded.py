"""The kernels against training runs recorded from FBGEMM."""

from pathlib import Path

import numpy as np
import pytest

import opforge
from tests import fbgemm_cases
from tests.embedding.helpers import placed

EXAMPLES = Path(__file__).parents[2] / "examples"


def replay(op, case, state_names):
    tables = [opforge.Table(*w.shape, init=w) for w in case.initial]
    params = {name: value for name, value in case.params.items() if name in op.parameters}
    group = op.tables(tables, features=case.feature_tables, parameters=params)

    def close(got, want):
        np.testing.assert_allclose(got, want, rtol=case.tolerance, atol=case.tolerance)

    for step in case.steps:
        output = group.forward(step.ids, step.offsets, step.sample_weights)
        close(output, step.output)
        grad = step.grad_output.astype(output.dtype)
        if step.sample_weights is not None:
            # FBGEMM leaves out the 1/L of mean pooling.
            lengths = np.diff(step.offsets)
            divisor = np.repeat(lengths, lengths) if op.variant["pooling"] == "mean" else 1
            close(group.sample_weight_gradient(grad), step.grad_sample_weights / divisor)
        group.backward(grad)
    for table, want in enumerate(case.final):
        close(group.read(table), want)
        for ours, recorded in state_names.items():
            close(group.read(table, ours), case.final_states[recorded][table])
    assert group.step == 3


@pytest.mark.parametrize("name", fbgemm_cases.NAMES)
def test_standard_specs(emulate, name):
    case = fbgemm_cases.case(name)
    op = opforge.load(case.spec, **placed(emulate)).op(**case.choices)
    replay(op, case, {state: state for state in case.state_names})


@pytest.mark.parametrize("decay", ["none", "l2", "decoupled"])
def test_first_example(emulate, decay):
    case = fbgemm_cases.case("rowwise_adagrad" + ("" if decay == "none" else f"_{decay}"))
    op = opforge.load(EXAMPLES / "rowwise_adagrad.op", **placed(emulate)).op(decay=decay)
    replay(op, case, {"h": "v"})

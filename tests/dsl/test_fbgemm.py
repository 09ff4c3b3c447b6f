"""The standard specs, run by the reference evaluator, against recordings of FBGEMM."""

import numpy as np
import pytest

from opforge.dsl import reference
from tests import fbgemm_cases
from tests.dsl.helpers import initial_states


def test_there_are_twenty_cases():
    assert len(fbgemm_cases.NAMES) == 20


@pytest.mark.parametrize("name", fbgemm_cases.NAMES)
def test_reference_reproduces_fbgemm(name):
    case = fbgemm_cases.case(name)
    op, tables, aggregates = case.op(), case.initial, {}
    states = initial_states(op, tables)

    def assert_close(ours, theirs):
        for found, recorded in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found, recorded, rtol=case.tolerance, atol=case.tolerance)

    for number, step in enumerate(case.steps, 1):
        batch = case.batch(step)
        outputs = reference.forward(op, tables, states, batch, case.params, number, aggregates)
        assert_close(outputs, case.per_feature(step, step.output))
        grads = case.per_feature(step, step.grad_output)
        tables, states, aggregates = reference.update(
            op, tables, states, batch, grads, case.params, number, aggregates
        )
        tables = [op.table.dtype.round(table) for table in tables]
    assert_close(tables, case.final)
    assert set(states) == set(case.final_states)
    for state, recorded in case.final_states.items():
        assert_close(states[state], recorded)

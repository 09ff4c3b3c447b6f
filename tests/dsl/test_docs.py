"""The manual's examples load, and its tables agree with the standard specs."""

import re

import pytest

from opforge.dsl import limits
from opforge.dsl.expressions import FUNCTIONS
from opforge.dsl.loader import load_module, module_from_text, standard_specs
from opforge.dsl.resolve import resolve
from tests.dsl.helpers import DOC_EXAMPLES, DOCS, assert_valid


@pytest.mark.parametrize("text", DOC_EXAMPLES, ids=range(len(DOC_EXAMPLES)))
def test_examples_resolve(text):
    module = module_from_text(text)
    for arch in ("sm_90", "gfx942"):
        assert_valid(resolve(module, None, arch, {}))


def test_functions_and_limits_are_listed():
    page = (DOCS / "language.md").read_text("utf-8")
    assert [name for name in FUNCTIONS if f"`{name}" not in page] == []
    for limit in (limits.FILE_CHARACTERS, limits.DEPTH, limits.NODES, limits.FILE_NODES):
        assert f"| {limit:,} |" in page


def test_the_optimizer_table_matches_the_specs():
    page = (DOCS / "optimizers.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `(std\.\w+)` (.*)", page, re.M))
    ops = [(spec, op) for spec in standard_specs() for op in load_module(spec).ops.values()]
    assert {spec for spec, op in ops if op.family == "embedding"} == {"std.tables", *rows}
    shared = load_module("std.tables").ops["tables"].axes
    for spec, row in rows.items():
        op = resolve(load_module(spec), None, "sm_90", {})
        defaults = {name: float(value) for name, value in re.findall(r"`(\w+)=(.+?)`", row)}
        assert {p.name: p.default for p in op.params} == {"max_gradient": 1, "lr": None, **defaults}
        assert all(f"`{axis}`" in row for axis, _ in op.variant.values if axis not in shared)

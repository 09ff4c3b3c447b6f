"""Finds, at load time, the errors that appear only once a variant is chosen.

Names, kinds and indices are checked for all variants at once. What is left depends on folding: a
divisor that becomes 0, or a sum over k that is no matrix product. So an op is specialized for each
combination of the axes that one expression mentions, within a budget, and never for the whole
product of its axes. `resolve` reports what these trials miss, and `check` asks it for more.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product, zip_longest

from opforge.dsl import checked, ir, nodes
from opforge.dsl.diagnostics import Problem, Report
from opforge.dsl.folding import Folder
from opforge.dsl.specialize import specialize, specialize_optimizer
from opforge.dsl.variants import Solver, conflict

_ARCH = "sm_90"
_TRIALS = 256
_NODE_BUDGET = 30_000
_BUILD_NODE_BUDGET = 100_000


def probe(block: checked.Op | checked.Optimizer, report: Report) -> None:
    axes = block.interface.axes
    required = [rule for rule in block.interface.rules if rule.required and not rule.platform]
    with report.catching():
        if (default := Solver(axes, _ARCH).solve(required, {})) is None:
            core = conflict(Solver(axes, _ARCH), required, {})
            others = ", ".join(str(rule.loc.line) for rule in core[:-1])
            fix = f"it conflicts with the rule on line {others}" if others else "weaken the rule"
            raise Problem(core[-1].loc, "no variant satisfies this rule", fix)
        tried, most = [], _affordable(block.equations, required, _NODE_BUDGET)
        for chosen in islice(_trials(axes, _groups(block)), most):
            values = Solver(axes, _ARCH).solve(required, chosen)
            if values is not None and values not in tried:
                tried.append(values)
                _try(block, values, default, report)


def choices_to_build(op: checked.Op, fixed: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """`fixed`, and then with each combination of the other axes, legal or not.

    Where those are too many, it is with each combination of the axes that meet somewhere.
    """
    free = [axis for axis in op.interface.axes if axis.name not in fixed]
    equations, groups = op.equations, [*_groups(op), *_stored_together(op)]
    if isinstance(op, checked.Embedding) and op.optimizer:
        equations += op.optimizer.equations
        groups += _groups(op.optimizer)
    most = _affordable(equations, op.interface.rules, _BUILD_NODE_BUDGET)
    if math.prod(len(axis.values) for axis in free) <= most:
        groups = [frozenset(axis.name for axis in free)]
    groups = [group - set(fixed) for group in groups]
    return ({**fixed, **chosen} for chosen in islice(_trials(free, groups), 1 + most))


def _stored_together(op: checked.Op) -> Iterator[frozenset[str]]:
    """The axes that decide, with the target, whether types exist and a schedule fits."""
    if isinstance(op, checked.Embedding):
        uses = [op.table.type, op.cache, op.output]
    else:
        uses = [tensor.type for tensor in op.inputs + op.outputs]
    types = frozenset(use.axis for use in uses if use and use.axis)
    yield from (frozenset([axis]) for axis in sorted(types))
    for schedule in op.schedules:
        rules = frozenset[str]().union(*(checked.axes_in(r.condition) for r in schedule.rules))
        yield rules
        if isinstance(op, checked.TensorOp):
            yield rules | types | checked.axes_in(op.fast)
    yield types


def _affordable(
    equations: Iterable[ir.Equation], rules: Iterable[checked.Rule], budget: int
) -> int:
    size = sum(nodes.measure(equation.expr, equation.loc) for equation in equations)
    size += sum(4 * nodes.measure(rule.condition, rule.loc) for rule in rules)
    return min(_TRIALS, 2 + budget // (size + 1))


def _try(
    block: checked.Op | checked.Optimizer,
    values: dict[str, str],
    default: dict[str, str],
    report: Report,
) -> None:
    folder = Folder(values, _ARCH)
    try:
        if isinstance(block, checked.Optimizer):
            specialize_optimizer(block, block.interface.params, folder)
        else:
            specialize(block, ir.Variant((), ()), folder)
    except Problem as problem:
        case = ", ".join(f"{k}={v}" for k, v in values.items() if v != default[k])
        report.add(problem.loc, problem.cause, problem.fix + (f" (with {case})" if case else ""))


def _trials(
    axes: Iterable[checked.Axis], linked: Iterable[frozenset[str]]
) -> Iterator[dict[str, str]]:
    yield {}
    values = {axis.name: axis.values for axis in axes}
    groups = dict.fromkeys(tuple(sorted(group)) for group in linked if group)

    def combinations(group: tuple[str, ...]) -> Iterator[dict[str, str]]:
        for combination in product(*(values[name] for name in group)):
            yield dict(zip(group, combination, strict=True))

    for batch in zip_longest(*map(combinations, groups)):
        yield from filter(None, batch)


def _groups(block: checked.Op | checked.Optimizer) -> Iterator[frozenset[str]]:
    through: dict[str, frozenset[str]] = {}  # The axes of each equation that gets inlined.
    for equation in block.equations:
        inlined = (through.get(name, frozenset()) for name in ir.names_in(equation.expr))
        group = checked.axes_in(equation.expr).union(*inlined)
        reads_data = any(type(node) is ir.Ref for node in ir.walk(equation.expr))
        if not reads_data or any(index.name == "k" for index in equation.indices):
            through[equation.name] = group
        yield group
    if isinstance(block, checked.Optimizer):
        for state in block.states:
            own = checked.axes_in(state.initial) if state.initial else frozenset()
            yield own | frozenset(filter(None, [state.type.axis]))
        for aggregate in block.aggregates:
            yield checked.axes_in(aggregate.body) | checked.axes_in(aggregate.period)
        if block.read:
            yield checked.axes_in(block.read)

"""Completes a caller's choices to a legal variant."""

from collections.abc import Iterable, Mapping, Sequence

from opforge.dsl import ir, limits, nodes
from opforge.dsl.checked import Axis, Interface, Rule, axes_in, specificity
from opforge.dsl.diagnostics import Problem, closest
from opforge.dsl.folding import Folder
from opforge.errors import VariantError


class Solver:
    """Finds the first values, in the order of declaration, for which some rules all hold."""

    def __init__(self, axes: Sequence[Axis], arch: str):
        self._axes, self._arch = axes, arch
        self._steps = 0

    def solve(self, rules: Iterable[Rule], chosen: Mapping[str, str]) -> dict[str, str] | None:
        values = dict(chosen)
        for names, group in _independent(rules, set(chosen)):
            free = [axis for axis in self._axes if axis.name in names]
            if (found := self._search(group, free, values)) is None:
                return None
            values = found
        return {axis.name: values.get(axis.name, axis.values[0]) for axis in self._axes}

    def _search(
        self, rules: list[Rule], free: list[Axis], values: dict[str, str]
    ) -> dict[str, str] | None:
        folder = Folder(values, self._arch)
        undecided = []
        for rule in rules:
            self._steps += nodes.measure(rule.condition, rule.loc)
            if self._steps > limits.RULE_STEPS:
                cause = "the search for a legal variant is over its limit"
                raise Problem(rule.loc, cause, "tie fewer variants together with rules")
            condition = folder.fold(rule.condition)
            if not isinstance(condition, ir.Const):
                undecided.append(rule)
            elif not condition.value:
                return None
        if not undecided:
            return values
        for value in free[0].values:
            if found := self._search(undecided, free[1:], values | {free[0].name: value}):
                return found
        return None


def _independent(rules: Iterable[Rule], chosen: set[str]) -> list[tuple[set[str], list[Rule]]]:
    """The rules in groups that share no unchosen axis."""
    groups: list[tuple[set[str], list[Rule]]] = []
    for rule in rules:
        names = set(axes_in(rule.condition)) - chosen
        linked = [group for group in groups if group[0] & names]
        groups = [group for group in groups if not group[0] & names]
        merged = [other for _, others in linked for other in others]
        groups.append((names.union(*(group[0] for group in linked)), [*merged, rule]))
    return groups


def choose(name: str, interface: Interface, arch: str, choices: Mapping[str, object]) -> ir.Variant:
    axes = {axis.name: axis for axis in interface.axes}
    chosen = {axis: _value(name, interface, axis, value) for axis, value in choices.items()}
    rules = [rule for rule in interface.rules if specificity(rule.platform, arch)]
    solver = Solver(interface.axes, arch)
    held = [rule for rule in rules if rule.required]
    if (values := solver.solve(held, chosen)) is None:
        raise VariantError(_refusal(name, solver, held, chosen, axes))
    for rule in rules:
        if not rule.required and (moved := solver.solve([*held, rule], chosen)) is not None:
            held.append(rule)
            values = moved
    unchosen = set(axes) - set(chosen)
    moved_axes = {axis for axis in unchosen if values[axis] != axes[axis].values[0]}
    reasons = [
        _describe(rule)
        for rule in held
        if axes_in(rule.condition) & (moved_axes if rule.required else unchosen)
    ]
    return ir.Variant(tuple(values.items()), tuple(reasons))


def reasons_for(axis: str | None, interface: Interface, variant: ir.Variant) -> tuple[str, ...]:
    """Those of the variant's reasons that are about one axis."""
    about = {_describe(rule) for rule in interface.rules if axis in axes_in(rule.condition)}
    return tuple(reason for reason in variant.reasons if reason in about)


def _value(op: str, interface: Interface, name: str, value: object) -> str:
    axes = {axis.name: axis for axis in interface.axes}
    if name not in axes:
        if any(param.name == name for param in interface.params):
            hint = "; it is a parameter, which is given at run time"
        else:
            hint = _hint(str(name), axes)
        known = f"Its variants: {', '.join(axes)}" if axes else "It has none"
        raise VariantError(f"{op} has no variant `{name}`{hint}. {known}")
    legal, text = axes[name].values, str(value)
    if text not in legal and text in ("True", "False"):
        text = text.lower()
    if text not in legal:
        cause = f"{op}: `{name}` cannot be {value!r}{_hint(text, legal)}"
        raise VariantError(f"{cause}. Legal values: {', '.join(legal)}")
    return text


def _hint(word: str, known: Iterable[str]) -> str:
    return f" (did you mean `{match}`?)" if (match := closest(word, known)) else ""


def _describe(rule: Rule) -> str:
    where = f"on {rule.platform} " if rule.platform else ""
    axes = ", ".join(sorted(axes_in(rule.condition)))
    verb = "require" if rule.required else "prefer"
    about = f" ({axes})" if axes else ""
    return f"{rule.loc.file}:{rule.loc.line}: {where}{verb}{about}: {rule.reason}"


def conflict(solver: Solver, rules: list[Rule], chosen: Mapping[str, str]) -> list[Rule]:
    """Some of `rules` that cannot hold together, and could without any one of them."""
    core = list(rules)
    for rule in rules:
        rest = [other for other in core if other is not rule]
        if solver.solve(rest, chosen) is None:
            core = rest
    return core


def _refusal(
    op: str, solver: Solver, rules: list[Rule], chosen: dict[str, str], axes: Mapping[str, Axis]
) -> str:
    core = conflict(solver, rules, chosen)
    involved = [name for name in chosen if any(name in axes_in(rule.condition) for rule in core)]
    request = ", ".join(f"{name}={chosen[name]}" for name in involved) or "this target"
    lines = [f"{op} refuses {request}:", *(f"  {_describe(rule)}" for rule in core)]
    for name in involved:
        legal = [v for v in axes[name].values if solver.solve(rules, chosen | {name: v})]
        if legal:
            lines.append(f"  legal values of {name} with the other choices: {', '.join(legal)}")
    return "\n".join(lines)

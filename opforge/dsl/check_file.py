"""Checks the definitions of one file, once its imports are known."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from opforge.dsl import checked, limits, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.check_definitions import check_definitions, taken
from opforge.dsl.check_embedding import check_embedding, on_standard_tables
from opforge.dsl.check_optimizer import check_optimizer
from opforge.dsl.check_schedule import check_schedule
from opforge.dsl.check_tensors import check_tensor_op
from opforge.dsl.checked import Meaning, specificity
from opforge.dsl.diagnostics import Problem, Report, suggest
from opforge.dsl.dtypes import DTYPES
from opforge.dsl.ir import Loc
from opforge.dsl.platforms import VENDOR_OF
from opforge.dsl.probing import probe
from opforge.dsl.scopes import FileScope, in_dependency_order, platform_of

_CHECKS: dict[str, Callable[[Body], checked.Op | None]] = {
    "embedding": check_embedding,
    "gemm": check_tensor_op,
    "quantizer": check_tensor_op,
}


def check_file(
    statements: list[syntax.Node],
    file: FileScope,
    report: Report,
    standard_tables: Callable[[], checked.Embedding],
) -> dict[str, checked.Op]:
    """Adds the file's fns, constants, types and optimizers to `file`, and returns its ops."""
    file.broken |= {name for s in statements if isinstance(s, syntax.Broken) for name in s.names}
    file.shared = [
        s for s in statements if isinstance(s, syntax.Variant | syntax.Rule | syntax.Math)
    ]
    _check_types([s for s in statements if isinstance(s, syntax.Type)], file, report)
    check_definitions(statements, file, report)
    blocks = [s for s in statements if isinstance(s, syntax.Block)]
    if len(blocks) > limits.BLOCKS:
        cause = f"the file is over the limit of {limits.BLOCKS} blocks"
        report.add(blocks[limits.BLOCKS].loc, cause, "split it")
        return {}
    if file.shared and not blocks:
        body = Body(syntax.Block(file.shared[0].loc, "file", ""), file, report)
        body.axes()
        body.rules()
        body.fast_math()
    intact = not any(isinstance(s, syntax.Broken) for s in statements)
    ops = _check_ops(blocks, file, report, standard_tables if intact else None)
    _attach_schedules(blocks, ops, file, report)
    return {name: op for name, op in ops.items() if op}


def _check_types(statements: list[syntax.Type], file: FileScope, report: Report) -> None:
    aliases: dict[str, dict[str | None, syntax.Type]] = {}
    for alias in statements:
        with report.catching():
            if alias.name in DTYPES:
                raise Problem(alias.loc, f"`{alias.name}` is a built-in dtype", "rename the alias")
            if alias.name in file.types:
                taken(alias.name, alias.loc, report)
                continue
            cases = aliases.setdefault(alias.name, {})
            if cases.setdefault(platform_of(alias.platform), alias) is not alias:
                taken(alias.name, alias.loc, report)
    file.types |= dict.fromkeys(aliases)

    def uses(cases: dict[str | None, syntax.Type]) -> Iterator[tuple[str, Loc]]:
        return ((alias.target.text, alias.target.loc) for alias in cases.values())

    for cases in in_dependency_order(aliases, uses, report, "end the chain in a built-in dtype"):
        if cases:
            with report.catching():
                file.types[next(iter(cases.values())).name] = _meanings(cases, file)


def _meanings(cases: dict[str | None, syntax.Type], file: FileScope) -> tuple[Meaning, ...] | None:
    targets = {key: file.meanings(a.target.text, a.target.loc) for key, a in cases.items()}
    meanings = []
    for position, arch in enumerate(VENDOR_OF):
        platform = max(cases, key=lambda key: specificity(key, arch))
        alias, target = cases[platform], targets[platform]
        if target is None or (not specificity(platform, arch) and alias.name in file.broken):
            return None
        if not specificity(platform, arch):
            cause = f"`{alias.name}` has no meaning on {arch}"
            raise Problem(alias.loc, cause, f"add a default: `type {alias.name} = ...`")
        meaning = target[position]
        if platform:
            line = (
                f"{alias.loc.file}:{alias.loc.line}: on {platform} {alias.name} is {meaning.dtype}"
            )
            line += f": {alias.reason}" if alias.reason else ""
            meaning = replace(meaning, reasons=(*meaning.reasons[-3:], line))
        meanings.append(meaning)
    return tuple(meanings)


def _check_ops(
    blocks: list[syntax.Block],
    file: FileScope,
    report: Report,
    standard_tables: Callable[[], checked.Embedding] | None,
) -> dict[str, checked.Op | None]:
    """An op with an error maps to None."""
    embeddings = [s for block in blocks if block.keyword == "embedding" for s in block.body]
    updated = {s.optimizer.text for s in embeddings if isinstance(s, syntax.Update)}
    for block in (block for block in blocks if block.keyword == "optimizer"):
        if block.name in file.optimizers:
            taken(block.name, block.loc, report)
            updated.add(block.name)
            continue
        if optimizer := check_optimizer(Body(block, file, report)):
            before = report.count
            probe(optimizer, report)
            optimizer = optimizer if report.count == before else None
        file.optimizers[block.name] = optimizer
    if updated - set(file.optimizers) or any(isinstance(s, syntax.Broken) for s in embeddings):
        standard_tables = None  # A mistyped `update` may be why an optimizer looks unused.
    ops: dict[str, checked.Op | None] = {}
    for block in blocks:
        if block.keyword == "schedule" or (block.keyword == "optimizer" and block.name in updated):
            continue
        if block.name in ops:
            taken(block.name, block.loc, report)
        elif block.keyword != "optimizer":
            ops[block.name] = op = _CHECKS[block.keyword](Body(block, file, report))
            if op:
                probe(op, report)
        elif (alone := file.optimizers[block.name]) and standard_tables:
            ops[block.name] = on_standard_tables(alone, standard_tables(), report)
        else:
            ops[block.name] = None
    return ops


def _attach_schedules(
    blocks: list[syntax.Block], ops: dict[str, checked.Op | None], file: FileScope, report: Report
) -> None:
    for block in (block for block in blocks if block.keyword == "schedule"):
        if block.name not in ops and block.name not in file.broken:
            report.add(
                block.loc, f"`{block.name}` is not an op of this file", suggest(block.name, ops)
            )
        op = ops.get(block.name)
        if op and (schedule := check_schedule(Body(block, file, report), op)):
            if any(other.platform == schedule.platform for other in op.schedules):
                where = schedule.platform or "every platform"
                report.add(
                    block.loc, f"`{op.name}` already has a schedule on {where}", "merge them"
                )
            ops[op.name] = replace(op, schedules=(*op.schedules, schedule))

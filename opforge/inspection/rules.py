"""Why a variant is what it is."""

from collections.abc import Iterator

from opforge.dsl import checked
from opforge.dsl.folding import Folder
from opforge.dsl.variants import _describe
from opforge.inspection.subject import Subject


def axes(subject: Subject) -> Iterator[tuple[str, str]]:
    """Each axis with its value, and who set it."""
    written = subject.written
    for name, value in subject.ir.variant.values:
        legal = written.info.axes[name]
        how = "chosen" if name in written.chosen else "default" if value == legal[0] else "by rule"
        yield f"{name} = {value}", f"{how}, of {', '.join(legal)}"


def rules(subject: Subject) -> Iterator[tuple[str, str]]:
    """What each rule for this target did, and the rule with its place and reason."""
    written, op, arch = subject.written, subject.ir, subject.target.name
    for reason in op.variant.reasons:
        yield "shaped it", reason
    folder = Folder(dict(op.variant.values), arch)
    for rule in written.info.definition.interface.rules:
        if checked.specificity(rule.platform, arch) and _describe(rule) not in op.variant.reasons:
            yield "holds" if folder.constant(rule.condition) else "gave way", _describe(rule)

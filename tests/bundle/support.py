from opforge.api import embedding, gemm_planner, quantizer, tuned
from opforge.lowering import program, source
from opforge.runtime.emulator import compiler


def break_lowering(monkeypatch):
    """Stands for a later release, whose planners, templates and headers may all be different."""

    def changed(*_, **__):
        raise AssertionError("a bundle's program must need no planner and no template")

    for owner, name in [
        (source, "_environment"),
        (program.Builder, "__init__"),
        (gemm_planner, "plan"),
        (quantizer, "program"),
        (embedding, "tuning_for"),
        (tuned, "staleness"),
        (compiler, "_joined"),
    ]:
        monkeypatch.setattr(owner, name, changed)

"""A compiler that does not run is no bug in opforge."""

import pytest

from opforge import CompileError
from opforge.runtime import clang
from opforge.runtime.cache import Binary
from opforge.runtime.choose import choose_device
from tests.hip.probe import probe


@pytest.mark.parametrize(
    ("script", "message"), [("no program", "cannot start"), ("#!/bin/sh\nkill -9 $$", "was killed")]
)
def test_a_clang_that_does_not_finish(tmp_path, monkeypatch, script, message):
    (program := tmp_path / "zig").write_text(script)
    program.chmod(0o755)
    monkeypatch.setattr(clang, "_zig", lambda: (program, "a clang"))
    with pytest.raises(CompileError, match=f"a clang {message}"):
        clang.compile_source(probe("gfx942", "int", "int", nothing=""))


def test_a_library_that_this_machine_cannot_load(tmp_path):
    (library := tmp_path / "kernel.so").write_text("for another machine")
    with pytest.raises(CompileError, match=r"needs a C\+\+17 compiler, and .* does not work"):
        choose_device(emulate=True)._open(Binary(library, "", False), {})

"""A fault of the machine's C++ compiler is told apart from one of the generated source."""

from pathlib import Path

import pytest

from opforge import CompileError
from opforge.lowering.source import Source
from opforge.lowering.targets import TARGETS
from opforge.runtime.emulator import compiler

SCRIPTS = {
    "silent": "#!/bin/sh\n",
    "killed": "#!/bin/sh\nkill -9 $$\n",
    "garbled": "#!/bin/sh\nprintf 'caf\\351' >&2; exit 1\n",
    "no-program": "text",
    # It compiles, and cannot link.
    "half": """#!/bin/sh
case "$*" in
  *-shared*) echo no linker >&2; exit 1;;
  *" -c "*) echo >output;;
esac""",
}


def refusal_of(text):
    with pytest.raises(CompileError) as caught:
        compiler.compile_source(Source("mine", TARGETS["sm_90"], (), text))
    return str(caught.value)


@pytest.mark.parametrize(
    ("cxx", "said"),
    [
        ("false --no-such-option", "exited with 1"),
        ("g++ 'unclosed", "No closing quotation"),
        ("./absent", "not found"),
        ("./silent", "wrote nothing"),
        ("./killed", "signal 9"),
        ("./garbled", "caf"),
        ("./no-program", "Exec format error"),
        ("./half", "no linker"),
    ],
)
def test_a_broken_cxx_is_named(request, monkeypatch, tmp_path, cxx, said):
    monkeypatch.chdir(tmp_path)
    for name, text in SCRIPTS.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))
    compiler._compiler.cache_clear()
    request.addfinalizer(compiler._compiler.cache_clear)
    message = refusal_of("")
    assert "CXX" in message and said in message and "bug in opforge" not in message


def test_source_that_a_working_compiler_refuses_is_a_bug():
    message = refusal_of("int x = undeclared;")
    assert "bug in opforge" in message and "undeclared" in message

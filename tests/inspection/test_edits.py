"""Kernels that a user has edited: they run where they were meant to, and nowhere else."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge import ArgumentError, CompileError, edited, write_source
from opforge.inspection.editing import shaping_sizes
from opforge.inspection.subject import subject_of
from opforge.inspection.timing import one_call
from opforge.runtime.choose import choose_device

from ..needs import need_installed
from .conftest import SPEC

GEMM = """gemm plain {
  input a[m, k], w[n, k]: e4m3
  output y[m, n]: f32
  p[m, n] = sum(k: a[m, k] * w[n, k])
  y[m, n] = p[m, n] + 1
}"""
TABLES = {"tables": 2, "rows": 50, "dim": 16, "batch": 4, "bag": 2}
X = np.ones((2, 64), np.float32)


def change(folder, old, new):
    """In every file that has it. Gives the first."""
    paths = [path for path in sorted(folder.iterdir()) if old in path.read_text()]
    for path in paths:
        path.write_text(path.read_text().replace(old, new))
    return paths[0]


def squeeze(text=SPEC, **where):
    return opforge.loads(text, **where or {"emulate": True}).op(kind="plain")


@pytest.fixture
def tripled(tmp_path):
    """The file of an edit of `squeeze` that triples its scales."""
    write_source(squeeze(), tmp_path / "é edits", sizes={"n": 64})
    return change(tmp_path / "é edits", "* p.gain_", "* p.gain_ * 3")


def test_a_quantizer_runs_its_edit_and_the_plain_op_does_not(tmp_path, emulate):
    plain = squeeze(emulate=emulate)
    write_source(plain, tmp_path, sizes={"n": 64})
    change(tmp_path, "* p.gain_", "* p.gain_ * 3")
    before, mine = plain(X)[1], edited(plain, tmp_path)
    for op in (mine, pickle.loads(pickle.dumps(mine))):
        np.testing.assert_allclose(op(X)[1], 3 * before, rtol=1e-6)
    np.testing.assert_array_equal(squeeze(emulate=emulate)(X)[1], before)


def test_a_gemm_keeps_the_schedule_of_its_edit_at_any_size(tmp_path, where):
    plain = opforge.loads(GEMM, **where).op()
    write_source(plain, tmp_path, sizes={"m": 16, "n": 64, "k": 128})
    change(tmp_path, "p_ + 1.0f", "p_ + 2.0f")
    mine, fp8 = edited(plain, tmp_path), plain._ir.inputs[0].dtype.numpy
    for m, n, k in ((16, 64, 128), (150, 80, 32)):
        assert (mine(np.ones((m, k), fp8), np.ones((n, k), fp8)) == k + 2).all()
    assert "the edited source was written with it" in mine.schedule(16, 64, 128)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", ["std.gemm", "std.swiglu", "std.gemm_grouped", "std.adam"])
def test_the_files_are_the_modules_that_the_plain_op_runs(tmp_path, name, target):
    op = opforge.load(name, target=target, emulate=False).op()
    sizes = None if name == "std.adam" else {"m": 32, "n": 8192, "k": 1024}  # A shipped entry's.
    paths = write_source(op, tmp_path, sizes=sizes)
    sources = subject_of(op, None, sizes, real=True).account.sources
    for path, source in zip(paths, sources, strict=True):
        assert path.read_text().endswith(source.text.partition("\n\n")[2])
        assert f"launch {source.kernels[0][1].name}" in path.read_text()


def test_an_optimizer_runs_its_edit(tmp_path, emulate):
    plain = opforge.load("std.sgd", emulate=emulate).op()
    write_source(plain, tmp_path, sizes=TABLES)
    change(tmp_path, "w_[e] - lr_", "w_[e] + lr_")
    for op, expected in ((edited(plain, tmp_path), 0.5), (plain, -0.5)):
        group = op.tables([opforge.Table(40, 16, init=0.0)] * 3, lr=0.5)
        group.forward(np.zeros(3, np.int64), np.arange(4))
        group.backward(np.ones((1, 48), np.float32))
        assert group.read(2)[0].tolist() == [expected] * 16


def test_run_checks_an_edit_against_the_reference(cli, tmp_path):
    size = ",".join(f"{name}={size}" for name, size in TABLES.items())
    status, out, _ = cli("emit", "std.sgd", "--size", size, "--into", tmp_path)
    assert status == 0 and str(tmp_path / "sgd_update.") in out
    run = ("run", "std.sgd", "--edits", tmp_path, "--steps", 1)
    change(tmp_path, "w_[e] - lr_ * g_[e]", "w_[e] - g_[e] * lr_")
    status, out, err = cli(*run)
    assert status == 0 and "matches" in out and "using your edit of" in err
    change(tmp_path, "w_[e] - g_[e]", "w_[e] + g_[e]")
    status, out, _ = cli(*run)
    assert status == 1 and "MISMATCH" in out


def test_explain_and_diff_show_an_edit(tripled, cli, spec):
    explanation = opforge.explain(edited(squeeze(), tripled.parent))
    assert explanation.edits == (str(tripled),) and explanation.sizes["n"] == 64
    assert f"{tripled}  edited: it runs in place of squeeze_quantizer" in str(explanation)
    assert opforge.explain(squeeze(), sizes={"n": 64}).edits == ()
    lines = cli("diff", spec, "--edits", tripled.parent)[1].splitlines()[2:]
    assert {line[0] + str("* 3" in line) for line in lines if line[0] in "+-"} == {
        "-False",
        "+True",
    }


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_compile_error_is_the_users_with_its_file_and_line(tmp_path, target):
    if target == "gfx942":
        need_installed("ziglang")
    plain, folder = squeeze(target=target, emulate=True), tmp_path / 'é "1"'
    write_source(plain, folder, sizes={"n": 64})
    path = change(folder, "* p.gain_", "* p.gian_")
    line = path.read_text().partition("p.gian_")[0].count("\n") + 1
    op = edited(plain, folder)
    for use in (lambda: op(X), lambda: opforge.explain(op), lambda: opforge.emit(op, "asm")):
        with pytest.raises(CompileError, match=r"^your edit of") as raised:
            use()
        assert re.search(rf"{re.escape(str(path))}[:(]{line}\b.*gian_", str(raised.value))
        assert "bug in opforge" not in str(raised.value)


def test_a_renamed_kernel_is_refused(tripled):
    change(tripled.parent, "squeeze_store(", "mine(")
    with pytest.raises(CompileError, match="no longer has the kernel squeeze_store"):
        edited(squeeze(), tripled.parent)(X)


def test_a_call_that_needs_other_code_is_refused_until_that_is_edited_too(tripled):
    wide = np.ones((2, 2048), np.float32)
    with pytest.raises(ArgumentError, match="for m=4096 n=64, and this call needs other") as raised:
        edited(squeeze(), tripled.parent)(wide)
    copy = shutil.copy(re.search(r"is in (.*): copy", str(raised.value))[1], tripled.parent)
    with pytest.raises(ArgumentError, match="make the edit there too"):
        edited(squeeze(), tripled.parent)(wide)
    Path(copy).write_text(Path(copy).read_text().replace("* p.gain_", "* p.gain_ * 5"))
    op = edited(squeeze(), tripled.parent)
    assert op(wide)[1][0] / op(X)[1][0] == pytest.approx(5 / 3)


def test_an_edit_of_hoppers_kernel_is_not_passed_over_on_the_emulator(tmp_path):
    plain = opforge.loads(GEMM, emulate=True).op()
    card, emulated = write_source(plain, tmp_path)
    assert "wgmma" in card.read_text() and emulated.name == "plain_tiles.emulated.cu"
    card.write_text(card.read_text().replace("p_ + 1.0f", "p_ + 2.0f"))
    with pytest.raises(ArgumentError, match=r"It runs .*emulated\.cu: make the edit there too"):
        edited(plain, tmp_path)(*[np.zeros((16, 16), np.uint8)] * 2)


def test_an_edit_of_a_module_that_a_group_lacks_is_refused(tmp_path):
    plain = opforge.load("std.sgd", emulate=True).op()
    paths = write_source(plain, tmp_path, sizes=TABLES, placement="cached")
    (cache,) = [path for path in paths if path.stem == "cache"]
    cache.write_text(cache.read_text() + "int more;")
    with pytest.raises(ArgumentError, match=r"no module cache.*placement=cached"):
        edited(plain, tmp_path).tables([(50, 16)], lr=1)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda: squeeze(SPEC.replace("* gain", "/ gain")), "is stale: what squeeze computes"),
        (lambda: opforge.loads(SPEC).op(kind="soft"), "written for squeeze kind=plain"),
        (lambda: squeeze(target="gfx942"), "is for sm_90, not gfx942"),
    ],
)
def test_another_op_is_refused(tripled, op, message):
    with pytest.raises(ArgumentError, match=message):
        edited(op(), tripled.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_moved_lines_and_another_editor_change_nothing(tripled, encoding):
    expected = edited(squeeze(), tripled.parent)(X)[1]
    tripled.write_text(f"// Mine.\n{tripled.read_text()}", encoding, newline="\r\n")
    (tripled.parent / ".#lock.cu").write_text("")
    np.testing.assert_array_equal(edited(squeeze("\n" + SPEC), tripled.parent)(X)[1], expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "has no source"),
        (lambda path: shutil.rmtree(path.parent), "cannot read the folder"),
        (lambda path: shutil.copy(path, path.with_stem("twin")), "edits of one module"),
        (lambda path: path.with_stem("own").write_text("int x;"), "own.cu lacks the line"),
        (lambda path: change(path.parent, '"code"', '"edoc"'), "is damaged"),
        (lambda path: change(path.parent, '"format": 1', '"format": 2'), "another release"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(tripled, spoil, message):
    spoil(tripled)
    with pytest.raises(ArgumentError, match=message):
        edited(squeeze(), tripled.parent)


def test_writing_never_overwrites_an_edit(tripled):
    before = tripled.read_text()
    with pytest.raises(ArgumentError, match="already holds squeeze_quantizer"):
        write_source(squeeze(), tripled.parent, sizes={"n": 64})
    assert tripled.read_text() == before


def test_an_edit_comes_from_no_bundle_and_goes_into_none(tripled, tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_RECORD", str(bundle := tmp_path / "bundle"))
    with pytest.warns(opforge.OpforgeWarning, match="not recorded"):
        mine = edited(squeeze(), tripled.parent)(X)[1]
    assert not bundle.exists()
    plain = squeeze()(X)[1]
    monkeypatch.delenv("OPFORGE_RECORD")
    monkeypatch.setenv("OPFORGE_BUNDLE", str(bundle))
    assert edited(squeeze(), tripled.parent)(X)[1][0] == mine[0] != plain[0]
    monkeypatch.setenv("OPFORGE_NO_COMPILE", "1")
    with pytest.raises(opforge.MissingKernelError, match="runs edited source"):
        edited(squeeze(), tripled.parent)(X)


def test_an_edited_op_is_not_tuned(tmp_path):
    write_source(plain := opforge.loads(GEMM, emulate=True).op(), tmp_path)
    with pytest.raises(ArgumentError, match="tune the plain op"):
        opforge.autotune(edited(plain, tmp_path), [(16, 16, 16)], tmp_path / "tuning.json")


def test_what_is_timed_launches_the_edit_each_time(tmp_path):
    ops = [(squeeze(), {"m": 3, "n": 64}), (opforge.load("std.sgd", emulate=True).op(), TABLES)]
    for at, (plain, sizes) in enumerate(ops):
        write_source(plain, folder := tmp_path / str(at), sizes=sizes)
        change(folder, *(("w_[e] - lr_", "w_[e] + lr_") if at else ("* p.gain_", "* p.gain_ * 3")))
        one_call(edited(plain, folder), sizes)()
        assert any(str(folder) in getattr(m, "path", "") for m in plain._device._modules)
    with pytest.raises(opforge.DeviceError, match="timing needs a GPU"):
        opforge.measure(squeeze())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("std.gemm_grouped", "m=256,n=256,k=256,g=3"),
        ("std.quantize_row", "m=256"),
        ("std.sgd", "tables=2,rows=1000,batch=64"),
    ],
)
def test_time_shows_an_edit_beside_the_generated_kernel(cli, tmp_path, name, size):
    status, out, _ = cli("emit", name, "--size", size, "--into", tmp_path)
    last = Path(out.splitlines()[-1])
    last.write_text(last.read_text() + "\nstruct Mine;\n")
    status, out, err = cli("time", name, "--edits", tmp_path)
    assert status == 0 and f"your edit of {last}" in err and choose_device().name in out
    times = re.findall(r"(edited|generated) +([\d.]+) ms", out)
    assert [name for name, ms in times if float(ms) > 0] == ["edited", "generated"]


def test_run_finds_small_tables_that_have_the_edited_sort(tmp_path):
    plain = opforge.load("std.sgd", emulate=True).op()
    for path in write_source(plain, tmp_path):
        path.write_text(path.read_text() + "struct Mine;")
    sizes = shaping_sizes(op := edited(plain, tmp_path))
    assert sizes["rows"] <= 3000 and sizes["dim"] == 128
    modules = subject_of(op, None, sizes, real=True).account.sources
    assert {module.path for module in modules} == set(map(str, tmp_path.iterdir()))

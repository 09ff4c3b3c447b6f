"""Wherever a user names a file: `~`, URLs, pipes, a full disk, and the encodings of text."""

import codecs
import json
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

import opforge
from opforge import ArgumentError, BundleError, CheckpointError, OpforgeError, SpecError
from opforge.bench.saved import read_run, write_run
from opforge.cli import main
from opforge.lowering.marks import Origin, spec_lines
from opforge.paths import local_path, read_text
from opforge.runtime import bundles, cache
from opforge.runtime.tuning_file import add_entries
from opforge.tune.shapes import shapes_from
from tests.embedding.helpers import make

SPEC = "optimizer o(lr) { w'[d] = w[d] - lr * g[d] }\n"
RUN = {"format": 1, "card": "a card", "results": [{"name": "a", "family": "gemm", "ms": 1}]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The current folder must stay empty."""
    (home := tmp_path / "home").mkdir(), (work := tmp_path / "work").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(work)
    yield home
    assert not list(work.iterdir())


def quantizer():
    return opforge.load("std.quantize_row", emulate=True).op()


def group():
    return make(True, [(5, 3)], "std.tables")


def test_a_tilde_is_the_home_folder(home, monkeypatch):
    (home / "o.op").write_text("import parts (f)\n" + SPEC)
    (home / "parts.op").write_text("fn f(x) = x")
    (home / "shapes").write_text("1,2,3")
    write_run(home / "run.json", RUN), add_entries(home / "tuning.json", ())
    assert opforge.load("~/o.op", tuning="~/tuning.json").op()._written.file == str(home / "o.op")
    assert shapes_from("~/shapes", ("m", "n", "k")) == [{"m": 1, "n": 2, "k": 3}]
    assert main(["bench", "show", "~/run.json"]) == 0
    assert {path.parent for path in quantizer().build("~/built")} == {home / "built"}
    group().save("~/run/tables"), group().load(Path("~/run/tables"))
    assert (home / "run" / "tables").is_file()
    monkeypatch.setenv("OPFORGE_TUNING", "~/tuning.json")
    assert opforge.load("std.sgd")._tuned.path == home / "tuning.json"
    monkeypatch.delenv("OPFORGE_CACHE_DIR"), monkeypatch.setenv("XDG_CACHE_HOME", "~/cache")
    assert cache.directory() == home / "cache" / "opforge"


@pytest.mark.parametrize("name", ["~$shapes.csv", "a:b/c", "12:30:/x", "/data/s3:/x", "./~/x"])
def test_odd_names_are_still_local(name):
    assert local_path(name) == Path(name)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("s3://bucket/x", "s3://bucket/x is a URL"),
        (Path("gs://bucket/x"), "is a URL"),
        ("simplecache::s3://bucket/x", "is a URL"),
        ("~nobody-at-all/x", "no user's home"),
    ],
)
def test_calls_refuse_what_is_no_local_path(path, cause):
    for error, call in (
        (SpecError, opforge.load),
        (ArgumentError, lambda path: opforge.loads(SPEC, tuning=path)),
        (ArgumentError, quantizer().build),
        (ArgumentError, lambda path: opforge.autotune(None, [], path)),
        (ArgumentError, lambda path: shapes_from(path, ("m",))),
        (BundleError, opforge.use_bundle),
        (CheckpointError, group().save),
        (CheckpointError, group().load),
    ):
        with pytest.raises(error, match=cause):
            call(path)


@pytest.mark.parametrize("name", ["CACHE_DIR", "TUNING", "BUNDLE", "RECORD"])
def test_variables_refuse_a_url(monkeypatch, name):
    monkeypatch.setenv(f"OPFORGE_{name}", "s3://bucket/x")
    with pytest.raises(OpforgeError, match="s3://bucket/x is a URL"):
        quantizer(), cache.directory(), bundles.in_use(), bundles.recording()


@pytest.mark.parametrize(
    "command",
    [
        "build std.sgd -o",
        "build std.sgd -o x --tuning",
        "bundle",
        "explain std.sgd --html",
        "run std.sgd --inputs",
        "tune std.sgd --shapes",
        "tune std.sgd --shapes x -o",
        "bench --json",
        "bench --workloads",
        "bench --ids",
        "bench compare x",
        "bench show x --chart",
    ],
)
def test_flags_refuse_a_url(capsys, command):
    assert main([*command.split(), "s3://bucket/x"]) == 1
    assert "s3://bucket/x is a URL" in capsys.readouterr().err


def test_a_pipe_is_written_into_or_refused_but_never_replaced(home):
    os.mkfifo(pipe := home / "pipe")
    for call in (group().save, group().load, lambda path: add_entries(path, ())):
        with pytest.raises((CheckpointError, OSError), match="not a pipe or a device"):
            call(pipe)
    assert spec_lines(str(pipe), None, [Origin(str(pipe), 2, "cited")]) == ["", "cited"]
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_run(pipe, RUN)
        assert json.load(reader) == RUN
    assert list(home.iterdir()) == [pipe] and pipe.is_fifo()


def test_a_stream_that_goes_to_a_file_keeps_its_place(home):
    with (log := home / "log").open("wb", buffering=0) as stream:
        stream.write(b"[1, ")
        write_run(name := Path(f"/dev/fd/{stream.fileno()}"), RUN)
        with pytest.raises(CheckpointError, match="not a stream's"):
            group().save(name)
        stream.write(b", 3]")
    assert json.loads(log.read_text()) == [1, RUN, 3]


def test_a_pipe_can_be_read_but_not_for_ever():
    reader, writer = os.pipe()
    os.write(writer, json.dumps(RUN).encode()), os.close(writer)
    with open(reader):
        assert read_run(Path(f"/dev/fd/{reader}"))["card"] == "a card"
    with pytest.raises(SpecError, match="over the limit"):
        opforge.load("/dev/zero")


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_names_the_file_and_changes_none(home):
    op, run, tuning = quantizer(), home / "run.json", home / "tuning.json"
    write_run(run, RUN), add_entries(tuning, ())
    largest = max(built := op.build(home), key=lambda path: path.stat().st_size)
    room = largest.stat().st_size - 1
    for path in built:
        path.write_text("older")
    before = {path: path.read_bytes() for path in home.iterdir()}
    for path, size, write in (
        (run, 5, lambda: write_run(run, RUN)),
        (tuning, 5, lambda: add_entries(tuning, ())),
        (largest, room, lambda: op.build(home)),
    ):
        with pytest.raises(OSError, match="File too large") as raised, room_for(size):
            write()
        assert raised.value.filename == str(path)
    assert {path: path.read_bytes() for path in home.iterdir()} == before


UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WESTERN = ["", "é", "\xa0", "ÀÉÎÕÜ", "“µ” … €5 ± ½", "Größe", "coding: latin-1 é"]
OTHERS = ["a\u200bb", "学習率", "скорость", "η ← β₁·m", "😀", "Ã©", "\x1b[1m é"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_text_reads_as_it_was_written(home, encoding):
    for words in WESTERN + OTHERS * (encoding != "cp1252"):
        for form in ("#@\nfn f(x)=x", f"{SPEC}# @", "@;m;n\r\n@;1;2\r\n", '{"@": [[1, 2]]}'):
            (home / "text").write_bytes((text := form.replace("@", words)).encode(encoding))
            assert read_text(home / "text") == text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (b"1,2,3", "1,2,3"),
        (b"fn f(x) = x\r\n\x1a", "fn f(x) = x\r\n\x1a"),
        (b"# \x81\x41 \xe9\nfn", "# \ufffdA \xe9\nfn"),  # No character of Windows-1252.
        (codecs.BOM_UTF8 + b"# caf\xe9\n", "# caf\xe9\n"),
        ("# caf\xe9".encode("utf-16") + b"\n", "# caf\xe9\ufffd"),
    ],
)
def test_short_and_mixed_files(home, data, text):
    (home / "text").write_bytes(data)
    assert read_text(home / "text") == text


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_spec_between_drawn_lines(home, encoding):
    for banner in (f"# {'─' * 60}\n", f"# {'═' * 78}\n" * 6):
        for text in (banner + SPEC, banner + SPEC * 8 + banner):
            (home / "text").write_bytes(text.encode(encoding))
            assert read_text(home / "text") == text


def test_the_whole_of_a_long_file_decides(home):
    for encoding in ("utf-8", "cp1252"):
        (home / "text").write_bytes((text := "1,2,3\n" * 50_000 + "caf\xe9\n").encode(encoding))
        assert read_text(home / "text") == text

"""Writers that meet, and what killed ones leave."""

import errno
import fcntl
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from opforge.runtime.files import locked, replacing, write_file

LONG = "recommendation_model_embedding_tables_step100_rank"


def test_a_draft_outlives_another_write_to_its_file(tmp_path):
    with replacing(path := tmp_path / "file") as file:
        write_file(path, b"first")
        file.write(b"last")
    assert path.read_bytes() == b"last" and list(tmp_path.iterdir()) == [path]


def test_a_draft_that_is_taken_for_dead_before_it_is_locked_is_begun_again(tmp_path, monkeypatch):
    def late(descriptor):
        monkeypatch.undo()
        write_file(path, b"first")
        return filelock.lock_descriptor(descriptor)

    monkeypatch.setattr(filelock, "lock_descriptor", late)
    write_file(path := tmp_path / "file", b"last")
    assert path.read_bytes() == b"last" and list(tmp_path.iterdir()) == [path]


def test_ranks_that_cannot_see_each_others_locks_keep_their_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with replacing(tmp_path / f"{LONG}0") as file:
        write_file(tmp_path / f"{LONG}1", b"1")
        file.write(b"0")
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [b"0", b"1"]


@pytest.mark.parametrize("name", ["[a]*", LONG, "\xe9" * 127], ids=len)
def test_what_a_killed_writer_left_is_removed(tmp_path, name):
    with locked(path := tmp_path / name), replacing(path):
        left = list(tmp_path.iterdir())
    for other in (*left, tmp_path / f".{name[:40]}.0123456789abcdef.draft"):
        other.write_bytes(b"")
    with locked(path):
        write_file(path, b"new")
    assert len(left) == 2 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK])
def test_a_lock_admits_one_writer_even_if_the_file_system_has_none(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks")

    def add(_):
        with locked(path):
            write_file(path, path.read_bytes() + b"x")

    if code:
        monkeypatch.setattr(fcntl, "flock", refuse)
    (path := tmp_path / "file").touch()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(20)))
    assert path.read_bytes() == b"x" * 20 and list(tmp_path.iterdir()) == [path]


def test_a_link_and_the_permissions_stay(tmp_path):
    (path := tmp_path / "file").touch(0o400)
    (link := tmp_path / "link").symlink_to(path)
    write_file(link, b"new")
    assert link.is_symlink() and (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o400)

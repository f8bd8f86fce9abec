import errno
import fcntl
import itertools
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from sharded_tbe._util import files
from sharded_tbe._util.files import readable_folder, write_file, write_folder, writing
from sharded_tbe.errors import ExistingFileError, FileError

OWN = re.compile("[ab]")


def only_own_files(folder):
    for name in os.listdir(folder):
        if not OWN.fullmatch(name):
            raise ExistingFileError(f"{name} is not ours")


def write(path, text):
    with write_folder(path, OWN, only_own_files) as folder:
        (folder / "a").write_text(text)
        (folder / "b").write_text(text)


def content(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def whole(text):
    return {"a": text, "b": text}


@pytest.fixture(params=["exchange", "two renames"])
def renames(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(files, "_exchange", lambda first, second: False)
    return request.param


def test_a_failed_write_names_its_file_and_keeps_its_errno():
    with pytest.raises(FileError) as caught, writing(Path("outer")), writing(Path("inner")):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert str(caught.value) == "cannot write inner: No space left on device"
    assert caught.value.errno == errno.ENOSPC


def test_a_file_is_replaced_and_a_link_to_it_is_not_written_through(tmp_path):
    write_file(tmp_path / "new" / "file", "é")
    (tmp_path / "link").symlink_to(tmp_path / "new" / "file")
    write_file(tmp_path / "link", b"other")
    assert (tmp_path / "new" / "file").read_bytes() == "é".encode()
    assert (tmp_path / "link").read_bytes() == b"other"


def test_a_file_that_cannot_be_replaced_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(FileError, match=r"cannot write .*folder: Is a directory"):
        write_file(tmp_path / "folder", "text")
    assert os.listdir(tmp_path) == ["folder"]


def test_a_folder_is_created_and_replaced(tmp_path, renames):
    path = tmp_path / "above" / "folder"
    for text in "first", "second":
        write(path, text)
        assert content(path) == whole(text)
        assert os.listdir(path.parent) == ["folder"]


def test_files_are_synced_before_they_appear_and_their_folders_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "above" / "folder", set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add((os.fstat(fd).st_ino, path.exists())))
    write(path, "text")
    before = {(each.stat().st_ino, False) for each in (tmp_path, path, path / "a", path / "b")}
    assert synced >= before | {(path.parent.stat().st_ino, True)}


def killed_at_line(count, action):
    """Run `action` in a child that dies at its `count`-th line of files.py. True if it did."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename == files.__file__ else None

    try:
        sys.settrace(trace)
        action()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.slow
@pytest.mark.slow
def test_a_kill_at_any_line_leaves_a_whole_folder_and_the_next_write_tidies(tmp_path, renames):
    path, seen = tmp_path / "folder", set()
    write(path, "old")
    for count in range(1, 1000):
        if not killed_at_line(count, lambda: write(path, "new")):
            break
        found = content(readable_folder(path))
        assert found in (whole("old"), whole("new"))
        seen.add((found["a"], path.exists()))
        write(path, "old")
        assert os.listdir(tmp_path) == ["folder"]
    gap = {("old", False)} if renames == "two renames" else set()
    assert seen == {("old", True), ("new", True)} | gap
    assert content(path) == whole("new")


def test_a_failed_second_rename_puts_the_old_folder_back(tmp_path, monkeypatch):
    def rename(source, target):
        if source.name == "new":
            raise OSError(errno.EIO, "Input/output error")
        os.rename(source, target)

    write(tmp_path / "folder", "old")
    monkeypatch.setattr(files, "_exchange", lambda first, second: False)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(FileError, match="folder: Input/output error"):
        write(tmp_path / "folder", "new")
    assert content(tmp_path / "folder") == whole("old")


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    with write_folder(tmp_path / "folder", OWN, only_own_files) as folder:
        (folder / "a").write_text("first")
        with pytest.raises(ExistingFileError, match="another process is writing it"):
            write(tmp_path / "folder", "second")
        write(tmp_path / "neighbour", "third")
    assert content(tmp_path / "folder") == {"a": "first"}


def test_a_file_system_without_locks_can_be_written(tmp_path, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    write(tmp_path / "folder", "text")
    assert content(tmp_path / "folder") == whole("text")


def test_a_file_that_arrives_during_the_write_is_kept(tmp_path):
    path = tmp_path / "folder"
    write(path, "old")
    with pytest.raises(ExistingFileError), write_folder(path, OWN, only_own_files):
        (path / "notes").write_text("mine")
    assert content(path) == whole("old") | {"notes": "mine"}


def test_only_our_files_are_deleted_from_the_hidden_folder(tmp_path):
    hidden = tmp_path / ".folder.partial"
    write(hidden, "left by a killed writer")
    (hidden / "notes").write_text("mine")
    write(tmp_path / "folder", "text")
    assert content(hidden) == {"notes": "mine"}


def test_a_link_stays_a_link_to_the_new_folder(tmp_path, renames):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    for text in "first", "second":
        write(tmp_path / "link", text)
        assert (tmp_path / "link").is_symlink() and content(tmp_path / "target") == whole(text)


@pytest.mark.parametrize("name", ["", "new", "old", "lock"])
def test_a_link_among_the_hidden_names_is_never_followed(tmp_path, name):
    write(tmp_path / "precious", "text")
    link = tmp_path / ".folder.partial" / name
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(tmp_path / "precious" / ("c" if name == "lock" else ""))
    with pytest.raises(FileError, match="link"):
        write(tmp_path / "folder", "other")
    assert content(tmp_path / "precious") == whole("text")


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to(path)])
def test_a_file_or_a_loop_of_links_in_the_way_is_named(tmp_path, make):
    make(tmp_path / "folder")
    with pytest.raises(FileError, match=r"cannot write .*folder: "):
        write(tmp_path / "folder", "text")
    assert os.listdir(tmp_path) == ["folder"]

"""Writes that happen whole or not at all, and whose failures name their file."""

import ctypes
import errno
import fcntl
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sharded_tbe.errors import ExistingFileError, FileError

# The errors with which a file system says that it lacks a feature. Network ones lack several.
_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# Linux's constants for renameat2.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a failed write. By itself a full disk names no file."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        named = FileError(f"cannot write {path}: {error.strerror or error}")
        named.errno = error.errno
        raise named from error


def sync(*paths: Path) -> None:
    """Wait until these files' contents, and these folders' entries, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def write_file(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Create or replace a file, and any folder above it. Readers see the old one or the new."""
    with replacing_file(Path(path)) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield the name of a file to write. If the block succeeds, it becomes `path`."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing(path):
        _make_folders(path.parent)
        try:
            yield partial
            sync(partial)
            partial.replace(path)
            sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def write_folder(
    path: Path, own_files: re.Pattern[str], check_replaceable: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield an empty folder to fill with files. If the block succeeds, it becomes `path`.

    Wherever the process dies, `readable_folder(path)` is the whole old folder or the whole new
    one. A second writer of the same path is refused. If `path` is a link, its target is written.

    `check_replaceable` is called if `path` holds anything, and raises unless that may be lost.
    Even then, only files whose names match `own_files` are ever deleted.
    """
    staging = _Staging(path, own_files)
    with writing(path):
        staging.check_target(check_replaceable)
        _make_folders(staging.target.parent)
        lock = staging.lock()
    try:
        with writing(path):
            staging.clear()  # A writer that was killed may have left files.
            staging.check_target(check_replaceable)
            staging.new.mkdir()
        yield staging.new
        with writing(path):
            sync(*staging.new.iterdir(), staging.new)
            # The write may have taken minutes, in which someone put a file there.
            staging.check_target(check_replaceable)
            staging.publish()
    finally:
        # What cannot be cleared now is cleared by the next writer.
        with suppress(OSError):
            staging.clear()
        staging.unlock(lock)


def staged_folder(path: Path) -> Path:
    """The folder that `write_folder(path)` yields, for other processes that help to fill it."""
    return _staging_root(_resolved(path)) / _Staging.NEW


def readable_folder(path: Path) -> Path:
    """`path`, or where its content lies while a `write_folder` is between its two renames."""
    if path.exists():
        return path
    old = _staging_root(_resolved(path)) / _Staging.OLD
    return old if old.is_dir() else path


def _resolved(path: Path) -> Path:
    # Unlike `Path.resolve`, this leaves a loop of links for the next system call to report.
    return Path(os.path.realpath(path))


def _staging_root(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"


class _Staging:
    """The hidden folder beside a target, in which its next content is prepared.

    It holds the writer's lock, the `new` folder and, for a moment, the `old` one.
    """

    LOCK, NEW, OLD = "lock", "new", "old"

    def __init__(self, path: Path, own_files: re.Pattern[str]) -> None:
        self.target = _resolved(path)
        self.root = _staging_root(self.target)
        self.new, self.old = self.root / self.NEW, self.root / self.OLD
        self._own_files = own_files

    def check_target(self, check_replaceable: Callable[[Path], None]) -> None:
        if self._is_occupied():
            check_replaceable(self.target)

    def lock(self) -> int:
        """Take the lock, and return its descriptor. It ends with the process, however that ends."""
        for path in (self.root, self.new, self.old):
            if path.is_symlink():
                raise ExistingFileError(f"cannot write {self.target}: remove the link {path}")
        self.root.mkdir(exist_ok=True)
        file = self.root / self.LOCK
        # A writer deletes the file as it ends, so one that vanishes meanwhile was in use too.
        with suppress(BlockingIOError, FileNotFoundError), ExitStack() as on_failure:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            on_failure.callback(os.close, descriptor)
            _lock_if_supported(descriptor)
            if os.path.samestat(os.fstat(descriptor), file.stat()):
                on_failure.pop_all()
                return descriptor
        raise ExistingFileError(f"cannot write {self.target}: another process is writing it")

    def unlock(self, descriptor: int) -> None:
        with suppress(OSError):
            (self.root / self.LOCK).unlink()
        # NFS keeps a deleted file in its folder until it is closed.
        os.close(descriptor)
        with suppress(OSError):
            self.root.rmdir()

    def publish(self) -> None:
        """Put the new folder in the target's place, in one step if the file system can."""
        if not self._is_occupied():
            self.new.rename(self.target)
        elif not _exchange(self.new, self.target):
            self.target.rename(self.old)
            self.new.rename(self.target)
        sync(self.target.parent, self.root)

    def clear(self) -> None:
        """Undo a replacement that stopped half-way, and delete what is staged."""
        if self.old.is_dir() and not self.target.exists():
            self.old.rename(self.target)
            sync(self.target.parent)
        for folder in (self.new, self.old):
            if folder.exists():
                self._delete_own_files(folder)
                folder.rmdir()
        self._delete_own_files(self.root)  # Release 0.1 staged its files here.

    def _is_occupied(self) -> bool:
        try:
            return bool(os.listdir(self.target))
        except FileNotFoundError:
            return False

    def _delete_own_files(self, folder: Path) -> None:
        for file in folder.iterdir():
            if self._own_files.fullmatch(file.name):
                file.unlink()


def _lock_if_supported(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. Returns False if that failed, as it does on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _make_folders(folder: Path) -> None:
    """Create `folder` and those above it, so that they outlast a power cut."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    sync(*(each.parent for each in missing))

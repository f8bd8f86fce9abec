"""Writes that happen whole or not at all, and whose failures name their file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharded_tbe.errors import FileError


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
        finally:
            os.close(descriptor)


def write_file(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Create or replace a file, and any folder above it. Readers see the old one or the new."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            partial.replace(path)
            sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)

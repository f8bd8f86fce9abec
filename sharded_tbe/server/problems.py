"""What blocks a server's updates: the log and the metrics say so, and it is tried again in time."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sharded_tbe._util.log import InstanceLogger
from sharded_tbe.errors import InvalidValueError, UserError
from sharded_tbe.server.metrics import Metrics, UpdateKind

RETRY_SECONDS = 300  # A folder that failed to load is tried again after this, or once it changes.

Stamps = frozenset[tuple[str, int, int, int]]


class Attempt(NamedTuple):
    """A failed attempt to load a folder."""

    path: Path
    files: dict[Path, Stamps]  # Of each folder in which a change could make it succeed.
    when: float
    cause: str


class BehindError(InvalidValueError):
    """A new export cannot reach the version that is served, for want of the delta `needs`."""

    def __init__(self, message: str, needs: Path) -> None:
        super().__init__(message)
        self.needs = needs


class Problems:
    """For each kind of update, why the next one cannot be loaded, if that is so."""

    def __init__(self, metrics: Metrics, logger: InstanceLogger) -> None:
        self._metrics, self._log = metrics, logger
        self.causes: dict[UpdateKind, str] = {}
        self._failed: dict[UpdateKind, Attempt] = {}

    def is_worth_trying(self, kind: UpdateKind, path: Path) -> bool:
        failed = self._failed.get(kind)
        if failed is None or failed.path != path or time.monotonic() > failed.when + RETRY_SECONDS:
            return True
        return any(file_stamps(folder) != stamps for folder, stamps in failed.files.items())

    @contextlib.contextmanager
    def attempt(self, kind: UpdateKind, path: Path) -> Iterator[None]:
        """Remember the folder as it was, if the block fails to load it."""
        files = {path: file_stamps(path)}
        try:
            yield
        except Exception as error:
            if isinstance(error, BehindError):
                files[error.needs] = file_stamps(error.needs)
            self._failed[kind] = Attempt(path, files, time.monotonic(), str(error))
            raise
        self.clear(kind)

    @contextlib.contextmanager
    def reporting(self, kind: UpdateKind) -> Iterator[None]:
        """Turn the block's error into a line of the log and a metric, once for each error."""
        try:
            yield
        except Exception as error:
            if self.causes.get(kind) != str(error):
                self._block(kind, str(error))
                self.log(f"cannot follow the {kind}s", error)

    def log(self, what: str, error: Exception) -> None:
        is_bug = not isinstance(error, UserError | OSError)
        self._log.error("%s: %s", what, str(error), exc_info=is_bug)

    def record(self, kind: UpdateKind, failed: Attempt) -> None:
        """Take note of a failure that is in the log already."""
        self._failed[kind] = failed
        self._block(kind, failed.cause)

    def clear(self, kind: UpdateKind) -> None:
        self.causes.pop(kind, None)
        self._failed.pop(kind, None)
        self._metrics.update_blocked.labels(kind).set(0)

    def _block(self, kind: UpdateKind, cause: str) -> None:
        self.causes[kind] = cause
        self._metrics.record_failed_update(kind)


def file_stamps(folder: Path) -> Stamps:
    """Something that changes whenever a file in the folder does, or the folder comes or goes."""
    try:
        stats = [(file.name, file.stat()) for file in folder.iterdir()]
    except OSError:
        return frozenset()
    return frozenset((name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats)

"""Keeps a server at the newest version on disk, or at the one that an operator has pinned.

Files are read on this module's own thread, beside the requests. Only the last, quick step of a
change runs on the model thread, between two batches.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sharded_tbe.errors import CapacityError, UserError
from sharded_tbe.server.catalog import Catalog, Route
from sharded_tbe.server.deployment import Deployment
from sharded_tbe.server.metrics import Metrics, UpdateKind
from sharded_tbe.server.refusals import ConflictError, NotFoundError
from sharded_tbe.server.state import ServerState
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.scoring import checked_recipe

RETRY_SECONDS = 300  # A folder that failed to load is tried again after this, or once it changes.
_LISTED_VERSIONS = 5


class _Attempt(NamedTuple):
    """A failed attempt to load a folder."""

    path: Path
    files: frozenset[tuple[str, int, int, int]]
    when: float


class Follower:
    """Changes the version that is served. Its methods must be called by one thread at a time."""

    def __init__(
        self, state: ServerState, catalog: Catalog, metrics: Metrics, *, allow_import: bool
    ) -> None:
        self._state, self._catalog, self._metrics = state, catalog, metrics
        self._allow_import = allow_import
        self._log = state.logger
        self.is_pinned = False
        self._problems: dict[UpdateKind, str] = {}
        self._failed: dict[UpdateKind, _Attempt] = {}

    def start(self, pin: str | None) -> None:
        """Load the first version. A damaged delta is no reason to fail, unless `pin` needs it."""
        catalog = self._catalog
        if pin is None:
            self._replace(catalog.newest_export(), self._catch_up)
        else:
            self.pin(pin)
        self._log.info("watching %s for exports and %s for deltas", catalog.path, catalog.deltas)

    def poll(self) -> None:
        """Take what is new on disk. What cannot be taken is reported, and changes nothing."""
        if self.is_pinned or self._state.failure() is not None:
            return
        with self._reporting("export"):
            export = self._catalog.newest_export()
            if export.manifest == self._current.export.manifest:
                self._clear("export")
            elif self._is_worth_trying("export", export.path):
                with self._attempt("export", export.path):
                    self._replace(export, self._catch_up)
        self._catch_up(self._current)

    def pin(self, name: str) -> None:
        """Move to the version `name`, forwards or back, and stay there."""
        current = self._state.deployment
        ahead = [] if current is None else self._catalog.chain(current.served.version)
        names_ahead = [path.name for path in ahead]
        try:
            if current is not None and name in names_ahead:
                self._apply_all(current, ahead[: names_ahead.index(name) + 1])
            elif current is None or name != current.served.name:
                route = self._find_route(name)
                self._replace(route.export, lambda loaded: self._apply_all(loaded, route.deltas))
        except NotFoundError:
            raise
        except (UserError, OSError) as error:
            current = self._state.deployment
            serving = "" if current is None else f". The server is at {current.served.name}"
            raise ConflictError(f"cannot pin version {name}: {error}{serving}") from None
        self._set_pinned(True)
        self._log.info("pinned version %s", name)

    def unpin(self) -> None:
        """Go to the newest version, and follow again."""
        self._set_pinned(False)
        self._log.info("no version is pinned any more")
        self.poll()

    def describe(self) -> dict[str, Any]:
        """What an operator sees."""
        return {
            "serving": self._current.served.name,
            "pinned": self.is_pinned,
            "available": list(self._catalog.routes()),
            "problems": dict(self._problems),
        }

    @property
    def _current(self) -> Deployment:
        assert self._state.deployment is not None, "`start` comes first"
        return self._state.deployment

    def _set_pinned(self, is_pinned: bool) -> None:
        self.is_pinned = is_pinned
        self._metrics.pinned.set(is_pinned)
        for kind in list(self._problems):
            self._clear(kind)

    def _find_route(self, name: str) -> Route:
        """The name is only ever compared with those of the files, and is never part of a path."""
        routes = self._catalog.routes()
        if name not in routes:
            newest = ", ".join(list(routes)[-_LISTED_VERSIONS:]) or "none"
            raise NotFoundError(
                f"no export and deltas on disk lead to version {name!r:.60}; the last that they "
                f"lead to are {newest}"
            )
        return routes[name]

    def _replace(self, export: Snapshot, advance: Callable[[Deployment], None]) -> None:
        """Load an export beside the present one, `advance` it, and only then switch to it."""
        if export.manifest.recipe is not None:  # This is quick, and reading the tables is not.
            checked_recipe(export.manifest, allow_import=self._allow_import)
        try:
            with contextlib.ExitStack() as on_failure:
                tables = self._state.host.open(export.path)
                on_failure.callback(self._on_model_thread, tables.close)
                export.check_not_replaced()
                loaded = Deployment(export, tables, allow_import=self._allow_import)
                advance(loaded)
                self._on_model_thread(loaded.probe)
                on_failure.pop_all()
        except (MemoryError, torch.OutOfMemoryError) as error:
            if self._state.deployment is None:
                raise
            raise CapacityError(
                f"{export.path} does not fit in memory beside the export that is served, so that "
                f"one stays. Restart the server to load it alone. The cause: {error}"
            ) from None
        self._on_model_thread(self._switch, loaded)
        self._metrics.record_update("export")
        self._log.info("serving version %s from %s", loaded.served.name, export.path)
        gc.collect()  # Cycles may still hold the old export's memory.

    def _switch(self, loaded: Deployment) -> None:
        old, self._state.deployment = self._state.deployment, loaded
        if old is not None:
            old.tables.close()

    def _catch_up(self, deployment: Deployment) -> None:
        """Apply deltas up to the newest, or up to the first that cannot be applied."""
        with self._reporting("delta"):
            for path in self._catalog.deltas_after(deployment.served.version):
                if self._state.is_draining or not self._is_worth_trying("delta", path):
                    return
                with self._attempt("delta", path):
                    self._apply_all(deployment, [path])
            self._clear("delta")

    def _apply_all(self, deployment: Deployment, deltas: Sequence[Path]) -> None:
        for path in deltas:
            self._on_model_thread(self._apply, deployment, deployment.read_delta(path))
            self._metrics.record_update("delta")

    def _apply(self, deployment: Deployment, apply: Callable[[], None]) -> None:
        try:
            apply()
        except Exception as error:
            # The delta had passed its checks, so the weights may now be of two versions.
            if deployment is self._state.deployment:
                self._state.fail(f"a delta was applied only in part: {type(error).__name__}")
            raise

    def _on_model_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        self._state.model_thread.submit(function, *arguments).result()

    def _is_worth_trying(self, kind: UpdateKind, path: Path) -> bool:
        failed = self._failed.get(kind)
        if failed is None or time.monotonic() > failed.when + RETRY_SECONDS:
            return True
        return (failed.path, failed.files) != (path, _file_stamps(path))

    @contextlib.contextmanager
    def _attempt(self, kind: UpdateKind, path: Path) -> Iterator[None]:
        """Remember the folder as it was, if the block fails to load it."""
        stamps = _file_stamps(path)
        try:
            yield
        except Exception:
            self._failed[kind] = _Attempt(path, stamps, time.monotonic())
            raise
        self._clear(kind)

    @contextlib.contextmanager
    def _reporting(self, kind: UpdateKind) -> Iterator[None]:
        """Turn the block's error into a line of the log and a metric, once for each error."""
        try:
            yield
        except Exception as error:
            if self._problems.get(kind) != str(error):
                self._problems[kind] = str(error)
                self._metrics.record_failed_update(kind)
                is_bug = not isinstance(error, UserError | OSError)
                self._log.error("cannot follow the %ss: %s", kind, error, exc_info=is_bug)

    def _clear(self, kind: UpdateKind) -> None:
        self._problems.pop(kind, None)
        self._failed.pop(kind, None)
        self._metrics.update_blocked.labels(kind).set(0)


def _file_stamps(folder: Path) -> frozenset[tuple[str, int, int, int]]:
    """Something that changes whenever a file in the folder does."""
    stats = ((file.name, file.stat()) for file in folder.iterdir())
    return frozenset((name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats)

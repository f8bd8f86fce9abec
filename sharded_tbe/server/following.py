"""Keeps a server at the newest version on disk, or at the one that an operator has pinned.

Files are read on this module's own thread, beside the requests. Only the last, quick step of a
change runs on the model thread, between two batches.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from sharded_tbe.errors import CapacityError, InvalidValueError, UserError
from sharded_tbe.server.catalog import Catalog
from sharded_tbe.server.deployment import Deployment
from sharded_tbe.server.metrics import Metrics
from sharded_tbe.server.problems import Attempt, BehindError, Problems, file_stamps
from sharded_tbe.server.refusals import ConflictError, NotFoundError
from sharded_tbe.server.state import ServerState
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.manifest import Version
from sharded_tbe.serving.scoring import checked_recipe

_LISTED_VERSIONS = 5


class Follower:
    """Changes the version that is served. Its methods must be called by one thread at a time."""

    def __init__(
        self, state: ServerState, catalog: Catalog, metrics: Metrics, *, allow_import: bool
    ) -> None:
        self._state, self._catalog, self._metrics = state, catalog, metrics
        self._allow_import = allow_import
        self._log = state.logger
        self.is_pinned = False
        self._problems = Problems(metrics, state.logger)
        self._had_deltas_folder = True

    def start(self, pin: str | None) -> None:
        """Load the first version. Damage is no reason to fail while some export can be served."""
        catalog = self._catalog
        self._log.info("watching %s for exports and %s for deltas", catalog.path, catalog.deltas)
        self._warn_of_missing_deltas()
        if pin is None:
            skipped = self._load_first(catalog.exports_to_start_with(), self._prepare)
            self._report_skipped(skipped)
            self._catch_up()
        else:
            self.pin(pin)

    def poll(self) -> None:
        """Take what is new on disk. What cannot be taken is reported, and changes nothing."""
        if self.is_pinned or self._state.failure() is not None:
            return
        with self._problems.reporting("export"):
            export = self._catalog.newest_export()
            if export.manifest == self._current.export.manifest:
                self._problems.clear("export")
            elif self._problems.is_worth_trying("export", export.path):
                with self._problems.attempt("export", export.path):
                    self._replace(export, self._prepare)
        self._catch_up()

    def pin(self, name: str) -> None:
        """Move to the version `name`, forwards or back, and stay there."""
        try:
            skipped = self._move_to(name)
        except NotFoundError:
            raise
        except (UserError, OSError) as error:
            current = self._state.deployment
            serving = "" if current is None else f". The server is at {current.served.name}"
            raise ConflictError(f"cannot pin version {name}: {error}{serving}") from None
        self._set_pinned(True)
        self._report_skipped(skipped)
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
            "available": self._catalog.versions(),
            "problems": dict(self._problems.causes),
        }

    @property
    def _current(self) -> Deployment:
        assert self._state.deployment is not None, "`start` comes first"
        return self._state.deployment

    def _set_pinned(self, is_pinned: bool) -> None:
        self.is_pinned = is_pinned
        self._metrics.pinned.set(is_pinned)
        for kind in list(self._problems.causes):
            self._problems.clear(kind)

    def _warn_of_missing_deltas(self) -> None:
        """Once for each time that the folder is found missing."""
        has_folder = self._catalog.deltas.is_dir()
        if self._had_deltas_folder and not has_folder:
            self._log.warning(
                "there is no folder at %s, so no deltas are followed until it appears. If "
                "training writes them elsewhere, name that folder with --deltas",
                self._catalog.deltas,
            )
        self._had_deltas_folder = has_folder

    def _move_to(self, name: str) -> list[Attempt]:
        """Serve that version, and return the exports that were tried in vain.

        The name is only ever compared with those of the files, and is never part of a path.
        """
        current = self._state.deployment
        if current is not None and name == current.served.name:
            return []
        exports = self._catalog.exports_leading_to(name)

        def advance(deployment: Deployment) -> None:
            for path in self._catalog.chain(deployment.served.version):
                if deployment.served.name != name:
                    self._apply(deployment, deployment.read_delta(path))
            if deployment.served.name != name:
                raise InvalidValueError(f"the deltas now end at {deployment.served.name}")

        ahead = [] if current is None else self._catalog.chain(current.served.version)
        if current is not None and name in (path.name for path in ahead):
            try:
                advance(current)
                return []
            except (UserError, OSError) as error:
                exports = [each for each in exports if each.manifest != current.export.manifest]
                if not exports or self._state.failure() is not None:
                    raise
                self._log.warning("the export that is served does not lead to %s: %s", name, error)
        if not exports:
            newest = ", ".join(self._catalog.versions()[-_LISTED_VERSIONS:]) or "none"
            raise NotFoundError(
                f"no export and deltas on disk lead to version {name!r:.60}; the last that they "
                f"lead to are {newest}"
            )
        return self._load_first([export.path for export in exports], advance)

    def _load_first(
        self, folders: Sequence[Path], advance: Callable[[Deployment], None]
    ) -> list[Attempt]:
        """Serve the first export that loads, and return those before it. The last may raise."""
        skipped: list[Attempt] = []
        for folder in folders[:-1]:
            stamps = file_stamps(folder)
            try:
                self._replace(Snapshot.of_export(folder), advance)
                return skipped
            except Exception as error:
                if self._state.failure() is not None or self._state.is_draining:
                    raise
                self._problems.log(f"cannot serve from {folder}, so another export is tried", error)
                skipped.append(Attempt(folder, {folder: stamps}, time.monotonic(), str(error)))
            gc.collect()  # Cycles may still hold the rows that were loaded.
        self._replace(Snapshot.of_export(folders[-1]), advance)
        return skipped

    def _report_skipped(self, skipped: Sequence[Attempt]) -> None:
        """The first is the one that should have been served."""
        if skipped:
            self._problems.record("export", skipped[0])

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
        self._problems.clear("delta")  # What the old export refused, this one may take.
        self._metrics.record_update("export")
        self._log.info("serving version %s from %s", loaded.served.name, export.path)
        gc.collect()  # Cycles may still hold the old export's memory.

    def _switch(self, loaded: Deployment) -> None:
        old, self._state.deployment = self._state.deployment, loaded
        if old is not None:
            old.tables.close()

    def _prepare(self, loaded: Deployment) -> None:
        """Bring a new export up to date. Raises if it is stuck behind the version being served."""
        obstacle = self._apply_readable_deltas(loaded)
        current, reached = self._state.deployment, loaded.served.version
        if current is None or not _is_behind(reached, current.served.version):
            return
        behind = f"{loaded.export.path} gets only to {reached}, behind {current.served.version}"
        if obstacle is not None:
            raise BehindError(
                f"{behind}, so the export that is served stays. The cause: {obstacle}",
                needs=self._catalog.next_delta(reached),
            )
        self._log.warning("going back to older weights: %s, and no delta follows it", behind)

    def _apply_readable_deltas(self, loaded: Deployment) -> str | None:
        """Returns why the next cannot be read, if so. One that is applied only in part raises."""
        try:
            paths = self._catalog.deltas_after(loaded.served.version)
        except (UserError, OSError) as error:
            return str(error)
        for path in paths:
            if self._state.is_draining:
                return "the server is stopping"
            try:
                apply = loaded.read_delta(path)
            except Exception as error:
                return str(error)
            self._apply(loaded, apply)
        return None

    def _catch_up(self) -> None:
        """Apply deltas up to the newest, or up to the first that cannot be applied."""
        current = self._current
        with self._problems.reporting("delta"):
            self._warn_of_missing_deltas()
            for path in self._catalog.deltas_after(current.served.version):
                if self._state.is_draining or not self._problems.is_worth_trying("delta", path):
                    return
                with self._problems.attempt("delta", path):
                    self._apply(current, current.read_delta(path))
            self._problems.clear("delta")

    def _apply(self, deployment: Deployment, apply: Callable[[], None]) -> None:
        def apply_or_fail() -> None:
            try:
                apply()
            except Exception as error:
                # The delta had passed its checks, so the weights may now be of two versions.
                if deployment is self._state.deployment:
                    self._state.fail(f"a delta was applied only in part: {type(error).__name__}")
                raise

        self._on_model_thread(apply_or_fail)
        self._metrics.record_update("delta")

    def _on_model_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        self._state.model_thread.submit(function, *arguments).result()


def _is_behind(version: Version, other: Version) -> bool:
    is_earlier = (version.number, version.step) < (other.number, other.step)
    return version.model == other.model and is_earlier

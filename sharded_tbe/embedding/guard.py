"""Keeps a module's rows safe from its surroundings: other threads, interruptions and forks."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from sharded_tbe._util.compat import current_device_index
from sharded_tbe.errors import InvalidStateError, UserError
from sharded_tbe.storage.host import HostMemory
from sharded_tbe.storage.inflight import InFlightBatches

T = TypeVar("T")

_NOTHING_TO_DO = nullcontext()
_GUARDS: "weakref.WeakSet[Guard]" = weakref.WeakSet()


class Guard:
    """Everything that reads or changes a module's rows or its batches goes through `run`.

    Its locks are taken in plain `with` statements, which a KeyboardInterrupt cannot leave halfway.
    """

    def __init__(self, device: torch.device, batches: InFlightBatches, host: HostMemory) -> None:
        self.turn = threading.RLock()  # Threads take turns at the module.
        self._device = device
        self._batches = batches
        self._host = host
        self._working = threading.Lock()  # This is held for as long as `work` runs.
        self._unfinished = False  # This stays set if `work` does not return.
        self._forked = False
        _GUARDS.add(self)

    def run(self, work: Callable[..., T], *args: Any) -> T:
        """`work(*args)`, which must not call the user's code, nor `run`."""
        with self.turn:
            self.settle()
            with self._working, self.on_device():
                self._unfinished = True
                try:
                    result = work(*args)
                except UserError:  # Arguments are checked before anything changes.
                    self._unfinished = False
                    raise
                self._unfinished = False
        return result

    def settle(self) -> None:
        """Within a turn, make up for what has happened since the last `run`."""
        if self._working.locked():
            raise InvalidStateError(
                "the tables were used from a signal handler, in the middle of a lookup. Set a flag "
                "there, and act on it between steps"
            )
        if self._forked:
            self._leave_parent()
        self._host.note_use()
        if self._unfinished:
            with self._working, self.on_device():
                self._batches.start_afresh()
                self._unfinished = False

    def on_device(self) -> AbstractContextManager[Any]:
        """Make the module's device the current one."""
        device = self._device
        if device.type == "meta":
            raise InvalidStateError(
                "the tables are on the meta device: call to_empty(device=...), or "
                "load_state_dict(..., assign=True)"
            )
        if device.type == "cpu":
            return _NOTHING_TO_DO
        if self._forked:
            raise InvalidStateError(
                f"a forked process cannot use tables on {device}: start it with 'spawn'"
            )
        is_current = device.index == current_device_index()
        return _NOTHING_TO_DO if is_current else torch.cuda.device(device)

    def note_fork(self) -> None:
        """In a new child. The threads that may have held the locks do not exist here."""
        self.turn, self._working, self._forked = threading.RLock(), threading.Lock(), True

    def _leave_parent(self) -> None:
        with self.on_device():
            is_as_forked = self._host.unshare()
        self._forked = False
        if not is_as_forked:
            warnings.warn(
                "the parent process has used its uvm or cached tables since it forked this one, "
                "so this copy may have rows from later steps. Have the parent wait for the "
                "child's first use of them, or give the child a saved copy",
                stacklevel=2,
            )


def _note_fork() -> None:
    for guard in _GUARDS:
        guard.note_fork()


os.register_at_fork(after_in_child=_note_fork)

"""How ranks agree to stop, without a collective in every step."""

import signal
import time

import torch

from sharded_tbe._util.ranks import together
from sharded_tbe.jobs.ranks import Ranks
from sharded_tbe.jobs.signals import StopRequests

# The ranks compare notes about this often, and after this many polls at the latest.
CHECK_SECONDS = 0.5
MAX_POLLS = 128
MICROSECONDS = 10**6


class Stopping:
    """Spreads a rank's signal or failure to all ranks. All must make the same calls.

    A rank that cannot read its data keeps pace with the others until the next `check`, since they
    would wait in the model's collectives if it left. So `check` must come before anything is saved
    or reported.
    """

    def __init__(self, ranks: Ranks, requests: StopRequests) -> None:
        self._ranks, self._requests = ranks, requests
        self._failure: Exception | None = None
        self._signal: signal.Signals | None = None  # The one that the last check found.
        self._polls, self._polls_per_check = 0, 1
        self._checked_at = time.monotonic()

    def fail(self, error: Exception) -> None:
        """Have `error` raised on every rank at the next check, or now if there is no other."""
        if self._ranks.size == 1:
            raise error
        self._failure = self._failure or error

    def poll(self) -> signal.Signals | None:
        """What the last `check` has found. Now and then this makes a new one."""
        if self._ranks.size == 1:
            return self._requests.first
        self._polls += 1
        return self.check() if self._polls >= self._polls_per_check else self._signal

    def check(self) -> signal.Signals | None:
        """A signal that any rank has received. Raises the error of any that has failed."""
        elapsed = round((time.monotonic() - self._checked_at) * MICROSECONDS)
        notes = torch.tensor([self._failure is not None, self._requests.first or 0, elapsed])
        has_failed, number, elapsed = self._ranks.maximum(notes).tolist()
        if has_failed:
            with together(self._ranks.group):
                if self._failure:
                    raise self._failure
        if self._polls:
            fitting = int(self._polls * CHECK_SECONDS * MICROSECONDS / max(elapsed, 1))
            self._polls_per_check = max(min(fitting, 2 * self._polls_per_check, MAX_POLLS), 1)
        self._polls, self._checked_at = 0, time.monotonic()
        self._signal = signal.Signals(number) if number else None
        return self._signal

"""How a command outlives a request to stop, and the end of its output, for long enough to save."""

import contextlib
import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# Wrappers such as `timeout` pass on a Ctrl-C that we may have had from the terminal as well.
ECHO_SECONDS = 1.0
# What a write gives when the reader of a pipe or socket has gone, or a terminal has hung up.
_READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


class StoppedEarly(BaseException):
    """A signal ended the command at a point where nothing unsaved is lost."""

    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(cause.name)
        self.signal = cause


class StopRequests:
    """Receives `STOP_SIGNALS`. Until `defer` is called, the first raises `StoppedEarly` at once.

    With `interruptible`, a second Ctrl-C raises KeyboardInterrupt in either case.
    """

    def __init__(self, *, interruptible: bool) -> None:
        self.first: signal.Signals | None = None
        self._first_at = 0.0
        self._interruptible = interruptible
        self._deferring = False

    def defer(self) -> None:
        """From now on only note a signal in `first`, for the caller to act on when it can."""
        self._deferring = True

    def receive(self, number: int, frame: object) -> None:
        if self.first is None:
            self.first, self._first_at = signal.Signals(number), time.monotonic()
            if not self._deferring:
                raise StoppedEarly(self.first)
        elif number == signal.SIGINT and self._interruptible:
            is_echo = time.monotonic() - self._first_at < ECHO_SECONDS
            if not is_echo:
                raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests(*, interruptible: bool = True) -> Iterator[StopRequests]:
    """Send `STOP_SIGNALS` to a `StopRequests` within the block. Only the main thread gets any."""
    requests = StopRequests(interruptible=interruptible)
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                # `nohup` ignores SIGHUP because the user wants the job to go on.
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue
                previous = signal.signal(number, requests.receive)
                stack.callback(signal.signal, number, previous)
        yield requests


class _ClosableStream:
    """A text stream that discards what is written once nothing reads it any more."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            # Later writes then succeed, including Python's own last flush as it exits.
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())


@contextlib.contextmanager
def output_may_close() -> Iterator[None]:
    """Let the block go on if its standard output or error closes.

    The signal that stops `sharded-tbe train job.yaml | tee log` also kills `tee`, before the job
    has saved.
    """
    with contextlib.ExitStack() as stack:
        for stream, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            if stream is not None:
                closable: Any = _ClosableStream(stream)
                stack.enter_context(redirect(closable))
                stack.callback(closable.flush)
        yield

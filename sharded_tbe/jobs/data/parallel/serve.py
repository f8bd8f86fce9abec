"""The program of a worker process: run what the job sends, until the job has gone."""

import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from sharded_tbe.errors import UserError
from sharded_tbe.jobs.data.parallel.channel import Channel, SharedFile

# When cores are short, the threads that launch kernels come first.
NICENESS = 5
WATCH_SECONDS = 0.5


def serve(job: int, connection: int, requests: int, replies: int) -> None:
    """Answer each task with its result or its error, and its warnings.

    The arguments are the job's process id and three file descriptors.
    """
    os.nice(NICENESS)
    threading.Thread(target=_exit_with, args=(job,), daemon=True).start()
    channel = Channel(Connection(connection), SharedFile(replies), SharedFile(requests))
    with suppress(EOFError, ConnectionError):
        while True:
            task = channel.receive(borrow=True)
            with warnings.catch_warnings(record=True) as caught:
                result, error = _outcome(task.run)
            channel.send((result, error, [warning.message for warning in caught]))


def _outcome(function: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(f"In a reader process:\n{traceback.format_exc()}")
        return None, error


def _exit_with(job: int) -> None:
    """The connection alone does not tell, since a child that the job forked may hold it open."""
    while os.getppid() == job:
        time.sleep(WATCH_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))

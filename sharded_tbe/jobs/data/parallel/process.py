"""A worker process, as the job sees it."""

import os
import signal
import subprocess
import sys
import warnings
from multiprocessing import Pipe
from typing import Protocol, TypeVar

from sharded_tbe.errors import InvalidStateError
from sharded_tbe.jobs.data.parallel import serve
from sharded_tbe.jobs.data.parallel.channel import Channel, SharedFile
from sharded_tbe.jobs.signals import STOP_SIGNALS

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would otherwise return each large array to the system, and fault its pages in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


class Task(Protocol[T_co]):
    """Work that can be pickled. Its `str` says what it reads, in case its process dies."""

    def run(self) -> T_co: ...


class WorkerProcess:
    """A fresh interpreter that runs one task at a time.

    `multiprocessing` would either fork a process that has threads and a GPU, or run the user's
    script and import torch again in each worker.
    """

    def __init__(self) -> None:
        ours, theirs = Pipe()
        requests, replies = os.memfd_create("requests"), os.memfd_create("replies")
        self._channel = Channel(ours, SharedFile(requests), SharedFile(replies))
        descriptors = [theirs.fileno(), requests, replies]
        arguments = map(str, [os.getpid(), *descriptors])
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        # A terminal or a scheduler signals every process of a job, which needs its batches until
        # it has saved. The worker inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", serve.__name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": search_path},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def call(self, task: Task[T], *, borrow: bool) -> T:
        try:
            self._channel.send(task)
            result, error, said = self._channel.receive(borrow=borrow)
        except (EOFError, ConnectionError):
            raise InvalidStateError(
                f"a reader process {self._cause_of_death()} while reading {task}. If the host "
                "ran out of memory, lower data.processes"
            ) from None
        for warning in said:
            warnings.warn(warning, stacklevel=1)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

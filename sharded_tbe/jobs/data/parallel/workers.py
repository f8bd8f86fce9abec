"""The pool that does the work of reading."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from sharded_tbe.jobs.data.parallel.process import Task, WorkerProcess

T = TypeVar("T")
R = TypeVar("R")

# The results that may wait for the consumer while every worker is busy with a later one.
SPARE_RESULTS = 2


@dataclass
class _Running:
    """The threads and processes of a pool that is in use."""

    executor: ThreadPoolExecutor
    users: int = 0
    # Each thread's process, by the thread's id.
    processes: dict[int, WorkerProcess] = field(default_factory=dict)
    owner: int = field(default_factory=os.getpid)


class Workers:
    """`count` threads, each of which has a process of its own if `use_processes` is set.

    Work that holds Python's lock goes to the processes, where it can use every core and cannot
    delay the thread that launches kernels. They start when first needed, and end with the last
    `with` block.
    """

    def __init__(self, count: int, use_processes: bool) -> None:
        self.count, self.use_processes = count, use_processes
        self._lock = threading.RLock()
        self._running: _Running | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.count, self.use_processes)

    def __enter__(self) -> Self:
        with self._lock:
            # A forked child has none of its parent's threads.
            if self._running is None or self._running.owner != os.getpid():
                self._running = _Running(ThreadPoolExecutor(self.count, "sharded-tbe-convert"))
            self._running.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            running = self._running
            if running is None or running.owner != os.getpid():
                return
            running.users -= 1
            if running.users:
                return
            try:
                running.executor.shutdown(cancel_futures=True)
            finally:
                self._running = None
                for process in running.processes.values():
                    process.close()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
        """The results in order. `function` runs on the pool's threads, and may use `call`."""
        assert self._running is not None
        executor = self._running.executor
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                # One result leaves for each item that enters, so the workers never run dry.
                if len(pending) >= self.count + SPARE_RESULTS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def call(self, task: Task[R], *, borrow: bool = False) -> R:
        """Run `task` in this thread's process, or here if the pool has no processes.

        With `borrow`, the result's arrays are valid only until this thread's next call.
        """
        if not self.use_processes:
            return task.run()
        assert self._running is not None
        processes, thread = self._running.processes, threading.get_ident()
        if thread not in processes:
            processes[thread] = WorkerProcess()
        return processes[thread].call(task, borrow=borrow)

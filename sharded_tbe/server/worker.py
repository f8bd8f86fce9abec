"""A thread that runs calls one after another."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike an executor's thread, it cannot keep a process alive by waiting for a dead rank."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"sharded-tbe-{name}", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, lambda: function(*arguments)))
        return future

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(function, *arguments))

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def stop(self, seconds: float) -> None:
        """End the thread after the calls that it has, and wait at most this long for that."""
        self._calls.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A function of its own, so that an idle thread keeps no call's arguments alive."""
        if (call := self._calls.get()) is None:
            return False
        future, function = call
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
        return True

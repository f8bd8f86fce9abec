"""Generators that run on threads of their own, ahead of their consumer."""

import atexit
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

Stream = Generator[T, None, None]


def read_ahead(
    streams: Iterable[Stream[T]], *, threads: int, budget: int, size: Callable[[T], int]
) -> Stream[T]:
    """The items of `streams`, one stream after another, with up to `threads` of them running.

    They pause while the `size` of the items that wait adds up to `budget`. Closing the result
    closes them all.
    """
    reader = _Reader(budget, size)
    remaining = iter(streams)
    atexit.register(reader.stop)  # Python aborts if it exits while a daemon thread is in C++ code.
    try:
        while True:
            for stream in itertools.islice(remaining, threads - len(reader.queues)):
                reader.start(stream)
            if not reader.queues:
                return
            yield from reader.drain_first()
    finally:
        atexit.unregister(reader.stop)
        reader.stop()


def one_ahead(stream: Stream[T]) -> Stream[T]:
    """The items of `stream`, which makes the next one on a thread of its own."""
    return read_ahead([stream], threads=1, budget=1, size=lambda _: 1)


@dataclass
class _Queue(Generic[T]):
    """What one stream has produced and the consumer has not taken."""

    thread: threading.Thread = field(init=False)
    items: deque[T] = field(default_factory=deque)
    ended: bool = False
    error: BaseException | None = None


class _Reader(Generic[T]):
    """The running streams of one `read_ahead`, in their order."""

    def __init__(self, budget: int, size: Callable[[T], int]) -> None:
        self.queues: deque[_Queue[T]] = deque()
        self._room, self._size = budget, size
        self._changed = threading.Condition()
        self._stopped = False

    def start(self, stream: Stream[T]) -> None:
        queue: _Queue[T] = _Queue()
        queue.thread = threading.Thread(
            target=self._produce, args=(stream, queue), name="sharded-tbe-read", daemon=True
        )
        self.queues.append(queue)
        queue.thread.start()

    def drain_first(self) -> Stream[T]:
        queue = self.queues[0]
        while self._wait_for_item(queue):
            yield self._take(queue)
        if queue.error is not None:
            raise queue.error
        queue.thread.join()
        with self._changed:
            self.queues.popleft()
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        for queue in list(self.queues):
            # The garbage collector may close a generator on any thread.
            if queue.thread.is_alive() and queue.thread is not threading.current_thread():
                queue.thread.join()

    def _wait_for_item(self, queue: _Queue[T]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: queue.items or queue.ended or self._stopped)
            if self._stopped:
                raise RuntimeError("reading has stopped, because Python is exiting")
            return bool(queue.items)

    def _take(self, queue: _Queue[T]) -> T:
        with self._changed:
            item = queue.items.popleft()
            self._room += self._size(item)
            self._changed.notify_all()
            return item

    def _produce(self, stream: Stream[T], queue: _Queue[T]) -> None:
        try:
            with closing(stream):
                for item in stream:
                    with self._changed:
                        queue.items.append(item)
                        self._room -= self._size(item)
                        del item  # It may be large, and the consumer may soon be done with it.
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._may_go_on(queue))
                        if self._stopped:
                            return
        except BaseException as error:
            queue.error = error
        finally:
            with self._changed:
                queue.ended = True
                self._changed.notify_all()

    def _may_go_on(self, queue: _Queue[T]) -> bool:
        # Later streams may have used up the budget, and the consumer waits for the first.
        is_awaited = queue is self.queues[0] and not queue.items
        return self._stopped or self._room > 0 or is_awaited

"""Chunks to batches: shuffle, keep this rank's rows, and run ahead of the consumer."""

import atexit
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from sharded_tbe.jobs.data.batch import Batch
from sharded_tbe.jobs.data.rows import Bags, Chunk, Rows, offsets_of

T = TypeVar("T")

BATCHES_AHEAD = 4


@dataclass(frozen=True)
class Share:
    """A rank's rows: the same stretch of every global batch, counted from row `start`."""

    start: int
    batch_size: int
    rank: int
    world_size: int

    @property
    def span(self) -> range:
        low, high = (r * self.batch_size // self.world_size for r in (self.rank, self.rank + 1))
        return range(low, high)

    def holds(self, positions: np.ndarray) -> np.ndarray:
        place = (positions - self.start) % self.batch_size
        return (positions >= self.start) & (place >= self.span.start) & (place < self.span.stop)


def head(chunks: Iterable[Chunk], rows: int) -> Iterator[Chunk]:
    """The first `rows` rows."""
    for chunk in chunks:
        yield chunk.cut(0, max(rows, 0))
        rows -= len(chunk.span)
        if rows <= 0:
            return


def windows(chunks: Iterable[Chunk], size: int) -> Iterator[list[Chunk]]:
    """Groups of `size` rows, but for the last."""
    window: list[Chunk] = []
    room = size
    for chunk in chunks:
        while chunk.span:
            window.append(chunk.cut(0, room))
            chunk, room = chunk.cut(room, None), room - len(window[-1].span)
            if not room:
                yield window
                window, room = [], size
    if window:
        yield window


def load(window: list[Chunk], wanted: np.ndarray, shuffled: bool) -> list[Rows]:
    """The rows at the places `wanted` in a window, in that order."""
    ascending = np.sort(wanted) if shuffled else wanted
    firsts = offsets_of(np.array([len(chunk.span) for chunk in window]))
    groups = np.split(ascending, np.searchsorted(ascending, firsts[1:-1]))
    parts = [
        chunk.load(group + (chunk.span.start - first))
        for chunk, first, group in zip(window, firsts, groups, strict=False)
        if len(group)
    ]
    if shuffled and parts:
        return [Rows.join(parts).take(np.searchsorted(ascending, wanted))]
    return parts


def own_rows(
    groups: Iterable[list[Chunk]], first: int, share: Share, seed: list[int] | None, workers: int
) -> Iterator[tuple[int, list[Rows]]]:
    """For each window from row `first` on: the position of its end, and this rank's rows in it.

    With a `seed`, a window's order depends on that and on its position alone.
    """
    pending: deque[tuple[int, Future[list[Rows]]]] = deque()
    with ThreadPoolExecutor(workers, "sharded-tbe-convert") as pool:
        for window in groups:
            size = sum(len(chunk.span) for chunk in window)
            wanted = np.flatnonzero(share.holds(np.arange(first, first + size)))
            if seed:
                wanted = np.random.default_rng([*seed, first]).permutation(size)[wanted]
            first += size
            pending.append((first, pool.submit(load, window, wanted, bool(seed))))
            while pending and (len(pending) > workers or pending[0][1].done()):
                end, future = pending.popleft()
                yield end, future.result()
        for end, future in pending:
            yield end, future.result()


def batches(
    loaded: Iterable[tuple[int, list[Rows]]], share: Share, blank: Callable[[int], Rows]
) -> Generator[Batch, None, None]:
    """Cut a rank's rows into its share of each global batch."""
    held: deque[Rows] = deque()

    def cut(start: int, stop: int) -> Batch:
        rows = wanted = len(range(stop - start)[share.span.start : share.span.stop])
        parts = []
        while wanted:
            part = held.popleft()
            if len(part) > wanted:
                held.appendleft(part.slice(wanted, len(part)))
            parts.append(part.slice(0, wanted))
            wanted -= len(parts[-1])
        if share.world_size > 1:
            parts.append(blank(-(-share.batch_size // share.world_size) - rows))
        features = zip(*(part.sparse for part in parts), strict=True)
        ids, offsets = Bags.join([bags for feature in features for bags in feature])
        lengths = np.empty(len(offsets) - 1, np.int32)
        np.subtract(offsets[1:], offsets[:-1], out=lengths)
        return Batch(
            dense=torch.from_numpy(np.concatenate([part.dense for part in parts])),
            labels=torch.from_numpy(np.concatenate([part.labels for part in parts])),
            indices=torch.from_numpy(ids),
            offsets=torch.from_numpy(offsets),
            lengths=torch.from_numpy(lengths),
            rows=rows,
            global_rows=stop - start,
            position=stop,
        )

    position = end = share.start
    for end, parts in loaded:
        held.extend(parts)
        while end - position >= share.batch_size:
            yield cut(position, position + share.batch_size)
            position += share.batch_size
    if end > position:
        yield cut(position, end)


def run_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Run `items` on a thread of its own, which ends when the result is closed or dropped."""
    ready: queue.Queue[T | Exception] = queue.Queue(BATCHES_AHEAD)
    stop = threading.Event()

    def produce() -> None:
        try:
            with closing(items):
                for item in items:
                    ready.put(item)
                    if stop.is_set():
                        return
            ready.put(StopIteration())
        except Exception as error:
            ready.put(error)

    def finish() -> None:
        stop.set()
        while not ready.empty():
            ready.get()
        thread.join()

    thread = threading.Thread(target=produce, name="sharded-tbe-read", daemon=True)
    thread.start()
    atexit.register(finish)  # Python aborts if it exits while a daemon thread is in C++ code.
    try:
        while not isinstance(item := ready.get(), Exception):
            yield item
        if not isinstance(item, StopIteration):
            raise item
    finally:
        atexit.unregister(finish)
        finish()

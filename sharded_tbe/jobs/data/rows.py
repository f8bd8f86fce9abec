"""Rows as numpy arrays, and the interface of whatever supplies them."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from sharded_tbe.features.bags import Bags

# The end of a range of rows that goes on to the end of the data, whose size may not be known yet.
NO_END = 2**62


@dataclass(frozen=True)
class Rows:
    """Converted rows. Their arrays may be shared, and are never written to."""

    labels: np.ndarray  # float32 [rows]
    dense: np.ndarray  # float32 [rows, dense features]
    sparse: list[Bags]

    @staticmethod
    def blank(rows: int, dense: int, features: int) -> "Rows":
        labels, values = np.zeros(rows, np.float32), np.zeros((rows, dense), np.float32)
        return Rows(labels, values, [Bags.empty(rows)] * features)

    def __len__(self) -> int:
        return len(self.labels)

    def slice(self, start: int, stop: int) -> "Rows":
        sparse = [Bags(ids, offsets[start : stop + 1]) for ids, offsets in self.sparse]
        return Rows(self.labels[start:stop], self.dense[start:stop], sparse)


class Loader(Protocol):
    """Turns selections from neighbouring chunks into rows. It is sent to a worker process."""

    def load(self, selections: Sequence[Any]) -> Rows: ...

    def describe(self, selection: Any) -> str:
        """Where a person finds the start of a selection."""


class Chunk(NamedTuple):
    """Neighbouring rows that are not converted yet, so that a rank pays only for its own.

    `select` takes ascending numbers from `span`, at least one, and returns what `loader` needs to
    make those rows. It runs on any thread, and must do little that holds Python's lock.
    """

    span: range
    select: Callable[[np.ndarray], Any]
    loader: Loader
    row_bytes: int  # About what a row takes before it is converted.

    @property
    def nbytes(self) -> int:
        return len(self.span) * self.row_bytes

    def cut(self, start: int, stop: int | None) -> "Chunk":
        return Chunk(self.span[start:stop], self.select, self.loader, self.row_bytes)


Chunks = Generator[Chunk, None, None]


class Source(Protocol):
    """Rows in a fixed order."""

    def count(self) -> int:
        """The number of rows."""

    def sections(self) -> list[int]:
        """The rows in each stretch that is best decoded from its start, such as a row group."""

    def streams(self, rows: range) -> Iterator[Chunks]:
        """These rows, as consecutive streams that different threads may run at the same time."""


class Cursor:
    """Hands out the rows of consecutive chunks, any number at a time."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = iter(chunks)
        self._rest: Chunk | None = None

    def take(self, count: int) -> list[Chunk]:
        """The next `count` rows, or as many as are left."""
        taken = []
        while count:
            chunk = next(self._chunks, None) if self._rest is None else self._rest
            if chunk is None:
                break
            self._rest = chunk.cut(count, None) if len(chunk.span) > count else None
            if chunk.span:
                taken.append(chunk.cut(0, count))
                count -= len(taken[-1].span)
        return taken


def rows_in(chunks: Iterable[Chunk]) -> int:
    return sum(len(chunk.span) for chunk in chunks)


def overlap(rows: range, first: int, size: int) -> range:
    """Those of `rows` that are among the `size` rows from `first`, counted from there."""
    return range(size)[max(rows.start - first, 0) : max(rows.stop - first, 0)]

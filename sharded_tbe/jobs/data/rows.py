"""Rows as numpy arrays, and the interface of whatever supplies them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class Bags(NamedTuple):
    """One feature's ids. Row i has `ids[offsets[i] : offsets[i + 1]]`."""

    ids: np.ndarray  # int64
    offsets: np.ndarray  # int64 [rows + 1]

    @staticmethod
    def even(ids: np.ndarray, length: int = 1) -> "Bags":
        return Bags(ids, _steps(len(ids) // length, length))

    @staticmethod
    def join(parts: Sequence["Bags"]) -> "Bags":
        """A copy of `parts`, one after another, with offsets from 0."""
        ids = [part.ids[part.offsets[0] : part.offsets[-1]] for part in parts]
        offsets = np.empty(sum(len(part.offsets) - 1 for part in parts) + 1, np.int64)
        row = total = 0
        for part, used in zip(parts, ids, strict=True):
            np.add(part.offsets, total - part.offsets[0], out=offsets[row:][: len(part.offsets)])
            row, total = row + len(part.offsets) - 1, total + len(used)
        return Bags(np.concatenate(ids), offsets)

    def take(self, which: np.ndarray) -> "Bags":
        return self._spans(self.offsets[which], self.offsets[which + 1])

    def last(self, count: int) -> "Bags":
        """At most `count` ids from the end of each bag."""
        ends = self.offsets[1:]
        return self._spans(np.maximum(self.offsets[:-1], ends - count), ends)

    def _spans(self, starts: np.ndarray, ends: np.ndarray) -> "Bags":
        offsets = offsets_of(ends - starts)
        places = np.repeat(starts - offsets[:-1], ends - starts) + np.arange(offsets[-1])
        return Bags(self.ids[places], offsets)


@lru_cache(maxsize=16)
def _steps(count: int, length: int) -> np.ndarray:
    return np.arange(count + 1) * length


@dataclass(frozen=True)
class Rows:
    """Converted rows. Their arrays may be shared, and are never written to."""

    labels: np.ndarray  # float32 [rows]
    dense: np.ndarray  # float32 [rows, dense features]
    sparse: list[Bags]

    @staticmethod
    def blank(rows: int, dense: int, features: int) -> "Rows":
        empty = Bags(np.zeros(0, np.int64), _steps(rows, 0))
        zeros = np.zeros(rows, np.float32), np.zeros((rows, dense), np.float32)
        return Rows(*zeros, [empty] * features)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        return Rows(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.dense for part in parts]),
            [Bags.join(bags) for bags in zip(*(part.sparse for part in parts), strict=True)],
        )

    def __len__(self) -> int:
        return len(self.labels)

    def slice(self, start: int, stop: int) -> "Rows":
        sparse = [Bags(ids, offsets[start : stop + 1]) for ids, offsets in self.sparse]
        return Rows(self.labels[start:stop], self.dense[start:stop], sparse)

    def take(self, which: np.ndarray) -> "Rows":
        sparse = [bags.take(which) for bags in self.sparse]
        return Rows(self.labels[which], self.dense[which], sparse)


class Chunk(NamedTuple):
    """Neighbouring rows that are not converted yet, so that a rank pays only for its own.

    `load` takes ascending numbers from `span`, at least one, and may run on any thread.
    """

    span: range
    load: Callable[[np.ndarray], Rows]

    def cut(self, start: int, stop: int | None) -> "Chunk":
        return Chunk(self.span[start:stop], self.load)


class Source(Protocol):
    def count(self) -> int:
        """The number of rows."""

    def chunks(self, start: int) -> Iterator[Chunk]:
        """The rows from number `start` on."""

"""Rows as numpy arrays, and the interface of whatever supplies them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges [start, start + length), one after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


@dataclass(frozen=True)
class Rows:
    """`n` rows. The bag of feature f in row i is `ids[offsets[f, i] : offsets[f, i + 1]]`."""

    labels: np.ndarray  # float32 [n]
    dense: np.ndarray  # float32 [n, dense features]
    ids: np.ndarray  # int64
    offsets: np.ndarray  # int64 [features, n + 1]

    @staticmethod
    def pack(labels: np.ndarray, dense: np.ndarray, ids: np.ndarray, lengths: np.ndarray) -> "Rows":
        """From ids ordered by feature, then by row, and their `[features, n]` bag lengths."""
        features, n = lengths.shape
        flat = offsets_of(lengths)
        offsets = np.lib.stride_tricks.as_strided(flat, (features, n + 1), (8 * n, 8))
        return Rows(labels, dense, ids, offsets)

    @staticmethod
    def blank(n: int, dense: int, features: int) -> "Rows":
        zeros = np.zeros(n, np.float32), np.zeros((n, dense), np.float32)
        return Rows(*zeros, np.zeros(0, np.int64), np.zeros((features, n + 1), np.int64))

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        """A copy of `parts`, one after another."""
        bounds = zip(*(part.offsets[:, [0, -1]].tolist() for part in parts), strict=True)
        ids = [part.ids[a:b] for f in bounds for part, (a, b) in zip(parts, f, strict=True)]
        return Rows.pack(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.dense for part in parts]),
            np.concatenate(ids),
            np.concatenate([part.lengths for part in parts], axis=1),
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets, axis=1)

    def slice(self, start: int, stop: int) -> "Rows":
        offsets = self.offsets[:, start : stop + 1]
        return Rows(self.labels[start:stop], self.dense[start:stop], self.ids, offsets)

    def take(self, which: np.ndarray) -> "Rows":
        starts = self.offsets[:, which]
        lengths = self.offsets[:, which + 1] - starts
        ids = self.ids[spans(starts.ravel(), lengths.ravel())]
        return Rows.pack(self.labels[which], self.dense[which], ids, lengths)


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

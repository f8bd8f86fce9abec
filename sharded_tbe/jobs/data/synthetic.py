"""Generated clicks. Every value is a hash of its row's number, so any row can be made alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sharded_tbe.features.bags import Bags
from sharded_tbe.features.hashing import GOLDEN, mix, remainder
from sharded_tbe.jobs.data.rows import Chunk, Chunks, Rows, overlap

CHUNK_VALUES = 2**19
VALUE_BYTES = 8
# The planted logit: its mean, and the standard deviations of its two parts.
BIAS, SPARSE_SIGNAL, DENSE_SIGNAL = -1.5, 2.0, 1.0


def uniform(key: np.uint64, counters: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each int64 counter."""
    bits = mix(counters.view(np.uint64) * GOLDEN + key)
    return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53


def centred(key: np.uint64, counters: np.ndarray) -> np.ndarray:
    """A number of mean 0 and variance 1 for each counter."""
    return (uniform(key, counters) - 0.5) * math.sqrt(12)


def zipf(quantiles: np.ndarray, rows: int, skew: float) -> np.ndarray:
    """Ids whose ranks follow the density x ** -skew, scattered one to one over the table."""
    if skew == 1:
        x = (rows + 1.0) ** quantiles
    else:
        x = (1 + quantiles * ((rows + 1.0) ** (1 - skew) - 1)) ** (1 / (1 - skew))
    stride = int(0.618 * min(rows, 2**62 // rows)) + 1
    while math.gcd(stride, rows) != 1:
        stride += 1
    return remainder(np.minimum(x.astype(np.int64), rows) * stride, rows)


def falling(count: int, norm: float) -> np.ndarray:
    """Weights under which a few features matter most, as in real logs."""
    weights = 1 / np.arange(1, count + 1)
    return weights * norm / (np.linalg.norm(weights) or 1)


class SyntheticFeature(NamedTuple):
    """The law of one feature's ids."""

    rows: int
    ids_per_bag: int
    skew: float


@dataclass(frozen=True)
class Synthetic:
    """Each id and each dense feature adds a fixed amount to the logit of a click.

    It is a source of rows, and their loader. A selection is the rows' numbers.
    """

    rows: int
    dense: int
    features: tuple[SyntheticFeature, ...]
    seed: int

    @property
    def row_bytes(self) -> int:
        return VALUE_BYTES * (self.dense + sum(feature.ids_per_bag for feature in self.features))

    def count(self) -> int:
        return self.rows

    def sections(self) -> list[int]:
        return [self.rows]

    def streams(self, rows: range) -> Iterator[Chunks]:
        yield self._chunks(overlap(rows, 0, self.rows))

    def load(self, selections: Sequence[np.ndarray]) -> Rows:
        numbers, width = np.concatenate(selections), self.dense
        seeds = np.random.SeedSequence(self.seed)
        keys = iter(seeds.generate_state(2 * len(self.features) + 2, np.uint64))
        dense = centred(next(keys), numbers[:, None] * width + np.arange(width))
        logits = BIAS + (dense * falling(width, DENSE_SIGNAL)).sum(axis=1)
        weights = falling(len(self.features), SPARSE_SIGNAL)
        sparse = []
        for (rows, length, skew), weight in zip(self.features, weights, strict=True):
            quantiles = uniform(next(keys), numbers[:, None] * length + np.arange(length))
            bags = zipf(quantiles, rows, skew)
            logits += weight / math.sqrt(length) * centred(next(keys), bags).sum(axis=1)
            sparse.append(Bags.even(bags.ravel(), length))
        labels = uniform(next(keys), numbers) < 1 / (1 + np.exp(-logits))
        return Rows(labels.astype(np.float32), dense.astype(np.float32), sparse)

    def describe(self, selection: np.ndarray) -> str:
        return f"synthetic data, row {selection[0] + 1}"

    def _chunks(self, rows: range) -> Chunks:
        size = max(CHUNK_VALUES * VALUE_BYTES // self.row_bytes, 256)
        for first in range(0, len(rows), size):
            yield Chunk(rows[first : first + size], np.asarray, self, self.row_bytes)

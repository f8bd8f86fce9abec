"""Generated clicks. Every value is a hash of its row's number, so any row can be made alone."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.hashing import GOLDEN, mix, remainder
from sharded_tbe.jobs.data.rows import Bags, Chunk, Rows

CHUNK_VALUES = 2**19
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


class Synthetic:
    """Each id and each dense feature adds a fixed amount to the logit of a click."""

    def __init__(self, config: DataConfig, features: Mapping[str, int]) -> None:
        self._config = config.synthetic
        self._features = [(rows, config.feature(name)) for name, rows in features.items()]
        self._keys = np.random.SeedSequence(config.seed).generate_state(
            2 * len(features) + 2, np.uint64
        )

    def count(self) -> int:
        return self._config.rows

    def chunks(self, start: int) -> Iterator[Chunk]:
        values = self._config.dense + sum(feature.ids_per_bag for _, feature in self._features)
        size = max(CHUNK_VALUES // values, 256)
        for first in range(start, self.count(), size):
            yield Chunk(range(first, min(first + size, self.count())), self._load)

    def _load(self, numbers: np.ndarray) -> Rows:
        keys, width = iter(self._keys), self._config.dense
        dense = centred(next(keys), numbers[:, None] * width + np.arange(width))
        logits = BIAS + (dense * falling(width, DENSE_SIGNAL)).sum(axis=1)
        weights = falling(len(self._features), SPARSE_SIGNAL)
        sparse = []
        for (rows, feature), weight in zip(self._features, weights, strict=True):
            length = feature.ids_per_bag
            skew = self._config.skew if feature.skew is None else feature.skew
            quantiles = uniform(next(keys), numbers[:, None] * length + np.arange(length))
            bags = zipf(quantiles, rows, skew)
            logits += weight / math.sqrt(length) * centred(next(keys), bags).sum(axis=1)
            sparse.append(Bags.even(bags.ravel(), length))
        labels = uniform(next(keys), numbers) < 1 / (1 + np.exp(-logits))
        return Rows(labels.astype(np.float32), dense.astype(np.float32), sparse)

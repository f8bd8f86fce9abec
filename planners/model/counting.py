"""Counting the uses of a table's rows in a sample of any length, in bounded memory."""

import numpy as np
from numpy.typing import NDArray

_PRUNED_ID = -1
_HASH_VALUES = 2**64


class RowCounter:
    """Exact use counts of a fair sample of a table's rows.

    It tracks the rows whose hash is at most a limit, and lowers the limit whenever more than
    `capacity` rows are under it. So a row that is tracked at the end was tracked from the start.
    """

    def __init__(self, rows: int, capacity: int, dynamic: bool = False) -> None:
        self.rows = rows
        self._dynamic = dynamic
        self.ids = 0  # All the ids that were added, tracked or not.
        self.has_ids_beyond_rows = False  # Only in a dynamic table do such ids count.
        self.counts = np.zeros(0)  # The uses of each tracked row, in the order of `_hashes`.
        self._capacity = capacity
        self._hashes = np.zeros(0, np.uint64)  # Always sorted.
        self._limit = np.uint64(_HASH_VALUES - 1)

    @property
    def tracked_share(self) -> float:
        """The share of the table's rows that are counted."""
        return float(self._limit) / _HASH_VALUES

    def add(self, ids: NDArray[np.int64]) -> None:
        """Count `ids` as the module reads them: -1 is skipped, and any other bad id is row 0.

        A dynamic table has no bad ids.
        """
        ids = ids[ids != _PRUNED_ID]
        self.ids += len(ids)
        is_outside = (ids < 0) | (ids >= self.rows)
        if self._dynamic:
            self.has_ids_beyond_rows |= bool(is_outside.any())
        else:
            ids = np.where(is_outside, 0, ids)
        hashes = _hash(ids)
        hashes, counts = np.unique(hashes[hashes <= self._limit], return_counts=True)

        positions = np.searchsorted(self._hashes, hashes)
        known = np.searchsorted(self._hashes, hashes, side="right") > positions
        self.counts[positions[known]] += counts[known]
        all_hashes = np.insert(self._hashes, positions[~known], hashes[~known])
        all_counts = np.insert(self.counts, positions[~known], counts[~known])

        if len(all_hashes) > self._capacity:
            self._limit = all_hashes[self._capacity - 1]
        # A slice would keep the whole array alive.
        self._hashes = all_hashes[: self._capacity].copy()
        self.counts = all_counts[: self._capacity].copy()


def _hash(ids: NDArray[np.int64]) -> NDArray[np.uint64]:
    """SplitMix64's hash, which is one to one."""
    bits = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

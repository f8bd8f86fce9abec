"""From how often rows are used to how often a cache misses.

Rows are grouped by their rate of use on one grid that all tables share. So a table's popularity
is a vector of row counts, tables that share a cache add up, and a row shard is a fraction.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammainc

Array = NDArray[np.float64]

STEPS = 4  # grid points in each doubling
RATES: Array = 2.0 ** (np.arange(-44 * STEPS, 8 * STEPS + 1) / STEPS)  # uses an example
# The cache counts the batches that use a row, and halves the counts after this many ids a slot
# and this many batches. In effect a count spans a little more than one such period.
IDS_PER_HALVING, BATCHES_PER_HALVING, PERIODS = 64, 8, 1.25
_SHIFTS = 56 * STEPS  # windows of up to 2**56 examples
_COUNTS = np.unique(np.round(2.0 ** np.arange(0, 6.1, 0.5)))


def spread(rates: Array, rows: Array) -> Array:
    """Put `rows` rows of each of `rates` on the grid, keeping their number and their uses."""
    rates = np.clip(rates, RATES[0], RATES[-1])
    low = np.clip(np.searchsorted(RATES, rates) - 1, 0, len(RATES) - 2)
    upper = rows * (rates - RATES[low]) / (RATES[low + 1] - RATES[low])
    size = len(RATES)
    return np.add(np.bincount(low, rows - upper, size), np.bincount(low + 1, upper, size))


def zipf(rows: float, skew: float, shift: float = 0) -> tuple[Array, Array]:
    """Groups of rows under Zipf's law: each row's share of the lookups, and the group's size.

    `shift` is added to the ranks, which flattens the head.
    """
    edges = np.minimum(np.concatenate([np.arange(16.0), 16 * 1.1 ** np.arange(263)]), rows)
    sizes = np.diff(edges)
    weights = (edges[:-1] + (sizes + 1) / 2 + shift) ** -skew
    return weights[sizes > 0] / (weights @ sizes), sizes[sizes > 0]


def distinct(popularity: Array, examples: float) -> float:
    """The expected number of different rows that `examples` examples use."""
    return float(popularity @ -np.expm1(-RATES * examples))


@dataclass(frozen=True)
class CacheModel:
    """A cache after some number of independent examples; by default, its steady state.

    The rows of the batches in flight are always resident. The other slots hold the rows whose
    use count reaches a threshold (LFU), or those used within some time (LRU). Either way the
    threshold is whatever fills the cache.
    """

    batch: int  # examples that one step brings to the cache
    in_flight: int
    policy: str
    examples: float = math.inf  # that the cache has seen

    def residency(self, popularity: Array, ids: float, slots: ArrayLike) -> Array:
        """[sizes, rates]: the chance that a row is resident, at each cache size in `slots`.

        `ids` is the ids an example of the cache's whole module.
        """
        sizes = np.atleast_1d(np.asarray(slots, dtype=float))
        recent = -np.expm1(-RATES * self.batch * self.in_flight)
        if self.policy == "lfu":
            period = IDS_PER_HALVING * sizes / max(ids, 1e-9)
            window = PERIODS * np.maximum(period, BATCHES_PER_HALVING * self.batch)
            window = np.minimum(window, self.examples)
            shift = np.minimum(np.round(np.log2(window) * STEPS).astype(int), _SHIFTS)
            counted = -np.expm1(-RATES * self.batch) / self.batch  # once a batch at most
            column = np.round(STEPS * np.log2(counted / RATES[0])).astype(int).clip(0)
            kept = _counted()[shift][:, :, column]
        else:
            kept = np.broadcast_to(_used_within(), (len(sizes), *_used_within().shape))
        if self.examples < math.inf:  # a row that never came cannot be there
            kept = np.minimum(kept, -np.expm1(-RATES * self.examples))
        # Levels run from none kept to all kept. Find the two between which each size falls.
        pinned = popularity * recent
        filled = pinned.sum() + kept @ (popularity - pinned)
        each = np.arange(len(sizes))
        upper = np.clip((filled < sizes[:, None]).sum(1), 1, filled.shape[1] - 1)
        low, high = filled[each, upper - 1], filled[each, upper]
        mix = np.clip((sizes - low) / np.maximum(high - low, 1e-12), 0, 1)[:, None]
        chance = recent + (1 - recent) * (
            (1 - mix) * kept[each, upper - 1] + mix * kept[each, upper]
        )
        # A cache smaller than the batches in flight holds their most used rows.
        hotter = np.cumsum(pinned[::-1])[::-1] - pinned
        return chance * np.clip((sizes[:, None] - hotter) / np.maximum(pinned, 1e-12), 0, 1)

    def misses(self, popularity: Array, residency: Array) -> Array:
        """Distinct rows of a batch that are not resident, at each size."""
        return (1 - residency) @ (popularity * -np.expm1(-RATES * self.batch))

    def no_slot(self, popularity: Array, slots: ArrayLike) -> Array:
        """Distinct rows of a batch that find every slot pinned, at each size."""
        needed = distinct(popularity, self.batch * self.in_flight)
        return np.maximum(needed - np.atleast_1d(slots), 0) / self.in_flight


@cache
def _counted() -> Array:
    """[window, level, rate]: the chance that a row's uses in a window reach the level's count."""
    means = RATES[0] * 2.0 ** (np.arange(len(RATES) + _SHIFTS) / STEPS)
    levels = _bounded(gammainc(_COUNTS[::-1, None], means))
    return np.lib.stride_tricks.sliding_window_view(levels, len(RATES), axis=1).swapaxes(0, 1)


@cache
def _used_within() -> Array:
    """[level, rate]: the chance that a row was used within the level's number of examples."""
    return _bounded(-np.expm1(-np.outer(2.0 ** np.arange(0, 48, 0.5), RATES)))


def _bounded(levels: Array) -> Array:
    return np.vstack([np.zeros_like(levels[0]), levels, np.ones_like(levels[0])])

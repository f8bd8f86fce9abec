"""From how often rows are used to how often a cache misses."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy.special import gammainc

from planners.model.popularity import (
    POINTS_PER_DOUBLING,
    RATES,
    Array,
    Indices,
    chance_of_use,
    distinct_rows,
    rows_above,
)
from sharded_tbe.sizing import (
    BATCHES_PER_HALVING,
    IDS_PER_HALVING,
    MOST_SWEEP_BATCHES,
    NEXT_USES,
    SWEEP_ROWS,
    Policy,
)

# LFU halves its use counts periodically, so in effect a count covers a window of this many periods.
_PERIODS_PER_WINDOW = 1.25
# Windows lie on the same scale as rates, and the longest has 2**56 examples.
_LONGEST_WINDOW_INDEX = 56 * POINTS_PER_DOUBLING
# The thresholds that the model tries, from the strictest. LFU keeps the rows that reach a number
# of uses, and LRU those that were used within a number of examples.
_LFU_USES = np.unique(np.round(2.0 ** np.arange(0, 6.1, 0.5)))[::-1]
_LRU_AGES = 2.0 ** np.arange(0, 48, 0.5)


class _ChancesKept(NamedTuple):
    """For several cache sizes, the chance that the policy keeps a row at each threshold."""

    by_window: Array  # [windows, thresholds, rates]
    windows: Indices  # That of each cache size.

    def at_rates(self, rates: slice) -> "_ChancesKept":
        return _ChancesKept(self.by_window[..., rates], self.windows)

    def slots_filled(self, rows: Array) -> Array:
        """[cache sizes, thresholds]: how many are kept of `rows`, [cache sizes or 1, rates]."""
        return (self.by_window[self.windows] @ rows[..., None])[..., 0]

    def filling(self, slots_filled: Array, sizes: Array) -> Array:
        """[cache sizes, rates]: the chances at the threshold that fills each cache exactly.

        `slots_filled` is [cache sizes, thresholds], and grows from one threshold to the next.
        """
        size = np.arange(len(sizes))
        looser = (slots_filled[:, 1:-1] < sizes[:, None]).sum(1) + 1
        stricter = looser - 1
        low, high = slots_filled[size, stricter], slots_filled[size, looser]
        weight = np.clip((sizes - low) / np.maximum(high - low, 1e-12), 0, 1)[:, None]
        at_least, at_most = (self.by_window[self.windows, each] for each in (stricter, looser))
        return at_least + weight * (at_most - at_least)


class Residency(NamedTuple):
    """The chance that a row is in the cache. Each array is [cache sizes, rates]."""

    at_any_time: Array
    when_needed: Array  # With a deep prefetch this is more, as the cache knows what comes next.


@dataclass(frozen=True)
class CacheModel:
    """A cache after some number of independent examples; by default, its steady state.

    The rows of the fetched batches are always resident. The other slots hold the rows whose
    use count reaches a threshold (LFU), or those used within some time (LRU). Either way the
    threshold is whatever fills the cache.
    """

    batch_size: int  # The examples that one step brings to the cache, from all ranks.
    prefetch: int
    policy: Policy
    examples_seen: float = math.inf

    @property
    def most_batches_per_sweep(self) -> int:
        """A sweep takes half of the batches in flight."""
        return min(self.prefetch // 2 + 1, MOST_SWEEP_BATCHES)

    @property
    def _fewest_fetched_batches(self) -> int:
        """If each sweep takes one batch: the batch in training, and the next with any prefetch."""
        return min(self.prefetch + 1, 2)

    def batches_per_sweep(self, popularity: Array, slots: ArrayLike) -> Array:
        """For each cache size, `sizing.batches_per_sweep` with its steps smoothed out."""
        rows = np.minimum(np.atleast_1d(slots) / 2, SWEEP_ROWS)
        fitting = rows / max(distinct_rows(popularity, self.batch_size), 1)
        return np.clip(fitting, 1, self.most_batches_per_sweep)

    def residency(self, popularity: Array, ids_per_example: float, slots: ArrayLike) -> Residency:
        """The chance that a row is resident, at each size in `slots`.

        `ids_per_example` counts all ids of the cache's module, as they set the pace of LFU's aging.
        The chance is 0 at rates below and above those that have rows.
        """
        sizes = np.atleast_1d(np.asarray(slots, dtype=float))
        used = _span_of_rates(popularity)
        in_flight = -np.expm1(-np.outer(self._examples_in_flight(popularity, sizes), RATES[used]))
        rows_in_flight = popularity[used] * in_flight
        kept = self._chance_kept(sizes, ids_per_example).at_rates(used)
        other_rows = popularity[used] - rows_in_flight
        slots_filled = rows_in_flight.sum(1, keepdims=True) + kept.slots_filled(other_rows)
        resident = in_flight + (1 - in_flight) * kept.filling(slots_filled, sizes)

        # A cache that is smaller than the batches in flight holds only their most used rows.
        slots_left = sizes[:, None] - rows_above(rows_in_flight)
        has_room = (slots_left / np.maximum(rows_in_flight, 1e-12)).clip(0, 1)
        at_any_time = np.zeros((len(sizes), len(RATES)))
        at_any_time[:, used] = resident * has_room
        if self.prefetch <= 1:
            return Residency(at_any_time, when_needed=at_any_time)

        examples = self.batch_size * self._batches_foreseen(popularity, sizes)
        unforeseen = np.exp(-np.outer(examples, RATES[used]))
        when_needed = np.zeros_like(at_any_time)
        when_needed[:, used] = 1 - (1 - at_any_time[:, used]) * unforeseen
        return Residency(at_any_time, when_needed)

    def misses(self, popularity: Array, residency: Residency) -> Array:
        """For each cache size, the distinct rows of a batch that are not resident."""
        return (1 - residency.when_needed) @ (popularity * chance_of_use(self.batch_size))

    def no_slot(self, popularity: Array, slots: ArrayLike) -> Array:
        """For each cache size, the distinct rows of a batch that find every slot in use."""
        # A cache this small fetches one batch at a time.
        return np.maximum(-self._spare_slots(popularity, slots), 0) / self._fewest_fetched_batches

    def _spare_slots(self, popularity: Array, slots: ArrayLike) -> Array:
        """For each cache size, its slots less the rows of the fewest fetched batches."""
        needed = distinct_rows(popularity, self.batch_size * self._fewest_fetched_batches)
        return np.atleast_1d(slots) - needed

    def _examples_in_flight(self, popularity: Array, sizes: Array) -> Array:
        """The examples in the fetched batches, for each cache size or once for all sizes."""
        batches = np.array([self._fewest_fetched_batches])
        if self.most_batches_per_sweep > 1:
            batches = np.minimum(2 * self.batches_per_sweep(popularity, sizes), self.prefetch + 1)
        return self.batch_size * batches

    def _batches_foreseen(self, popularity: Array, sizes: Array) -> Array:
        """For each cache size, how many batches longer a row stays if it is about to be used.

        A sweep evicts no row of its own batches, nor of the next few in the queue. That takes
        slots beside those of the batch in training and of the next one.
        """
        per_sweep = self.batches_per_sweep(popularity, sizes)
        queued = np.clip(self.prefetch + 1 - 2 * per_sweep, 0, NEXT_USES)
        spare_slots = self._spare_slots(popularity, sizes)
        spare = spare_slots / max(distinct_rows(popularity, self.batch_size), 1)
        return np.clip(spare, 0, (per_sweep - 1) / 2 + queued)

    def _chance_kept(self, sizes: Array, ids_per_example: float) -> _ChancesKept:
        chances = _chances_by_window(self.policy, self.batch_size, self.examples_seen)
        if self.policy != "lfu":
            return _ChancesKept(chances, np.zeros(len(sizes), int))
        halving_period = np.maximum(
            IDS_PER_HALVING * sizes / max(ids_per_example, 1e-9),
            BATCHES_PER_HALVING * self.batch_size,
        )
        window = np.minimum(_PERIODS_PER_WINDOW * halving_period, self.examples_seen)
        window_index = np.round(np.log2(window) * POINTS_PER_DOUBLING).astype(int)
        return _ChancesKept(chances, np.minimum(window_index, _LONGEST_WINDOW_INDEX))


def _span_of_rates(popularity: Array) -> slice:
    """From the first rate that has rows to the last."""
    has_rows = popularity > 0
    return slice(int(has_rows.argmax()), len(RATES) - int(has_rows[::-1].argmax()))


@lru_cache(maxsize=4)
def _chances_by_window(policy: Policy, batch_size: int, examples_seen: float) -> Array:
    """[windows, thresholds, rates]: the chance that the policy keeps a row. LRU has one window."""
    chances = _lfu_chances(batch_size) if policy == "lfu" else _lru_chances()[None]
    # A row that has never been used cannot be in the cache.
    return np.minimum(chances, chance_of_use(examples_seen), order="C")


def _lfu_chances(batch_size: int) -> Array:
    """[windows, thresholds, rates]: the chance that a row's uses in a window reach a threshold."""
    # The chance depends only on the mean number of uses, which is the rate times the window. Both
    # are on one logarithmic scale, so each window's table is a slice of a single long one.
    points = np.arange(len(RATES) + _LONGEST_WINDOW_INDEX)
    mean_uses = RATES[0] * 2.0 ** (points / POINTS_PER_DOUBLING)
    chances = _with_extremes(gammainc(_LFU_USES[:, None], mean_uses))
    by_window = sliding_window_view(chances, len(RATES), axis=1).swapaxes(0, 1)
    # The cache counts a row once per batch, however often the batch uses it.
    counted_rates = chance_of_use(batch_size) / batch_size
    rate_index = np.round(POINTS_PER_DOUBLING * np.log2(counted_rates / RATES[0])).astype(int)
    return by_window[:, :, rate_index.clip(0)]


def _lru_chances() -> Array:
    """[thresholds, rates]: the chance that a row was used within a threshold's examples."""
    return _with_extremes(-np.expm1(-np.outer(_LRU_AGES, RATES)))


def _with_extremes(chances: Array) -> Array:
    """Add a first threshold that keeps no row, and a last one that keeps them all."""
    return np.vstack([np.zeros_like(chances[0]), chances, np.ones_like(chances[0])])

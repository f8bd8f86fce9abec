"""The time to move rows between host memory and a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planners.hardware import Costs
from planners.model.popularity import Array
from planners.model.traffic import MissCurve
from sharded_tbe.sizing import Policy

# Bytes divided by GB/s are nanoseconds.
NS_PER_MS = 1e6
# LFU prefers victims in the pages of host memory that its misses touch anyway. It finds none there
# with the first number of resident rows per page, and all that it needs with the second.
_RESIDENT_ROWS_PER_PAGE = (2, 7)


def untranslated_share(rank_host_bytes: Array | float, costs: Costs) -> Array:
    """The share of a rank's host tables whose addresses the device does not keep translated."""
    return 1 - 1 / np.maximum(rank_host_bytes / (1e9 * costs.host_reach_gb), 1)


class HostShards(NamedTuple):
    """What sets the speed at which shards' rows move. The fields broadcast together."""

    rows: Array | float
    row_bytes: Array | float
    buffers: Array | float  # The weights and each per-weight state lie apart in host memory.
    is_trained: Array | bool  # Only then are victims written back.

    @classmethod
    def stacked(cls, each: Sequence["HostShards"]) -> "HostShards":
        """Single shards as one, in which every field is [shards, 1]."""
        return cls(*np.array(each, float).reshape(-1, len(cls._fields), 1).swapaxes(0, 1))

    def transfer_ms(
        self,
        missed: MissCurve,
        cached_share: Array,
        rank_host_bytes: Array | float,
        policy: Policy,
        costs: Costs,
    ) -> Array:
        """The time to move each shard's missed rows and their victims.

        One sweep in order of address reads the misses and writes the victims, and translates each
        page that it touches once, while other rows' bytes are on their way. `cached_share` is the
        share of its rows that the cache holds, and `rank_host_bytes` all of the rank's host tables.
        """
        pages = np.maximum(self.rows * self.row_bytes / (1e3 * costs.host_page_kb), 1)
        page_ns = untranslated_share(rank_host_bytes, costs) * costs.host_page_ns

        def sweep_ms(rows_moved: Array, addresses: Array) -> Array:
            pages_touched = pages * -np.expm1(addresses * (-self.buffers / pages))
            translating = pages_touched * page_ns
            copying = rows_moved * (self.row_bytes / costs.host_gb_s)
            # The two overlap, so the sweep takes a smoothed maximum of them.
            return np.cbrt(cubed(copying) + cubed(translating)) / NS_PER_MS

        victims_in_other_pages: Array | float = self.is_trained
        if policy == "lfu":
            resident_per_page = cached_share * (self.rows * self.buffers / pages)
            unshared = np.interp(resident_per_page, _RESIDENT_ROWS_PER_PAGE, (1, 0))
            victims_in_other_pages = self.is_trained * unshared
        swept = missed.batches_per_sweep * missed.misses
        through_cache = sweep_ms(
            (1 + self.is_trained) * swept, (1 + victims_in_other_pages) * swept
        )
        # A row with no slot is also used where it lies, in both passes.
        in_place = 2 * sweep_ms(missed.no_slot, missed.no_slot)
        return through_cache / missed.batches_per_sweep + in_place


def cubed(values: Array) -> Array:
    """Many times quicker than a power."""
    return values * values * values

"""A table's options as the search sees them: each with a cache of its own, at a few sizes.

In truth a module's tables share one cache. A shared cache settles near the best split of its
slots among them, which is the split that the search looks for, so the two agree closely.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planners.model.cost import NS_PER_MS, Shards
from planners.model.memory import cache_slots, staging_slots
from planners.model.popularity import Array
from planners.model.traffic import CACHE_FRACTIONS, MissCurve
from planners.spec import Constraint
from sharded_tbe.sizing import MAX_SLOTS, Placement


@dataclass(frozen=True, eq=False)
class Option:
    """Shards in one placement, at each of the cache sizes that they may have, smallest first."""

    shards: Shards
    placement: Placement
    cache_fractions: Array  # [cache sizes]
    slots: Array  # [cache sizes, shards]
    transfer_ms: Array  # [cache sizes, shards]

    @property
    def scan_ms(self) -> Array:
        """[cache sizes, shards]: the time to scan the slots for victims."""
        return self.slots * self.shards.hardware.costs.slot_ns / NS_PER_MS

    @property
    def least_hbm_bytes(self) -> Array:
        """Each shard's device memory with the smallest cache, if no wider table shares it."""
        return self.hbm_bytes(self.shards.slot_bytes)[0]

    def hbm_bytes(self, slot_bytes: Array | float) -> Array:
        """[cache sizes, shards]: all device memory, if a slot takes `slot_bytes`."""
        return self.shards.hbm_bytes + self.slots * slot_bytes


@dataclass(frozen=True)
class Candidate:
    """An option of one table, on given ranks."""

    table: int
    option: Option
    ranks: tuple[int, ...]
    slot_bytes: int = 0
    """The size of a slot in the caches that it joins, which their widest row sets."""


class HostLoad(NamedTuple):
    """What a rank is expected to keep in host memory, which options are priced before knowing."""

    bytes: float
    uvm_rows: float  # These share a capped number of staging slots.


def price_option(shards: Shards, constraint: Constraint, load: HostLoad) -> Option:
    """The option of `shards`. It is `cached` where that is allowed, as `uvm` is a small cache."""
    if not shards.on_host:
        nothing = np.zeros((1, len(shards.rows)))
        return Option(shards, "hbm", np.zeros(1), slots=nothing, transfer_ms=nothing)
    if "cached" not in constraint.placements:
        return price_uvm_option(shards, load)

    if constraint.cache_fraction:
        fractions = np.array([constraint.cache_fraction])
        slots = cache_slots(constraint.cache_fraction, shards.rows)[None]
        curve = shards.traffic.miss_curve(fractions)
    else:
        full_shard = shards.rows[0]
        sizes = np.unique(np.minimum(np.ceil(CACHE_FRACTIONS * full_shard), MAX_SLOTS))
        fractions = sizes / full_shard
        # A short shard's share is not a whole number of slots, and the module rounds it up.
        is_short = (shards.rows > 0) & (shards.rows < full_shard)
        slots = np.outer(sizes, shards.rows / full_shard) + is_short
        curve = shards.traffic.interpolated_miss_curve(fractions)
    return Option(shards, "cached", fractions, slots, _transfer_ms(shards, fractions, curve, load))


def price_uvm_option(shards: Shards, load: HostLoad) -> Option:
    """The option of `shards` with their share of a rank's staging slots."""
    sharing_rows = np.maximum(shards.rows, max(load.uvm_rows, 1))
    slots = staging_slots(sharing_rows) * shards.rows / sharing_rows
    fractions = np.array([slots[0] / shards.rows[0]])
    transfer_ms = _transfer_ms(shards, fractions, shards.traffic.miss_curve(fractions), load)
    return Option(shards, "uvm", fractions, slots[None], transfer_ms)


def _transfer_ms(shards: Shards, fractions: Array, curve: MissCurve, load: HostLoad) -> Array:
    return shards.transfer_ms(
        misses=np.outer(curve.misses, shards.row_share),
        no_slot=np.outer(curve.no_slot, shards.row_share),
        cached_share=fractions[:, None],
        rank_host_bytes=load.bytes,
    )

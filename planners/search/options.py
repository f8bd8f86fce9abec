"""A table's options as the search sees them: each with a cache of its own, at a few sizes.

In truth a module's tables share one cache. A shared cache settles near the best split of its
slots among them, which is the split that the search looks for, so the two agree closely.
"""

from dataclasses import dataclass

import numpy as np

from planners.model.cost import FRACTIONS, MAX_SLOTS, Shards, cache_slots, staging_slots
from planners.model.misses import Array
from planners.spec import Constraint, Placement


@dataclass(frozen=True, eq=False)
class Option:
    """Shards in one placement. `slots` and `transfer_ms` are [cache sizes, shards]."""

    shards: Shards
    placement: Placement
    fractions: Array  # [cache sizes]
    slots: Array
    transfer_ms: Array

    def hbm(self, slot_bytes: Array | float) -> Array:
        return self.shards.hbm + self.slots * slot_bytes


@dataclass(frozen=True)
class Candidate:
    """An option on given ranks, in caches whose slots take `slot_bytes`, set by the widest row."""

    table: int
    option: Option
    ranks: tuple[int, ...]
    slot_bytes: int = 0


def option(shards: Shards, pin: Constraint, footprint: float, staged_rows: float = 0) -> Option:
    """`cached` where that is allowed: it covers `uvm`, which is a small cache.

    A rank has about `footprint` bytes of host tables, and `staged_rows` rows of `uvm` tables,
    which share a capped number of staging slots.
    """
    rows, block = shards.rows, shards.rows[0]
    if not shards.on_host:
        nothing = np.zeros((1, len(rows)))
        return Option(shards, "hbm", np.zeros(1), nothing, nothing)
    placement: Placement = "cached" if "cached" in pin.placements else "uvm"
    if placement == "uvm" or pin.cache_fraction:
        sharing = np.maximum(rows, max(staged_rows, 1))
        staging = staging_slots(sharing) * rows / sharing
        slots = (cache_slots(pin.cache_fraction, rows) if pin.cache_fraction else staging)[None]
        fractions = np.array([pin.cache_fraction or slots[0, 0] / block])
        misses, no_slot = shards.demand.curve(fractions)
    else:
        sizes = np.unique(np.minimum(np.ceil(FRACTIONS * block), MAX_SLOTS))
        fractions = sizes / block
        # A short shard rounds its slots up.
        slots = np.outer(sizes, rows / block) + ((rows > 0) & (rows < block))
        misses, no_slot = (np.interp(fractions, FRACTIONS, y) for y in shards.demand.usual_curve)
    missed, unslotted = np.outer(misses, shards.share), np.outer(no_slot, shards.share)
    transfer = shards.transfer_ms(missed, unslotted, fractions[:, None], footprint)
    return Option(shards, placement, fractions, slots, transfer)

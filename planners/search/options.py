"""A table's options as the search sees them: each with a cache of its own, at a few sizes.

In truth a module's tables share one cache. A shared cache settles near the best split of its
slots among them, which is the split that the search looks for, so the two agree closely.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from planners.model.cost import Shards
from planners.model.popularity import Array
from planners.model.problem import Problem
from planners.model.traffic import CACHE_FRACTIONS
from planners.spec import Constraint
from sharded_tbe.sizing import MAX_SLOTS, MAX_STAGING_SLOTS, ROWS_PER_STAGING_SLOT, Placement


class Option(NamedTuple):
    """One way to keep a table, apart from its ranks and from the size of its cache."""

    shards: Shards
    placement: Placement
    pinned_fraction: float | None = None

    @property
    def has_free_cache(self) -> bool:
        return self.placement == "cached" and self.pinned_fraction is None

    def cache_fractions(self, uvm_rows: float = 0) -> Array:
        """The shares of its rows that a host option may add to the cache, smallest first.

        Under `uvm` that is its share of the staging slots, of which there are only so many for a
        rank's `uvm_rows`.
        """
        full_shard = self.shards.layout.full_shard(self.shards.table.rows)
        if self.placement == "uvm":
            capped = MAX_STAGING_SLOTS / max(uvm_rows, full_shard)
            return np.array([min(1 / ROWS_PER_STAGING_SLOT, capped)])
        if self.pinned_fraction:
            return np.array([self.pinned_fraction])
        return np.minimum(np.ceil(CACHE_FRACTIONS * full_shard), MAX_SLOTS) / full_shard


class Candidate(NamedTuple):
    """An option of one table, and the rank of each of its shards."""

    option: Option
    ranks: tuple[int, ...]


def mixes_pinned_and_free(options: Iterable[Option]) -> bool:
    """Whether some options in host memory have a cache of a fixed size, and others a free one."""
    return len({option.has_free_cache for option in options if option.shards.on_host}) > 1


def options_of(problem: Problem) -> list[list[Option]]:
    """Each table's options."""
    pairs = zip(problem.alternatives, problem.constraints, strict=True)
    return [_options(alternatives, constraint) for alternatives, constraint in pairs]


def _options(alternatives: Sequence[Shards], constraint: Constraint) -> list[Option]:
    # A table in host memory is `cached` where that is allowed, as `uvm` is only a small cache.
    on_host: Placement = "cached" if "cached" in constraint.placements else "uvm"
    return [
        Option(shards, on_host, constraint.cache_fraction)
        if shards.on_host
        else Option(shards, "hbm")
        for shards in alternatives
    ]

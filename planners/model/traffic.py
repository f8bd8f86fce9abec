"""The ids that one table gets in a step, and how many of them a cache of its own would miss."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from planners.model.misses import CacheModel
from planners.model.popularity import Array, distinct_rows, held_in, zipf_groups
from planners.model.profile import TableProfile
from planners.spec import TableSpec, Training

# The cache sizes that the search considers, as shares of a table's rows. Small caches take little
# memory, so their sizes are further apart.
CACHE_FRACTIONS: Array = np.concatenate(
    [2.0 ** np.arange(-18, -8, 2), 2.0 ** np.arange(-8, 0.1, 0.5)]
)


class MissCurve(NamedTuple):
    """A table's distinct rows per step that are not in its cache, at several cache sizes."""

    misses: Array
    no_slot: Array  # Those of the misses that find every slot in use, and stay in host memory.
    batches_per_sweep: Array

    def of_shards(self, row_share: Array) -> "MissCurve":
        """The part that falls on shards with these shares of the table's rows."""
        return MissCurve(self.misses * row_share, self.no_slot * row_share, self.batches_per_sweep)


class Traffic:
    """A table's ids in one step of all ranks. What its spec states overrides the profile."""

    def __init__(
        self, table: TableSpec, profile: TableProfile | None, training: Training, ranks: int
    ) -> None:
        self.table = table
        self.training = training
        self.global_batch_size = training.batch_size * ranks
        self.cache = CacheModel(
            self.global_batch_size,
            prefetch=training.prefetch,
            policy=training.cache_policy,
            examples_seen=training.examples or math.inf,
        )
        if table.ids_per_bag is not None:
            self.ids_per_example = table.ids_per_bag * table.features
        else:
            self.ids_per_example = profile.ids_per_example if profile else table.features

        # `assumption` words what stands in for a sample, and is None if there is one.
        self.assumption: str | None
        if profile and table.skew is None:
            self.assumption = None
            self._id_popularity = profile.on_grid(self.ids_per_example)
        else:
            self.assumption = "assumed uniform" if table.skew is None else f"Zipf {table.skew:g}"
            groups = zipf_groups(table.rows, table.skew or 0)
            self._id_popularity = groups.popularity(self.ids_per_example)
        self.popularity = held_in(self._id_popularity, table.rows)
        self.distinct_ids = distinct_rows(self._id_popularity, self.global_batch_size)
        self.distinct_rows = min(self.distinct_ids, table.rows)

    @cached_property
    def new_ids(self) -> float:
        """A step's different ids that a dynamic table has to insert."""
        # To its ids, the table is an LRU cache with a slot for each of its rows.
        as_cache = replace(self.cache, prefetch=0, policy="lru")
        kept = as_cache.residency(self._id_popularity, self.ids_per_example, self.table.rows)
        return float(as_cache.misses(self._id_popularity, kept).item())

    def miss_curve(self, fractions: Array) -> MissCurve:
        """The misses of the table alone, behind caches that hold these shares of its rows."""
        slots = fractions * self.table.rows
        residency = self.cache.residency(self.popularity, self.ids_per_example, slots)
        misses = self.cache.misses(self.popularity, residency)
        no_slot = np.minimum(self.cache.no_slot(self.popularity, slots), misses)
        return MissCurve(misses, no_slot, self.cache.batches_per_sweep(self.popularity, slots))

    def interpolated_miss_curve(self, fractions: Array) -> MissCurve:
        """`miss_curve`, read off one curve that all of the table's layouts share."""
        return MissCurve(
            *(np.interp(fractions, CACHE_FRACTIONS, each) for each in self._shared_curve)
        )

    @cached_property
    def _shared_curve(self) -> MissCurve:
        return self.miss_curve(CACHE_FRACTIONS)

"""A profile of a sample of ids: how popular each table's rows are, the unseen ones included."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, NonNegativeFloat

from planners.files import read_json
from planners.model.counting import RowCounter
from planners.model.fitting import fit_popularity
from planners.model.misses import CacheModel
from planners.model.popularity import RATES, Array, RowGroups, distinct_rows, held_in
from planners.spec import MAX_ROWS, Spec
from sharded_tbe._util.checks import check_choice, check_count, check_names
from sharded_tbe._util.files import write_file
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import Policy

# To keep a profile's file short, its numbers are rounded and its emptiest groups are left out.
_SIGNIFICANT_DIGITS = 6
_FEWEST_ROWS_IN_GROUP = 1e-4
# The fit for a dynamic table allows for this many times its capacity, or the ids in the sample.
_ROOM_FOR_UNSEEN_IDS = 8


class TableProfile(Spec):
    """What a sample says of one table."""

    rows: int = Field(ge=1)
    ids_per_example: NonNegativeFloat
    """The mean, over all of the table's features together."""
    seen_rows: NonNegativeFloat
    """The different rows in the sample."""
    popularity: tuple[tuple[NonNegativeFloat, NonNegativeFloat], ...] = Field(min_length=1)
    """Groups of equally used rows: a row's share of the lookups, and the number of rows.

    Those of a dynamic table are ids, which may outnumber its rows.
    """

    def on_grid(self, ids_per_example: float | None = None) -> Array:
        """The popularity on the common grid, at the sample's ids per example or at another."""
        if ids_per_example is None:
            ids_per_example = self.ids_per_example
        shares, sizes = np.array(self.popularity).T
        return RowGroups(shares, sizes).popularity(ids_per_example)


class Profile(Spec):
    """The ids of a data sample, reduced to what predicts lookups and cache misses."""

    version: Literal[1] = 1
    examples: int = Field(ge=1)
    population: int | None = Field(default=None, ge=1)
    """The examples in the data that was sampled, if known."""
    tables: dict[str, TableProfile]

    @classmethod
    def from_batches(
        cls,
        rows: Mapping[str, int],
        batches: Iterable[tuple[int, Mapping[str, ArrayLike]]],
        *,
        tracked_rows: int = 2**17,
        dynamic: Collection[str] = (),
    ) -> Self:
        """Profile `batches`, each a number of examples and their ids by table, in one pass.

        Memory is about 16 bytes for each of `tracked_rows` in each table, however long the
        sample. Id -1 is skipped, and any other id outside its table counts as row 0. But the
        tables that `dynamic` names take any other 64-bit id, and their `rows` are capacities.
        """
        tracked_rows = check_count("tracked_rows", tracked_rows, 1, MAX_ROWS)
        dynamic = {dynamic} if isinstance(dynamic, str) else set(dynamic)
        check_names("dynamic", dynamic, rows, "table")
        counters = {}
        for name, count in rows.items():
            count = check_count(f"table {name!r}: rows", count, 1, MAX_ROWS)
            counters[name] = RowCounter(count, tracked_rows, dynamic=name in dynamic)
        examples = 0
        for batch_size, ids_by_table in batches:
            check_names("the sample", ids_by_table, rows, "table")
            examples += batch_size
            for name, ids in ids_by_table.items():
                counters[name].add(_as_int64(ids).ravel())
        if examples < 1:
            raise InvalidValueError("the sample to profile has no examples")
        tables = {name: _table_profile(counter, examples) for name, counter in counters.items()}
        return cls(examples=examples, tables=tables)

    def distinct_rows(self, table: str, batch_size: int) -> float:
        """The expected number of different rows of `table` in a batch."""
        return distinct_rows(self.tables[table].on_grid(), batch_size)

    def misses(
        self,
        slots: int,
        batch_size: int,
        tables: Iterable[str] | None = None,
        *,
        policy: Policy = "lfu",
        prefetch: int = 1,
    ) -> float:
        """A batch's expected distinct misses in a warm cache of `tables`, by default all."""
        check_choice("policy", policy, Policy)
        sharing = [self.tables[name] for name in (self.tables if tables is None else tables)]
        popularity = np.sum([held_in(table.on_grid(), table.rows) for table in sharing], axis=0)
        ids_per_example = sum(table.ids_per_example for table in sharing)
        cache = CacheModel(batch_size, prefetch=prefetch, policy=policy)
        return cache.misses(popularity, cache.residency(popularity, ids_per_example, slots)).item()

    def save(self, path: str | Path) -> None:
        """Write the profile as JSON, which `load` reads."""
        write_file(path, self.model_dump_json())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a profile that `save` wrote."""
        return read_json(path, cls, "profile")


def _as_int64(ids: ArrayLike) -> NDArray[np.int64]:
    """Ids from 2**63 on become negative, as they do in a tensor."""
    try:
        return np.asarray(ids, dtype=np.int64)
    except OverflowError:
        return (np.asarray(ids, dtype=object) % 2**64).astype(np.uint64).view(np.int64)


def _table_profile(counter: RowCounter, examples: int) -> TableProfile:
    """Scale what the tracked rows show up to the whole table. One with no ids is uniform."""
    tracked = counter.tracked_share
    groups = [(1 / counter.rows, float(counter.rows))]
    if counter.ids:
        rows = counter.rows * tracked
        if counter.has_ids_beyond_rows:
            rows = _ROOM_FOR_UNSEEN_IDS * max(rows, len(counter.counts))
        sizes = fit_popularity(counter.counts, rows, examples) / tracked
        shares = RATES * examples / counter.ids
        groups = [
            (_rounded(share), _rounded(size))
            for share, size in zip(shares, sizes, strict=True)
            if size > _FEWEST_ROWS_IN_GROUP
        ]
    return TableProfile(
        rows=counter.rows,
        ids_per_example=counter.ids / examples,
        seen_rows=round(len(counter.counts) / tracked),
        popularity=tuple(groups),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")

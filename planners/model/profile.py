"""A profile of a sample of ids: how popular each table's rows are, the unseen ones included."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, NonNegativeFloat
from scipy.optimize import least_squares
from scipy.special import gammainc

from planners.files import read_document, write_text
from planners.model.misses import RATES, Array, CacheModel, distinct, spread, zipf
from planners.spec import Spec, check_names

# Rows are binned by their uses in the sample: 1, 2, ... 8, then half doublings.
_BINS = np.concatenate([np.arange(1.0, 8), np.round(2.0 ** np.arange(3, 40, 0.5))])
_PULL_TO_ZIPF = np.array([1, 2, 0.25, 1])  # on each parameter of the fitted law but its skew


class TableProfile(Spec):
    """What a sample says of one table."""

    rows: int = Field(ge=1)
    ids_per_example: NonNegativeFloat
    """Over all of the table's features."""
    seen_rows: NonNegativeFloat
    popularity: tuple[tuple[NonNegativeFloat, NonNegativeFloat], ...] = Field(min_length=1)
    """Groups of equally used rows: a row's share of the lookups, and the number of rows."""

    def on_grid(self, ids_per_example: float) -> Array:
        shares, rows = np.array(self.popularity).T
        return spread(shares * ids_per_example, rows)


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
    ) -> Self:
        """Profile `batches`, each a number of examples and their ids by table, in one pass.

        Memory is about 16 bytes for each of `tracked_rows` in each table, however long the
        sample. Id -1 is skipped, and any other id outside its table counts as row 0.
        """
        counters = {name: _Counter(count, tracked_rows) for name, count in rows.items()}
        examples = 0
        for size, ids in batches:
            check_names("the sample", ids, rows)
            examples += size
            for name, values in ids.items():
                counters[name].add(np.asarray(values, dtype=np.int64).ravel())
        if not examples:
            raise ValueError("the sample to profile has no examples")
        return cls(examples=examples, tables={n: c.fit(examples) for n, c in counters.items()})

    def distinct_rows(self, table: str, batch_size: int) -> float:
        """The expected number of different rows of `table` in a batch."""
        entry = self.tables[table]
        return distinct(entry.on_grid(entry.ids_per_example), batch_size)

    def misses(
        self,
        slots: int,
        batch_size: int,
        tables: Iterable[str] | None = None,
        *,
        policy: Literal["lfu", "lru"] = "lfu",
        prefetch: int = 1,
    ) -> float:
        """Expected distinct misses a batch in a warm cache that `tables` (by default all) share."""
        entries = [self.tables[name] for name in (self.tables if tables is None else tables)]
        popularity = np.sum([e.on_grid(e.ids_per_example) for e in entries], axis=0)
        model = CacheModel(batch_size, prefetch + 1, policy)
        ids = sum(e.ids_per_example for e in entries)
        return float(model.misses(popularity, model.residency(popularity, ids, slots))[0])

    def save(self, path: str | Path) -> None:
        write_text(path, self.model_dump_json())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return read_document(path, cls, "profile", is_json=True)


class _Counter:
    """Exact use counts of the rows whose hash is under a limit that falls to keep them few."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        self.ids = 0
        self.limit = np.uint64(2**64 - 1)
        self.hashes = np.zeros(0, np.uint64)
        self.counts = np.zeros(0)

    def add(self, ids: NDArray[np.int64]) -> None:
        ids = ids[ids != -1]
        self.ids += len(ids)
        new = _mix(np.where((ids < 0) | (ids >= self.rows), 0, ids))
        new, counts = np.unique(new[new <= self.limit], return_counts=True)
        at = np.searchsorted(self.hashes, new)
        known = np.searchsorted(self.hashes, new, side="right") > at
        self.counts[at[known]] += counts[known]
        hashes = np.insert(self.hashes, at[~known], new[~known])
        totals = np.insert(self.counts, at[~known], counts[~known])
        if len(hashes) > self.capacity:
            self.limit = hashes[self.capacity - 1]
        self.hashes = hashes[: self.capacity].copy()
        self.counts = totals[: self.capacity].copy()

    def fit(self, examples: int) -> TableProfile:
        tracked = float(self.limit) / 2**64
        groups = [(1 / self.rows, float(self.rows))]
        if self.ids:
            seen = np.histogram(self.counts, np.append(_BINS, np.inf))[0]
            rows = _infer(seen, self.rows * tracked, examples, self.counts.sum()) / tracked
            shares = RATES * examples / self.ids
            groups = [
                (float(f"{s:.6g}"), float(f"{n:.6g}"))
                for s, n in zip(shares, rows, strict=True)
                if n > 1e-4
            ]
        return TableProfile(
            rows=self.rows,
            ids_per_example=self.ids / examples,
            seen_rows=round(len(self.counts) / tracked),
            popularity=tuple(groups),
        )


def _mix(ids: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A one-to-one hash (SplitMix64's), so that the tracked rows are a fair sample."""
    x = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def _infer(seen: NDArray[np.int64], rows: float, examples: int, uses: float) -> Array:
    """Rows at each rate, from the number `seen` in each bin of uses.

    A sample says little of rows too rare to turn up. They follow the power law that best fits
    the rest, over all of the table's rows unless the counts say that fewer are in use. Real ids
    have a flatter head than that, and hashing spreads the rarest evenly, so the law may have a
    shift and a floor. Rounds of expectation maximization then bend it to the counts, which sets
    the unseen rows' total use by the rows seen once, as the Good-Turing estimate does.
    """
    rows = max(rows, float(seen.sum()))
    reach = gammainc(_BINS[:, None], RATES * examples)
    chance = reach - np.vstack([reach[1:], np.zeros_like(reach[0])])

    def law(skew: float, scale: float, unused: float, shift: float, floor: float) -> Array:
        """The three in the middle are logarithms."""
        used = max(rows / np.exp(unused), 1)
        shares, sizes = zipf(used, skew, np.expm1(shift))
        shares = shares * (1 - floor) + floor / used
        return spread(shares * np.exp(scale) * uses / examples, sizes)

    def errors(x: Array) -> Array:
        misfit = 2 * (np.sqrt(np.abs(chance @ law(*x))) - np.sqrt(seen))
        return np.append(misfit, x[1:] * _PULL_TO_ZIPF)

    most_unused = np.log(rows / seen.sum()) + 1e-3
    bounds = [0, -8, 0, 0, 0], [5, 8, most_unused, np.log1p(seen.sum()), 1]
    starts = [[s, 0, u * most_unused, 0.5, 0.01] for s, u in ((1, 0.01), (0.1, 0.01), (0.5, 0.9))]
    fits = [least_squares(errors, x, bounds=bounds, ftol=1e-3, max_nfev=25) for x in starts]
    popularity = law(*min(fits, key=lambda fit: fit.cost).x)
    popularity += 1e-3 * (chance.T @ seen) * (RATES * examples >= 1)  # lets any seen count grow
    for _ in range(40):
        popularity *= chance.T @ (seen / np.maximum(chance @ popularity, 1e-300)) / reach[0]
    # The table has only so many rows: fold any excess of the rarest into fewer, more used ones.
    within = np.clip(rows - (np.cumsum(popularity[::-1])[::-1] - popularity), 0, popularity)
    return spread(RATES * (popularity @ reach[0]) / (within @ reach[0]), within)

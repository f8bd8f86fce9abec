"""How often a table's rows are used, in a form that adds up.

A row's rate is its expected number of uses per example. All tables share one grid of rates, and a
table's popularity is a vector that holds its number of rows at each rate. So tables that share a
cache add up, and a row shard is a fraction of its table.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

POINTS_PER_DOUBLING = 4
# The grid runs from 2**-44 to 2**8 uses per example.
RATES: Array = 2.0 ** (
    np.arange(-44 * POINTS_PER_DOUBLING, 8 * POINTS_PER_DOUBLING + 1) / POINTS_PER_DOUBLING
)

# Under Zipf's law the 16 most used rows are groups of one. Each later group ends 10% further on
# than the last, up to the 2**40 rows that a table may have.
_ZIPF_GROUP_EDGES = np.concatenate([np.arange(16.0), 16 * 1.1 ** np.arange(263)])
_ROUNDING = 1.01  # A profile's estimate of a table's rows may be this much too high.


class RowGroups(NamedTuple):
    """A table's rows, in groups whose members are used equally often."""

    shares: Array  # One member's share of the table's lookups.
    sizes: Array  # The number of rows in the group.

    def popularity(self, ids_per_example: float) -> Array:
        return to_grid(self.shares * ids_per_example, self.sizes)


def to_grid(rates: Array, rows: Array) -> Array:
    """The popularity of `rows[i]` rows at each `rates[i]`.

    Rows are divided between the two nearest grid points, so that both their number and their total
    uses are kept.
    """
    rates = np.clip(rates, RATES[0], RATES[-1])
    below = np.clip(np.searchsorted(RATES, rates) - 1, 0, len(RATES) - 2)
    above = below + 1
    rows_above = rows * (rates - RATES[below]) / (RATES[above] - RATES[below])
    return np.add(
        np.bincount(below, rows - rows_above, len(RATES)),
        np.bincount(above, rows_above, len(RATES)),
    )


def zipf_groups(rows: float, skew: float, shift: float = 0) -> RowGroups:
    """The rows of a table whose k-th most used row has a share in proportion to k**-skew.

    `shift` is added to k, which flattens the head of the distribution.
    """
    edges = np.minimum(_ZIPF_GROUP_EDGES, rows)
    sizes = np.diff(edges)
    middles = edges[:-1] + (sizes + 1) / 2
    weights = (middles + shift) ** -skew
    filled = sizes > 0
    return RowGroups(shares=weights[filled] / (weights @ sizes), sizes=sizes[filled])


@lru_cache
def chance_of_use(examples: float) -> Array:
    """For each rate, the chance that `examples` independent examples use a row at least once."""
    chances = -np.expm1(-RATES * examples)
    chances.flags.writeable = False
    return chances


def distinct_rows(popularity: Array, examples: float) -> float:
    """The expected number of different rows that `examples` examples use."""
    return float(popularity @ chance_of_use(examples))


def rows_above(popularity: Array) -> Array:
    """For each rate, the number of rows that are used more often than that."""
    return np.cumsum(popularity[..., ::-1], -1)[..., ::-1] - popularity


def held_in(id_popularity: Array, rows: float) -> Array:
    """The popularity of a dynamic table's rows, if more ids than that take turns in them.

    The most used ids each keep a row, and the uses of the others are spread over all rows.
    """
    if id_popularity.sum() <= _ROUNDING * rows:
        return id_popularity
    kept = np.clip(rows - rows_above(id_popularity), 0, id_popularity)
    return to_grid(RATES + (id_popularity - kept) @ RATES / rows, kept)

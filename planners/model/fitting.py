"""From the use counts in a sample to the popularity of all of a table's rows.

A sample says little of rows that are too rare to turn up in it. They are taken to follow the power
law that best fits the rest. Rounds of expectation maximization then bend the law to the counts,
which sets the unseen rows' total use by the rows seen once, as the Good-Turing estimate does.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import gammainc

from planners.model.popularity import RATES, Array, rows_above, to_grid, zipf_groups

# Rows are binned by their uses in the sample. Bins start at 1, 2, ... 8, then at half doublings.
_BIN_STARTS = np.concatenate([np.arange(1.0, 8), np.round(2.0 ** np.arange(3, 40, 0.5))])
_EM_ROUNDS = 40
# Expectation maximization cannot grow a zero, so each rate that the sample suggests starts with
# this share of the rows that suggest it.
_EM_SEED_SHARE = 1e-3


class PowerLaw(NamedTuple):
    """Zipf's law, with the departures that real ids show. With all but `skew` at 0, it is pure."""

    skew: float
    log_scale: float = 0
    """The logarithm of a factor on every rate."""
    log_unused: float = 0
    """The logarithm of the table's rows over those that are ever used."""
    log_shift: float = 0
    """The logarithm of one more than the shift that flattens the head."""
    uniform_share: float = 0
    """The share of the lookups that hashing spreads evenly over the rows."""

    def popularity(self, rows: float, uses: float, examples: int) -> Array:
        used_rows = max(rows / np.exp(self.log_unused), 1)
        groups = zipf_groups(used_rows, self.skew, np.expm1(self.log_shift))
        shares = groups.shares * (1 - self.uniform_share) + self.uniform_share / used_rows
        return to_grid(shares * np.exp(self.log_scale) * uses / examples, groups.sizes)

    def penalties(self) -> list[float]:
        """Residuals that pull a fit towards the pure law, where the sample does not object."""
        return [self.log_scale, 2 * self.log_unused, 0.25 * self.log_shift, self.uniform_share]


def fit_popularity(counts: Array, rows: float, examples: int) -> Array:
    """The popularity of `rows` rows, given the `counts` of those that `examples` examples used."""
    seen, _ = np.histogram(counts, np.append(_BIN_STARTS, np.inf))
    rows = max(rows, float(seen.sum()))
    # Both are [bins, rates]: the chance that a row's uses reach a bin, and that they end in it.
    reaches_bin = gammainc(_BIN_STARTS[:, None], RATES * examples)
    chance_seen = reaches_bin[0]
    in_bin = reaches_bin - np.vstack([reaches_bin[1:], np.zeros_like(chance_seen)])

    law = _fit_law(seen, in_bin, rows, counts.sum(), examples)
    popularity = law.popularity(rows, counts.sum(), examples)
    popularity += _EM_SEED_SHARE * (in_bin.T @ seen) * (RATES * examples >= 1)
    for _ in range(_EM_ROUNDS):
        expected = np.maximum(in_bin @ popularity, 1e-300)
        popularity *= in_bin.T @ (seen / expected) / chance_seen

    # The result may have more rows than the table. Drop the rarest, and raise the rates of the
    # rest so that a sample would still see as many rows.
    kept = np.clip(rows - rows_above(popularity), 0, popularity)
    return to_grid(RATES * (popularity @ chance_seen) / (kept @ chance_seen), kept)


def _fit_law(
    seen: NDArray[np.int64], in_bin: Array, rows: float, uses: float, examples: int
) -> PowerLaw:
    """The law under which the expected number of rows in each bin is closest to `seen`."""

    def residuals(parameters: Array) -> Array:
        law = PowerLaw(*parameters)
        expected = in_bin @ law.popularity(rows, uses, examples)
        # Twice the square root of a Poisson count has a variance of about 1, whatever its mean.
        misfit = 2 * (np.sqrt(np.abs(expected)) - np.sqrt(seen))
        return np.append(misfit, law.penalties())

    # At least the rows that were seen are in use. The solver needs bounds that differ.
    most_unused = np.log(rows / seen.sum()) + 1e-3
    lowest = PowerLaw(skew=0, log_scale=-8)
    highest = PowerLaw(
        skew=5,
        log_scale=8,
        log_unused=most_unused,
        log_shift=np.log1p(seen.sum()),
        uniform_share=1,
    )
    # The fit has local minima, so it starts from skewed ids, flat ids and a mostly unused table.
    skewed = PowerLaw(skew=1, log_unused=0.01 * most_unused, log_shift=0.5, uniform_share=0.01)
    flat = skewed._replace(skew=0.1)
    mostly_unused = skewed._replace(skew=0.5, log_unused=0.9 * most_unused)
    fits = [
        least_squares(residuals, start, bounds=(lowest, highest), ftol=1e-3, max_nfev=25)
        for start in (skewed, flat, mostly_unused)
    ]
    return PowerLaw(*min(fits, key=lambda fit: fit.cost).x)

"""Choosing each table's option by putting a price on memory, for every amount of memory."""

import math
from typing import NamedTuple

import numpy as np

from planners.model.popularity import Array, Indices
from planners.model.transfer import NS_PER_MS
from planners.search.catalog import PRICES, OptionCatalog
from planners.spec import Sharding

# An option that a style rules out has this cost, so that a table with no other still gets it.
_RULED_OUT_MS = 1e9
# A shard overfills a rank if it takes this many times the mean rank's HBM.
_OVERFULL = 1.05
# Larger temporaries would each be fresh memory from the system, which is slow to touch.
_COSTS_AT_ONCE = 2**16


class Style(NamedTuple):
    """A way to choose options. Each does best on some problems, so the search tries several."""

    max_time_share: float
    """The share of a rank's time past which a table had better be split."""
    max_memory_share: float
    """The share of a rank's memory past which a table is split."""
    shardings: tuple[Sharding, ...] | None = None
    """The shardings to keep to where a table allows it, as each is another module to queue."""
    cache_markup: int = 0
    """How many of `PRICES` higher a cache's memory is priced, which spares host memory."""
    uses_host: bool = True


class PricedChoices(NamedTuple):
    """Options for all tables. Both are [choices, tables]."""

    options: Indices
    cache_prices: Indices  # The index of the price that sets the size of the option's cache.


def choose_options(catalog: OptionCatalog, style: Style, levels: Array) -> PricedChoices:
    """The cheapest options for several amounts of HBM.

    `levels` places those on a logarithmic scale, from 0 for the least that is any use to 1 for
    the most.
    """
    cache_prices = np.minimum(np.arange(len(PRICES)) + style.cache_markup, len(PRICES) - 1)
    shard_ms, shard_hbm = _shard_costs(catalog, cache_prices)
    prices_at_once = max(1, _COSTS_AT_ONCE // len(shard_ms))
    options = np.hstack(
        [
            _cheapest_options(catalog, style, PRICES[some], shard_ms[:, some], shard_hbm[:, some])
            for some in np.array_split(range(len(PRICES)), math.ceil(len(PRICES) / prices_at_once))
        ]
    )
    at_price = np.arange(len(PRICES))
    # These are [tables, prices], for all shards of the cheapest option together.
    ms = shard_ms[options, at_price] * catalog.shards[options]
    hbm = shard_hbm[options, at_price] * catalog.shards[options]

    used = hbm.sum(0)
    prices = np.empty((len(levels), len(options)), int)
    for table_prices, level in zip(prices, levels, strict=True):
        allowed = max(used.min() * (used.max() / used.min()) ** level, used.min())
        price = int(np.argmax(used <= allowed * (1 + 1e-9)))
        table_prices[:] = price
        if price:
            # The next lower price takes too much. It is given to those who gain most by the byte.
            extra = hbm[:, price - 1] - hbm[:, price]
            gain = (ms[:, price] - ms[:, price - 1]) / np.maximum(extra, 1)
            order = np.argsort(-gain, kind="stable")
            table_prices[order[np.cumsum(extra[order]) <= allowed - used[price]]] -= 1
    return PricedChoices(options[np.arange(len(options)), prices], cache_prices[prices])


def _shard_costs(catalog: OptionCatalog, cache_prices: Indices) -> tuple[Array, Array]:
    """[options, prices]: the time and the HBM of one shard."""
    slots = catalog.slots[:, cache_prices]
    ms = catalog.likely_transfer_ms[:, cache_prices]
    ms += slots * (catalog.problem.hardware.costs.slot_ns / NS_PER_MS)
    ms += (catalog.lookup_ms + catalog.exchange_ms)[:, None]
    return ms, catalog.hbm_bytes[:, None] + slots * catalog.slot_bytes[:, None]


def _cheapest_options(
    catalog: OptionCatalog, style: Style, prices: Array, shard_ms: Array, shard_hbm: Array
) -> Indices:
    """[tables, prices]: the option that costs least, with charges for shards too large to balance.

    What a shard takes beyond the style's share of a rank's time is charged as if every rank had to
    wait for it. A shard that takes more than that share of a rank's memory is ruled out, unless
    its table cannot be cut finer.
    """
    hardware, shards = catalog.problem.hardware, catalog.shards[:, None]
    unwanted = catalog.on_host & (not style.uses_host)
    if style.shardings:
        unwanted |= ~np.isin(catalog.sharding, style.shardings)
    cost = shards * (shard_ms + prices * shard_hbm)
    # A table whose options are all unwanted keeps them all.
    unwanted &= ~np.logical_and.reduceat(unwanted, catalog.first_options)[catalog.table]
    cost[unwanted] = np.inf
    cheapest = _least_by_table(catalog, cost)
    if hardware.ranks == 1:
        return cheapest

    def rank_mean(figure: Array) -> Array:
        return np.take_along_axis(shards * figure, cheapest, axis=0).sum(0) / hardware.ranks

    even_share_ms = shard_ms * shards / hardware.ranks
    allowed_ms = np.maximum(style.max_time_share * rank_mean(shard_ms), even_share_ms)
    cost += hardware.ranks * np.maximum(shard_ms - allowed_ms, 0)

    hbm_share = shard_hbm / rank_mean(shard_hbm)
    too_large = hbm_share > style.max_memory_share
    if style.cache_markup:
        host_bytes = np.broadcast_to(catalog.host_bytes[:, None], shard_hbm.shape)
        on_one_host = host_bytes * np.minimum(shards, hardware.local)
        too_large |= on_one_host > style.max_memory_share * rank_mean(host_bytes) * hardware.local
    too_large &= _can_be_cut_finer(catalog, ~unwanted)[:, None]
    # What would overfill any rank goes to host memory, if it cannot be cut finer.
    overfills = ~catalog.on_host[:, None] & (hbm_share > max(style.max_memory_share, _OVERFULL))
    return _least_by_table(catalog, cost + _RULED_OUT_MS * (too_large | overfills))


def _can_be_cut_finer(catalog: OptionCatalog, wanted: np.ndarray) -> np.ndarray:
    """For each option, whether its table has a `wanted` one in more pieces."""
    most = np.maximum.reduceat(catalog.pieces * wanted, catalog.first_options)
    return catalog.pieces < most[catalog.table]


def _least_by_table(catalog: OptionCatalog, cost: Array) -> Indices:
    """[tables, prices]: the first of each table's options with the least `cost`."""
    least = np.minimum.reduceat(cost, catalog.first_options)[catalog.table]
    numbers = np.where(cost == least, np.arange(len(cost))[:, None], len(cost))
    return np.minimum.reduceat(numbers, catalog.first_options)

"""Giving ranks to options that have been chosen, so that time and memory come out even."""

import numpy as np

from planners.model.popularity import Array, Indices
from planners.search.catalog import Arrangements, OptionCatalog
from planners.search.pricing import PricedChoices

# A rank's penalty is the exponential of this many times its load, where the mean load is 1.
_STEEPNESS = 10.0
_HIGHEST_EXPONENT = 40.0
# The kinds of load. The first two are times, along the two paths of a step that the device runs.
_LOOKUP, _TRANSFER, _HBM, _HOST = _LOADS = range(4)


def pack(catalog: OptionCatalog, choices: PricedChoices, memory_weights: Array) -> Arrangements:
    """Place the tables of every choice, largest first, where they add least to the penalties.

    A table's shards go to a run of ranks, unless they are pinned. `memory_weights` says for each
    choice how much even memory counts beside even time.
    """
    hardware, options = catalog.problem.hardware, choices.options
    is_pinned = catalog.pinned_starts >= 0
    starts = np.where(is_pinned, catalog.pinned_starts, catalog.order[options] * hardware.ranks)
    # A table that is on every rank has nowhere else to go, and unbalances nothing.
    is_movable = (catalog.shards[options] < hardware.ranks) & ~is_pinned
    if not is_movable.any():
        return Arrangements(options, starts)

    shard_loads = _shard_loads(catalog, choices, memory_weights)
    penalties = np.exp(np.minimum(_pinned_loads(catalog, shard_loads), _HIGHEST_EXPONENT))
    host_penalties = penalties[:, _HOST].reshape(len(options), hardware.hosts, -1)  # A view.

    sizes = np.where(is_movable, shard_loads.sum(2) * np.sqrt(catalog.shards[options]), -1)
    largest_first = np.argsort(-sizes, axis=1, kind="stable")[:, : is_movable.sum(1).max()]
    each = np.arange(len(options))
    for table in largest_first.T:
        option, added = options[each, table], shard_loads[each, table]
        start = _best_starts(catalog, option, (np.expm1(added)[:, None] @ penalties)[:, 0])
        moves = np.flatnonzero(is_movable[each, table])
        starts[moves, table[moves]] = start[moves]
        owner, _, rank = catalog.shards_of(option[moves], start[moves])
        choice = moves[owner]
        penalties[choice, :_HOST, rank] *= np.exp(added[choice, :_HOST])
        # The ranks of a host share its memory.
        hosts = choice * hardware.hosts + rank // hardware.local
        on_hosts = np.bincount(hosts, added[choice, _HOST], len(options) * hardware.hosts)
        loaded = np.flatnonzero(on_hosts)
        factors = np.exp(on_hosts[loaded, None] / hardware.local)
        host_penalties[np.divmod(loaded, hardware.hosts)] *= factors
    return Arrangements(options, starts)


def _shard_loads(catalog: OptionCatalog, choices: PricedChoices, memory_weights: Array) -> Array:
    """[choices, tables, loads]: what one shard adds to the exponent of its rank's penalty."""
    options, prices = choices
    exchange_ms = catalog.exchange_ms[options]
    loads = np.empty((*options.shape, len(_LOADS)))
    loads[..., _LOOKUP] = exchange_ms + catalog.lookup_ms[options]
    loads[..., _TRANSFER] = exchange_ms + catalog.likely_transfer_ms[options, prices]
    cache_bytes = catalog.slots[options, prices] * catalog.slot_bytes[options]
    loads[..., _HBM] = catalog.hbm_bytes[options] + cache_bytes
    loads[..., _HOST] = catalog.host_bytes[options]

    mean = (loads * catalog.shards[options][..., None]).sum(1) / catalog.problem.hardware.ranks
    # No rank can be less loaded than by one shard, however low the mean is.
    scale = np.maximum(np.maximum(mean, loads.max(1)), 1e-12)
    scale[:, [_LOOKUP, _TRANSFER]] = scale[:, [_LOOKUP, _TRANSFER]].max(1, keepdims=True)
    scale[:, [_HBM, _HOST]] /= memory_weights[:, None]
    return _STEEPNESS * loads / scale[:, None]


def _pinned_loads(catalog: OptionCatalog, shard_loads: Array) -> Array:
    """[choices, loads, ranks]: what the tables that are pinned to their ranks put on them."""
    hardware = catalog.problem.hardware
    loads = np.zeros((len(shard_loads), len(_LOADS), hardware.ranks))
    for table, constraint in enumerate(catalog.problem.constraints):
        if constraint.ranks:
            shards = np.bincount(constraint.ranks, minlength=hardware.ranks)
            loads += shard_loads[:, table, :, None] * shards
    by_host = loads[:, _HOST].reshape(len(loads), hardware.hosts, -1).mean(2)
    loads[:, _HOST] = np.repeat(by_host, hardware.local, axis=1)
    return loads


def _best_starts(catalog: OptionCatalog, options: Indices, rank_costs: Array) -> Indices:
    """For each option, the start of the run of ranks whose `rank_costs` add up to the least."""
    ranks, order = rank_costs.shape[1], catalog.order[options]
    if order.any():
        rank_costs = np.take_along_axis(rank_costs, catalog.orders[order], axis=1)
    places = rank_costs.argmin(1)
    wide = np.flatnonzero(catalog.shards[options] > 1)
    if len(wide):
        ends = np.minimum(np.arange(ranks) + catalog.shards[options[wide, None]], ranks)
        before = np.zeros((len(wide), ranks + 1))
        np.cumsum(rank_costs[wide], axis=1, out=before[:, 1:])
        sums = np.take_along_axis(before, ends, 1) - before[:, :-1]
        places[wide] = np.where(catalog.may_start(options[wide]), sums, np.inf).argmin(1)
    return order * ranks + places

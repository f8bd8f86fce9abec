"""Rough step times of many arrangements at many budgets, to tell which are worth a closer look."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from planners.model.popularity import Array
from planners.model.transfer import NS_PER_MS
from planners.search.catalog import PRICES, Arrangements, OptionCatalog

# A score is the slowest rank's time, plus this share of the mean rank's. So of two arrangements
# that are as fast, the one in which the other ranks waste less time is better.
MEAN_TIME_WEIGHT = 0.01
_CURVES_AT_ONCE = 512
# Lower bounds are sums in another order than the exact figures, so they may be this much above.
ROUNDING = 1 + 1e-9


class LowerBounds(NamedTuple):
    """For each arrangement, figures that no choice of cache sizes gets below."""

    hbm_bytes: Array  # On the fullest rank, for the tables alone.
    host_bytes: Array  # On the fullest host.
    step_ms: Array


class _Holdings:
    """The shards of some arrangements. A holder is one rank in one arrangement.

    Replicas are not listed one by one, as they are many and the same on all ranks.
    """

    def __init__(self, catalog: OptionCatalog, arrangements: Arrangements) -> None:
        self._catalog = catalog
        self.shape = (arrangements.size, catalog.problem.hardware.ranks)
        options, starts = arrangements
        is_replicated = catalog.replicated[options]
        replicas = np.nonzero(is_replicated)[0], options[is_replicated]
        shape = (arrangements.size, len(catalog.options))
        self._replicas = csr_array((np.ones(len(replicas[0])), replicas), shape)

        is_cut = ~is_replicated
        owner, self.place, rank = catalog.shards_of(options[is_cut], starts[is_cut])
        # Like `place`, these have an entry for each shard.
        self.option = options[is_cut][owner]
        self.holder = np.nonzero(is_cut)[0][owner] * self.shape[1] + rank

    def sum(self, figures: Array, weights: Array | float = 1) -> Array:
        """[arrangements, ranks]: the sums of a figure of the options, with each shard weighted."""
        sums = np.bincount(self.holder, figures[self.option] * weights, np.prod(self.shape))
        return sums.reshape(self.shape) + (self._replicas @ figures)[:, None]

    def matrix(self, weights: Array, shards: np.ndarray | slice = slice(None)) -> csr_array:
        """[holders, options]: the `weights` of these shards."""
        shape = (int(np.prod(self.shape)), len(self._catalog.options))
        return csr_array((weights, (self.holder[shards], self.option[shards])), shape)

    def issue_ms(self) -> Array:
        """[arrangements, ranks]: each overhead counts once, however many shards incur it."""

        def overheads_ms(held: csr_array) -> Array:
            return (held @ self._catalog.incurs).sign() @ self._catalog.overhead_ms

        of_shards = overheads_ms(self.matrix(np.ones(len(self.option))))
        return of_shards.reshape(self.shape) + overheads_ms(self._replicas)[:, None]

    def fullest_host(self, host_bytes: Array) -> Array:
        """The most of `host_bytes`, which is [arrangements, ranks], on any one host."""
        local = self._catalog.problem.hardware.local
        return host_bytes.reshape(len(host_bytes), -1, local).sum(2).max(1)


class Scores:
    """Arrangements as curves of time against memory, one for each rank.

    It takes every shard to be as large as its table's first, and lets each rank size its caches
    alone, although the shards of one table must all cache the same share of their rows.
    """

    def __init__(self, catalog: OptionCatalog, arrangements: Arrangements) -> None:
        problem, holdings = catalog.problem, _Holdings(catalog, arrangements)
        host_bytes = holdings.sum(catalog.host_bytes)
        self.host_bytes = holdings.fullest_host(host_bytes)

        on_host = catalog.on_host[holdings.option]
        cached = holdings.matrix(np.ones(on_host.sum()), on_host)
        slot_bytes = holdings.matrix(_widest_slots(catalog, holdings, on_host), on_host)

        def by_price(matrix: csr_array, figures: Array) -> Array:
            """[arrangements, ranks, prices], from the highest price, so that memory grows."""
            return (matrix @ figures).reshape(*holdings.shape, len(PRICES))[..., ::-1]

        scan_ms = by_price(cached, catalog.slots) * (problem.hardware.costs.slot_ns / NS_PER_MS)
        transfer_ms = catalog.transfer_ms(
            by_price(cached, catalog.near_transfer_ms),
            by_price(cached, catalog.far_transfer_ms),
            host_bytes[..., None],
        )
        issue_ms = np.broadcast_to(holdings.issue_ms()[..., None], scan_ms.shape)
        lookup_ms = holdings.sum(catalog.lookup_ms)[..., None] + scan_ms
        # This is [paths, arrangements, ranks, prices]. A matrix product would wake a thread on each
        # core for it.
        parts = [issue_ms, lookup_ms, transfer_ms]
        self._path_ms = np.einsum("pq,q...->p...", problem.path_weights, parts)
        self._path_ms += holdings.sum(catalog.exchange_ms)[..., None]
        # A rank need not use all of its memory.
        self.rank_ms = np.minimum.accumulate(self._path_ms.max(0), 2)
        self.rank_hbm = holdings.sum(catalog.hbm_bytes)[..., None] + by_price(
            slot_bytes, catalog.slots
        )
        self.least_hbm_bytes = self.rank_hbm[..., 0].max(1)
        self.most_hbm_bytes = self.rank_hbm[..., -1].max(1)

    def at(self, rooms: Array) -> Array:
        """[arrangements, rooms]: the score with that much HBM for tables, or infinity."""
        count, ranks, _ = self.rank_ms.shape
        step = max(1, _CURVES_AT_ONCE // ranks)
        parts = (self._scores(slice(first, first + step), rooms) for first in range(0, count, step))
        return np.where(rooms >= self.least_hbm_bytes[:, None], np.concatenate([*parts]), np.inf)

    def _scores(self, arrangements: slice, rooms: Array) -> Array:
        rank_hbm, rank_ms = self.rank_hbm[arrangements], self.rank_ms[arrangements]
        # All curves are laid end to end, so that one interpolation reads them all.
        lowest, highest = rank_hbm[..., :1], rank_hbm[..., -1:]
        offsets = 2.0 * np.arange(lowest.size).reshape(lowest.shape)
        scale = 1 / np.maximum(highest, 1)
        points = offsets + scale * np.minimum(np.maximum(rooms, lowest), highest)
        position = np.interp(points, (offsets + scale * rank_hbm).ravel(), np.arange(rank_hbm.size))
        below = position.astype(int)
        beyond = position - below
        # Paths are read one by one, as the longest may change between two sizes.
        ms = np.zeros_like(position)
        for path_ms in self._path_ms[:, arrangements].reshape(len(self._path_ms), -1):
            np.maximum(ms, path_ms[below] + beyond * np.diff(path_ms, append=0)[below], out=ms)
        np.minimum(ms, rank_ms.ravel()[below], out=ms)
        return ms.max(1) + MEAN_TIME_WEIGHT * ms.mean(1)


def lower_bounds(catalog: OptionCatalog, arrangements: Arrangements) -> LowerBounds:
    """What the arrangements take without their caches' slots and transfers."""
    holdings = _Holdings(catalog, arrangements)
    # A short shard costs at least its rows' share of what a full one does.
    shards_before = holdings.place % catalog.group_size[holdings.option]
    fill = np.clip(catalog.full_shards[holdings.option] - shards_before, 0, 1)
    lookup_ms = holdings.sum(catalog.lookup_ms, fill)
    step_ms = catalog.problem.overlapped_ms(holdings.issue_ms(), lookup_ms, 0 * lookup_ms)
    return LowerBounds(
        hbm_bytes=holdings.sum(catalog.hbm_bytes, fill).max(1),
        host_bytes=holdings.fullest_host(holdings.sum(catalog.host_bytes, fill)),
        step_ms=(step_ms + holdings.sum(catalog.exchange_ms, fill)).max(1),
    )


def _widest_slots(catalog: OptionCatalog, holdings: _Holdings, on_host: np.ndarray) -> Array:
    """For each shard in host memory, the size of its cache's slots, which the widest row sets."""
    option = holdings.option[on_host]
    keys = holdings.holder[on_host] * (catalog.module.max() + 1) + catalog.module[option]
    caches, cache = np.unique(keys, return_inverse=True)
    widest = np.zeros(len(caches))
    np.maximum.at(widest, cache, catalog.slot_bytes[option].astype(float))
    return widest[cache]

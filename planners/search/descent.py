"""Moving one table at a time to where it best suits some targets of time and memory."""

import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from planners.model.popularity import Array, Indices
from planners.model.transfer import NS_PER_MS
from planners.search.catalog import PRICES, Arrangements, OptionCatalog

# Past this exponent a penalty grows in a straight line, so that it stays finite.
_HIGHEST_EXPONENT = 60
# A cache may take its size at the target's price, or at one that is this many of `PRICES` higher.
_MARKUPS = np.array([0, 3, len(PRICES)])


class LoadTargets(NamedTuple):
    """What each of several arrangements should keep within. Any but the price may be infinite."""

    step_ms: Array
    hbm_bytes: Array  # On each rank, for the tables alone.
    host_bytes: Array  # On each host.
    cache_prices: Indices  # The index of the price that sets the sizes of caches.


class _Places(NamedTuple):
    """Every place that a table can take. A variant is an option with one of the markups."""

    options: Indices  # [variants], counted from the table's first option.
    markups: Indices  # [variants]
    variant: Indices  # [places]
    start: Indices  # [places]
    on_ranks: csr_array  # [places, variants * ranks]: the number of shards.
    on_hosts: csr_array  # [places, hosts]: the same.


def descent_work(catalog: OptionCatalog) -> int:
    """About what one arrangement's descent costs, in units of one option on one rank."""
    return len(catalog.options) * catalog.problem.hardware.ranks


class Descent:
    """Improves many arrangements at once, each towards targets of its own."""

    def __init__(self, catalog: OptionCatalog) -> None:
        self._catalog = catalog
        size = catalog.shards * (catalog.hbm_bytes + catalog.host_bytes)
        ms = catalog.shards * (catalog.lookup_ms + catalog.exchange_ms)
        size, ms = (np.minimum.reduceat(each, catalog.first_options) for each in (size, ms))
        largest_first = np.argsort(-(size / size.sum() + ms / (ms.sum() + 1e-12)), kind="stable")
        self._places: dict[int, _Places] = {}
        # Tables with the same layouts have the same places, which are large on many ranks.
        by_kind: dict[Hashable, _Places] = {}
        for table in largest_first.tolist():
            options = (catalog.options[each] for each in catalog.options_of(table))
            layouts = ((o.shards.layout, o.placement, o.has_free_cache) for o in options)
            kind = (catalog.pinned_starts[table], *layouts)
            if kind not in by_kind:
                by_kind[kind] = _places_of(catalog, table)
            self._places[table] = by_kind[kind]

    def run(
        self, parents: Arrangements, targets: LoadTargets, steepnesses: Iterable[int]
    ) -> Arrangements:
        """What becomes of `parents` when each table in turn goes where it adds least penalty.

        A load's penalty is the exponential of the share by which it passes its target, times a
        steepness. The tables are gone through once for each of `steepnesses`. A low one lets large
        tables push others aside, and a high one evens out what is left.
        """
        options, starts = parents.options.copy(), parents.starts.copy()
        prices = np.repeat(targets.cache_prices[:, None], options.shape[1], axis=1)
        loads = _Loads(self._catalog, targets)
        for table in self._places:
            loads.add(options[:, table], starts[:, table], prices[:, table])
        for steepness, (table, places) in itertools.product(steepnesses, self._places.items()):
            loads.add(options[:, table], starts[:, table], prices[:, table], sign=-1)
            variants = self._catalog.first_options[table] + places.options
            variant_prices = targets.cache_prices + places.markups[:, None]
            variant_prices = np.minimum(variant_prices, len(PRICES) - 1)
            penalties = loads.rank_penalties(places, variants, variant_prices, steepness)
            place = (penalties + loads.host_penalties(places, variants, steepness)).argmin(0)
            variant = places.variant[place]
            options[:, table], starts[:, table] = variants[variant], places.start[place]
            prices[:, table] = variant_prices[variant, np.arange(parents.size)]
            loads.add(options[:, table], starts[:, table], prices[:, table])
        return Arrangements(options, starts)


class _Loads:
    """The time and memory of the ranks and hosts. The last axis of each is the arrangement.

    As in `Scores`, every shard is taken to be as large as its table's first.
    """

    def __init__(self, catalog: OptionCatalog, targets: LoadTargets) -> None:
        self._catalog, self._targets = catalog, targets
        hardware, count = catalog.problem.hardware, len(targets.step_ms)
        self._path_ms = np.zeros((len(catalog.problem.path_weights), hardware.ranks, count))
        self._hbm = np.zeros((hardware.ranks, count))
        self._host = np.zeros((hardware.hosts, count))
        self._incurs = catalog.incurs.toarray()
        # For each overhead, the number of shards that incur it.
        self._users = np.zeros((len(catalog.overhead_ms), hardware.ranks, count))

    def _shard_loads(self, options: Indices, prices: Indices) -> tuple[Array, Array]:
        """One shard's time on each path, which is the first axis, and its HBM."""
        catalog, problem = self._catalog, self._catalog.problem
        slots = catalog.slots[options, prices]
        scan_ms = slots * (problem.hardware.costs.slot_ns / NS_PER_MS)
        path_ms = catalog.exchange_ms[options] + (
            np.multiply.outer(problem.path_weights[:, 1], catalog.lookup_ms[options] + scan_ms)
            + np.multiply.outer(
                problem.path_weights[:, 2], catalog.likely_transfer_ms[options, prices]
            )
        )
        return path_ms, catalog.hbm_bytes[options] + slots * catalog.slot_bytes[options]

    def add(self, options: Indices, starts: Indices, prices: Indices, sign: int = 1) -> None:
        """Put one table on its ranks in each arrangement, or with a `sign` of -1 take it off."""
        catalog, count = self._catalog, len(options)
        owner, _, rank = catalog.shards_of(options, starts)
        shards = sign * np.bincount(rank * count + owner, minlength=self._hbm.size)
        shards = shards.reshape(self._hbm.shape).astype(float)
        path_ms, hbm = self._shard_loads(options, prices)
        self._path_ms += path_ms[:, None] * shards
        self._hbm += hbm * shards
        on_hosts = shards.reshape(len(self._host), -1, count).sum(1)
        self._host += catalog.host_bytes[options] * on_hosts
        self._users += self._incurs[options].T[:, None] * shards

    def rank_penalties(
        self, places: _Places, variants: Indices, prices: Indices, steepness: int
    ) -> Array:
        """[places, arrangements]: what a table adds to the penalties for time and for HBM."""
        catalog, issue_weights = self._catalog, self._catalog.problem.path_weights[:, 0]
        # A rank pays for an overhead once, whether its other tables incur it or this one does.
        is_paid = (self._users > 0).reshape(len(self._users), -1)
        issue_ms = (catalog.overhead_ms @ is_paid).reshape(self._hbm.shape)
        added_issue_ms = (self._incurs[variants] * catalog.overhead_ms) @ ~is_paid
        added_issue_ms = added_issue_ms.reshape(-1, *self._hbm.shape)
        path_ms = self._path_ms + issue_weights[:, None, None] * issue_ms
        added_ms, added_hbm = self._shard_loads(variants[:, None], prices)

        # These are [variants, ranks, arrangements].
        step_ms = np.zeros_like(added_issue_ms)
        for before, added, weight in zip(path_ms, added_ms, issue_weights, strict=True):
            np.maximum(step_ms, before + added[:, None] + weight * added_issue_ms, out=step_ms)
        hbm = self._hbm + added_hbm[:, None]
        by_rank = _rise(path_ms.max(0), step_ms, self._targets.step_ms, steepness)
        by_rank += _rise(self._hbm, hbm, self._targets.hbm_bytes, steepness)
        return places.on_ranks @ by_rank.reshape(-1, by_rank.shape[-1])

    def host_penalties(self, places: _Places, variants: Indices, steepness: int) -> Array:
        """The same for host memory. A host counts for as much as all of its ranks."""
        on_hosts = places.on_hosts
        shard_bytes = self._catalog.host_bytes[variants[places.variant]]
        added = on_hosts.data * np.repeat(shard_bytes, np.diff(on_hosts.indptr))
        before = self._host[on_hosts.indices]
        by_host = _rise(before, before + added[:, None], self._targets.host_bytes, steepness)
        return self._catalog.problem.hardware.local * np.add.reduceat(by_host, on_hosts.indptr[:-1])


def _rise(before: Array, after: Array, target: Array, steepness: int) -> Array:
    """How much a load's penalty grows."""

    def penalty(load: Array) -> Array:
        exponent = load * (steepness / target) - steepness
        capped = np.minimum(exponent, _HIGHEST_EXPONENT)
        exponent -= capped
        exponent += 1
        return np.multiply(np.exp(capped, out=capped), exponent, out=capped)

    return penalty(after) - penalty(before)


def _places_of(catalog: OptionCatalog, table: int) -> _Places:
    hardware = catalog.problem.hardware
    own = catalog.options_of(table)
    markups = [_MARKUPS if catalog.options[each].has_free_cache else _MARKUPS[:1] for each in own]
    options = np.repeat(own, [len(each) for each in markups])
    if catalog.pinned_starts[table] >= 0:
        variant = np.arange(len(options))
        start = np.full(len(options), catalog.pinned_starts[table])
    else:
        variant, first_place = np.nonzero(catalog.may_start(options))
        start = catalog.order[options[variant]] * hardware.ranks + first_place

    place, _, rank = catalog.shards_of(options[variant], start)
    on_ranks = csr_array(
        (np.ones(len(place)), (place, variant[place] * hardware.ranks + rank)),
        shape=(len(start), len(options) * hardware.ranks),
    )
    on_hosts = csr_array(
        (np.ones(len(place)), (place, rank // hardware.local)), shape=(len(start), hardware.hosts)
    )
    return _Places(options - own[0], np.concatenate(markups), variant, start, on_ranks, on_hosts)

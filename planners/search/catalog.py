"""All options of all tables as arrays, so that many arrangements can be worked on at once."""

import copy
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from planners.model.cost import Shards
from planners.model.popularity import Array, Indices
from planners.model.problem import Problem
from planners.model.traffic import CACHE_FRACTIONS, MissCurve
from planners.model.transfer import NS_PER_MS, HostShards, cubed, untranslated_share
from planners.search.options import Candidate, options_of

# Prices of device memory, in milliseconds per byte. At the first it is free, and at the last no
# saving of time is worth a byte.
PRICES: Array = np.concatenate([[0], 2.0 ** np.arange(-46, -18), 2.0 ** np.arange(-18, 1, 6)])
# Transfers are worked out with no host tables on the rank and with endless ones.
_HOST_BYTES_TRIED = np.array([0, np.inf])[:, None, None]


class Arrangements(NamedTuple):
    """Ways to place all tables, with cache sizes left open. Both are [arrangements, tables]."""

    options: Indices  # Each table's option in the catalog.
    starts: Indices  # Where the ranks of its shards start in the catalog's `rank_list`.

    @property
    def size(self) -> int:
        return len(self.options)

    def take(self, which: Indices | slice | list[int]) -> "Arrangements":
        return Arrangements(self.options[which], self.starts[which])

    @classmethod
    def distinct(cls, parts: Iterable["Arrangements"]) -> "Arrangements":
        """All of `parts` in their order, without repeats."""
        joined = cls(*map(np.concatenate, zip(*parts, strict=True)))
        first: dict[bytes, int] = {}
        for index, row in enumerate(np.hstack(joined)):
            first.setdefault(row.tobytes(), index)
        return joined.take(list(first.values()))


class ShardList(NamedTuple):
    """The shards of several placed options. Each array has an entry for each shard."""

    owner: Indices  # Which of the options it belongs to.
    place: Indices  # Its number among that option's shards.
    rank: Indices


class OptionCatalog:
    """The options of a problem, numbered table by table, with the costs of their largest shards.

    Arrays have one entry per option, or are [options, prices] if they depend on the size of the
    cache. At each of `PRICES`, a cache has the size at which it costs least.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        by_table = options_of(problem)
        self.options = [option for each in by_table for option in each]
        self.option_counts = np.array([len(each) for each in by_table])
        self.first_options = np.cumsum(self.option_counts) - self.option_counts
        self.table = np.repeat(np.arange(len(by_table)), self.option_counts)
        largest = [option.shards.largest() for option in self.options]
        self._tabulate_shapes(largest)
        self._tabulate_costs(largest)
        self._tabulate_prefetch(largest)
        self._list_ranks()

    def at_depth(self, problem: Problem) -> "OptionCatalog":
        """The catalog of a problem that differs from this one's in its prefetch alone."""
        other = copy.copy(self)
        other.problem = problem
        other.options = [option for each in options_of(problem) for option in each]
        other._tabulate_prefetch([option.shards.largest() for option in other.options])
        return other

    def candidates(self, arrangements: Arrangements, index: int) -> list[Candidate]:
        """One arrangement, as each table's option and ranks."""
        options, starts = arrangements.options[index], arrangements.starts[index]
        ranks, ends = self.rank_list.tolist(), starts + self.shards[options]
        return [
            Candidate(self.options[option], tuple(ranks[start:end]))
            for option, start, end in zip(options, starts, ends, strict=True)
        ]

    def options_of(self, table: int) -> Indices:
        return self.first_options[table] + np.arange(self.option_counts[table])

    def shards_of(self, options: Indices, starts: Indices) -> ShardList:
        """All shards of `options`, which is flat, as is `starts`."""
        counts = self.shards[options]
        owner = np.repeat(np.arange(len(options)), counts)
        place = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
        return ShardList(owner, place, self.rank_list[starts[owner] + place])

    def holds(self, options: Indices, starts: Indices, ranks: Indices) -> NDArray[np.bool_]:
        """Whether options that are not pinned have a shard on `ranks`. The arguments broadcast."""
        order = self.order[options]
        shard = order * self.problem.hardware.ranks + self.places[order, ranks] - starts
        return (shard >= 0) & (shard < self.shards[options])

    def may_start(self, options: Indices) -> NDArray[np.bool_]:
        """[options, ranks]: the places in its order of ranks at which an option may start."""
        return self._starts_by_shape[self._shape[options]]

    def transfer_ms(self, near_ms: Array, far_ms: Array, rank_host_bytes: Array | float) -> Array:
        """The time of transfers, between those with no address to translate and with all."""
        share = untranslated_share(rank_host_bytes, self.problem.hardware.costs)
        near_cubed = cubed(near_ms)
        return np.cbrt(near_cubed + share**3 * (cubed(far_ms) - near_cubed))

    def _tabulate_shapes(self, largest: list[Shards]) -> None:
        hardware = self.problem.hardware
        layouts = [shards.layout for shards in largest]
        self.sharding = np.array([layout.sharding for layout in layouts])
        self.replicated = self.sharding == "data_parallel"
        self.shards = np.array([layout.shards for layout in layouts])
        self.pieces = np.where(self.replicated, 1, self.shards)  # What the table is cut into.
        self.group_size = np.array([layout.group_size for layout in layouts])
        groups = np.array([layout.groups_per_domain(hardware) for layout in layouts])
        self.domain_size = groups * self.group_size  # In ranks.
        self._tabulate_starts()
        self.on_host = np.array([shards.on_host for shards in largest])
        # The options of one layout in device and in host memory are neighbours, if both exist.
        self.in_other_memory = np.arange(len(largest))
        pairs = np.flatnonzero(np.diff(_numbered(zip(self.table, layouts, strict=True))) == 0)
        self.in_other_memory[pairs], self.in_other_memory[pairs + 1] = pairs + 1, pairs
        self.module = _numbered(shards.module for shards in largest)
        self.rows = np.array([shards.rows for shards in largest])
        # The rows of a group of ranks, in full shards. Its last shards may be short or empty.
        table_rows = np.array([table.rows for table in self.problem.tables])[self.table]
        self.full_shards = table_rows / self.rows

    def _tabulate_starts(self) -> None:
        shapes = np.column_stack([self.shards, self.group_size, self.domain_size])
        distinct, numbers = np.unique(shapes, axis=0, return_inverse=True)
        self._shape = numbers.ravel()
        shards, group_size, domain_size = distinct.T[..., None]
        place = np.arange(self.problem.hardware.ranks)
        ends_in_domain = place % domain_size + shards <= domain_size
        self._starts_by_shape: NDArray[np.bool_] = (place % group_size == 0) & ends_in_domain

    def _tabulate_costs(self, largest: list[Shards]) -> None:
        self.lookup_ms = np.array([shards.lookup_ms for shards in largest])
        self.exchange_ms = np.array([shards.exchange_ms for shards in largest])
        self._table_bytes = np.array([shards.table_bytes for shards in largest])
        self.host_bytes = np.array([shards.host_bytes for shards in largest])
        self.slot_bytes = np.array([shards.slot_bytes for shards in largest]) * self.on_host

    def _tabulate_prefetch(self, largest: list[Shards]) -> None:
        """All that depends on the depth of the prefetch."""
        batch_bytes = np.array([shards.batch_bytes for shards in largest])
        self.hbm_bytes = self._table_bytes + batch_bytes  # Without slots.
        overheads = [overhead for shards in largest for overhead in shards.overheads]
        counts = [len(shards.overheads) for shards in largest]
        users = np.repeat(np.arange(len(largest)), counts)
        # This is [options, overheads], and 1 where the option incurs the overhead.
        self.incurs = csr_array((np.ones(len(users)), (users, _numbered(overheads))))
        self.overhead_ms = np.array([overhead.ms for overhead in dict.fromkeys(overheads)])
        self._tabulate_caches(largest)

    def _tabulate_caches(self, largest: list[Shards]) -> None:
        problem, on_host = self.problem, np.flatnonzero(self.on_host)
        ranks = problem.hardware.ranks
        pairs = zip(problem.tables, problem.constraints, strict=True)
        uvm_rows = sum(table.rows for table, pins in pairs if pins.placements == ("uvm",)) / ranks
        # These are [host options, cache sizes]. An option with one size repeats it.
        fractions = np.zeros((len(on_host), len(CACHE_FRACTIONS)))
        for row, option in enumerate(on_host):
            fractions[row] = self.options[option].cache_fractions(uvm_rows)
        slots = fractions * self.rows[on_host, None]
        near_ms, far_ms = HostShards.stacked([largest[i].host_shards for i in on_host]).transfer_ms(
            self._missed(on_host, fractions),
            fractions,
            _HOST_BYTES_TRIED,
            problem.training.cache_policy,
            problem.hardware.costs,
        )

        # It is not yet known how much will be in host memory, so sizes are chosen for the most.
        ms = self.transfer_ms(near_ms, far_ms, problem.most_host_bytes() / ranks)
        cost_ms = ms + slots * problem.hardware.costs.slot_ns / NS_PER_MS
        cache_bytes = slots * self.slot_bytes[on_host, None]
        sizes = np.stack([(cost_ms + price * cache_bytes).argmin(1) for price in PRICES], axis=1)

        def by_price(by_size: Array) -> Array:
            figures = np.zeros((len(self.options), len(PRICES)))
            figures[on_host] = np.take_along_axis(by_size, sizes, axis=1)
            return figures

        self.slots = by_price(slots)
        self.near_transfer_ms, self.far_transfer_ms = by_price(near_ms), by_price(far_ms)
        self.likely_transfer_ms = by_price(ms)
        self.least_hbm_bytes = self.hbm_bytes + self.slots[:, -1] * self.slot_bytes

    def _missed(self, options: Indices, fractions: Array) -> MissCurve:
        """What the largest shards of `options` miss, with caches of these shares of their rows."""
        curves = np.zeros((len(MissCurve._fields), *fractions.shape))
        tables, firsts = np.unique(self.table[options], return_index=True)
        for table, (first, end) in zip(tables, pairwise([*firsts, len(options)]), strict=True):
            traffic = self.problem.traffic[table]
            curves[:, first:end] = traffic.interpolated_miss_curve(fractions[first:end])
        return MissCurve(*curves).of_shards(1 / self.full_shards[options, None])

    def _list_ranks(self) -> None:
        """List the ranks in two orders, of which an option takes a run, and then the pinned ones.

        The second order goes from host to host. It is for column shards in host memory, which
        would otherwise all load one host.
        """
        hardware = self.problem.hardware
        in_order = np.arange(hardware.ranks)
        self.orders = np.array([in_order, in_order.reshape(-1, hardware.local).T.ravel()])
        self.places = np.argsort(self.orders)  # [orders, ranks]: where each rank is in the order.
        self.order = (self.on_host & (self.sharding == "column_wise")).astype(int)
        ranks = self.orders.ravel().tolist()
        self.pinned_starts = np.full(len(self.problem.tables), -1)
        for table, constraint in enumerate(self.problem.constraints):
            if constraint.ranks:
                self.pinned_starts[table] = len(ranks)
                ranks += constraint.ranks
        self.rank_list = np.array(ranks)


def _numbered(keys: Iterable[Hashable]) -> Indices:
    """For each key, its place among the different keys."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

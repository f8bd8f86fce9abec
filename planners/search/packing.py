"""Laying out more tables than the integer program can take: price memory, then pack."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from planners.hardware import Hardware
from planners.model.cost import ModuleKey
from planners.model.popularity import Array
from planners.model.problem import Problem
from planners.search.loads import USABLE_SHARE, RankLoads, SizedOption
from planners.search.options import Candidate, Option

# The cost of an option that has a shard too large for any rank.
_PROHIBITIVE_MS = 1e9
# Prices aim to use this share of host memory, as shards never fill the hosts evenly.
_HOST_FILL = 0.97
# A price is found by bisection between these powers of ten, in milliseconds per byte.
_LOWEST_PRICE_EXPONENT, _HIGHEST_PRICE_EXPONENT = -15.0, -1.0
_BISECTIONS = 12


class PackingGoal(NamedTuple):
    """What one packing aims at. Different goals give different plans to choose among."""

    hbm_fill: float
    """The share of all ranks' HBM to use."""
    max_shard_share: float
    """The share of a rank's time and memory past which a table had better be split."""


class _PricedCosts(NamedTuple):
    """The cost of each option in milliseconds, with memory charged at a price."""

    ms: Array  # [tables, options]
    hbm_price: float


class Packer:
    """Packs tables greedily, largest first, with memory at the price that clears its budget.

    Its arrays are [tables, sized options]. A table with fewer options repeats its last one.
    """

    def __init__(
        self,
        problem: Problem,
        options: Sequence[Sequence[Option]],
        slot_bytes: Mapping[ModuleKey, int],
    ) -> None:
        self._problem = problem
        self._options = [list(_at_each_size(each, slot_bytes)) for each in options]
        self._ms = self._tabulate(lambda sized: sized.ms.sum())
        self._hbm = self._tabulate(lambda sized: sized.hbm_bytes.sum())
        self._host = self._tabulate(lambda sized: sized.option.shards.host_bytes.sum())
        self._largest_shard_ms = self._tabulate(lambda sized: sized.ms[0])
        self._largest_shard_hbm = self._tabulate(lambda sized: sized.hbm_bytes[0])

    def pack(self, budgets: Hardware, goal: PackingGoal) -> list[Candidate] | None:
        """A candidate for each table, or None if one of them finds no room."""
        room = (budgets.hbm - self._problem.reserved_bytes) * USABLE_SHARE
        if room <= 0:
            return None
        costs = self._costs(budgets, room, goal)
        target_ms = self._mean_rank_ms(costs, budgets)
        loads = RankLoads(budgets, room, target_ms, hbm_is_scarce=costs.hbm_price > 0)

        time_shares = _at_cheapest(self._largest_shard_ms, costs.ms) / target_ms
        memory_shares = _at_cheapest(self._largest_shard_hbm, costs.ms) / room
        largest_first = np.argsort(-(time_shares + memory_shares), kind="stable")
        packed = {}
        for table in largest_first.tolist():
            options = self._options[table]
            option_costs = costs.ms[table, : len(options)]
            pinned_ranks = self._problem.constraints[table].ranks
            while not (assignment := loads.cheapest(options, option_costs, pinned_ranks)):
                if not loads.shrink_caches():
                    return None
            loads.add(assignment)
            packed[table] = Candidate(table, assignment.sized.option, tuple(assignment.ranks))
        return [packed[table] for table in sorted(packed)]

    def _tabulate(self, figure: Callable[[SizedOption], float]) -> Array:
        table = np.empty((len(self._options), max(map(len, self._options))))
        for row, options in zip(table, self._options, strict=True):
            row[: len(options)] = [figure(sized) for sized in options]
            row[len(options) :] = row[len(options) - 1]
        return table

    def _costs(self, budgets: Hardware, room: float, goal: PackingGoal) -> _PricedCosts:
        """Each option's time, with charges for its memory and for shards too large to balance.

        What a shard takes beyond the goal's share of a rank, or beyond an even share of its table,
        is charged as if every rank had to provide it.
        """
        ranks = budgets.ranks
        hbm_limit = goal.hbm_fill * room * ranks
        host_limit = _HOST_FILL * budgets.host * ranks / budgets.local
        allowed_hbm = np.maximum(goal.max_shard_share * room, self._hbm / ranks + 1)
        hbm = self._hbm + ranks * np.maximum(self._largest_shard_hbm - allowed_hbm, 0)
        ms = self._ms + _PROHIBITIVE_MS * (self._largest_shard_hbm > room)

        # A shard's allowed time depends on the length of a step, which a first pricing gives.
        step_ms = self._mean_rank_ms(self._priced(ms, hbm, hbm_limit, host_limit), budgets)
        allowed_ms = np.maximum(goal.max_shard_share * step_ms, self._ms / ranks)
        ms += ranks * np.maximum(self._largest_shard_ms - allowed_ms, 0)
        return self._priced(ms, hbm, hbm_limit, host_limit)

    def _priced(self, ms: Array, hbm: Array, hbm_limit: float, host_limit: float) -> _PricedCosts:
        """`ms` plus memory, at the least prices at which the cheapest options keep both limits."""

        def at_host_price(host_price: float) -> _PricedCosts:
            with_host = ms + host_price * self._host

            def keeps_hbm_limit(price: float) -> bool:
                return _at_cheapest(self._hbm, with_host + price * hbm).sum() <= hbm_limit

            hbm_price = _least_price(keeps_hbm_limit)
            return _PricedCosts(with_host + hbm_price * hbm, hbm_price)

        def keeps_host_limit(price: float) -> bool:
            return _at_cheapest(self._host, at_host_price(price).ms).sum() <= host_limit

        return at_host_price(_least_price(keeps_host_limit))

    def _mean_rank_ms(self, costs: _PricedCosts, budgets: Hardware) -> float:
        """A rank's time if the cheapest options balanced perfectly. It is never quite 0."""
        return _at_cheapest(self._ms, costs.ms).sum() / budgets.ranks + 1e-9


def _at_each_size(
    options: Sequence[Option], slot_bytes: Mapping[ModuleKey, int]
) -> Iterator[SizedOption]:
    for option in options:
        shards = option.shards
        ms = shards.lookup_ms + shards.exchange_ms + option.transfer_ms + option.scan_ms
        hbm = option.hbm_bytes(slot_bytes.get(shards.module, 0))
        for size in range(len(ms)):
            yield SizedOption(option, ms[size], hbm[size], least_hbm_bytes=hbm[0])


def _at_cheapest(figure: Array, costs: Array) -> Array:
    """Each table's `figure` at its cheapest option."""
    return figure[np.arange(len(costs)), costs.argmin(1)]


def _least_price(is_enough: Callable[[float], bool]) -> float:
    """The least price that is enough, in milliseconds per byte."""
    if is_enough(0):
        return 0
    low, high = _LOWEST_PRICE_EXPONENT, _HIGHEST_PRICE_EXPONENT
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if is_enough(10**middle):
            high = middle
        else:
            low = middle
    return 10**high

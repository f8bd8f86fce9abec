"""Sharing out the spare HBM among the caches of one arrangement, as a linear program."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from planners.hardware import Hardware
from planners.model.cost import ModuleKey
from planners.model.estimate import Choice, ShardSums, estimate, issue_ms_by_rank
from planners.model.memory import cache_slots, staging_slots
from planners.model.popularity import Array
from planners.model.problem import Problem
from planners.model.transfer import NS_PER_MS
from planners.search.options import Candidate, mixes_pinned_and_free
from planners.search.scoring import MEAN_TIME_WEIGHT
from planners.search.solution import Solution
from planners.search.solver import LinearProgram

# This share of the spare HBM is left free, because the solver keeps its constraints only nearly.
_MARGIN = 1e-5
_FRACTION_DIGITS = 4
# A program is corrected this many times at most, or until its step changes by less than this share.
_CORRECTIONS, _SETTLED = 4, 5e-4


class _Cache(NamedTuple):
    """What one table may add to the caches of its ranks. Arrays are [cache sizes, shards]."""

    ranks: list[int]
    fractions: Array  # [cache sizes]
    slots: Array
    slot_bytes: Array  # [shards]


class CacheSizer:
    """One arrangement: the memory that it needs, and its best cache sizes in any more."""

    def __init__(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        self.candidates = list(candidates)
        self._problem = problem
        hardware = problem.hardware
        self._by_rank = ShardSums((candidate.ranks for candidate in candidates), hardware.ranks)
        self._shards = [candidate.option.shards for candidate in candidates]
        self._host_bytes = self._by_rank(shards.host_bytes for shards in self._shards)
        self._least_hbm = self._by_rank(shards.hbm_bytes for shards in self._shards)
        self._least_hbm += problem.reserved_bytes

        self._caches: dict[int, _Cache] = {}
        modules: dict[ModuleKey, list[int]] = defaultdict(list)
        for table, shards in enumerate(self._shards):
            if shards.on_host:
                modules[shards.module].append(table)
        for tables in modules.values():
            self._add_caches(tables)

    def fits(self, budgets: Hardware) -> bool:
        """Whether the tables fit with their smallest caches."""
        host_bytes = self._host_bytes.reshape(-1, budgets.local).sum(1)
        return self._least_hbm.max() <= budgets.hbm and host_bytes.max() <= budgets.host

    def solve(self, budgets: Hardware) -> Solution:
        """The arrangement with the cache sizes that make its slowest rank fastest.

        The program takes each table to have its own cache. A table whose size is pinned in truth
        takes slots from its neighbours, or leaves them some. So with such tables the program is
        run again, corrected by what the shared caches were predicted to move.
        """
        spare_bytes = budgets.hbm - self._least_hbm
        best = latest = self._solution(spare_bytes, np.zeros_like(spare_bytes))
        if not mixes_pinned_and_free(candidate.option for candidate in self.candidates):
            return best
        for _ in range(_CORRECTIONS):
            latest = self._solution(spare_bytes, self._transfer_error_ms(latest))
            gain = 1 - latest.step_ms / best.step_ms
            best = latest if gain > 0 else best
            if abs(gain) < _SETTLED:
                break
        return best

    def _solution(self, spare_bytes: Array, added_transfer_ms: Array) -> Solution:
        fractions = self._best_fractions(spare_bytes, added_transfer_ms)
        choices = [
            Choice(option.shards, ranks, option.placement, fractions.get(t, option.pinned_fraction))
            for t, (option, ranks) in enumerate(self.candidates)
        ]
        return Solution(self.candidates, choices, estimate(self._problem, choices))

    def _transfer_error_ms(self, solution: Solution) -> Array:
        """By rank, how much longer transfers take with shared caches than with one per table."""
        error_ms = np.array([rank.transfer_ms for rank in solution.estimate.ranks])
        for table, cache in self._caches.items():
            fraction = solution.choices[table].cache_fraction or cache.fractions[0]
            np.subtract.at(error_ms, cache.ranks, self._transfer_ms(table, np.array([fraction]))[0])
        return error_ms

    def _transfer_ms(self, table: int, fractions: Array) -> Array:
        """[cache sizes, shards]: the time of transfers, if the table has a cache of its own."""
        shards, sizes = self._shards[table], fractions[:, None]
        missed = shards.traffic.interpolated_miss_curve(sizes).of_shards(shards.row_share)
        return shards.transfer_ms(missed, sizes, self._host_bytes[self._caches[table].ranks])

    def _add_caches(self, tables: list[int]) -> None:
        """Note the cache sizes of one module's host tables, and charge for the smallest."""
        slot_bytes, uvm_rows = np.zeros((2, self._problem.hardware.ranks))
        for table in tables:
            option, ranks = self.candidates[table]
            np.maximum.at(slot_bytes, list(ranks), option.shards.slot_bytes)
            if option.placement == "uvm":
                np.add.at(uvm_rows, list(ranks), option.shards.rows)
        self._least_hbm += staging_slots(uvm_rows) * slot_bytes

        for table in tables:
            option, ranks = self.candidates[table]
            rows, holders = option.shards.rows, list(ranks)
            fractions = np.unique(option.cache_fractions(uvm_rows[holders].max()))
            slots = np.outer(fractions, rows)
            if option.placement == "cached":
                if option.pinned_fraction:
                    slots = cache_slots(option.pinned_fraction, rows)[None]
                else:
                    # A short shard's share is no whole number of slots, and the module rounds up.
                    slots = np.round(slots, 6) + ((rows > 0) & (rows < rows[0]))
                np.add.at(self._least_hbm, holders, slots[0] * slot_bytes[holders])
            self._caches[table] = _Cache(holders, fractions, slots, slot_bytes[holders])

    @cached_property
    def _fixed_path_ms(self) -> Array:
        """[paths, ranks]: the time that does not depend on any cache's size."""
        placed = ((option.shards, ranks) for option, ranks in self.candidates)
        issue_ms = issue_ms_by_rank(placed, self._problem.hardware.ranks)
        lookup_ms = self._by_rank(shards.lookup_ms for shards in self._shards)
        exchange_ms = self._by_rank(shards.exchange_ms for shards in self._shards)
        return exchange_ms + self._problem.path_weights @ [issue_ms, lookup_ms, 0 * lookup_ms]

    @cached_property
    def _cache_path_ms(self) -> dict[int, Array]:
        """By table, [paths, cache sizes, shards]: the time to scan its slots and move its rows."""
        _, lookup_weights, transfer_weights = self._problem.path_weights.T[..., None, None]
        times = {}
        for table, cache in self._caches.items():
            scan_ms = cache.slots * self._problem.hardware.costs.slot_ns / NS_PER_MS
            moving_ms = self._transfer_ms(table, cache.fractions)
            times[table] = lookup_weights * scan_ms + transfer_weights * moving_ms
        return times

    def _best_fractions(self, spare_bytes: Array, added_transfer_ms: Array) -> dict[int, float]:
        """By table, the best size of each cache that is not pinned.

        A cache has a variable for each of its sizes but the smallest, which takes what they leave
        of 1. So it is a mixture of sizes, which is exact where misses are convex in the size.
        """
        free = {
            table: cache
            for table, cache in self._caches.items()
            if self.candidates[table].option.has_free_cache
        }
        if not free:
            return {}
        _, _, transfer_weights = self._problem.path_weights.T
        least_path_ms = self._fixed_path_ms + np.outer(transfer_weights, added_transfer_ms)
        for table, cache in self._caches.items():
            np.add.at(least_path_ms.T, cache.ranks, self._cache_path_ms[table][:, 0].T)

        program, ranks = LinearProgram(), len(spare_bytes)
        # No path of any rank's step may take longer than the variable that is minimized.
        path_limits = program.add_constraints(-least_path_ms.ravel()).reshape(-1, ranks)
        program.add_terms(path_limits, program.add_variables([1.0]), -1)
        # Memory is counted in shares of what is spare, which keeps the numbers near 1.
        hbm_limits = program.add_constraints(np.full(ranks, 1 - _MARGIN))
        mixtures = {}
        for table, cache in free.items():
            path_ms = self._cache_path_ms[table]
            saved_ms = path_ms[:, :1] - path_ms[:, 1:]
            # The faster ranks should put their spare HBM to use too.
            sizes = program.add_variables(-MEAN_TIME_WEIGHT * saved_ms.mean(0).sum(1) / ranks)
            program.add_terms(path_limits[:, None, cache.ranks], sizes[:, None], -saved_ms)
            extra_bytes = (cache.slots[1:] - cache.slots[0]) * cache.slot_bytes
            shares = extra_bytes / np.maximum(spare_bytes[cache.ranks], 1)
            program.add_terms(hbm_limits[cache.ranks], sizes[:, None], shares)
            program.add_terms(program.add_constraints([1.0]), sizes, 1)
            mixtures[table] = sizes

        values = program.solve()
        fractions = {}
        for table, sizes in mixtures.items():
            smallest, *larger = free[table].fractions
            fraction = smallest + values[sizes] @ (np.array(larger) - smallest)
            fractions[table] = _readable_fraction(fraction, self._shards[table].rows[0])
        return fractions


def _readable_fraction(fraction: float, rows: float) -> float:
    """`fraction` rounded down to whole slots, then to a few digits, so that it still fits."""
    slots = min(max(1, math.floor(fraction * rows + 1e-6)), rows)
    fraction = slots / rows
    decimals = _FRACTION_DIGITS - 1 - math.floor(math.log10(fraction))
    return math.floor(fraction * 10**decimals) / 10**decimals

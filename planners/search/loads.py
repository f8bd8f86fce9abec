"""The time and memory that a greedy packing has given to each rank so far."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planners.hardware import Hardware
from planners.model.cost import ModuleKey
from planners.model.layouts import ShardLayout
from planners.model.popularity import Array
from planners.search.options import Option
from planners.search.program import BUDGET_MARGIN

# A packing leaves twice the program's margin, so that the program accepts whatever it packs.
USABLE_SHARE = 1 - 2 * BUDGET_MARGIN
# In choosing ranks, time that would lengthen the step counts this many times more than other time.
_DELAY_WEIGHT = 10
# When a table finds no room, caches give back this share of their memory, or all of it if it is
# only a small share of the budget.
_SHRINK_SHARE = 0.25
_SMALL_CACHE_SHARE = 0.01


class SizedOption(NamedTuple):
    """An option at one cache size. The arrays have one entry per shard, the largest first."""

    option: Option
    ms: Array
    hbm_bytes: Array
    least_hbm_bytes: Array  # What the option takes at its smallest cache size.


class Assignment(NamedTuple):
    """A sized option, and the rank of each of its shards."""

    sized: SizedOption
    ranks: list[int]


class RankLoads:
    """Each rank's time and free memory, while tables are placed one after another."""

    def __init__(
        self, budgets: Hardware, hbm_bytes: float, target_ms: float, hbm_is_scarce: bool
    ) -> None:
        """Each rank starts with `hbm_bytes` free, and should end up busy for `target_ms`."""
        self._budgets = budgets
        self._step_ms = target_ms  # This grows once any rank is busy for longer.
        self._busy_ms = np.zeros(budgets.ranks)
        self._free_hbm = np.full(budgets.ranks, hbm_bytes)
        self._free_host = np.full(budgets.ranks // budgets.local, budgets.host * USABLE_SHARE)
        self._optional_cache_bytes = np.zeros(budgets.ranks)
        self._ms_per_free_byte = target_ms / hbm_bytes if hbm_is_scarce else 0
        self._modules: set[ModuleKey] = set()

    def cheapest(
        self, options: Sequence[SizedOption], costs: Array, pinned_ranks: tuple[int, ...] | None
    ) -> Assignment | None:
        """The cheapest of one table's options that fits, counting the harm to other ranks."""
        best, best_cost = None, np.inf
        placed: set[Option] = set()
        for index in np.argsort(costs, kind="stable").tolist():
            sized, cost = options[index], costs[index]
            if cost >= best_cost:
                break
            if sized.option in placed:
                continue  # It has already fitted at a cache size that costs less.
            if ranks := self._ranks_with_room(sized, pinned_ranks):
                placed.add(sized.option)
                assignment = Assignment(sized, ranks)
                cost += self._harm_ms(assignment)
                if cost < best_cost:
                    best, best_cost = assignment, cost
        return best

    def add(self, assignment: Assignment) -> None:
        sized, ranks = assignment
        shards = sized.option.shards
        np.add.at(self._busy_ms, ranks, sized.ms)
        np.subtract.at(self._free_hbm, ranks, sized.hbm_bytes)
        np.add.at(self._optional_cache_bytes, ranks, sized.hbm_bytes - sized.least_hbm_bytes)
        np.subtract.at(self._free_host, self._hosts_of(ranks), shards.host_bytes)
        self._step_ms = max(self._step_ms, self._busy_ms.max())
        self._modules.add(shards.module)

    def shrink_caches(self) -> bool:
        """Take back some of the memory that caches were given. Returns whether they had any."""
        optional = self._optional_cache_bytes
        is_large = optional > _SMALL_CACHE_SHARE * self._budgets.hbm
        taken = np.where(is_large, optional * _SHRINK_SHARE, optional)
        self._optional_cache_bytes -= taken
        self._free_hbm += taken
        return bool(taken.any())

    def _hosts_of(self, ranks: list[int]) -> np.ndarray:
        return np.array(ranks) // self._budgets.local

    def _ranks_with_room(
        self, sized: SizedOption, pinned_ranks: tuple[int, ...] | None
    ) -> list[int] | None:
        """The pinned ranks, or else the least loaded ones, if they have room for `sized`."""
        shards = sized.option.shards
        host_has_room = np.repeat(self._free_host >= shards.host_bytes[0], self._budgets.local)
        has_room = (self._free_hbm >= sized.hbm_bytes[0]) & host_has_room
        if not has_room.any():
            return None
        delay_ms = np.maximum(self._busy_ms + sized.ms[0] - self._step_ms, 0)
        load = self._busy_ms + _DELAY_WEIGHT * delay_ms - self._ms_per_free_byte * self._free_hbm
        load = np.where(has_room, load, np.inf)
        ranks = list(pinned_ranks or _least_loaded(shards.layout, load, self._budgets))

        # Several shards may share a rank or a host.
        hbm = np.bincount(ranks, sized.hbm_bytes, len(self._free_hbm))
        host = np.bincount(self._hosts_of(ranks), shards.host_bytes, len(self._free_host))
        fits = (hbm <= self._free_hbm).all() and (host <= self._free_host).all()
        return ranks if fits else None

    def _harm_ms(self, assignment: Assignment) -> float:
        """The delay to all ranks, and the overhead of a module that is new to the plan."""
        sized, ranks = assignment
        delay_ms = max(0.0, (self._busy_ms[ranks] + sized.ms).max() - self._step_ms)
        harm = self._budgets.ranks * delay_ms
        if sized.option.shards.module not in self._modules:
            harm += len(ranks) * self._budgets.costs.module_ms
        return harm


def _least_loaded(layout: ShardLayout, load: Array, hardware: Hardware) -> tuple[int, ...]:
    """The ranks for `layout` whose most loaded member has the least load."""
    per_domain = layout.groups_per_domain(hardware)
    # Both are [domains, groups]. A group's load is that of its most loaded rank.
    group_load = load.reshape(-1, layout.group_size).max(1).reshape(-1, per_domain)
    lightest = np.argsort(group_load, axis=1, kind="stable")[:, : layout.column_blocks]
    heaviest_needed = group_load[np.arange(len(group_load)), lightest[:, -1]]
    domain = int(heaviest_needed.argmin())
    return layout.ranks_of(sorted((domain * per_domain + lightest[domain]).tolist()))

"""Choosing among candidates, and sizing their caches, as a mixed-integer linear program."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from planners.hardware import Hardware
from planners.model.cost import ModuleKey
from planners.model.memory import staging_slots
from planners.model.popularity import Array
from planners.model.problem import Problem
from planners.search.options import Candidate, Option
from planners.search.solver import Indices, LinearProgram

# This share of each budget is left free, because the solver keeps its constraints only nearly.
BUDGET_MARGIN = 1e-5
# The objective is the slowest rank's time, plus this share of the mean rank's, so that the faster
# ranks put their spare HBM to use too.
_MEAN_TIME_WEIGHT = 0.01


class Pick(NamedTuple):
    """A candidate that the program chose, and the size that it gave the candidate's cache."""

    candidate: Candidate
    cache_fraction: float


class _RankModule(NamedTuple):
    """One module on one rank."""

    rank: int
    module: ModuleKey


class _Overhead(NamedTuple):
    """A module, or its cache, whose kernels a rank must issue if any table uses it."""

    where: _RankModule
    slot_bytes: int | None  # None stands for the module itself.


def choose(
    problem: Problem, budgets: Hardware, candidates: Sequence[Candidate], any_fit: bool = False
) -> list[Pick] | None:
    """One candidate per table, chosen to minimize the slowest rank's step; None if none fit.

    With `any_fit`, the first choice that keeps the budgets will do.
    """
    if budgets.hbm <= problem.reserved_bytes:
        return None
    return _PlacementProgram(problem, budgets, candidates).solve(any_fit)


class _PlacementProgram:
    """The program that picks one candidate per table.

    Each candidate has a variable that is 1 if it is picked, and one for each of its cache sizes,
    which add up to the first. So a cache is a mixture of sizes, which is exact where misses are
    convex in the size. With only one candidate per table, no variable need be an integer.
    """

    def __init__(
        self, problem: Problem, budgets: Hardware, candidates: Sequence[Candidate]
    ) -> None:
        self._problem = problem
        self._budgets = budgets
        self._candidates = candidates
        self._sizing_only = len(candidates) == len(problem.tables)
        self._program = program = LinearProgram()

        self._one_per_table = program.add_constraints(len(problem.tables), 1, highest=1)
        # Memory is counted in shares of its budget, which keeps the numbers near 1.
        hosts = budgets.ranks // budgets.local
        self._hbm_limits = program.add_constraints(budgets.ranks, highest=1 - BUDGET_MARGIN)
        self._host_limits = program.add_constraints(hosts, highest=1 - BUDGET_MARGIN)
        # No path of any rank's step may take longer than the variable that is minimized.
        path_limits = program.add_constraints(len(problem.path_weights) * budgets.ranks, highest=0)
        self._path_limits = path_limits.reshape(-1, budgets.ranks)
        step_ms = program.add_variables([1.0], highest=np.inf)
        program.add_terms(path_limits, step_ms, -1)

        self._picked = program.add_variables([0] * len(candidates), integer=not self._sizing_only)
        if self._sizing_only:
            slot_bytes = _shared_slot_bytes(candidates)
        else:
            slot_bytes = [np.array(candidate.slot_bytes) for candidate in candidates]
        self._size_mixtures = [
            self._add_candidate(candidate, picked, each_slot)
            for candidate, picked, each_slot in zip(
                candidates, self._picked, slot_bytes, strict=True
            )
        ]
        self._add_overheads()

    def solve(self, any_fit: bool) -> list[Pick] | None:
        values = self._program.solve(any_solution=any_fit)
        if values is None:
            return None
        picks = []
        for candidate, picked, sizes in zip(
            self._candidates, self._picked, self._size_mixtures, strict=True
        ):
            if values[picked] > 0.5:
                fraction = values[sizes] @ candidate.option.cache_fractions / values[sizes].sum()
                picks.append(Pick(candidate, float(fraction)))
        return picks

    def _add_candidate(self, candidate: Candidate, picked: int, slot_bytes: Array) -> Indices:
        """Charge the candidate's time and memory. Returns the variables of its cache sizes."""
        program, budgets = self._program, self._budgets
        option, shards, ranks = candidate.option, candidate.option.shards, np.array(candidate.ranks)
        sizes = self._add_timed_variables(
            ranks,
            lookup_ms=shards.lookup_ms + option.scan_ms,
            transfer_ms=option.transfer_ms,
            exchange_ms=shards.exchange_ms,
        )
        hbm_shares = option.hbm_bytes(slot_bytes) / (budgets.hbm - self._problem.reserved_bytes)
        program.add_terms(self._hbm_limits[ranks], sizes[:, None], hbm_shares)
        host_shares = shards.host_bytes / max(budgets.host, 1)
        program.add_terms(self._host_limits[ranks // budgets.local], picked, host_shares)
        program.add_terms(self._one_per_table[candidate.table], picked, 1)

        sizes_add_up = program.add_constraints(1, 0, highest=0)
        program.add_terms(sizes_add_up, sizes, 1)
        program.add_terms(sizes_add_up, picked, -1)
        return sizes

    def _add_overheads(self) -> None:
        """Charge each rank once for each module and each cache that any of its tables uses."""
        program, costs = self._program, self._budgets.costs
        one_slot_size: dict[_RankModule, Indices] = {}
        for overhead, picks_by_table in self._users_of_overheads().items():
            is_cache = overhead.slot_bytes is not None
            issue_ms = costs.cache_ms if is_cache else costs.module_ms
            used = self._add_timed_variables([overhead.where.rank], issue_ms=[[issue_ms]])
            if is_cache:
                if overhead.where not in one_slot_size:
                    one_slot_size[overhead.where] = program.add_constraints(1, 0, highest=1)
                program.add_terms(one_slot_size[overhead.where], used, 1)
            for picks in picks_by_table.values():
                used_if_picked = program.add_constraints(1, highest=0)
                program.add_terms(used_if_picked, picks, 1)
                program.add_terms(used_if_picked, used, -1)
                if self._sizing_only:
                    break  # Every candidate is picked, so one table's constraint is enough.

    def _users_of_overheads(self) -> dict[_Overhead, dict[int, list[int]]]:
        """For each overhead and table, the variables of the candidates that would incur it."""
        users: dict[_Overhead, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for candidate, picked in zip(self._candidates, self._picked, strict=True):
            shards = candidate.option.shards
            # Once the candidates are settled, so is the size of each cache's slots.
            slot_bytes = 0 if self._sizing_only else candidate.slot_bytes
            for rank in set(candidate.ranks):
                where = _RankModule(rank, shards.module)
                users[_Overhead(where, None)][candidate.table].append(picked)
                if shards.on_host:
                    users[_Overhead(where, slot_bytes)][candidate.table].append(picked)
        return users

    def _add_timed_variables(
        self,
        ranks: Indices | list[int],
        *,
        issue_ms: ArrayLike = 0,
        lookup_ms: ArrayLike = 0,
        transfer_ms: ArrayLike = 0,
        exchange_ms: ArrayLike = 0,
    ) -> Indices:
        """Add variables that take these times on `ranks`. They broadcast to [variables, ranks]."""
        parts = np.stack(np.broadcast_arrays(issue_ms, lookup_ms, transfer_ms, exchange_ms), -1)
        costs = _MEAN_TIME_WEIGHT * parts.sum((1, 2)) / self._budgets.ranks
        variables = self._program.add_variables(costs)
        for limits, weights in zip(self._path_limits, self._problem.path_weights, strict=True):
            # Nothing hides the exchange, so it counts in full on every path.
            self._program.add_terms(limits[ranks], variables[:, None], parts @ [*weights, 1])
        return variables


def _shared_slot_bytes(candidates: Sequence[Candidate]) -> list[Array]:
    """The bytes that each shard pays for a slot when exactly these candidates are chosen.

    A cache's widest row sets them. The `uvm` shards of a cache were priced with a guess at their
    staging slots, so their bytes are scaled to the slots that they really get.
    """
    widest: dict[_RankModule, int] = defaultdict(int)
    uvm_rows: dict[_RankModule, float] = defaultdict(float)
    guessed_slots: dict[_RankModule, float] = defaultdict(float)
    for candidate in candidates:
        option, shards = candidate.option, candidate.option.shards
        if not shards.on_host:
            continue
        for shard, rank in enumerate(candidate.ranks):
            cache = _RankModule(rank, shards.module)
            widest[cache] = max(widest[cache], shards.slot_bytes)
            if option.placement == "uvm":
                uvm_rows[cache] += shards.rows[shard]
                guessed_slots[cache] += option.slots[0, shard]

    def slot_bytes(option: Option, rank: int) -> float:
        cache = _RankModule(rank, option.shards.module)
        if option.placement != "uvm":
            return widest[cache]
        real_slots = float(staging_slots(np.array(uvm_rows[cache])))
        return widest[cache] * real_slots / max(guessed_slots[cache], 1e-9)

    return [
        np.array([slot_bytes(candidate.option, rank) for rank in candidate.ranks])
        for candidate in candidates
    ]

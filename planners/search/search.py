"""The search for a plan: exact where the problem is small, priced and packed where it is not.

Its work is bounded by counts, never by the clock, so that a plan always comes out the same.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from planners.hardware import Hardware
from planners.model.cost import ModuleKey
from planners.model.estimate import Choice, Estimate, estimate
from planners.model.memory import staging_slots
from planners.model.problem import Problem
from planners.search.options import Candidate, HostLoad, Option, price_option, price_uvm_option
from planners.search.packing import Packer, PackingGoal
from planners.search.program import Pick, choose

# A problem with at most this many candidates goes whole to the integer program.
_MAX_EXACT_CANDIDATES = 120

# The goals are tried in order, until this many tables have been packed in all.
_MAX_PACKED_TABLES = 2000
_PACKING_GOALS = (
    PackingGoal(hbm_fill=0.97, max_shard_share=0.25),
    PackingGoal(hbm_fill=0.9, max_shard_share=0.25),
    PackingGoal(hbm_fill=0.97, max_shard_share=1),
    PackingGoal(hbm_fill=0.97, max_shard_share=0.5),
    PackingGoal(hbm_fill=0.97, max_shard_share=0.05),
)
# These take as little HBM as they can, and are only for when nothing else fits.
_LAST_RESORT_GOALS = (
    PackingGoal(hbm_fill=0, max_shard_share=0.5),
    PackingGoal(hbm_fill=0, max_shard_share=0),
)

# A packing is improved in rounds, if its tables times its ranks are few enough.
_MAX_IMPROVED_SIZE = 512
_IMPROVEMENT_ROUNDS = 4
_NEW_CANDIDATES_PER_ROUND = 60

# A cache with under this hit rate, and at most this many times the staging slots, may be `uvm`.
_LOW_HIT_RATE = 0.25
_NEARLY_STAGING = 1.5
# A plan with simpler placements is preferred if it takes at most this many times as long.
_TOLERATED_SLOWDOWN = 1.003
_FRACTION_DIGITS = 4


@dataclass(frozen=True)
class Solution:
    """One candidate per table, the same with their caches sized, and what the model predicts."""

    candidates: list[Candidate]
    choices: list[Choice]
    estimate: Estimate

    @property
    def step_ms(self) -> float:
        return self.estimate.step_ms


class Search:
    """Plans one problem under any budgets. Unless `thorough`, the first packing will do."""

    def __init__(self, problem: Problem, thorough: bool = True) -> None:
        self.problem = problem
        self._thorough = thorough
        uvm_rows = sum(
            table.rows
            for table, constraint in zip(problem.tables, problem.constraints, strict=True)
            if constraint.placements == ("uvm",)
        )
        # Options are priced before it is known how much will be in host memory, so assume the most.
        ranks = problem.hardware.ranks
        self._host_load = HostLoad(problem.most_host_bytes() / ranks, uvm_rows / ranks)
        self.options = [
            [price_option(shards, constraint, self._host_load) for shards in each]
            for each, constraint in zip(problem.alternatives, problem.constraints, strict=True)
        ]
        self._slot_sizes: dict[ModuleKey, set[int]] = defaultdict(set)
        for shards in itertools.chain.from_iterable(problem.alternatives):
            if shards.on_host:
                self._slot_sizes[shards.module].add(shards.slot_bytes)

    def best(self, budgets: Hardware) -> Solution | None:
        """The fastest plan found, or None if none fits."""
        solution = self._exact_solution(budgets) or self._packed_solution(budgets)
        if solution is None:
            return None
        solution = self._move_to_hbm(budgets, solution)
        return self._replace_idle_caches(budgets, solution)

    def fits(self, budgets: Hardware) -> bool:
        """Whether any plan is found, which is quicker to say than which is best."""
        exact = self._choose_exactly(budgets, any_fit=True)
        layouts = itertools.chain([exact] if exact else [], self._packings(budgets))
        return any(choose(self.problem, budgets, each, any_fit=True) for each in layouts)

    # The candidates.

    def _candidates(
        self, table: int, budgets: Hardware, most_per_option: int | None = None
    ) -> Iterator[Candidate]:
        """Each of the table's options, on each set of ranks that can hold it."""
        pinned_ranks = self.problem.constraints[table].ranks
        for option in self.options[table]:
            layout = option.shards.layout
            possible = [pinned_ranks] if pinned_ranks else layout.possible_ranks(budgets)
            for ranks in itertools.islice(possible, most_per_option):
                yield Candidate(table, option, ranks)

    def _at_each_slot_size(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """Each candidate, once for every size of slot that its cache may come to have."""
        for candidate in candidates:
            shards = candidate.option.shards
            if not shards.on_host:
                yield replace(candidate, slot_bytes=0)
                continue
            for slot_bytes in sorted(self._slot_sizes[shards.module]):
                if slot_bytes >= shards.slot_bytes:
                    yield replace(candidate, slot_bytes=slot_bytes)

    def _size_caches(self, budgets: Hardware, candidates: list[Candidate]) -> Solution | None:
        """Give the spare HBM to the caches where it saves most. None if the tables do not fit."""
        picks = choose(self.problem, budgets, candidates)
        if not picks:
            return None
        picks.sort(key=lambda pick: pick.candidate.table)
        choices = [_choice(pick) for pick in picks]
        return Solution(_candidates_of(picks), choices, estimate(self.problem, choices))

    # Small problems.

    def _exact_solution(self, budgets: Hardware) -> Solution | None:
        candidates = self._choose_exactly(budgets, any_fit=False)
        return self._size_caches(budgets, candidates) if candidates else None

    def _choose_exactly(self, budgets: Hardware, any_fit: bool) -> list[Candidate] | None:
        """The best of all candidates; None if they are too many, or if none fits."""
        tables = len(self.options)
        every = (each for table in range(tables) for each in self._candidates(table, budgets))
        # There may be astronomically many, so only enough are listed to tell if they are too many.
        candidates = list(itertools.islice(every, tables + _MAX_EXACT_CANDIDATES + 1))
        if len(candidates) == tables:
            return candidates
        candidates = list(self._at_each_slot_size(candidates))
        if len(candidates) > _MAX_EXACT_CANDIDATES:
            return None
        picks = choose(self.problem, budgets, candidates, any_fit)
        return _candidates_of(picks) if picks else None

    # Large problems.

    def _packed_solution(self, budgets: Hardware) -> Solution | None:
        sized = (self._size_caches(budgets, packing) for packing in self._packings(budgets))
        solution = min(filter(None, sized), key=attrgetter("step_ms"), default=None)
        if solution and self._thorough and len(self.options) * budgets.ranks <= _MAX_IMPROVED_SIZE:
            return self._improve(budgets, solution)
        return solution

    @cached_property
    def _packer(self) -> Packer:
        widest = {module: max(sizes) for module, sizes in self._slot_sizes.items()}
        return Packer(self.problem, self.options, widest)

    def _packings(self, budgets: Hardware) -> Iterator[list[Candidate]]:
        packed_tables = 0
        for goal in (*_PACKING_GOALS, *_LAST_RESORT_GOALS):
            worth_another = (
                self._thorough and goal in _PACKING_GOALS and packed_tables < _MAX_PACKED_TABLES
            )
            if packed_tables and not worth_another:
                return
            if packing := self._packer.pack(budgets, goal):
                packed_tables += len(packing)
                yield packing

    def _improve(self, budgets: Hardware, solution: Solution) -> Solution:
        """Let the integer program place a few tables afresh at a time, the costliest first."""

        def share_of_a_rank(table: int) -> float:
            shards = solution.choices[table].shards
            memory_share = (shards.hbm_bytes + shards.host_bytes).sum() / budgets.hbm
            return memory_share + shards.lookup_ms.sum() / solution.step_ms

        waiting = sorted(range(len(self.options)), key=share_of_a_rank)
        for _ in range(_IMPROVEMENT_ROUNDS):
            new: list[Candidate] = []
            while waiting and len(new) < _NEW_CANDIDATES_PER_ROUND:
                fresh = self._candidates(waiting.pop(), budgets, most_per_option=budgets.ranks)
                new += self._at_each_slot_size(fresh)
            if not new:
                break
            current = self._at_each_slot_size(solution.candidates)
            picks = choose(self.problem, budgets, list(dict.fromkeys([*current, *new])))
            other = self._size_caches(budgets, _candidates_of(picks)) if picks else None
            if other and other.step_ms < solution.step_ms:
                solution = other
        return solution

    # Simpler placements that cost no time.

    def _move_to_hbm(self, budgets: Hardware, solution: Solution) -> Solution:
        """Move into HBM the host tables that fit in their cache's memory and what is spare."""
        spare = np.array([budgets.hbm - rank.hbm_bytes for rank in solution.estimate.ranks], float)
        candidates = list(solution.candidates)
        on_host = [candidate for candidate in candidates if candidate.option.shards.on_host]
        for candidate in sorted(on_host, key=lambda each: each.option.shards.host_bytes[0]):
            in_hbm = self._same_layout_in_hbm(candidate)
            if in_hbm is None:
                continue
            choice = solution.choices[candidate.table]
            taken_now = choice.shards.hbm_bytes + choice.own_slot_bytes
            extra = np.bincount(candidate.ranks, in_hbm.shards.hbm_bytes - taken_now, len(spare))
            if (extra <= spare).all():
                spare -= extra
                candidates[candidate.table] = replace(candidate, option=in_hbm)
        return self._unless_slower(budgets, solution, candidates)

    def _same_layout_in_hbm(self, candidate: Candidate) -> Option | None:
        for option in self.options[candidate.table]:
            if option.placement == "hbm" and option.shards.layout == candidate.option.shards.layout:
                return option
        return None

    def _replace_idle_caches(self, budgets: Hardware, solution: Solution) -> Solution:
        """Make `uvm` of the tables whose caches are hardly larger than staging, and seldom hit."""
        candidates = list(solution.candidates)
        for table, choice in enumerate(solution.choices):
            if not choice.cache_fraction or "uvm" not in self.problem.constraints[table].placements:
                continue
            shards, full_shard = choice.shards, choice.shards.rows[0]
            slots = choice.cache_fraction * full_shard
            is_small = slots <= _NEARLY_STAGING * staging_slots(full_shard)
            misses = solution.estimate.table_misses[table]
            seldom_hits = misses > (1 - _LOW_HIT_RATE) * shards.traffic.distinct_rows
            if is_small and seldom_hits:
                uvm = price_uvm_option(shards, self._host_load._replace(uvm_rows=0))
                candidates[table] = replace(candidates[table], option=uvm)
        return self._unless_slower(budgets, solution, candidates)

    def _unless_slower(
        self, budgets: Hardware, solution: Solution, candidates: list[Candidate]
    ) -> Solution:
        """The solution of `candidates` if it is as fast as `solution`, and otherwise that."""
        if candidates == solution.candidates:
            return solution
        other = self._size_caches(budgets, candidates)
        if other and other.step_ms <= _TOLERATED_SLOWDOWN * solution.step_ms:
            return other
        return solution


def _candidates_of(picks: list[Pick]) -> list[Candidate]:
    return [pick.candidate for pick in picks]


def _choice(pick: Pick) -> Choice:
    option, ranks = pick.candidate.option, pick.candidate.ranks
    if option.placement != "cached":
        return Choice(option.shards, ranks, option.placement)
    if len(option.cache_fractions) == 1:
        fraction = option.cache_fractions.item()
    else:
        fraction = _readable_fraction(pick.cache_fraction, option.shards.rows[0])
    return Choice(option.shards, ranks, "cached", fraction)


def _readable_fraction(fraction: float, rows: float) -> float:
    """`fraction` rounded down to whole slots, then to a few digits, so that it still fits."""
    slots = max(1, math.floor(fraction * rows + 1e-6))
    fraction = slots / rows
    decimals = _FRACTION_DIGITS - 1 - math.floor(math.log10(fraction))
    return math.floor(fraction * 10**decimals) / 10**decimals

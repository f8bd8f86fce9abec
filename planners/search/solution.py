"""A sized arrangement, and the simpler placements that may take the place of some of its caches."""

from dataclasses import dataclass

import numpy as np

from planners.hardware import Hardware
from planners.model.estimate import Choice, Estimate
from planners.model.memory import staging_slots
from planners.model.problem import Problem
from planners.search.options import Candidate, Option

# A cache with under this hit rate, and at most this many times the staging slots, may be `uvm`.
_LOW_HIT_RATE = 0.25
_NEARLY_STAGING = 1.5


@dataclass(frozen=True)
class Solution:
    """One candidate per table, the same with their caches sized, and what the model predicts."""

    candidates: list[Candidate]
    choices: list[Choice]
    estimate: Estimate
    is_last_resort: bool = False

    @property
    def step_ms(self) -> float:
        return self.estimate.step_ms

    @property
    def host_tables(self) -> int:
        return sum(choice.shards.on_host for choice in self.choices)


def without_needless_caches(
    problem: Problem, solution: Solution, budgets: Hardware
) -> list[Candidate]:
    """Move into HBM the host tables that fit in their cache's memory and what is spare."""
    spare = np.array([budgets.hbm - rank.hbm_bytes for rank in solution.estimate.ranks], float)
    candidates = list(solution.candidates)
    on_host = [table for table, choice in enumerate(solution.choices) if choice.shards.on_host]
    for table in sorted(on_host, key=lambda each: solution.choices[each].shards.host_bytes[0]):
        choice = solution.choices[table]
        shards = problem.alternative(table, choice.shards.layout, on_host=False)
        if shards is None:
            continue
        taken_now = choice.shards.hbm_bytes + choice.own_slot_bytes
        extra = np.bincount(choice.ranks, shards.hbm_bytes - taken_now, len(spare))
        if (extra <= spare).all():
            spare -= extra
            candidates[table] = Candidate(Option(shards, "hbm"), choice.ranks)
    return candidates


def without_idle_caches(problem: Problem, solution: Solution) -> list[Candidate]:
    """Make `uvm` of the tables whose caches are hardly larger than staging, and seldom hit."""
    candidates = list(solution.candidates)
    for table, choice in enumerate(solution.choices):
        if not choice.cache_fraction or "uvm" not in problem.constraints[table].placements:
            continue
        shards, full_shard = choice.shards, choice.shards.rows[0]
        is_small = choice.cache_fraction * full_shard <= _NEARLY_STAGING * staging_slots(full_shard)
        misses = solution.estimate.table_misses[table]
        if is_small and misses > (1 - _LOW_HIT_RATE) * shards.traffic.distinct_rows:
            candidates[table] = Candidate(Option(shards, "uvm"), choice.ranks)
    return candidates

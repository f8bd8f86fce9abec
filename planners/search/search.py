"""The search for a plan: exact where the problem is small, priced and packed where it is not."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from planners.hardware import Hardware
from planners.model.cost import staging_slots
from planners.model.problem import Choice, Problem
from planners.plan import RankEstimate
from planners.search.options import Candidate, Option, option
from planners.search.packing import Packer
from planners.search.program import solve
from planners.spec import Constraint

# Work is bounded by counts, never by the clock, so that a plan always comes out the same.
EXACT_CANDIDATES = 120  # problems with no more go whole to the integer program
FREE_CANDIDATES = 60  # that one round of improvement chooses among
ROUNDS = 4
MAX_IMPROVED = 512  # tables times ranks
PACKED_TABLES = 2000  # over all packings
# (fill, grain) of each packing, best first. The last two are for when nothing else fits.
PACKINGS = ((0.97, 0.25), (0.9, 0.25), (0.97, 1), (0.97, 0.5), (0.97, 0.05), (0, 0.5), (0, 0))
SELDOM_REUSED = 0.25  # the hit rate under which a cache is hardly more than staging


@dataclass(frozen=True)
class Solution:
    """One candidate for each table, their caches sized, and what the full model predicts."""

    start: list[Candidate]
    choices: list[Choice]
    ranks: list[RankEstimate]
    misses: list[float]

    @property
    def step_ms(self) -> float:
        return max(rank.step_ms for rank in self.ranks)


class Search:
    """Plans one problem under any budgets. Unless `thorough`, the first packing will do."""

    def __init__(self, problem: Problem, thorough: bool = True) -> None:
        self.problem, self.thorough = problem, thorough
        pairs = zip(problem.tables, problem.pins, strict=True)
        staged = sum(table.rows for table, pin in pairs if pin.placements == ("uvm",))
        # Options are priced before it is known how much will be in host memory: take the most.
        hosted = sum(max(shards.host.sum() for shards in menu) for menu in problem.menu)
        self.footprint = hosted / problem.hardware.ranks
        self.options = [
            [
                option(shards, pin, self.footprint, staged / problem.hardware.ranks)
                for shards in menu
            ]
            for menu, pin in zip(problem.menu, problem.pins, strict=True)
        ]
        self.slot_sizes: dict[object, set[int]] = defaultdict(set)
        for shards in itertools.chain.from_iterable(problem.menu):
            if shards.on_host:
                self.slot_sizes[shards.module].add(shards.slot_bytes)

    def best(self, budgets: Hardware) -> Solution | None:
        """The fastest plan found, or None if none fits."""
        start = self._exact(budgets, quick=False)
        exact = self._sized(budgets, start) if start else None
        packed = (self._sized(budgets, start) for start in self._packings(budgets))
        plans = [exact] if exact else [plan for plan in packed if plan]
        if not plans:
            return None
        plan = min(plans, key=lambda plan: plan.step_ms)
        if not exact and self.thorough and len(self.options) * budgets.ranks <= MAX_IMPROVED:
            plan = self._improved(budgets, plan)
        return self._staged(budgets, self._promoted(budgets, plan))

    def fits(self, budgets: Hardware) -> bool:
        exact = self._exact(budgets, quick=True)
        starts = itertools.chain([exact] if exact else [], self._packings(budgets))
        return any(solve(self.problem, budgets, start, quick=True) for start in starts)

    def _sites(self, table: int, budgets: Hardware, most: int | None = None) -> Iterator[Candidate]:
        pinned = self.problem.pins[table].ranks
        for choice in self.options[table]:
            sites = [pinned] if pinned else choice.shards.layout.sites(budgets)
            yield from (Candidate(table, choice, ranks) for ranks in itertools.islice(sites, most))

    def _widths(self, sites: Iterable[Candidate]) -> Iterator[Candidate]:
        """Each site, once for every size of slot that its cache may come to have."""
        for site in sites:
            shards = site.option.shards
            for size in sorted(self.slot_sizes[shards.module]) if shards.on_host else [0]:
                if size >= shards.slot_bytes * shards.on_host:
                    yield replace(site, slot_bytes=size)

    def _exact(self, budgets: Hardware, quick: bool) -> list[Candidate] | None:
        """The best of all candidates; None if they are too many, or if none fits."""
        tables = len(self.options)
        every = itertools.chain.from_iterable(self._sites(t, budgets) for t in range(tables))
        sites = list(itertools.islice(every, tables + EXACT_CANDIDATES + 1))
        if len(sites) == tables:
            return sites
        candidates = list(self._widths(sites))
        if len(candidates) > EXACT_CANDIDATES:
            return None
        solved = solve(self.problem, budgets, candidates, quick)
        return [candidate for candidate, _ in solved] if solved else None

    @cached_property
    def _packer(self) -> Packer:
        widest = {module: max(sizes) for module, sizes in self.slot_sizes.items()}
        return Packer(self.problem, self.options, widest)

    def _packings(self, budgets: Hardware) -> Iterator[list[Candidate]]:
        found = 0
        for fill, grain in PACKINGS:
            spent = found * len(self.options) >= PACKED_TABLES
            if found and (spent or not fill or not self.thorough):
                return
            if packed := self._packer.pack(budgets, fill, grain):
                found += 1
                yield packed

    def _improved(self, budgets: Hardware, plan: Solution) -> Solution:
        """Let the integer program place a few tables afresh at a time, the costliest first."""

        def weight(table: int) -> float:
            shards = plan.choices[table].shards
            size = (shards.hbm + shards.host).sum() / budgets.hbm
            return size + shards.lookup_ms.sum() / plan.step_ms

        waiting = sorted(range(len(self.options)), key=weight)
        for _ in range(ROUNDS):
            free: list[Candidate] = []
            while waiting and len(free) < FREE_CANDIDATES:
                free += self._widths(self._sites(waiting.pop(), budgets, budgets.ranks))
            candidates = list(dict.fromkeys([*self._widths(plan.start), *free]))
            solved = free and solve(self.problem, budgets, candidates)
            if solved and (other := self._sized(budgets, [c for c, _ in solved])):
                plan = min(plan, other, key=lambda plan: plan.step_ms)
        return plan

    def _sized(self, budgets: Hardware, start: list[Candidate]) -> Solution | None:
        """Give the spare HBM to the caches where it saves most."""
        solved = solve(self.problem, budgets, start)
        if not solved:
            return None
        solved.sort(key=lambda pair: pair[0].table)
        choices = [_choice(candidate, fraction) for candidate, fraction in solved]
        return Solution([c for c, _ in solved], choices, *self.problem.estimate(choices))

    def _promoted(self, budgets: Hardware, plan: Solution) -> Solution:
        """Move into HBM the host tables that fit in their cache's memory and what is spare."""
        spare = np.array([budgets.hbm - rank.hbm_bytes for rank in plan.ranks], float)
        start = list(plan.start)
        for candidate in sorted(plan.start, key=lambda c: c.option.shards.host[0]):
            shards, fraction = candidate.option.shards, plan.choices[candidate.table].cache_fraction
            for other in self.options[candidate.table] if shards.on_host else ():
                if other.placement == "hbm" and other.shards.layout == shards.layout:
                    held = shards.hbm + (fraction or 0) * shards.rows * shards.slot_bytes
                    more = np.bincount(candidate.ranks, other.shards.hbm - held, len(spare))
                    if (more <= spare).all():
                        spare -= more
                        start[candidate.table] = replace(candidate, option=other)
        return self._unless_slower(budgets, plan, start)

    def _staged(self, budgets: Hardware, plan: Solution) -> Solution:
        """Make `uvm` of the tables whose caches are hardly larger than staging, and seldom hit."""
        start = list(plan.start)
        for table, (choice, pin) in enumerate(zip(plan.choices, self.problem.pins, strict=True)):
            shards = choice.shards
            if (
                choice.cache_fraction
                and "uvm" in pin.placements
                and choice.cache_fraction * shards.rows[0] <= 1.5 * staging_slots(shards.rows)[0]
                and plan.misses[table] > (1 - SELDOM_REUSED) * shards.demand.distinct
            ):
                uvm = option(shards, Constraint(placement="uvm"), self.footprint)
                start[table] = replace(start[table], option=uvm)
        return self._unless_slower(budgets, plan, start)

    def _unless_slower(self, budgets: Hardware, plan: Solution, start: list[Candidate]) -> Solution:
        other = self._sized(budgets, start) if start != plan.start else None
        return other if other and other.step_ms <= 1.003 * plan.step_ms else plan


def _choice(candidate: Candidate, fraction: float) -> Choice:
    chosen: Option = candidate.option
    if chosen.placement != "cached":
        return Choice(chosen.shards, candidate.ranks, chosen.placement)
    if len(chosen.fractions) > 1:  # whole slots, then four digits, both rounded down
        block = chosen.shards.rows[0]
        fraction = max(1, math.floor(fraction * block + 1e-6)) / block
        digits = 3 - math.floor(math.log10(fraction))
        fraction = math.floor(fraction * 10**digits) / 10**digits
    else:
        fraction = chosen.fractions[0]
    return Choice(chosen.shards, candidate.ranks, "cached", float(fraction))

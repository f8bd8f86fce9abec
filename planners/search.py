"""The search for a plan: exact where the problem is small, priced and packed where it is not."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from planners.cost import staging_slots
from planners.hardware import Hardware
from planners.options import Candidate, Option, option
from planners.packing import Packer
from planners.problem import Choice, Problem
from planners.program import solve
from planners.spec import Constraint

MAX_CANDIDATES = 300  # that the integer program is given
SELDOM_REUSED = 0.25  # the hit rate under which a cache is hardly more than staging


class Search:
    """Plans one problem under any budgets."""

    def __init__(self, problem: Problem, thorough: bool = True) -> None:
        self.problem, self.thorough = problem, thorough
        self.options = [
            [option(shards, pin) for shards in menu]
            for menu, pin in zip(problem.menu, problem.pins, strict=True)
        ]
        self.slot_sizes: dict[object, set[int]] = defaultdict(set)
        for shards in itertools.chain.from_iterable(problem.menu):
            if shards.on_host:
                self.slot_sizes[shards.module].add(shards.slot_bytes)

    def best(self, budgets: Hardware) -> list[Choice] | None:
        """The fastest plan found, or None if none fits."""
        sized = (self._sized(budgets, start) for start in self._starts(budgets, quick=False))
        plans = [plan for plan in sized if plan]
        return self._stage(budgets, min(plans, key=self.step_ms)) if plans else None

    def fits(self, budgets: Hardware) -> bool:
        starts = self._starts(budgets, quick=True)
        return any(solve(self.problem, budgets, start, quick=True) for start in starts)

    @cached_property
    def _packer(self) -> Packer:
        widest = {module: max(sizes) for module, sizes in self.slot_sizes.items()}
        return Packer(self.problem, self.options, widest)

    def _starts(self, budgets: Hardware, quick: bool) -> Iterator[list[Candidate]]:
        """Promising layouts and placements: one candidate for each table."""
        sites = (
            Candidate(table, o, ranks)
            for table, pin in enumerate(self.problem.pins)
            for o in self.options[table]
            for ranks in ([pin.ranks] if pin.ranks else o.shards.layout.sites(budgets))
        )
        first = list(itertools.islice(sites, len(self.options) + MAX_CANDIDATES))
        if len(first) == len(self.options):
            yield first
            return
        exact = self._chosen(budgets, first, quick) if len(first) <= MAX_CANDIDATES else None
        if exact:
            yield exact
            return
        found = False
        for fill in (0.98, 0.85, 0.0):
            packed = None if found and not fill else self._packer.pack(budgets, fill)
            if packed:
                found = True
                yield packed
                placements = (
                    replace(c, option=o)
                    for c in packed
                    for o in self.options[c.table]
                    if o.shards.layout == c.option.shards.layout
                )
                if better := self._chosen(budgets, placements, quick):
                    yield better

    def _chosen(
        self, budgets: Hardware, sites: Iterable[Candidate], quick: bool
    ) -> list[Candidate] | None:
        """The integer program's choice among `sites`; None if they are too many, or none fits."""
        every = (
            replace(site, slot_bytes=size)
            for site in sites
            for shards in [site.option.shards]
            for size in (sorted(self.slot_sizes[shards.module]) if shards.on_host else [0])
            if size >= shards.slot_bytes * shards.on_host
        )
        candidates = list(itertools.islice(every, MAX_CANDIDATES + 1))
        if len(candidates) > MAX_CANDIDATES:
            return None
        solved = solve(self.problem, budgets, candidates, quick)
        return solved and [candidate for candidate, _ in solved]

    def _sized(self, budgets: Hardware, start: list[Candidate]) -> list[Choice] | None:
        """Give the spare HBM to the caches, and move into HBM the tables that then fit there."""
        solved = solve(self.problem, budgets, start)
        if not solved:
            return None
        choices = [_choice(candidate, fraction) for candidate, fraction in solved]
        spare = np.array(
            [budgets.hbm - r.hbm_bytes for r in self.problem.estimate(choices)[0]], float
        )
        promoted = list(start)
        for candidate, fraction in sorted(solved, key=lambda s: s[0].option.shards.host[0]):
            shards = candidate.option.shards
            for other in self.options[candidate.table] if shards.on_host else ():
                if other.placement == "hbm" and other.shards.layout == shards.layout:
                    held = shards.hbm + fraction * shards.rows * shards.slot_bytes
                    more = np.bincount(candidate.ranks, other.shards.hbm - held, len(spare))
                    if (more <= spare).all():
                        spare -= more
                        promoted[candidate.table] = replace(candidate, option=other)
        better = self._sized(budgets, promoted) if promoted != start else None
        return (
            better if better and self.step_ms(better) <= self.step_ms(choices) * 1.001 else choices
        )

    def _stage(self, budgets: Hardware, choices: list[Choice]) -> list[Choice]:
        """Make `uvm` of the tables whose caches are small and seldom hit, if that costs no time."""
        misses = self.problem.estimate(choices)[1]
        start, changed = [], False
        for table, (choice, pin) in enumerate(zip(choices, self.problem.pins, strict=True)):
            shards = choice.shards
            if (
                choice.cache_fraction
                and "uvm" in pin.placements
                and choice.cache_fraction * shards.rows[0] <= staging_slots(shards.rows)[0]
                and misses[table] > (1 - SELDOM_REUSED) * shards.demand.distinct
            ):
                pin, changed = Constraint(placement="uvm"), True
            start.append((table, shards, pin, choice.ranks))
        if not changed:
            return choices
        staged = self._sized(budgets, [Candidate(t, option(s, p), r) for t, s, p, r in start])
        return (
            staged if staged and self.step_ms(staged) <= self.step_ms(choices) * 1.005 else choices
        )

    def step_ms(self, choices: list[Choice]) -> float:
        return max(rank.step_ms for rank in self.problem.estimate(choices)[0])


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

"""The search for a plan: the fastest of a shortlist of arrangements that fits the budgets."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from planners.hardware import Hardware
from planners.model.popularity import Array
from planners.model.problem import Problem
from planners.search.catalog import OptionCatalog
from planners.search.options import Candidate, mixes_pinned_and_free
from planners.search.scoring import ROUNDING, Scores, lower_bounds
from planners.search.shortlist import make_shortlist
from planners.search.sizing import CacheSizer
from planners.search.solution import Solution, without_idle_caches, without_needless_caches
from planners.search.squeezing import squeeze

# Of plans whose steps differ by no more than this share, the simplest is chosen.
_SAME_SPEED = 0.001

# Among more tables than this, an arrangement is passed over if its score is this many times the
# best step so far. With so many tables, a score is seldom more than 6% above the step.
_MOST_TABLES_FOR_ALL, _ROUGH_ERROR = 200, 1.2
# Where the host bounds the step, hundreds of arrangements are about equally fast. Once this many in
# a row have gained nothing, those that could gain no more than this share are passed over.
_PATIENCE, _NEAR_TIE = 32, 0.15
# Scores miss the slots that a cache of pinned size gets from free ones, so their order is poorer.
_NEAR_TIE_WITH_PINNED_CACHES = 0.02


class Search:
    """Plans one problem under any budgets. Those of the problem's own hardware play no part."""

    def __init__(self, problem: Problem, catalog: OptionCatalog | None = None) -> None:
        """`catalog` is that of `problem`, if the caller has it already."""
        self.problem = problem
        self.catalog = catalog or OptionCatalog(problem)
        self._shortlist = make_shortlist(self.catalog)
        self._bounds = lower_bounds(self.catalog, self._shortlist)
        self._sizers: dict[int, CacheSizer] = {}
        is_mixed = mixes_pinned_and_free(self.catalog.options)
        self._near_tie = _NEAR_TIE_WITH_PINNED_CACHES if is_mixed else _NEAR_TIE

    def best(self, budgets: Hardware) -> Solution | None:
        """The fastest plan, or a simpler one of the same speed. None if none fits."""
        return self.faster_than(np.inf, budgets) or self._last_resort(budgets)

    def faster_than(self, step_ms: float, budgets: Hardware) -> Solution | None:
        """The best of the listed arrangements, if one fits and has a shorter step than this."""
        solutions, least_ms, without_gain = [], step_ms, 0
        rough_ms = self._rough_ms(budgets)
        for index in sorted(self._may_fit(budgets), key=lambda index: rough_ms[index]):
            if self._is_passed_over(index, rough_ms[index], least_ms, without_gain):
                continue
            if solution := self._solve(self._sizer(index), budgets):
                solutions.append(solution)
                has_gained = solution.step_ms < (1 - _SAME_SPEED) * least_ms
                without_gain = 0 if has_gained else without_gain + 1
                least_ms = min(least_ms, solution.step_ms)
        return self._simplest(solutions, budgets) if least_ms < step_ms else None

    def _simplest(self, solutions: list[Solution], budgets: Hardware) -> Solution:
        """Of the solutions that are as fast as any, the one with the fewest caches."""
        least_ms = min(solution.step_ms for solution in solutions)

        def is_as_fast(solution: Solution) -> bool:
            return abs(solution.step_ms - least_ms) <= _SAME_SPEED * least_ms

        def if_as_fast(candidates: list[Candidate], otherwise: Solution) -> Solution:
            if candidates == otherwise.candidates:
                return otherwise
            simpler = self._solve(CacheSizer(self.problem, candidates), budgets)
            return simpler if simpler and is_as_fast(simpler) else otherwise

        best = min(filter(is_as_fast, solutions), key=lambda each: (each.host_tables, each.step_ms))
        best = if_as_fast(without_needless_caches(self.problem, best, budgets), best)
        return if_as_fast(without_idle_caches(self.problem, best), best)

    def adopt(self, candidates: list[Candidate], budgets: Hardware) -> Solution | None:
        """Solve an arrangement that another search has found for the same tables and pins."""
        own = []
        for table, (option, ranks) in enumerate(candidates):
            shards = self.problem.alternative(table, option.shards.layout, option.shards.on_host)
            assert shards is not None
            own.append(Candidate(option._replace(shards=shards), ranks))
        return self._solve(CacheSizer(self.problem, own), budgets)

    def fits(self, budgets: Hardware) -> bool:
        """Whether a listed arrangement fits, which is quicker to say than which is best."""
        return any(self._sizer(index).fits(budgets) for index in self._may_fit(budgets))

    def _is_passed_over(
        self, index: int, rough_ms: float, least_ms: float, without_gain: int
    ) -> bool:
        bound_ms = self._bounds.step_ms[index]
        if len(self.problem.tables) > _MOST_TABLES_FOR_ALL:
            bound_ms = max(bound_ms, rough_ms / _ROUGH_ERROR)
        if without_gain >= _PATIENCE:
            bound_ms /= 1 - self._near_tie
        return bool(bound_ms >= least_ms)

    def _last_resort(self, budgets: Hardware) -> Solution | None:
        """A plan for budgets that are a little too small for every listed arrangement."""
        sizer = squeeze(self.catalog, self._shortlist, budgets)
        solution = self._solve(sizer, budgets) if sizer else None
        return replace(solution, is_last_resort=True) if solution else None

    @cached_property
    def _scores(self) -> Scores:
        return Scores(self.catalog, self._shortlist)

    def _rough_ms(self, budgets: Hardware) -> Array:
        """Each arrangement's score, which is far quicker to work out than its step."""
        room = np.array([budgets.hbm - self.problem.reserved_bytes])
        # A score takes short shards as full, so one may fit although it has no score.
        return np.nan_to_num(self._scores.at(room)[:, 0], posinf=0)

    def _may_fit(self, budgets: Hardware) -> Iterator[int]:
        """The arrangements that their lower bounds do not rule out, most promising first."""
        bounds = self._bounds
        hbm_bytes = bounds.hbm_bytes + self.problem.reserved_bytes
        may_fit = hbm_bytes <= budgets.hbm * ROUNDING
        may_fit &= bounds.host_bytes <= budgets.host * ROUNDING
        return (int(index) for index in np.argsort(bounds.step_ms, kind="stable") if may_fit[index])

    def _sizer(self, index: int) -> CacheSizer:
        if index not in self._sizers:
            candidates = self.catalog.candidates(self._shortlist, index)
            self._sizers[index] = CacheSizer(self.problem, candidates)
        return self._sizers[index]

    def _solve(self, sizer: CacheSizer, budgets: Hardware) -> Solution | None:
        return sizer.solve(budgets) if sizer.fits(budgets) else None

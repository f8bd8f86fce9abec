"""`make_plan`: from the inputs, through the search, to a plan with its reasons."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from planners.hardware import Hardware
from planners.model.problem import Problem
from planners.model.profile import Profile
from planners.plan import Plan, TablePlan
from planners.search.reasons import reason_for
from planners.search.search import Search
from planners.search.shortfall import explain_shortfall
from planners.search.solution import Solution
from planners.spec import Constraint, TableSpec, Training
from sharded_tbe._util.collector import collector_paused
from sharded_tbe.sizing import DEEP_PREFETCH

_AS_FAST = 0.9999  # A deep prefetch that no cache can use differs only by rounding.


def make_plan(
    tables: Sequence[TableSpec],
    hardware: Hardware,
    training: Training,
    *,
    profile: Profile | None = None,
    constraints: Mapping[str, Constraint] | None = None,
) -> Plan:
    """The plan with the fastest slowest rank that keeps the budgets, or raise `DoesNotFitError`."""
    # The search makes many small objects that all live to its end, so collecting only costs time.
    with collector_paused():
        finder = PlanFinder(Problem(tables, hardware, training, profile, constraints))
        plan = finder.plan(hardware)
    if plan is None:
        raise explain_shortfall(finder.search)
    return plan


class PlanFinder:
    """Plans one problem under any budgets.

    A deep prefetch takes more memory and moves rows faster, so it has a search of its own.
    """

    def __init__(self, problem: Problem) -> None:
        # An earlier plan's `training` holds the depth that was chosen for its own budgets.
        self.search = Search(_at_depth(problem, 1) if problem.training.deep_prefetch else problem)

    def plan(self, budgets: Hardware) -> Plan | None:
        problem = self.search.problem
        solution = self.search.best(budgets)
        if solution is None:
            return None
        if self._may_gain_by_depth(solution, budgets):
            deep = self._deep_search.faster_than(_AS_FAST * solution.step_ms, budgets)
            if deep is not None and deep.step_ms < solution.step_ms:
                if deep.host_tables:
                    return _plan_of(self._deep_search.problem, deep, budgets)
                # That search only found a better arrangement, which needs no deep queue.
                solution = self.search.adopt(deep.candidates, budgets) or solution
        return _plan_of(problem, solution, budgets)

    def _may_gain_by_depth(self, solution: Solution, budgets: Hardware) -> bool:
        """On one rank nothing beats HBM. On several, a cache can make room to balance them."""
        if not self.search.problem.training.deep_prefetch or budgets.device != "cuda":
            return False
        return budgets.ranks > 1 or solution.host_tables > 0

    @cached_property
    def _deep_search(self) -> Search:
        problem = _at_depth(self.search.problem, DEEP_PREFETCH)
        return Search(problem, self.search.catalog.at_depth(problem))


def _at_depth(problem: Problem, prefetch: int) -> Problem:
    if problem.training.prefetch == prefetch:
        return problem
    return problem.on(problem.hardware, problem.training.model_copy(update={"prefetch": prefetch}))


def _plan_of(problem: Problem, solution: Solution, budgets: Hardware) -> Plan:
    planned = {}
    for table, choice in enumerate(solution.choices):
        traffic, layout = choice.shards.traffic, choice.shards.layout
        planned[traffic.table.name] = TablePlan(
            table=traffic.table,
            sharding=layout.sharding,
            ranks=choice.ranks,
            column_shards=layout.column_blocks,
            placement=choice.placement,
            cache_fraction=choice.cache_fraction,
            ids=traffic.ids_per_example * traffic.global_batch_size,
            distinct_rows=traffic.distinct_rows,
            misses=solution.estimate.table_misses[table],
            reason=reason_for(problem, solution, table),
        )
    ranks = tuple(solution.estimate.ranks)
    return Plan(planned, ranks, budgets, problem.training, solution.is_last_resort)

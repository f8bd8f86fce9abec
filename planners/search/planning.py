"""`make_plan`: from the inputs, through the search, to a plan with its reasons."""

from collections.abc import Mapping, Sequence

from planners.hardware import Hardware
from planners.model.problem import Problem
from planners.model.profile import Profile
from planners.plan import Plan, TablePlan
from planners.search.reasons import reason_for
from planners.search.search import Search
from planners.search.shortfall import explain_shortfall
from planners.search.solution import Solution
from planners.spec import Constraint, TableSpec, Training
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
    search = Search(Problem(tables, hardware, training, profile, constraints))
    plan = fastest_plan(search)
    if plan is None:
        raise explain_shortfall(search)
    return plan


def fastest_plan(search: Search) -> Plan | None:
    """A deep prefetch takes more memory and moves rows faster, so it gets a search of its own."""
    problem = search.problem
    hardware, training = problem.hardware, problem.training
    solution = search.best(hardware)
    if solution is None:
        return None
    plan = _plan_of(problem, solution)
    may_deepen = training.deep_prefetch and training.prefetch == 1 and hardware.device == "cuda"
    if may_deepen and any(table.placement != "hbm" for table in plan.tables.values()):
        deep = problem.on(hardware, training.model_copy(update={"prefetch": DEEP_PREFETCH}))
        solution = Search(deep).best(hardware)
        if solution is not None and solution.estimate.step_ms < _AS_FAST * plan.step_ms:
            return _plan_of(deep, solution)
    return plan


def _plan_of(problem: Problem, solution: Solution) -> Plan:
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
    return Plan(planned, ranks, problem.hardware, problem.training, solution.is_last_resort)

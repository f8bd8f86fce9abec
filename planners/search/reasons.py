"""Why a table is where it is, in a few words."""

from collections.abc import Iterator

from planners.model.estimate import Choice
from planners.model.problem import Problem
from planners.search.solution import Solution
from planners.spec import Constraint
from sharded_tbe._util.memory import format_bytes

# A rank that uses less than this share of its budget had room for a larger cache.
_NEARLY_FULL = 0.95


def reason_for(problem: Problem, solution: Solution, table: int) -> str:
    """The reasons for the placement of the table with this index, and for its sharding."""
    clauses = list(_placement_clauses(problem, solution, table))
    if sharding := _sharding_clause(problem, solution.choices[table], problem.constraints[table]):
        clauses.append(sharding)
    return "; ".join(clauses)


def _placement_clauses(problem: Problem, solution: Solution, table: int) -> Iterator[str]:
    choice, constraint = solution.choices[table], problem.constraints[table]
    traffic = choice.shards.traffic
    is_too_small = (
        traffic.table.dynamic and traffic.distinct_ids > _NEARLY_FULL * traffic.table.rows
    )
    if is_too_small:
        yield f"TOO SMALL for a step's {traffic.distinct_ids:,.0f} ids, so some read zeros"
    elif len(constraint.placements) == 1:
        yield "pinned"
    elif choice.placement == "hbm":
        yield f"fits; {_percent(traffic.distinct_rows / traffic.table.rows)} used a step"
    elif choice.placement == "uvm":
        yield "seldom reused"
    else:
        yield _why_not_in_hbm(problem, choice)
    if choice.placement == "hbm":
        return

    misses = solution.estimate.table_misses[table]
    hit_rate = max(0, 1 - misses / traffic.distinct_rows) if traffic.distinct_rows else 1
    assumption = f" ({traffic.assumption})" if traffic.assumption else ""
    yield f"{_percent(hit_rate)} hits{assumption}"

    peak_hbm = max(solution.estimate.ranks[rank].hbm_bytes for rank in choice.ranks)
    size_was_free = choice.cache_fraction and not constraint.cache_fraction
    if size_was_free and peak_hbm < _NEARLY_FULL * problem.hardware.hbm:
        yield "more cache is no faster"


def _why_not_in_hbm(problem: Problem, choice: Choice) -> str:
    shards = choice.shards
    bytes_in_hbm = shards.hbm_bytes + shards.host_bytes - shards.index_bytes
    if bytes_in_hbm.max() > problem.hardware.hbm - problem.reserved_bytes:
        return "too large for HBM"
    return "HBM is worth more to others"


def _sharding_clause(problem: Problem, choice: Choice, constraint: Constraint) -> str | None:
    """Why the table is on several ranks, if that was the planner's choice."""
    shards, hardware = choice.shards, problem.hardware
    if len(choice.ranks) == 1 or len(constraint.shardings) == 1 or constraint.ranks:
        return None
    if shards.layout.replicated:
        return "replicas cost less than exchanging vectors"
    hbm_bytes = (shards.table_bytes + choice.own_slot_bytes).sum()
    if hbm_bytes > hardware.hbm - problem.reserved_bytes:
        return f"{format_bytes(hbm_bytes)} of HBM is too much for one rank"
    if shards.host_bytes.sum() > hardware.host:
        return f"{format_bytes(shards.host_bytes.sum())} is too much for one host"
    return "split for balance"


def _percent(share: float) -> str:
    """`share` to two digits."""
    if share >= 0.095:
        return f"{share:.0%}"
    if share >= 1e-4:
        return f"{100 * share:.2g}%"
    return "under 0.01%"

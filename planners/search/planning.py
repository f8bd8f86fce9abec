"""Making a plan."""

from collections.abc import Mapping, Sequence

from planners.hardware import Hardware
from planners.model.problem import Choice, Problem
from planners.model.profile import Profile
from planners.plan import Plan, TablePlan
from planners.search.search import Search
from planners.search.shortfall import shortfall
from planners.spec import Constraint, TableSpec, Training, format_bytes


def make_plan(
    tables: Sequence[TableSpec],
    hardware: Hardware,
    training: Training,
    *,
    profile: Profile | None = None,
    constraints: Mapping[str, Constraint] | None = None,
) -> Plan:
    """The plan with the fastest slowest rank that keeps the budgets, or raise `DoesNotFitError`."""
    problem = Problem(tables, hardware, training, profile, constraints)
    search = Search(problem)
    found = search.best(problem.hardware)
    if found is None:
        raise shortfall(search)
    placed = {}
    for choice, missed, pin in zip(found.choices, found.misses, problem.pins, strict=True):
        demand, layout = choice.shards.demand, choice.shards.layout
        spare = max(found.ranks[r].hbm_bytes for r in choice.ranks) < 0.95 * hardware.hbm
        reason = _placement_reason(problem, choice, pin, missed, spare)
        placed[demand.table.name] = TablePlan(
            demand.table,
            layout.sharding,
            choice.ranks,
            layout.columns,
            choice.placement,
            choice.cache_fraction,
            demand.ids * demand.batch,
            demand.distinct,
            missed,
            reason + _sharding_reason(problem, choice, pin),
        )
    return Plan(placed, tuple(found.ranks), problem.hardware, problem.training)


def _placement_reason(
    problem: Problem, choice: Choice, pin: Constraint, misses: float, spare: bool
) -> str:
    shards, demand, pinned = choice.shards, choice.shards.demand, len(pin.placements) == 1
    if choice.placement == "hbm":
        used = _percent(demand.distinct / demand.table.rows)
        return "pinned" if pinned else f"fits; {used} used a step"
    if pinned:
        cause = "pinned"
    elif choice.placement == "uvm":
        cause = "seldom reused"
    elif (shards.hbm + shards.host - shards.index)[0] > problem.hardware.hbm - problem.reserved:
        cause = "too large for HBM"
    else:
        cause = "HBM is worth more to others"
    hits = _percent(max(0, 1 - misses / demand.distinct) if demand.distinct else 1)
    source = "" if demand.source == "sample" else f" ({demand.source})"
    enough = spare and choice.cache_fraction and not pin.cache_fraction
    return f"{cause}; {hits} hits{source}" + ("; more cache is no faster" if enough else "")


def _sharding_reason(problem: Problem, choice: Choice, pin: Constraint) -> str:
    shards, hardware = choice.shards, problem.hardware
    if len(choice.ranks) == 1 or len(pin.shardings) == 1 or pin.ranks:
        return ""
    if shards.layout.replicated:
        return "; replicas cost less than exchanging vectors"
    held = (choice.cache_fraction or 0) * shards.rows * shards.slot_bytes
    size = (shards.weights + shards.state + shards.index + held).sum()
    if size > hardware.hbm - problem.reserved:
        return f"; {format_bytes(size)} is too much for one rank"
    if shards.host.sum() > hardware.host:
        return f"; {format_bytes(shards.host.sum())} is too much for one host"
    return "; split for balance"


def _percent(share: float) -> str:
    return (
        f"{share:.0%}"
        if share >= 0.095
        else f"{100 * share:.2g}%"
        if share >= 1e-4
        else "under 0.01%"
    )

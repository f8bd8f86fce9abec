"""`sharded-tbe bench plans`: predictions against measurements, and ours against stock plans."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from planners import Hardware, Plan, Training, make_plan
from sharded_tbe.bench.harness.timing import Timing
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.planner.trial import Planned, Trial, sample, table_specs, trial

_WARM_IDS = 100  # for each slot: enough to fill the cache and to halve its counts


@dataclass(frozen=True)
class Row:
    """One planner's plan at one budget."""

    percent: float
    budget_bytes: int
    planner: str
    placements: str
    predicted_ms: float
    measured_ms: float
    predicted_hbm_bytes: int
    measured_hbm_bytes: int | None
    predicted_misses: float
    measured_misses: float
    same_output: bool


def compare(
    workload: Workload,
    percents: Sequence[float],
    hardware: Hardware,
    timing: Timing,
    most_warmup: int,
) -> Iterator[Row]:
    """At each budget, a row for our plan and for each stock plan that exists."""
    tables = table_specs(workload, stated=False)
    profile = sample(workload, timing.device)
    size = sum(4 * table.rows * table.dim for table in tables)
    trials: dict[tuple, Trial] = {}
    for percent in percents:
        budget = int(size * percent / 100)
        limited = hardware.model_copy(update={"hbm": budget})
        ours = make_plan(
            tables,
            limited,
            Training(batch_size=workload.batch_size, deep_prefetch=True),
            profile=profile,
        )
        plans: dict[str, Plan | None] = {"ours": ours}
        if not timing.alone:
            from sharded_tbe.bench.planner.stock import stock_plan

            plans["stock default"] = stock_plan(workload, ours, profile, dynamic=False)
            plans["stock dynamic"] = stock_plan(workload, ours, profile, dynamic=True)
        for name, plan in plans.items():
            if plan is None:
                continue
            [rank], placed = plan.ranks, plan.tables.values()
            key = tuple((table.placement, table.cache_fraction) for table in placed)
            if key not in trials:
                warmup = 10 + int(_WARM_IDS * rank.cache_slots / sum(table.ids for table in placed))
                side = Planned(workload, plan, timing.device)
                trials[key] = trial(side, workload, min(warmup, most_warmup), timing)
                del side  # before the next is built
            result, counts = trials[key], Counter(table.placement for table in placed)
            yield Row(
                percent,
                budget,
                name,
                ", ".join(f"{count} {placement}" for placement, count in counts.most_common()),
                rank.step_ms,
                result.step_ms,
                rank.hbm_bytes,
                result.peak_hbm_bytes,
                rank.misses,
                result.misses,
                result.output.equal(next(iter(trials.values())).output),
            )

"""`sharded-tbe bench calibrate`: fit the planner's time model to this device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from planners import Constraint, Costs, Hardware, Plan, Training, make_plan
from planners.problem import Choice, Problem, step_ms
from sharded_tbe.bench.plan_trial import table_specs, trial
from sharded_tbe.bench.timing import Settings
from sharded_tbe.bench.workloads import Feature, Workload

# dim, batch size, ids a bag, skew, and the cache's share of the large tables (0: all in HBM).
PROBES = (
    (128, 256, 4, 1.05, 0),
    (128, 8192, 32, 1.1, 0),
    (128, 8192, 32, 0, 0),
    (128, 32768, 1, 1.1, 0),
    (32, 8192, 32, 1.1, 0),
    (32, 8192, 32, 0, 0),
    (128, 256, 4, 1.3, 0.002),
    (128, 8192, 32, 1.0, 0.08),
    (128, 8192, 32, 1.15, 0.1),
    (128, 8192, 32, 1.3, 0.02),
    (128, 8192, 32, 1.3, 0.5),
    (128, 8192, 4, 0, 0.05),
    (32, 8192, 32, 1.0, 0.08),
)
_UNFITTED = ("overlap", "intra_host_gb_s", "inter_host_gb_s")
_PULL = 0.03  # towards the starting constants, for those that the probes hardly tell apart
_PLENTY = 2**50


@dataclass(frozen=True)
class Probe:
    """A pinned plan, its measured time, and the rows that it moved over those predicted."""

    name: str
    plan: Plan
    measured_ms: float
    moved: float = 1.0

    def predicted_ms(self, costs: Costs) -> float:
        tables = self.plan.tables.values()
        pins = {t.table.name: Constraint(placement=t.placement) for t in tables}
        hardware = self.plan.hardware.model_copy(update={"costs": costs})
        problem = Problem([t.table for t in tables], hardware, self.plan.training, None, pins)
        pairs = zip(problem.menu, tables, strict=True)
        choices = [Choice(menu[0], t.ranks, t.placement, t.cache_fraction) for menu, t in pairs]
        [rank], _ = problem.estimate(choices)
        return float(step_ms(rank.lookup_ms, rank.transfer_ms * self.moved, costs.overlap))


def probe_plan(shape: tuple, rows: int, shrink: int, hardware: Hardware) -> tuple[Workload, Plan]:
    """Four large tables of `rows` rows and four small ones, with batches `shrink` times smaller."""
    dim, batch_size, ids, skew, fraction = shape
    small = [Feature(min(10**power, rows), dim, max(1, ids // 4)) for power in (2, 3, 4, 5)]
    workload = Workload(
        name=f"dim {dim}, batch {batch_size // shrink}, {ids} ids, skew {skew}, "
        + (f"{fraction:.1%} cached" if fraction else "hbm"),
        features=(*[Feature(rows, dim, ids, True)] * 4, *small),
        batch_size=batch_size // shrink,
        skew=skew,
    )
    tables = table_specs(workload, stated=True)
    cached, hbm = Constraint(cache_fraction=fraction or None), Constraint(placement="hbm")
    pins = {t.name: cached if fraction and i < 4 else hbm for i, t in enumerate(tables)}
    roomy = hardware.model_copy(update={"hbm": _PLENTY, "host": _PLENTY})
    training = Training(batch_size=workload.batch_size)
    return workload, make_plan(tables, roomy, training, constraints=pins)


def measure(workload: Workload, plan: Plan, settings: Settings, most_warmup: int) -> Probe:
    rank = plan.ranks[0]
    warmup = min(most_warmup, 5 + int(2 * rank.cache_slots / max(rank.misses, 1)))
    result = trial(workload, plan, warmup, settings)
    moved = (result.misses + result.write_backs) / 2 / max(rank.misses, 1)
    return Probe(workload.name, plan, result.step_ms, moved)


def fit(probes: Sequence[Probe], start: Costs) -> Costs:
    """The constants that best predict the probes, by relative error."""
    names = [name for name in Costs.model_fields if name not in _UNFITTED]

    def costs(x: np.ndarray) -> Costs:
        scaled = {n: getattr(start, n) * np.exp(v) for n, v in zip(names, x[1:], strict=True)}
        return start.model_copy(update={"overlap": x[0] - 1, **scaled})

    def errors(x: np.ndarray) -> np.ndarray:
        ratios = [probe.predicted_ms(costs(x)) / probe.measured_ms for probe in probes]
        return np.concatenate([np.log(ratios), _PULL * (x - first)])

    # Overlap is shifted by 1, because the solver's first step is as long as its starting point.
    first = np.array([1 + min(max(start.overlap, 0.01), 0.99), *[0.0] * len(names)])
    bounds = [1, *[-10] * len(names)], [2, *[10] * len(names)]
    best = least_squares(errors, first, bounds=bounds, ftol=1e-3, max_nfev=20).x
    return Costs(**{name: float(f"{value:.3g}") for name, value in costs(best)})

"""`sharded-tbe bench calibrate`: fit the planner's time model to this device."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from planners import Constraint, Costs, Hardware, Plan, Training, make_plan
from planners.model.estimate import Choice, estimate
from planners.model.problem import Problem
from sharded_tbe.bench.harness.timing import Timing
from sharded_tbe.bench.harness.workloads import Feature, Workload
from sharded_tbe.bench.planner.trial import PLENTY, Planned, table_specs, trial
from sharded_tbe.sizing import DEEP_PREFETCH


class Rig(NamedTuple):
    """A module of four large tables and four small ones, and the traffic that it is timed on."""

    dim: int
    scale: int  # of the large tables' rows
    cache_fraction: float  # 0: all in HBM
    traffic: tuple[tuple[int, int, float], ...]  # batch size, ids a bag, skew
    dynamic: bool = False  # whether the large tables are
    prefetch: tuple[int, ...] = (1,)  # the depths at which each traffic is timed


# A step hides all but its longest part, so each part needs probes in which it is the longest:
# tiny batches for issuing, huge ones for lookups, and uniform ids for transfers. Middling batches
# show the time to start kernels, and skewed ids behind a cache how lookups hold up transfers.
_TINY, _MIDDLING = (256, 4, 1.5), (16384, 24, 1.1)
RIGS = (
    Rig(128, 1, 0, (_TINY, _MIDDLING, (32768, 32, 1.1), (32768, 32, 0), (327680, 1, 1.1))),
    Rig(32, 1, 0, (_TINY, (16384, 24, 0), (65536, 32, 1.1), (65536, 32, 0))),
    Rig(32, 1, 0, (_TINY, (65536, 32, 1.3)), dynamic=True),
    Rig(32, 1, 0.8, ((32768, 32, 1.5),)),
    Rig(128, 1, 0.04, (_TINY, (32768, 32, 1.5), (8192, 6, 0))),
    Rig(
        128,
        3,
        0.06,
        (_TINY, (8192, 1, 0), (8192, 3, 0), (8192, 8, 0), (16384, 16, 1.1), (32768, 24, 1.3)),
        prefetch=(1, DEEP_PREFETCH),
    ),
)
FITTED = (
    "module_ms",
    "id_ns",
    "gather_gb_s",
    "hbm_gb_s",
    "cache_ms",
    "sweep_ms",
    "cached_id_ns",
    "slot_ns",
    "host_gb_s",
    "host_page_ns",
    "host_reach_gb",
    "launch_share",
    "contention",
    "keymap_ms",
    "keymap_id_ns",
)
_SHARES = ("launch_share", "contention")  # These cannot pass 1.
_PULL = 0.05  # towards the starting constants, for those that the probes hardly tell apart
_RANGE = 10  # no constant ends further than this factor from its start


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
        pairs = zip(problem.alternatives, tables, strict=True)
        choices = [Choice(menu[0], t.ranks, t.placement, t.cache_fraction) for menu, t in pairs]
        [rank] = estimate(problem, choices).ranks
        parts = [rank.issue_ms, rank.lookup_ms, rank.transfer_ms * self.moved]
        return float(problem.overlapped_ms(*parts))


def probe_plans(
    rig: Rig, rows: int, shrink: int, hardware: Hardware
) -> Iterator[tuple[Workload, Plan]]:
    """The rig's probes, with batches `shrink` times smaller, in half the host memory at most."""
    dim, fraction = rig.dim, rig.cache_fraction
    rows = max(1, min(rows * rig.scale, hardware.host // 2 // (4 * dim * 4)))
    place = f"{4 * rows * dim * 4 / 1e9:.2g} GB " + (
        f"{fraction:.1%} cached" if fraction else "hbm"
    )
    place += " dynamic" * rig.dynamic
    cached, hbm = Constraint(cache_fraction=fraction or None), Constraint(placement="hbm")
    roomy = hardware.model_copy(update={"hbm": PLENTY, "host": PLENTY})
    for prefetch, (batch_size, ids, skew) in itertools.product(rig.prefetch, rig.traffic):
        small = [Feature(min(10**power, rows), dim, max(1, ids // 4)) for power in (2, 3, 4, 5)]
        workload = Workload(
            name=f"dim {dim}, {place}, batch {batch_size // shrink}, {ids} ids, skew {skew}"
            + f", prefetch {prefetch}" * (prefetch > 1),
            features=(*[Feature(rows, dim, ids, True)] * 4, *small),
            batch_size=batch_size // shrink,
            skew=skew,
            capacity_fraction=1 if rig.dynamic else None,
        )
        tables = table_specs(workload, stated=True)
        pins = {t.name: cached if fraction and i < 4 else hbm for i, t in enumerate(tables)}
        training = Training(batch_size=workload.batch_size, prefetch=prefetch)
        yield workload, make_plan(tables, roomy, training, constraints=pins)


def measure(
    plans: Sequence[tuple[Workload, Plan]], timing: Timing, most_warmup: int
) -> Iterator[Probe]:
    """Time one rig's probes on one module, since pinning its tables takes longer than they do."""
    side = Planned(*plans[0], timing.device)
    for workload, plan in plans:
        rank, side.plan = plan.ranks[0], plan
        warmup = min(most_warmup, 5 + int(2 * rank.cache_slots / max(rank.misses, 1)))
        result = trial(side, workload, warmup, timing)
        moved = (result.misses + result.write_backs) / 2 / max(rank.misses, 1)
        yield Probe(workload.name, plan, result.step_ms, moved)


def fit(probes: Sequence[Probe], start: Costs) -> Costs:
    """The constants that best predict the probes, by relative error."""

    def costs(x: np.ndarray) -> Costs:
        scaled = {n: getattr(start, n) * np.exp(v) for n, v in zip(FITTED, x, strict=True)}
        return start.model_copy(update=scaled)

    def errors(x: np.ndarray) -> np.ndarray:
        ratios = [probe.predicted_ms(costs(x)) / probe.measured_ms for probe in probes]
        return np.concatenate([np.log(ratios), _PULL * x])

    factors = [1 / getattr(start, name) if name in _SHARES else _RANGE for name in FITTED]
    bounds = -np.log(_RANGE), np.log(np.minimum(factors, _RANGE))
    best = least_squares(errors, np.zeros(len(FITTED)), bounds=bounds, ftol=1e-2, max_nfev=12).x
    fitted = costs(best)
    return start.model_copy(update={name: float(f"{getattr(fitted, name):.3g}") for name in FITTED})

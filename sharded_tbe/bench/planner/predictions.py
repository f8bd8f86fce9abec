"""`sharded-tbe bench predictions`: the time model on workloads that it was not fitted to."""

from dataclasses import dataclass

from planners import Constraint, Hardware, Plan, Training, make_plan
from sharded_tbe.bench.harness.timing import Timing
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.planner.trial import PLENTY, Planned, sample, table_specs, trial
from sharded_tbe.errors import InvalidValueError

# None of these has the tables or the batches of a probe of `bench calibrate`.
UNSEEN = (
    "dcn",
    "dcn-uniform",
    "dcn-d32",
    "dcn-fp16",
    "dcn-adam",
    "onehot-64k",
    "seq-d32",
    "mixed-200",
    "dcn-cached",
    "dcn-cached-1.2",
    "dcn-cache-2%",
    "dcn-dynamic",
)


@dataclass(frozen=True)
class Prediction:
    """One workload's step, as predicted and as measured."""

    workload: str
    longest_part: str
    predicted_ms: float
    measured_ms: float
    predicted_misses: float
    measured_misses: float
    predicted_hbm_bytes: int
    measured_hbm_bytes: int | None

    @property
    def error(self) -> float:
        return self.predicted_ms / self.measured_ms - 1


def check_plannable(workload: Workload) -> None:
    workload.validate()
    is_artificial = workload.misses is not None or workload.staging_rows is not None
    if workload.model or workload.compiled or workload.variable_batch or is_artificial:
        raise InvalidValueError(
            f"{workload.name}: the planner cannot describe a whole model, variable batch sizes, "
            "forced misses or a stated number of staging rows"
        )


def predict_and_measure(
    workload: Workload, hardware: Hardware, timing: Timing, most_warmup: int
) -> Prediction:
    """Plan the workload with its own placements, from a sample of its ids, and then run it."""
    plan = _pinned_plan(workload, hardware, timing)
    [rank] = plan.ranks
    side = Planned(workload, plan, timing.device)
    result = trial(side, workload, min(workload.warmup, most_warmup), timing)
    parts = {"issue": rank.issue_ms, "lookup": rank.lookup_ms, "transfer": rank.transfer_ms}
    return Prediction(
        workload=workload.name,
        longest_part=max(parts, key=parts.__getitem__),
        predicted_ms=rank.step_ms,
        measured_ms=result.step_ms,
        predicted_misses=rank.misses,
        measured_misses=result.misses,
        predicted_hbm_bytes=rank.hbm_bytes,
        measured_hbm_bytes=result.peak_hbm_bytes,
    )


def _pinned_plan(workload: Workload, hardware: Hardware, timing: Timing) -> Plan:
    tables = table_specs(workload, stated=False)
    pins = {
        table.name: Constraint(
            placement=placement,
            cache_fraction=workload.cache_fraction if placement == "cached" else None,
        )
        for table, placement in zip(tables, workload.placements, strict=True)
    }
    return make_plan(
        tables,
        hardware.model_copy(update={"hbm": PLENTY, "host": PLENTY}),
        Training(batch_size=workload.batch_size, cache_policy=workload.policy, deep_prefetch=True),
        profile=sample(workload, timing.device),
        constraints=pins,
    )

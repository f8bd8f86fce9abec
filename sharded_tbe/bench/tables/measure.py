"""Time the tables of one workload on both sides, and check that the sides agree."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from sharded_tbe.bench.harness.batches import Inputs, draw, output_gradient
from sharded_tbe.bench.harness.memory import release
from sharded_tbe.bench.harness.timing import DrawnBatches, Timing, alternate
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables.dynamic import measure_dynamic
from sharded_tbe.bench.tables.results import Result, per_step
from sharded_tbe.bench.tables.sides import TRIAL_ROUNDS, Ours, Side, rounding_tolerance, time_sides

if TYPE_CHECKING:
    from sharded_tbe.bench.tables.fbgemm import Baseline

_MOST_TRIAL_STEPS = 30


class Bench:
    """Measures workloads in turn, keeping FBGEMM's host tables while the next can use them."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self._baseline: Baseline | None = None

    def measure(self, workload: Workload) -> Result:
        """Run both sides over the same batches, from the same weights."""
        timing, device = self.timing, self.timing.device
        # It is put back only after a success, so that a failure leaves nothing half used.
        baseline, self._baseline = self._baseline, None
        if baseline and (
            workload.model
            or workload.compiled
            or workload.is_dynamic
            or not baseline.serves(workload)
        ):
            baseline = None
        release()
        if workload.model:
            from sharded_tbe.bench.tables.model import measure_model

            return measure_model(workload, timing)
        if workload.compiled:
            from sharded_tbe.bench.tables.compiled import measure_compiled

            return measure_compiled(workload, timing)
        if workload.is_dynamic:
            return measure_dynamic(workload, timing)
        if baseline is None and not timing.alone:
            from sharded_tbe.bench.tables.fbgemm import Baseline

            baseline = Baseline(workload, device)
        result = _measure(Ours(workload, device), baseline, timing)
        if workload.placement != "hbm":
            self._baseline = baseline
        return result


def _measure(ours: Ours, baseline: "Baseline | None", timing: Timing) -> Result:
    workload, device, steps = ours.workload, timing.device, timing.steps
    drawn = DrawnBatches(draw(workload, device), workload.warmup, timing)
    warmup, rounds, last = drawn.warmup, drawn.rounds, drawn.last
    gradient = output_gradient(workload, last)
    distinct = [ids.unique().long() for ids in last.split(workload)]
    result = Result(workload=workload, ids=len(last.indices), distinct_rows=sum(map(len, distinct)))
    result.forward_bytes, result.backward_bytes = traffic(workload, last, distinct)

    def train(side: Side, batches: Sequence[Inputs]) -> None:
        side.train(batches, gradient)

    sides: list[Side] = [ours]
    fbgemm = None
    if baseline:
        trial = [batches[:_MOST_TRIAL_STEPS] for batches in rounds[:TRIAL_ROUNDS]]
        fbgemm, choices, modes_ms = baseline.fastest(workload, warmup, trial, gradient)
        sides.append(fbgemm)
        # The gradient is fixed, so rows are independent, and only those compared need to be equal.
        fbgemm.restart(distinct, ours.rows(distinct))
    result.sides, stats = time_sides(sides, drawn, train, timing)
    if fbgemm:
        result.sides[fbgemm.name].settings = choices
        result.sides[fbgemm.name].modes_ms = modes_ms
    if workload.placement != "hbm":
        result.sides["ours"].cache_per_step = per_step([stats], steps * timing.rounds)

    if fbgemm:
        tolerance = rounding_tolerance(workload, len(drawn.in_order()))
        result.check(
            "outputs", ours.train([last], gradient), fbgemm.train([last], gradient), tolerance
        )
        for mine, theirs in zip(ours.rows(distinct), fbgemm.rows(distinct), strict=True):
            result.check("rows", mine, theirs, tolerance)
        if workload.placement == "cached" and 0 < fbgemm.cache_bytes() < ours.cache_bytes():
            result.error = "our cache is larger than FBGEMM's"
    # Last, because FBGEMM counts a forward pass as a step of Adam.
    if workload.placement == "hbm":
        if fbgemm:
            choices["forward"] = fbgemm.tune(partial(fbgemm.infer, rounds[0][:10]))
        for side in sides:
            side.infer(warmup)
        for name, time in alternate(sides, rounds, Side.infer).items():
            result.sides[name].forward_ms = time
    result.compare()
    return result


def traffic(workload: Workload, batch: Inputs, distinct: Sequence[Tensor]) -> tuple[int, int]:
    """The bytes of a forward and of a backward pass, as `docs/benchmarks.md` counts them."""
    state = list(workload.optimizer_class.state.values())
    inputs = (
        batch.indices.nbytes + batch.offsets.nbytes + 4 * len(batch.indices) * workload.weighted
    )
    forward = backward = inputs
    for feature, bags, ids, rows in zip(
        workload.features, workload.batch_sizes, batch.split(workload), distinct, strict=True
    ):
        row = feature.dim * workload.itemsize
        output = 4 * feature.dim * (len(ids) if workload.pooling == "none" else bags)
        row_state = 4 * (state.count("row") + feature.dim * state.count("element"))
        forward += len(ids) * row + output
        backward += output + 2 * len(rows) * (row + row_state)
    return forward, backward

"""Run a one-rank plan of a workload on our module, and measure what the planner predicts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from planners import Plan, Profile, TablePlan, TableSpec
from sharded_tbe import Cache, DynamicTable, Table, TableBatchedEmbedding
from sharded_tbe.bench.harness.batches import draw, output_gradient
from sharded_tbe.bench.harness.memory import release
from sharded_tbe.bench.harness.timing import RoundTime, StepTime, Timing, clock
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables.sides import DTYPES, LEARNING_RATE, Ours
from sharded_tbe.tables import AnyTable

PLENTY = 2**50  # a budget that leaves a pinned plan as it is
_SAMPLE_BATCHES = 16
_CHUNK = 50  # batches drawn at a time


@dataclass(frozen=True)
class Trial:
    """Misses and write-backs are rows a step."""

    step_ms: float
    peak_hbm_bytes: int | None
    misses: float
    write_backs: float
    output: torch.Tensor  # of the third step from zero weights, which no plan may change


def table_specs(workload: Workload, stated: bool) -> list[TableSpec]:
    """The workload's tables; their ids are `stated`, or left to a profile."""
    states = list(workload.optimizer_class.state.values())
    specs = []
    for number, feature in enumerate(workload.features):
        capacity = workload.capacity(feature)
        spec = TableSpec(
            name=f"t{number}",
            rows=capacity or max(1, feature.rows),
            dim=feature.dim,
            ids_per_bag=feature.ids_per_bag if stated else None,
            skew=workload.skew if stated else None,
            pooled=workload.pooling != "none",
            weight_bytes=DTYPES[workload.dtype].itemsize,  # type: ignore[arg-type]
            row_states=states.count("row"),
            element_states=states.count("element"),
            weighted=workload.weighted,
            dynamic=capacity is not None,
        )
        specs.append(spec)
    return specs


def sample(workload: Workload, device: torch.device) -> Profile:
    """A profile of batches that no trial sees."""
    tables = table_specs(workload, stated=False)
    rows = {table.name: table.rows for table in tables}
    drawn = itertools.islice(draw(workload, device, seed=1), _SAMPLE_BATCHES)
    ids = ([part.cpu() for part in batch.split(workload)] for batch in drawn)
    batches = ((workload.batch_size, dict(zip(rows, parts, strict=True))) for parts in ids)
    return Profile.from_batches(rows, batches, dynamic=[t.name for t in tables if t.dynamic])


class Planned(Ours):
    """A module laid out as `plan` says."""

    def __init__(self, workload: Workload, plan: Plan, device: torch.device) -> None:
        release()
        self.plan = plan
        super().__init__(workload, device)

    @property
    def prefetch_depth(self) -> int:
        return self.plan.training.prefetch

    def build(self) -> TableBatchedEmbedding:
        return TableBatchedEmbedding(
            [_table(planned) for planned in self.plan.tables.values()],
            self.workload.optimizer_class(LEARNING_RATE),
            self.workload.pooling,
            self.device,
            weights_dtype=DTYPES[self.workload.dtype],
            cache=Cache(policy=self.workload.policy),
        )


def _table(planned: TablePlan) -> AnyTable:
    spec = planned.table
    shared = spec.name, spec.rows, spec.dim, planned.placement, planned.cache_fraction
    return DynamicTable(*shared, init_scale=0) if spec.dynamic else Table(*shared, init=torch.zero_)


def trial(side: Planned, workload: Workload, warmup: int, timing: Timing) -> Trial:
    """Time `side` on fresh batches of `workload`, with prefetch, after `warmup` steps."""
    device = timing.device
    stream = draw(workload, device)

    def fresh(count: int) -> Sequence:
        return list(itertools.islice(stream, count))

    def timed(count: int) -> RoundTime:
        batches = fresh(count)
        # As in a job, the backward pass runs on the calling thread.
        with side.meter.turn(), torch.autograd.set_multithreading_enabled(False):
            return clock(partial(side.train, batches, gradient), count, device)

    first = fresh(3)
    gradient = output_gradient(workload, first[0])
    with side.meter.turn():
        output = side.train(first, gradient).cpu()
    for done in range(0, warmup, _CHUNK):
        timed(min(_CHUNK, warmup - done))
    side.module.reset_cache_stats()
    # Each round fills and drains the queue, so a deep one needs longer rounds.
    round_steps = timing.steps * max(side.prefetch_depth // 2, 1)
    time = StepTime.of([timed(round_steps) for _ in range(timing.rounds)])
    stats, steps = side.module.cache_stats(), round_steps * timing.rounds
    # A training loop would also hold the gradient and two batches, which were drawn off the meter.
    inputs = gradient.nbytes + 2 * (first[0].indices.nbytes + first[0].offsets.nbytes)
    peak = side.meter.peak and side.meter.peak + inputs
    return Trial(time.median, peak, stats.unique_misses / steps, stats.write_backs / steps, output)

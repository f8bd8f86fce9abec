"""Run a one-rank plan of a workload on our module, and measure what the planner predicts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from planners import Plan, Profile, TableSpec
from sharded_tbe import Table, TableBatchedEmbedding, optim
from sharded_tbe.bench.harness.batches import draw, output_gradient
from sharded_tbe.bench.harness.memory import release
from sharded_tbe.bench.harness.timing import RoundTime, StepTime, Timing, clock
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables.sides import LEARNING_RATE, Ours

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
    return [
        TableSpec(
            name=f"t{t}",
            rows=feature.rows,
            dim=feature.dim,
            ids_per_bag=feature.ids_per_bag if stated else None,
            skew=workload.skew if stated else None,
            row_states=1,
        )
        for t, feature in enumerate(workload.features)
    ]


def sample(workload: Workload, device: torch.device, batches: int) -> Profile:
    """A profile of batches that no trial sees."""
    rows = {table.name: table.rows for table in table_specs(workload, False)}
    drawn = itertools.islice(draw(workload, device, seed=1), batches)
    ids = ([part.cpu() for part in batch.split(workload)] for batch in drawn)
    return Profile.from_batches(
        rows, ((workload.batch_size, dict(zip(rows, parts, strict=True))) for parts in ids)
    )


class Planned(Ours):
    """A module laid out as `plan` says."""

    def __init__(self, workload: Workload, plan: Plan, device: torch.device) -> None:
        release()
        self.plan = plan
        super().__init__(replace(workload, placement="cached"), device)  # so that it prefetches

    def build(self) -> TableBatchedEmbedding:
        tables = [
            Table(name, t.table.rows, t.table.dim, t.placement, t.cache_fraction, init=torch.zero_)
            for name, t in self.plan.tables.items()
        ]
        return TableBatchedEmbedding(
            tables, optim.RowwiseAdagrad(LEARNING_RATE), device=self.device
        )


def trial(side: Planned, workload: Workload, warmup: int, timing: Timing) -> Trial:
    """Time `side` on fresh batches of `workload`, with prefetch, after `warmup` steps."""
    device = timing.device
    stream = draw(workload, device)

    def fresh(count: int) -> Sequence:
        return list(itertools.islice(stream, count))

    def timed(count: int) -> RoundTime:
        batches = fresh(count)
        with side.meter.turn():
            return clock(partial(side.train, batches, gradient), count, device)

    first = fresh(3)
    gradient = output_gradient(workload, first[0])
    with side.meter.turn():
        output = side.train(first, gradient).cpu()
    for done in range(0, warmup, _CHUNK):
        timed(min(_CHUNK, warmup - done))
    side.module.reset_cache_stats()
    time = StepTime.of([timed(timing.steps) for _ in range(timing.rounds)])
    stats, steps = side.module.cache_stats(), timing.steps * timing.rounds
    # A training loop would also hold the gradient and two batches, which were drawn off the meter.
    inputs = gradient.nbytes + 2 * (first[0].indices.nbytes + first[0].offsets.nbytes)
    peak = side.meter.peak and side.meter.peak + inputs
    return Trial(time.median, peak, stats.unique_misses / steps, stats.write_backs / steps, output)

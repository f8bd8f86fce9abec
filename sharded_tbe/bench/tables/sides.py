"""A side of a comparison, the memory that both sides get, and our own side."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_tbe import Cache, CacheStats, Table, TableBatchedEmbedding
from sharded_tbe.bench.harness.batches import Inputs
from sharded_tbe.bench.harness.memory import Meter
from sharded_tbe.bench.harness.timing import DrawnBatches, Timing, alternate, kernels, synchronize
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables.results import Figures
from sharded_tbe.tables import AnyTable

LEARNING_RATE = 0.01
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
WAYS = 32  # slots in one of FBGEMM's cache sets
# For each id of a batch: with one batch prefetched, and for each further one.
_BYTES_IN_FLIGHT, _BYTES_QUEUED = 128, 6
# Beside its row, a slot of FBGEMM's prefetch pipeline has a tag, a time and a lock.
_SLOT_BOOKKEEPING_BYTES = 8 + 8 + 4
_TABLE_NUMBER_BYTES = 4  # for every row behind its cache


class CacheMode(NamedTuple):
    """One way to run FBGEMM's cache. Which is fastest depends on the ids."""

    name: str
    algorithm: str  # a member of its `CacheAlgorithm`
    pipelined: bool  # whether the next batch is fetched on a side stream


CACHE_MODES = (
    CacheMode("pipeline", "LRU", pipelined=True),
    CacheMode("lru", "LRU", pipelined=False),
    CacheMode("lfu", "LFU", pipelined=False),
)
TRIAL_ROUNDS = 2  # in which each mode is timed, before the fastest meets our side


def cache_sets(workload: Workload) -> int:
    """The size of FBGEMM's cache, which is the same in all of its modes."""
    rows = sum(f.rows for f in workload.features if f.large)
    return max(1, -(-int(rows * workload.cache_fraction) // WAYS))


def cache_bytes(workload: Workload) -> int:
    """The HBM of FBGEMM's cache as a prefetch pipeline."""
    large = [f for f in workload.features if f.large]
    slot = max(f.dim for f in large) * workload.itemsize + _SLOT_BOOKKEEPING_BYTES
    return cache_sets(workload) * WAYS * slot + _TABLE_NUMBER_BYTES * sum(f.rows for f in large)


def our_cache(workload: Workload) -> Cache:
    """FBGEMM's bytes, less the room that our batches in flight take beyond its own."""
    size = None
    if workload.placement == "cached":
        ids = workload.batch_size * sum(f.ids_per_bag for f in workload.features)
        in_flight = ids * (_BYTES_IN_FLIGHT + _BYTES_QUEUED * max(workload.prefetch - 1, 0))
        size = max(cache_bytes(workload) - in_flight, cache_bytes(workload) * 3 // 4)
    return Cache(policy=workload.policy, bytes=size, staging_rows=workload.staging_rows)


def rounding_tolerance(workload: Workload, steps: int) -> float:
    """Each side rounds every update in its own way, and the errors add as a random walk."""
    return max(1e-4, torch.finfo(DTYPES[workload.dtype]).eps * math.sqrt(steps))


class Side:
    """A module, what it cost to build, and the loop that trains it."""

    name: str

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device, self.meter = workload, device, Meter(device)
        start = time.perf_counter()
        with self.meter.turn():
            self.module = self.build()
            synchronize(device)
        self.build_seconds = time.perf_counter() - start

    def build(self) -> Any:
        raise NotImplementedError

    @property
    def prefetch_depth(self) -> int:
        """Only host tables are prefetched."""
        return 0 if self.workload.placement == "hbm" else 1

    def prefetch(self, batch: Inputs) -> None:
        raise NotImplementedError

    def cache_bytes(self) -> int:
        raise NotImplementedError

    def restart(self, ids: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
        """As a peer, start from the given rows of each table."""
        raise NotImplementedError

    def forward(self, batch: Inputs) -> Tensor:
        output: Tensor = self.module(
            batch.indices,
            batch.offsets,
            batch.per_sample_weights,
            batch_size_per_feature_per_rank=batch.batch_size_per_feature_per_rank,
        )
        return output

    def step(self, batch: Inputs, gradient: Tensor | None) -> Tensor:
        output = self.forward(batch)
        output.backward(gradient)
        return output

    def train(self, batches: Sequence[Inputs], gradient: Tensor | None) -> Tensor:
        """Take a step on each batch, and return the last output."""
        ahead = self.prefetch_depth
        for batch in batches[:ahead]:
            self.prefetch(batch)
        for step, batch in enumerate(batches[:-1]):
            if ahead and step + ahead < len(batches):
                self.prefetch(batches[step + ahead])
            self.step(batch, gradient)
        self.drain()
        return self.step(batches[-1], gradient).detach()

    def drain(self) -> None:
        """Order what follows after the prefetches so far, where the module leaves that to us."""

    @torch.no_grad()
    def infer(self, batches: Sequence[Inputs]) -> None:
        for batch in batches:
            self.forward(batch)

    def rows(self, ids: Sequence[Tensor]) -> list[Tensor]:
        """A copy of the given rows of each table."""
        self.module.flush()
        tables = self.module.split_embedding_weights()
        return [w[i.to(w.device)].to(self.device) for w, i in zip(tables, ids, strict=True)]


class Ours(Side):
    """A `TableBatchedEmbedding`."""

    name = "ours"

    def tables(self) -> list[AnyTable]:
        placed = zip(self.workload.features, self.workload.placements, strict=True)
        return [Table(f"t{t}", f.rows, f.dim, placement) for t, (f, placement) in enumerate(placed)]

    def build(self) -> TableBatchedEmbedding:
        w = self.workload
        return TableBatchedEmbedding(
            self.tables(),
            w.optimizer_class(LEARNING_RATE),
            w.pooling,
            self.device,
            weights_dtype=DTYPES[w.dtype],
            cache=our_cache(w),
            seed=0,
        )

    @property
    def prefetch_depth(self) -> int:
        return 0 if self.workload.placement == "hbm" else self.workload.prefetch

    def prefetch(self, batch: Inputs) -> None:
        self.module.prefetch(batch.indices, batch.offsets, batch.batch_size_per_feature_per_rank)

    def cache_bytes(self) -> int:
        return int(self.module.memory().cache_bytes)


class Timed(NamedTuple):
    """What every comparison reports."""

    sides: dict[str, Figures]
    our_stats: CacheStats  # Of the timed rounds alone.


def time_sides(
    sides: Sequence[Side],
    drawn: DrawnBatches[Any],
    train: Callable[[Any, Any], object],
    timing: Timing,
) -> Timed:
    """Warm up, time and perhaps profile `train(side, batches)`. Our side is the first."""
    for side in sides:
        with side.meter.turn():
            train(side, drawn.warmup)
    ours = sides[0].module
    ours.reset_cache_stats()
    times = alternate(sides, drawn.rounds, train)
    timed = Timed({}, ours.cache_stats())
    for side in sides:
        figures = timed.sides[side.name] = Figures(
            step_ms=times[side.name],
            build_seconds=side.build_seconds,
            peak_hbm_bytes=side.meter.peak,
            cache_bytes=side.cache_bytes(),
        )
        if timing.profile:
            profiled = partial(train, side, drawn.profiled)
            with side.meter.turn():
                figures.kernels = kernels(profiled, timing.steps, timing.device)
    return timed

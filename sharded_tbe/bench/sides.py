"""The two sides of a comparison: our module and FBGEMM's, built for a workload and driven alike."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded_tbe import Cache, Table, TableBatchedEmbedding, optim
from sharded_tbe.bench.batches import Batch
from sharded_tbe.bench.timing import Meter, clock, synchronize
from sharded_tbe.bench.workloads import Workload

LEARNING_RATE = 0.01
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Ours, and the member of FBGEMM's OptimType. Their other defaults are the same.
OPTIMIZERS: dict[str, tuple[Any, str]] = {
    "sgd": (optim.SGD, "EXACT_SGD"),
    "adagrad": (optim.Adagrad, "EXACT_ADAGRAD"),
    "rowwise_adagrad": (optim.RowwiseAdagrad, "EXACT_ROWWISE_ADAGRAD"),
    "adam": (optim.Adam, "ADAM"),
    "partial_rowwise_adam": (optim.PartialRowwiseAdam, "PARTIAL_ROWWISE_ADAM"),
    "lamb": (optim.LAMB, "LAMB"),
    "partial_rowwise_lamb": (optim.PartialRowwiseLAMB, "PARTIAL_ROWWISE_LAMB"),
    "lars": (optim.LARS, "LARS_SGD"),
}
_WAYS = 32
_BYTES_IN_FLIGHT = 128  # for each id of a batch
# FBGEMM's buffers with an entry for each slot, and what an empty slot holds.
_SLOT_BUFFERS = {"lxu_cache_state": -1, "lxu_state": 0, "lxu_cache_locking_counter": 0}


def _cache_sets(workload: Workload) -> int:
    rows = sum(f.rows for f in workload.features if f.large)
    return max(1, -(-int(rows * workload.cache_fraction) // _WAYS))


def cache_bytes(workload: Workload) -> int:
    """The HBM of FBGEMM's cache: a row, tag, time and lock a slot, and a table number a row."""
    large = [f for f in workload.features if f.large]
    slot = max(f.dim for f in large) * workload.itemsize + 8 + 8 + 4
    return _cache_sets(workload) * _WAYS * slot + 4 * sum(f.rows for f in large)


def our_cache(workload: Workload) -> Cache:
    """FBGEMM's bytes, less the room that our batches in flight take beyond its own."""
    size = None
    if workload.placement == "cached":
        ids = workload.batch_size * sum(f.ids_per_bag for f in workload.features)
        size = max(cache_bytes(workload) - _BYTES_IN_FLIGHT * ids, cache_bytes(workload) * 3 // 4)
    return Cache(policy=workload.policy, bytes=size, staging_rows=workload.staging_rows)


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

    def prefetch(self, batch: Batch) -> None:
        raise NotImplementedError

    def cache_bytes(self) -> int:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        output: Tensor = self.module(
            batch.indices,
            batch.offsets,
            batch.per_sample_weights,
            batch_size_per_feature_per_rank=batch.batch_size_per_feature_per_rank,
        )
        return output

    def train(self, batches: Sequence[Batch], gradient: Tensor) -> Tensor:
        """Take a step on each batch, and return the last output. Host tables are prefetched."""
        ahead = self.workload.placement != "hbm"
        if ahead:
            self.prefetch(batches[0])
        for batch, following in itertools.pairwise(batches):
            if ahead:
                self.prefetch(following)
            self.forward(batch).backward(gradient)
        if ahead:
            self.drain()
        output = self.forward(batches[-1])
        output.backward(gradient)
        return output.detach()

    def drain(self) -> None:
        """Order what follows after the prefetches so far, where the module leaves that to us."""

    @torch.no_grad()
    def infer(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self.forward(batch)

    def rows(self, ids: Sequence[Tensor]) -> list[Tensor]:
        """A copy of the given rows of each table."""
        self.module.flush()
        tables = self.module.split_embedding_weights()
        return [w[i.to(w.device)].to(self.device) for w, i in zip(tables, ids, strict=True)]


class Ours(Side):
    name = "ours"

    def build(self) -> TableBatchedEmbedding:
        w = self.workload
        tables = [
            Table(f"t{t}", f.rows, f.dim, placement)
            for t, (f, placement) in enumerate(zip(w.features, w.placements, strict=True))
        ]
        return TableBatchedEmbedding(
            tables,
            OPTIMIZERS[w.optimizer][0](LEARNING_RATE),
            w.pooling,
            self.device,
            weights_dtype=DTYPES[w.dtype],
            cache=our_cache(w),
            seed=0,
        )

    def prefetch(self, batch: Batch) -> None:
        self.module.prefetch(batch.indices, batch.offsets, batch.batch_size_per_feature_per_rank)

    def cache_bytes(self) -> int:
        return int(self.module.memory().cache_bytes)


class Fbgemm(Side):
    """FBGEMM's training TBE. On a CPU it has no placements, and holds every table in RAM."""

    name = "fbgemm"

    def __init__(self, workload: Workload, device: torch.device) -> None:
        cached = workload.placement == "cached" and device.type == "cuda"
        self.stream = torch.cuda.Stream(device, priority=-1) if cached else None
        super().__init__(workload, device)

    def build(self) -> Any:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        w, cuda = self.workload, self.device.type == "cuda"
        names = {"hbm": "DEVICE", "uvm": "MANAGED", "cached": "MANAGED_CACHING"}
        compute = ops.ComputeDevice.CUDA if cuda else ops.ComputeDevice.CPU
        specs = [
            (f.rows, f.dim, ops.EmbeddingLocation[names[placement] if cuda else "HOST"], compute)
            for f, placement in zip(w.features, w.placements, strict=True)
        ]
        try:
            return ops.SplitTableBatchedEmbeddingBagsCodegen(
                specs,
                optimizer=ops.OptimType[OPTIMIZERS[w.optimizer][1]],
                learning_rate=LEARNING_RATE,
                pooling_mode=ops.PoolingMode[w.pooling.upper()],
                # It has no bf16 weights; fp16 moves the same bytes.
                weights_precision=ops.SparseType["FP32" if w.dtype == "fp32" else "FP16"],
                cache_sets=_cache_sets(w),
                prefetch_pipeline=self.stream is not None,
                uvm_host_mapped=True,
                device=self.device,
            )
        except AssertionError as error:
            raise ValueError(f"FBGEMM cannot run this ({error}); --alone times only ours") from None

    def prefetch(self, batch: Batch) -> None:
        if self.stream is not None:
            self.drain()
            main = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self.stream):
                self.module.prefetch(
                    batch.indices, batch.offsets, main, batch.batch_size_per_feature_per_rank
                )

    def drain(self) -> None:
        if self.stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def cache_bytes(self) -> int:
        names = ("lxu_cache_weights", "cache_index_table_map", *_SLOT_BUFFERS)
        return (
            sum(getattr(self.module, name).nbytes for name in names)
            if self.stream is not None
            else 0
        )

    def serves(self, workload: Workload) -> bool:
        """Whether `adopt` can turn this module into the one that `workload` would build."""
        mine, theirs = (
            ([(f.rows, f.dim) for f in w.features], w.placements, w.dtype, w.optimizer, w.pooling)
            for w in (self.workload, workload)
        )
        return mine == theirs

    def adopt(self, workload: Workload) -> None:
        """Move on to `workload` with a cache of its size, sparing the build of the host tables."""
        self.workload = workload
        if self.stream is not None:
            sets = _cache_sets(workload)
            counts = dict.fromkeys(_SLOT_BUFFERS, sets) | {"lxu_cache_weights": sets * _WAYS}
            with self.meter.turn():
                for name, count in counts.items():
                    old = getattr(self.module, name)
                    width, dtype = old.shape[1], old.dtype
                    del old
                    setattr(self.module, name, None)  # never hold both caches at once
                    setattr(
                        self.module,
                        name,
                        torch.zeros(count, width, dtype=dtype, device=self.device),
                    )
            self._empty_cache()
        self.meter.peak = None

    def _empty_cache(self) -> None:
        if self.stream is not None:
            for name, empty in _SLOT_BUFFERS.items():
                getattr(self.module, name).fill_(empty)
            synchronize(self.device)

    def restart(self, ids: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
        """Forget the cache and the optimizer's state, and set the given rows of each table."""
        for state in itertools.chain.from_iterable(self.module.split_optimizer_states()):
            state.zero_()
        self.module.set_optimizer_step(0)
        self.module.iter_cpu.zero_()
        for table, index, values in zip(
            self.module.split_embedding_weights(), ids, rows, strict=True
        ):
            table[index] = values.to(table.dtype)
        self._empty_cache()

    def tune(self, work: Callable[[], object]) -> str:
        """Choose the forward kernel and bounds check that make `work` fastest, and name them."""
        if self.device.type != "cuda":
            return "default"

        def choose(forward: int, bounds: int) -> None:
            self.module.is_experimental, self.module.bounds_check_version = forward == 2, bounds

        def trial(choice: tuple[int, int]) -> float:
            choose(*choice)
            return clock(work, 1, self.device)[0]

        has_v2 = self.workload.pooling != "none" and not self.workload.variable_batch
        choices = list(itertools.product((1, 2) if has_v2 else (1,), (1, 2)))
        _, (forward, bounds) = min((trial(choice), choice) for choice in choices * 3)
        choose(forward, bounds)
        return f"forward v{forward}, bounds check v{bounds}"

"""Time a whole DLRM-DCNv2 train step under TorchRec, with our sharders and with the stock ones."""

import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.train_pipeline import (
    PrefetchTrainPipelineSparseDist,
    TrainPipelineSparseDist,
)
from torchrec.distributed.types import CacheAlgorithm, CacheParams, ShardingPlan
from torchrec.models.dlrm import DLRM_DCN, DLRMTrain

from sharded_tbe._util.ranks import start_process_group
from sharded_tbe.bench.harness.batches import draw
from sharded_tbe.bench.harness.dense import DCN_V2, DENSE_INPUTS
from sharded_tbe.bench.harness.memory import Meter, release
from sharded_tbe.bench.harness.timing import (
    QUEUED_STEPS,
    Timing,
    alternate,
    clock,
    device_clock,
    kernels,
    synchronize,
)
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables.results import Figures, Result, per_step
from sharded_tbe.bench.tables.sides import (
    CACHE_MODES,
    TRIAL_ROUNDS,
    CacheMode,
    our_cache,
)
from sharded_tbe.distributed import PrefetchPipeline, embedding_modules, get_sharders
from sharded_tbe.distributed.fused_params import COMPUTE_KERNELS
from sharded_tbe.sizing import DEEP_PREFETCH, Placement

_TABLES = "model.sparse_arch.embedding_bag_collection"
_READ_AHEAD = DEEP_PREFETCH + 3  # no pipeline sees the end of its batches while it is timed
# Training amplifies rounding, so predictions are compared early, and only the loss at the end.
_EARLY_STEPS = 10
_TOLERANCE = 0.05


class _ModelSide:
    """One side's sharded model, and the pipeline that feeds it.

    `mode` is that of FBGEMM's cache, on the stock side of a cached workload.
    """

    def __init__(
        self, name: str, workload: Workload, timing: Timing, mode: CacheMode | None = None
    ) -> None:
        device = timing.device
        self.name, self.mode, self.device, self.meter = name, mode, device, Meter(device)
        # Each side has batches of its own: FBGEMM's bounds check may write to queued ids.
        count = workload.warmup + (TRIAL_ROUNDS + timing.rounds + timing.profile) * timing.steps
        count += timing.rounds * QUEUED_STEPS + _READ_AHEAD
        batches = list(itertools.islice(_batches(workload, device), count))
        self.batches, self.ids = iter(batches), len(batches[0].sparse_features.values())
        start = time.perf_counter()
        with self.meter.turn():
            model = _dlrm(workload, device)
            optimizer = torch.optim.SGD([p for p in model.parameters() if not p.is_meta], lr=0.01)
            self.model = _shard(model, workload, device, ours=name == "ours", mode=mode)
            synchronize(device)
        self.build_seconds = time.perf_counter() - start
        pipeline: Any = TrainPipelineSparseDist
        if name == "ours":
            pipeline = PrefetchPipeline
        elif mode is not None and mode.pipelined:
            pipeline = PrefetchTrainPipelineSparseDist
        self.pipeline = pipeline(self.model, optimizer, device)
        self.early_predictions, self.trial_ms = self._warm_up(workload.warmup, timing.steps)

    def _warm_up(self, warmup: int, steps: int) -> tuple[Tensor, float]:
        """Returns the predictions after a few steps, and the time of a step once it is warm."""
        with self.meter.turn():
            self.train(range(warmup)[:_EARLY_STEPS])
            early = _centred(self.logits)
            self.train(range(warmup)[_EARLY_STEPS:])
            trial = partial(self.train, range(steps))
            return early, min(clock(trial, steps, self.device).wall for _ in range(TRIAL_ROUNDS))

    def train(self, steps: range) -> None:
        for _ in steps:
            self.loss, self.logits, _ = self.pipeline.progress(self.batches)


def _fastest_stock(workload: Workload, timing: Timing) -> tuple[_ModelSide, dict[str, float]]:
    """Stock TorchRec in the fastest of FBGEMM's cache modes, and the time of each."""
    if workload.placement != "cached" or timing.device.type != "cuda":
        return _ModelSide("fbgemm", workload, timing), {}
    sides, times = [], {}
    for mode in CACHE_MODES:
        sides.append(_ModelSide("fbgemm", workload, timing, mode))
        times[mode.name] = sides[-1].trial_ms
        sides = [min(sides, key=lambda side: side.trial_ms)]
        release()  # The loser's host tables go before the next are built.
    return sides[0], times


def _dlrm(workload: Workload, device: torch.device) -> DLRMTrain:
    tables = [
        EmbeddingBagConfig(
            name=f"t{t}",
            num_embeddings=f.rows,
            embedding_dim=f.dim,
            feature_names=[f"f{t}"],
            pooling=PoolingType[workload.pooling.upper()],
            data_type=DataType.FP32 if workload.dtype == "fp32" else DataType.FP16,
            init_fn=torch.nn.init.zeros_,  # the same on both sides, wherever the rows live
        )
        for t, f in enumerate(workload.features)
    ]
    torch.manual_seed(0)
    collection = EmbeddingBagCollection(tables, device=torch.device("meta"))
    with device:
        dlrm = DLRM_DCN(
            collection,
            dense_in_features=DENSE_INPUTS,
            dense_arch_layer_sizes=[*DCN_V2.bottom, workload.features[0].dim],
            over_arch_layer_sizes=[*DCN_V2.top, 1],
            dcn_num_layers=DCN_V2.cross_layers,
            dcn_low_rank_dim=DCN_V2.cross_rank,
        )
    return DLRMTrain(dlrm)


def _shard(
    model: DLRMTrain, workload: Workload, device: torch.device, ours: bool, mode: CacheMode | None
) -> Any:
    fused_params = {
        "optimizer": EmbOptimType[workload.optimizer_class.fbgemm_name],
        "learning_rate": 0.002,
        "uvm_host_mapped": True,
    }
    stock = EmbeddingBagCollectionSharder(fused_params=fused_params)
    # On a CPU, FBGEMM has no placements.
    placements: list[Placement] = (
        workload.placements if ours or device.type == "cuda" else ["hbm"] * len(workload.features)
    )
    plan = construct_module_sharding_plan(
        model.get_submodule(_TABLES),
        {f"t{t}": table_wise(0, compute_kernel="fused") for t in range(len(placements))},
        sharder=stock,
        local_size=1,
        world_size=1,
        device_type=device.type,
    )
    for t, placement in enumerate(placements):
        plan[f"t{t}"].compute_kernel = COMPUTE_KERNELS[placement]
        if placement == "cached":
            plan[f"t{t}"].cache_params = CacheParams(
                algorithm=CacheAlgorithm[mode.algorithm] if mode else None,
                load_factor=workload.cache_fraction,
                prefetch_pipeline=mode is not None and mode.pipelined,
            )
    sharders = get_sharders(fused_params, cache=our_cache(workload)) if ours else [stock]
    return DistributedModelParallel(
        model, device=device, plan=ShardingPlan({_TABLES: plan}), sharders=sharders
    )


def _batches(workload: Workload, device: torch.device) -> Iterator[Batch]:
    generator = torch.Generator(device).manual_seed(1)
    keys = [f"f{t}" for t in range(len(workload.features))]
    sizes = [f.ids_per_bag * workload.batch_size for f in workload.features]
    for batch in draw(workload, device):
        dense = torch.rand(
            workload.batch_size, DENSE_INPUTS + 1, generator=generator, device=device
        )
        sparse = KeyedJaggedTensor(
            keys, batch.indices, lengths=batch.offsets.diff(), length_per_key=sizes
        )
        yield Batch(dense[:, 1:].contiguous(), sparse, (dense[:, 0] < 0.25).int())


def _centred(logits: Tensor) -> Tensor:
    """Without the bias that all predictions share, which would hide the tables' part."""
    return logits - logits.mean()


def measure_model(workload: Workload, timing: Timing) -> Result:
    """Train both sides on one rank, from the same weights and on the same batches."""
    with ExitStack() as restore:
        if not dist.is_initialized():
            backend = "nccl" if timing.device.type == "cuda" else "gloo"
            start_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            restore.callback(dist.destroy_process_group)
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        return _measure(workload, timing)


def _measure(workload: Workload, timing: Timing) -> Result:
    device, steps = timing.device, range(timing.steps)
    stock, modes_ms = (None, {}) if timing.alone else _fastest_stock(workload, timing)
    ours = _ModelSide("ours", workload, timing)
    sides = [ours, stock] if stock else [ours]
    result = Result(workload=workload, ids=ours.ids)
    modules = embedding_modules(ours.model)
    for module in modules:
        module.reset_cache_stats()
    times = alternate(sides, [steps] * timing.rounds, _ModelSide.train)
    for side in sides:
        result.sides[side.name] = Figures(
            step_ms=times[side.name],
            build_seconds=side.build_seconds,
            peak_hbm_bytes=side.meter.peak,
            settings={"pipeline": type(side.pipeline).__name__},
        )
        if side.mode is not None:
            result.sides[side.name].settings["cache"] = side.mode.name
            result.sides[side.name].modes_ms = modes_ms
    if workload.placement != "hbm":
        stats = [module.cache_stats() for module in modules]
        result.sides["ours"].cache_bytes = sum(module.memory().cache_bytes for module in modules)
        result.sides["ours"].cache_per_step = per_step(stats, timing.rounds * len(steps))
    if device.type == "cuda":
        for side in sides:
            step, host_ms = partial(side.train, range(1)), times[side.name].host
            rounds = [device_clock(step, host_ms) for _ in range(timing.rounds)]
            result.sides[side.name].device_ms = statistics.median(rounds)
    if timing.profile:
        for side in sides:
            result.sides[side.name].kernels = kernels(
                partial(side.train, steps), len(steps), device
            )
    if stock:
        result.check("predictions", ours.early_predictions, stock.early_predictions, _TOLERANCE)
        result.check("losses", ours.loss, stock.loss, _TOLERANCE)
    result.compare()
    return result

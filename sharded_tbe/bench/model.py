"""Time a whole DLRM-DCNv2 train step under TorchRec, with our sharders and with the stock ones."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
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
from torchrec.distributed.types import CacheParams, ShardingPlan
from torchrec.models.dlrm import DLRM_DCN, DLRMTrain

from sharded_tbe.bench.batches import draw
from sharded_tbe.bench.results import Figures, Result, per_step
from sharded_tbe.bench.sides import OPTIMIZERS, our_cache
from sharded_tbe.bench.timing import (
    QUEUED_STEPS,
    Meter,
    Settings,
    alternate,
    device_clock,
    kernels,
    synchronize,
)
from sharded_tbe.bench.workloads import Workload
from sharded_tbe.distributed import PrefetchPipeline, embedding_modules, get_sharders

_DENSE_FEATURES = 13
_TABLES = "model.sparse_arch.embedding_bag_collection"
_KERNELS = {"hbm": "fused", "uvm": "fused_uvm", "cached": "fused_uvm_caching"}
_READ_AHEAD = 4  # no pipeline sees the end of its batches while it is timed
# Training amplifies rounding, so predictions are compared early, and only the loss at the end.
_EARLY_STEPS = 10
_TOLERANCE = 0.05


class _Trainer:
    """One side's sharded model, and the pipeline that feeds it."""

    def __init__(
        self, name: str, workload: Workload, device: torch.device, batches: Sequence[Batch]
    ):
        self.name, self.device, self.meter = name, device, Meter(device)
        self.batches = iter(batches)
        start = time.perf_counter()
        with self.meter.turn():
            model = _dlrm(workload, device)
            optimizer = torch.optim.SGD([p for p in model.parameters() if not p.is_meta], lr=0.01)
            self.model = _shard(model, workload, device, ours=name == "ours")
            synchronize(device)
        self.build_seconds = time.perf_counter() - start
        pipeline: Any = TrainPipelineSparseDist
        if name == "ours":
            pipeline = PrefetchPipeline
        elif workload.placement == "cached" and device.type == "cuda":
            pipeline = PrefetchTrainPipelineSparseDist
        self.pipeline = pipeline(self.model, optimizer, device)

    def train(self, steps: range) -> None:
        for _ in steps:
            self.loss, self.logits, _ = self.pipeline.progress(self.batches)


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
            dense_in_features=_DENSE_FEATURES,
            dense_arch_layer_sizes=[512, 256, workload.features[0].dim],
            over_arch_layer_sizes=[1024, 1024, 512, 256, 1],
            dcn_num_layers=3,
            dcn_low_rank_dim=512,
        )
    return DLRMTrain(dlrm)


def _shard(model: DLRMTrain, workload: Workload, device: torch.device, ours: bool) -> Any:
    fused_params = {
        "optimizer": EmbOptimType[OPTIMIZERS[workload.optimizer][1]],
        "learning_rate": 0.002,
        "uvm_host_mapped": True,
    }
    stock = EmbeddingBagCollectionSharder(fused_params=fused_params)
    # On a CPU, FBGEMM has no placements.
    placements = (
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
        plan[f"t{t}"].compute_kernel = _KERNELS[placement]
        if placement == "cached":
            plan[f"t{t}"].cache_params = CacheParams(
                load_factor=workload.cache_fraction, prefetch_pipeline=True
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
            workload.batch_size, _DENSE_FEATURES + 1, generator=generator, device=device
        )
        sparse = KeyedJaggedTensor(
            keys, batch.indices, lengths=batch.offsets.diff(), length_per_key=sizes
        )
        yield Batch(dense[:, 1:].contiguous(), sparse, (dense[:, 0] < 0.25).int())


def _centred(logits: Tensor) -> Tensor:
    """Without the bias that all predictions share, which would hide the tables' part."""
    return logits - logits.mean()


def measure_model(workload: Workload, settings: Settings) -> Result:
    """Train both sides on one rank, from the same weights and on the same batches."""
    with ExitStack() as restore:
        if not dist.is_initialized():
            backend = "nccl" if settings.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            restore.callback(dist.destroy_process_group)
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        return _measure(workload, settings)


def _measure(workload: Workload, settings: Settings) -> Result:
    device, steps = settings.device, range(settings.steps)
    count = workload.warmup + (settings.rounds + settings.profile) * len(steps) + _READ_AHEAD
    count += settings.rounds * QUEUED_STEPS
    names = ["ours"] if settings.alone else ["ours", "fbgemm"]
    # Equal batches, but not shared: FBGEMM's bounds check may write to ids that we have queued.
    batches = {name: list(itertools.islice(_batches(workload, device), count)) for name in names}
    sides = [_Trainer(name, workload, device, batches[name]) for name in names]
    result = Result(workload=workload, ids=len(batches["ours"][0].sparse_features.values()))
    early = []
    for side in sides:
        with side.meter.turn():
            side.train(range(workload.warmup)[:_EARLY_STEPS])
            early.append(_centred(side.logits))
            side.train(range(workload.warmup)[_EARLY_STEPS:])
    modules = embedding_modules(sides[0].model)
    for module in modules:
        module.reset_cache_stats()
    times = alternate(sides, [steps] * settings.rounds, _Trainer.train)
    for side in sides:
        result.sides[side.name] = Figures(
            step_ms=times[side.name],
            build_seconds=side.build_seconds,
            peak_hbm_bytes=side.meter.peak,
            settings={"pipeline": type(side.pipeline).__name__},
        )
    if workload.placement != "hbm":
        stats = [module.cache_stats() for module in modules]
        result.sides["ours"].cache_bytes = sum(module.memory().cache_bytes for module in modules)
        result.sides["ours"].cache_per_step = per_step(stats, settings.rounds * len(steps))
    if device.type == "cuda":
        for side in sides:
            step, host_ms = partial(side.train, range(1)), times[side.name].host
            rounds = [device_clock(step, host_ms) for _ in range(settings.rounds)]
            result.sides[side.name].device_ms = statistics.median(rounds)
    if settings.profile:
        for side in sides:
            result.sides[side.name].kernels = kernels(
                partial(side.train, steps), len(steps), device
            )
    if not settings.alone:
        result.check("predictions", early[0], early[1], _TOLERANCE)
        result.check("losses", sides[0].loss, sides[1].loss, _TOLERANCE)
    result.compare()
    return result

"""The `torchrec` and `fbgemm` engines: TorchRec with our sharders, or with its own."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from planners import Plan
from planners.torchrec import to_sharding_plan
from sharded_tbe.distributed import embedding_modules, get_sharders
from sharded_tbe.distributed.names import torchrec_name
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.data.batch import id_counts
from sharded_tbe.jobs.engines.base import Engine, leave_unset, module_options
from sharded_tbe.jobs.engines.fbgemm import stock_sharder

DATA_TYPES = {"float32": DataType.FP32, "float16": DataType.FP16, "bfloat16": DataType.BF16}


class ExchangedIds(NamedTuple):
    """A batch's ids from all ranks for this rank's shards, and TorchRec's record of them."""

    context: Any
    features: Any


class ShardedEngine(Engine):
    """Runs a job's tables, and nothing else, in `DistributedModelParallel`.

    It calls the sharded collection's stages as TorchRec's pipelines do, but needs no trace of
    the user's model to find them.
    """

    def __init__(self, job: Job, plan: Plan, device: torch.device) -> None:
        for name, table in plan.tables.items():
            if table.sharding == "data_parallel":
                raise InvalidValueError(f"table {name!r}: a job cannot train a data-parallel table")
        self._is_stock = job.engine == "fbgemm"
        self._on_gpu = device.type == "cuda"
        self._features = list(job.features)
        if self._is_stock:
            sharders = [stock_sharder(job, device)]
        else:
            fused_params = {"optimizer": job.optimizer.tables.build()}
            sharders = get_sharders(fused_params, **module_options(job))
        collections = {"tables": _collection(job)}
        # FBGEMM has no host placements on a CPU.
        hbm_only = self._is_stock and not self._on_gpu
        plan = dataclasses.replace(
            plan, tables={torchrec_name(name): table for name, table in plan.tables.items()}
        )
        model = DistributedModelParallel(
            nn.ModuleDict(collections),
            device=device,
            plan=to_sharding_plan(plan, collections, device.type, hbm_only=hbm_only),
            sharders=sharders,
            init_data_parallel=False,
        )
        self.tables = model
        self.modules = embedding_modules(model)
        self._collection = model.module["tables"]
        self._optimizer = model.fused_optimizer

    def prepare(self, on_host: Batch, batch: Batch, prefetch: bool) -> ExchangedIds:
        features = KeyedJaggedTensor(
            self._features,
            batch.indices,
            lengths=batch.lengths,
            offsets=batch.offsets,
            length_per_key=id_counts(on_host),  # TorchRec would wait for the device to learn this.
        )
        context = self._collection.create_context()
        # The ranks first exchange the numbers of their ids, and then the ids.
        exchanged = self._collection.input_dist(context, features).wait().wait()
        if prefetch and not self._is_stock:
            self._collection.prefetch(exchanged, None, context)
        return ExchangedIds(context, exchanged)

    def lookup(self, prepared: ExchangedIds) -> Tensor:
        context, features = prepared
        if self._on_gpu:
            context.record_stream(torch.cuda.current_stream())
            features.record_stream(torch.cuda.current_stream())
        pooled = self._collection.compute_and_output_dist(context, features).wait()
        if pooled.keys() == self._features:
            return pooled.values()
        # TorchRec orders its output by sharding type, rank and kernel, so by the plan.
        by_feature = pooled.to_dict()
        return torch.cat([by_feature[feature] for feature in self._features], 1)

    def set_learning_rate(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()  # A fused optimizer's step only passes the rate on.


def _collection(job: Job) -> EmbeddingBagCollection:
    """The job's tables on the meta device, for TorchRec to shard."""
    configs = [
        EmbeddingBagConfig(
            name=torchrec_name(name),
            num_embeddings=table.rows,
            embedding_dim=table.dim,
            feature_names=list(table.features),
            data_type=DATA_TYPES[job.embeddings.dtype],
            init_fn=leave_unset,
        )
        for name, table in job.tables.items()
    ]
    collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
    for name, table in job.tables.items():
        collection.embedding_bags[torchrec_name(name)].requires_grad_(not table.frozen)
    return collection

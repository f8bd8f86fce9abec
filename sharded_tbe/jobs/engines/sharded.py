"""The `torchrec` and `fbgemm` engines: TorchRec with our sharders, or with its own."""

import dataclasses
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from planners import Plan
from planners.torchrec import to_sharding_plan
from sharded_tbe.distributed import embedding_modules, get_sharders
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.engines.base import Engine, module_options

DATA_TYPES = {"float32": DataType.FP32, "float16": DataType.FP16, "bfloat16": DataType.BF16}
FBGEMM_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
    "partial_rowwise_adam": EmbOptimType.PARTIAL_ROWWISE_ADAM,
    "lamb": EmbOptimType.LAMB,
    "partial_rowwise_lamb": EmbOptimType.PARTIAL_ROWWISE_LAMB,
    "lars": EmbOptimType.LARS_SGD,
}
FBGEMM_CPU_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")


def _stock_parameters(job: Job, device: torch.device) -> dict[str, Any]:
    """The job's table optimizer in FBGEMM's words, once it is clear that FBGEMM can run it."""
    name = job.optimizer.tables.name
    known = FBGEMM_CPU_OPTIMIZERS if device.type == "cpu" else tuple(FBGEMM_OPTIMIZERS)
    if name not in known:
        raise ValueError(
            f"optimizer.tables.name: engine fbgemm on {device.type} has {', '.join(known)}, "
            f"not {name}"
        )
    if job.train.accumulate > 1:
        raise ValueError("train.accumulate: engine fbgemm cannot accumulate gradients")
    if job.embeddings.dtype == "bfloat16":
        raise ValueError("embeddings.dtype: engine fbgemm cannot train bfloat16 weights")
    for table_name, table in job.tables.items():
        if table.frozen:
            raise ValueError(f"tables.{table_name}.frozen: engine fbgemm cannot freeze a table")
        if table.dim % 4:
            raise ValueError(f"tables.{table_name}.dim: engine fbgemm needs a multiple of 4")
    parameters = dataclasses.asdict(job.optimizer.tables.build())
    parameters["learning_rate"] = parameters.pop("lr")
    if (limit := parameters.pop("max_gradient")) is not None:
        parameters |= {"gradient_clipping": True, "max_gradient": limit}
    mode = parameters.pop("weight_decay_mode", None)
    if mode and parameters["weight_decay"]:
        modes = {"l2": WeightDecayMode.L2, "decoupled": WeightDecayMode.DECOUPLE}
        parameters["weight_decay_mode"] = modes[mode]
    return {**parameters, "optimizer": FBGEMM_OPTIMIZERS[name], "uvm_host_mapped": True}


class ShardedEngine(Engine):
    """Only the tables are in `DistributedModelParallel`.

    It calls the sharded collection's stages as TorchRec's pipelines do, but needs no trace of
    the user's model to find them.
    """

    def __init__(self, job: Job, plan: Plan, device: torch.device) -> None:
        self._stock, self._keys = job.engine == "fbgemm", list(job.features)
        for name in job.tables:
            if plan.tables[name].sharding == "data_parallel":
                raise ValueError(f"table {name!r}: a job cannot train a data-parallel table")
        configs = [
            EmbeddingBagConfig(
                name=name,
                num_embeddings=table.rows,
                embedding_dim=table.dim,
                feature_names=list(table.features),
                data_type=DATA_TYPES[job.embeddings.dtype],
                init_fn=lambda weights: None,
            )
            for name, table in job.tables.items()
        ]
        collections = {"tables": EmbeddingBagCollection(configs, device=torch.device("meta"))}
        for name, table in job.tables.items():
            collections["tables"].embedding_bags[name].requires_grad_(not table.frozen)
        if self._stock:
            sharders = [EmbeddingBagCollectionSharder(_stock_parameters(job, device))]
        else:
            fused = {"optimizer": job.optimizer.tables.build()}
            sharders = get_sharders(fused, **module_options(job))
        hbm_only = self._stock and device.type == "cpu"
        self.tables = model = DistributedModelParallel(
            nn.ModuleDict(collections),
            device=device,
            plan=to_sharding_plan(plan, collections, device.type, hbm_only=hbm_only),
            sharders=sharders,
            init_data_parallel=False,
        )
        self._collection = model.module["tables"]
        self._optimizer = model.fused_optimizer
        self.modules = embedding_modules(model)
        self._cuda = device.type == "cuda"

    def prepare(self, batch: Batch, prefetch: bool) -> Any:
        features = KeyedJaggedTensor(
            self._keys, batch.indices, lengths=batch.lengths, offsets=batch.offsets
        )
        context = self._collection.create_context()
        mine = self._collection.input_dist(context, features).wait().wait()
        if prefetch and not self._stock:
            self._collection.prefetch(mine, None, context)
        return context, mine

    def lookup(self, prepared: Any) -> Tensor:
        for part in prepared if self._cuda else ():
            part.record_stream(torch.cuda.current_stream())
        pooled = self._collection.compute_and_output_dist(*prepared).wait()
        if pooled.keys() == self._keys:
            return pooled.values()
        # TorchRec orders its output by sharding type, rank and kernel, so by the plan.
        by_feature = pooled.to_dict()
        return torch.cat([by_feature[key] for key in self._keys], 1)

    def set_learning_rate(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()  # a fused optimizer's step only passes the rate on

"""The `local` engine: all tables in one `TableBatchedEmbedding`."""

import torch
from torch import Tensor

from planners import Plan
from sharded_tbe import Table, TableBatchedEmbedding
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.engines.base import Engine, leave_unset, module_options


class LocalEngine(Engine):
    """Runs a job in one process, without TorchRec."""

    tables: TableBatchedEmbedding

    def __init__(self, job: Job, plan: Plan, device: torch.device) -> None:
        tables = [
            Table(
                name,
                table.rows,
                table.dim,
                plan.tables[name].placement,
                plan.tables[name].cache_fraction,
                frozen=table.frozen,
                init=leave_unset,
            )
            for name, table in job.tables.items()
        ]
        numbers = {name: number for number, name in enumerate(job.tables)}
        self.tables = TableBatchedEmbedding(
            tables,
            job.optimizer.tables.build(),
            device=device,
            feature_table_map=[numbers[name] for name in job.features.values()],
            weights_dtype=getattr(torch, job.embeddings.dtype),
            **module_options(job),
        )
        self.modules = [self.tables]

    def prepare(self, on_host: Batch, batch: Batch, prefetch: bool) -> Batch:
        if prefetch:
            self.tables.prefetch(batch.indices, batch.offsets)
        return batch

    def lookup(self, prepared: Batch) -> Tensor:
        return self.tables(prepared.indices, prepared.offsets)

    def set_learning_rate(self, lr: float) -> None:
        self.tables.set_learning_rate(lr)

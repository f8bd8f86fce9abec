"""What the train loop asks of an engine."""

import abc
from typing import Any

from torch import Tensor, nn

from sharded_tbe import Cache, TableBatchedEmbedding, checkpoint
from sharded_tbe.checkpoint import TableShard
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch


class Engine(abc.ABC):
    """A job's tables on one rank. All ranks must make the same calls in the same order."""

    # The module that holds all tables, as checkpoints save it.
    tables: nn.Module
    # This rank's own embedding modules. Stock TorchRec has none.
    modules: list[TableBatchedEmbedding]

    @abc.abstractmethod
    def prepare(self, on_host: Batch, batch: Batch, prefetch: bool) -> Any:
        """Start on a batch's ids, on the current stream, and return what `lookup` needs."""

    @abc.abstractmethod
    def lookup(self, prepared: Any) -> Tensor:
        """Summed rows `[B, sum of dims]` in the job's feature order. Backward trains them."""

    @abc.abstractmethod
    def set_learning_rate(self, lr: float) -> None:
        """Set the rate of the tables' next updates."""

    def shards(self) -> list[TableShard]:
        """This rank's weights and optimizer state, up to date and safe to write."""
        return checkpoint.table_shards(self.tables)


def module_options(job: Job) -> dict[str, Any]:
    """The arguments of `TableBatchedEmbedding` that a job sets alike for all of its modules."""
    return {
        "seed": job.seed,
        "accumulate": job.train.accumulate,
        "cache": Cache(policy=job.embeddings.cache_policy),
        "host_dir": job.embeddings.host_dir,
        "stats_interval": job.embeddings.stats_interval,
    }


def leave_unset(weights: Tensor) -> None:
    """The initializer of an engine's tables. The job fills them afterwards, or loads them."""

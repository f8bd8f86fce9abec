"""What the train loop asks of an engine."""

import abc
import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded_tbe import Cache, TableBatchedEmbedding, checkpoint
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch

INIT_BLOCK = 2**20  # elements that share a random stream


class Shard(NamedTuple):
    """The part of a table that starts at `[row, column]`; `weights` is a writable view."""

    table: str
    row: int
    column: int
    weights: Tensor


class Engine(abc.ABC):
    """A job's tables on one rank. All ranks must make the same calls in the same order."""

    tables: nn.Module
    modules: list[TableBatchedEmbedding]  # this rank's; none under stock TorchRec

    @abc.abstractmethod
    def prepare(self, batch: Batch, prefetch: bool) -> Any:
        """Start on a batch's ids, on the current stream, and return what `lookup` needs."""

    @abc.abstractmethod
    def lookup(self, prepared: Any) -> Tensor:
        """Summed rows `[B, sum of dims]` in the job's feature order. Backward trains them."""

    @abc.abstractmethod
    def set_learning_rate(self, lr: float) -> None: ...

    def shards(self) -> list[Shard]:
        """This rank's weights, up to date."""
        shards = checkpoint.table_shards(self.tables)
        return [Shard(s.name, s.row_offset, s.column_offset, s.weight) for s in shards]


def module_options(job: Job) -> dict[str, Any]:
    """The arguments of `TableBatchedEmbedding` that a job sets alike for all of its modules."""
    return {
        "seed": job.seed,
        "accumulate": job.train.accumulate,
        "cache": Cache(policy=job.embeddings.cache_policy),
        "host_dir": job.embeddings.host_dir,
        "stats_interval": job.embeddings.stats_interval,
    }


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def initialize(job: Job, shards: list[Shard]) -> None:
    """Give `shards` weights that do not depend on engine, device, placement or sharding."""

    def fill(shard: Shard, start: int, block_rows: int) -> None:
        table = job.tables[shard.table]
        scale = job.embeddings.init_scale
        scale = math.sqrt(1 / table.rows) if scale is None else scale
        generator = torch.Generator().manual_seed(derive_seed(job.seed, shard.table, start))
        block = torch.empty(min(block_rows, table.rows - start), table.dim)
        block.uniform_(-scale, scale, generator=generator)
        target = shard.weights.detach()[max(start - shard.row, 0) : start + block_rows - shard.row]
        source = block[max(shard.row - start, 0) :, shard.column :]
        target.copy_(source[: len(target), : target.shape[1]])

    blocks = []
    for shard in shards:
        rows = INIT_BLOCK // job.tables[shard.table].dim
        starts = range(shard.row - shard.row % rows, shard.row + len(shard.weights), rows)
        blocks += [(shard, start, rows) for start in starts]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda block: fill(*block), blocks))

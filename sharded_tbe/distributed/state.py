"""Find the shards of a TorchRec collection, whether our kernels or FBGEMM's hold them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.batched_embedding_kernel import (
    BatchedDenseEmbedding,
    BatchedDenseEmbeddingBag,
)
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import DistributedModelParallel

from sharded_tbe.distributed.kernel import TorchRecKernel
from sharded_tbe.distributed.names import original_name
from sharded_tbe.embedding.shards import ShardPosition, TableShard, module_shards
from sharded_tbe.errors import InvalidValueError

BAGS = (EmbeddingBagCollection, ShardedEmbeddingBagCollection)
COLLECTIONS = (*BAGS, EmbeddingCollection, ShardedEmbeddingCollection)


def unwrap(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedModelParallel) else module


def table_parameters(collection: Any) -> dict[str, torch.Tensor]:
    """The parameter of every table, whether or not this rank has a shard of it."""
    tables = collection.embedding_bags if isinstance(collection, BAGS) else collection.embeddings
    return {original_name(name): table.weight for name, table in tables.items()}


def collection_shards(collection: Any) -> Iterator[TableShard]:
    if not hasattr(collection, "_lookups"):
        for name, weight in table_parameters(collection).items():
            yield TableShard(name, len(weight), weight.size(1), weight.detach())
        return
    for lookup in collection._lookups:
        if isinstance(lookup, DistributedDataParallel):
            lookup = lookup.module
        for kernel in lookup._emb_modules:
            yield from _kernel_shards(kernel)


def _kernel_shards(kernel: Any) -> Iterator[TableShard]:
    positions = [_position(table) for table in kernel.config.embedding_tables]
    if isinstance(kernel, TorchRecKernel):
        kernel.release_views()
        yield from module_shards(kernel.tbe, positions)
    elif isinstance(kernel.emb_module, SplitTableBatchedEmbeddingBagsCodegen):
        yield from _fbgemm_shards(kernel.emb_module, positions)
    elif isinstance(kernel, BatchedDenseEmbedding | BatchedDenseEmbeddingBag):
        for position, weight in zip(positions, kernel.split_embedding_weights(), strict=True):
            yield TableShard(**position._asdict(), weight=weight.detach())
    else:
        names = ", ".join(repr(position.name) for position in positions)
        raise InvalidValueError(f"table {names}: cannot checkpoint a {type(kernel).__name__}")


def _position(table: Any) -> ShardPosition:
    row, column = table.local_metadata.shard_offsets if table.local_metadata else (0, 0)
    rows = table.num_embeddings
    if table.global_metadata:
        rows, _ = table.global_metadata.size
    return ShardPosition(original_name(table.name), rows, table.embedding_dim, row, column)


def _fbgemm_shards(
    module: SplitTableBatchedEmbeddingBagsCodegen, positions: list[ShardPosition]
) -> Iterator[TableShard]:
    module.flush()
    weights = module.split_embedding_weights()
    states = module.get_optimizer_state() or [{} for _ in positions]
    for position, weight, state in zip(positions, weights, states, strict=True):
        state.pop("iter", None)
        yield TableShard(
            **position._asdict(),
            weight=weight.detach(),
            state=state,
            step=int(module.iter),
            set_step=partial(_set_step, module),
            reader=partial(_read_after_flush, module, weight.detach()),
        )


def _read_after_flush(
    module: SplitTableBatchedEmbeddingBagsCodegen, weight: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    module.flush()  # FBGEMM has no way to read a row from its cache.
    return weight[ids.to(weight.device)]


def _set_step(module: SplitTableBatchedEmbeddingBagsCodegen, step: int) -> None:
    module.iter.fill_(step)
    # This is the copy that FBGEMM reads, and its `set_optimizer_step` leaves it stale.
    module.iter_cpu.fill_(step)


def prepare_writes(collection: Any, keep_gradients: bool) -> None:
    """Make caches that `collection_shards` has flushed read their rows again."""
    for lookup in getattr(collection, "_lookups", ()):
        for kernel in getattr(lookup, "_emb_modules", ()):
            if not (keep_gradients and isinstance(kernel, TorchRecKernel)):
                kernel.purge()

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
from sharded_tbe.embedding.shards import TableShard, module_shards

BAGS = (EmbeddingBagCollection, ShardedEmbeddingBagCollection)
COLLECTIONS = (*BAGS, EmbeddingCollection, ShardedEmbeddingCollection)


def unwrap(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedModelParallel) else module


def table_parameters(collection: Any) -> dict[str, torch.Tensor]:
    """The parameter of every table, whether or not this rank has a shard of it."""
    tables = collection.embedding_bags if isinstance(collection, BAGS) else collection.embeddings
    return {name: table.weight for name, table in tables.items()}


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
    places = []
    for table in kernel.config.embedding_tables:
        row, column = table.local_metadata.shard_offsets if table.local_metadata else (0, 0)
        rows = table.global_metadata.size[0] if table.global_metadata else table.num_embeddings
        places.append((table.name, rows, table.embedding_dim, row, column))
    if isinstance(kernel, TorchRecKernel):
        kernel.release_views()
        yield from module_shards(kernel.tbe, places)
        return

    module = kernel.emb_module
    step, set_step = None, None
    states: list[dict[str, torch.Tensor]] = [{} for _ in places]
    if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        module.flush()
        step, set_step = int(module.iter), partial(_set_step, module)
        states = module.get_optimizer_state() or states
    elif not isinstance(kernel, BatchedDenseEmbedding | BatchedDenseEmbeddingBag):
        raise ValueError(f"table {places[0][0]!r}: cannot checkpoint a {type(kernel).__name__}")
    weights = kernel.split_embedding_weights()
    for (name, rows, dim, row, column), weight, state in zip(places, weights, states, strict=True):
        state.pop("iter", None)
        yield TableShard(name, rows, dim, weight.detach(), row, column, state, step, set_step)


def _set_step(module: SplitTableBatchedEmbeddingBagsCodegen, step: int) -> None:
    module.iter.fill_(step)
    module.iter_cpu.fill_(step)  # the copy that FBGEMM reads; set_optimizer_step leaves it stale


def prepare_writes(collection: Any, keep_gradients: bool) -> None:
    """Make caches that `collection_shards` has flushed read their rows again."""
    for lookup in getattr(collection, "_lookups", ()):
        for kernel in getattr(lookup, "_emb_modules", ()):
            if not (keep_gradients and isinstance(kernel, TorchRecKernel)):
                kernel.purge()

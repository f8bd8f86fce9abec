"""A rank's lookups for one sharding type: our kernels, fed the same tensors twice."""

import copy
import dataclasses
import weakref
from typing import Any

import torch
from torchrec.distributed.embedding_lookup import (
    GroupedEmbeddingsLookup,
    GroupedPooledEmbeddingsLookup,
)
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, GroupedEmbeddingConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from sharded_tbe.distributed.kernel import Site, TorchRecKernel, table_params


class LookupMixin:
    """What the pooled and the sequence lookup share."""

    _emb_modules: torch.nn.ModuleList
    _feature_splits: list[int]

    def __init__(self, configs: list[GroupedEmbeddingConfig], site: Site, **stock: Any) -> None:
        self._site = site
        self._prefetched: weakref.WeakKeyDictionary[KeyedJaggedTensor, list[KeyedJaggedTensor]]
        self._prefetched = weakref.WeakKeyDictionary()
        super().__init__(merge_groups(configs), pg=site.pg, device=site.device, **stock)  # type: ignore[call-arg]

    def _create_embedding_kernel(self, config: GroupedEmbeddingConfig, *args: Any) -> Any:
        if config.compute_kernel == EmbeddingComputeKernel.FUSED:
            return TorchRecKernel(config, self._site)
        return super()._create_embedding_kernel(config, *args)  # type: ignore[misc]

    def prefetch(self, sparse_features: KeyedJaggedTensor, forward_stream: Any = None) -> None:
        """Prepare every group, cached or not. The modules order their streams by events."""
        if not self._emb_modules:
            return
        groups = self._split(sparse_features)
        if len(groups) > 1:
            self._prefetched[sparse_features] = groups
        for kernel, features in zip(self._emb_modules, groups, strict=True):
            if isinstance(kernel, TorchRecKernel):
                kernel.prefetch(features)

    def _split(self, features: KeyedJaggedTensor) -> list[KeyedJaggedTensor]:
        """Each group's features. A module knows a prefetch by its tensors, so keep to those."""
        if len(self._emb_modules) == 1:
            features.offsets()  # This computes them once, and the copies share them.
            return [copy.copy(features)]  # TorchRec replaces a weighted group's weights.
        groups = self._prefetched.pop(features, None)
        if groups is None:
            return features.split(self._feature_splits)
        if self._site.device.type == "cuda":
            for group in groups:
                group.record_stream(torch.cuda.current_stream(self._site.device))
        return groups


class PooledLookup(LookupMixin, GroupedPooledEmbeddingsLookup):
    """The lookups of an `EmbeddingBagCollection`."""

    def forward(self, sparse_features: KeyedJaggedTensor) -> torch.Tensor:
        if not self._emb_modules:
            return super().forward(sparse_features)
        groups = self._split(sparse_features)
        outputs = self._forward(groups)
        if len(outputs) == 1:
            return outputs[0]
        if sparse_features.variable_stride_per_key():
            return self._merge_variable_batch_embeddings(outputs, self._vbe_splits(groups))
        return torch.cat(outputs, dim=1)


class SequenceLookup(LookupMixin, GroupedEmbeddingsLookup):
    """The lookups of an `EmbeddingCollection`."""

    def forward(self, sparse_features: KeyedJaggedTensor) -> torch.Tensor:
        if not self._emb_modules:
            return super().forward(sparse_features)
        outputs = []
        for kernel, features in zip(self._emb_modules, self._split(sparse_features), strict=True):
            outputs.append(kernel(features).view(-1))
            if self.optim_state_tracker_fn is not None:
                self.optim_state_tracker_fn(features, outputs[-1], kernel)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def merge_groups(configs: list[GroupedEmbeddingConfig]) -> list[GroupedEmbeddingConfig]:
    """Join neighbours that TorchRec parts only for FBGEMM's sake: fewer launches, one cache.

    Only neighbours join, so features keep the order that TorchRec's collectives expect.
    """
    merged: list[GroupedEmbeddingConfig] = []
    for config in configs:
        if merged and _can_share_module(merged[-1], config):
            tables = merged[-1].embedding_tables + config.embedding_tables
            merged[-1] = dataclasses.replace(merged[-1], embedding_tables=tables)
        else:
            merged.append(config)
    return merged


def _can_share_module(*configs: GroupedEmbeddingConfig) -> bool:
    if any(config.compute_kernel != EmbeddingComputeKernel.FUSED for config in configs):
        return False
    modules, caches, widths = set(), set(), set()
    for config in configs:
        width = 0
        for table in config.embedding_tables:
            own, params = table_params(table), table.fused_params or {}
            apart = params.get("_batch_key"), params.get("use_one_tbe_per_table") and table.name
            dtypes = own.weights_dtype, own.output_dtype, own.stochastic_rounding
            modules.add((config.pooling, own.optimizer, own.bounds_check, dtypes, apart))
            caches.add(tuple(own.cache_changes.items()))
            if own.placement != "hbm":
                width = max(width, table.local_cols)
        widths.add(width)
    # A slot is as wide as the widest table, so joining two widths could outgrow the planned memory.
    return len(modules) == 1 and len(caches - {()}) <= 1 and len(widths - {0}) <= 1

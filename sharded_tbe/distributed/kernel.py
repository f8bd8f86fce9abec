"""A `TableBatchedEmbedding` in the shape that TorchRec expects of an embedding kernel."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbeddingBag,
    EmbeddingFusedOptimizer,
)
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig, ShardedEmbeddingTable
from torchrec.distributed.types import ShardingType
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from sharded_tbe.distributed.fused_params import (
    HYPERPARAMETERS,
    FusedParams,
    SharderOptions,
    read_fused_params,
)
from sharded_tbe.distributed.names import original_name
from sharded_tbe.embedding.module import TableBatchedEmbedding
from sharded_tbe.embedding.shards import check_window_closed, drop_window
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.storage.host import HostMemory
from sharded_tbe.tables import Table


@dataclasses.dataclass(frozen=True)
class Site:
    """What the kernels of one lookup share."""

    pg: dist.ProcessGroup | None
    device: torch.device
    sharding_type: ShardingType | None  # The row-wise ones turn mean pooling into a sum.
    options: SharderOptions
    frozen: Set[str]


def table_params(table: ShardedEmbeddingTable) -> FusedParams:
    kernel = table.compute_kernel.value
    return read_fused_params(table.name, table.data_type, kernel, table.fused_params)


class TorchRecKernel(BaseBatchedEmbeddingBag, FusedOptimizerModule):
    """One group of a rank's shards, pooled or not.

    TorchRec reaches past a kernel to FBGEMM's module, as `emb_module`. Here that is the kernel
    itself, which has the methods that TorchRec calls there.
    """

    def __init__(self, config: GroupedEmbeddingConfig, site: Site) -> None:
        super().__init__(config, site.pg, site.device, site.sharding_type)
        settings = [table_params(table) for table in config.embedding_tables]
        tables = [
            Table(
                self._shard_name(table),
                table.local_rows,
                table.local_cols,
                own.placement,
                own.cache_fraction,
                frozen=table.name in site.frozen,
                init=_leave,
            )
            for table, own in zip(config.embedding_tables, settings, strict=True)
        ]
        shared = next((own for own in settings if own.cache_changes), settings[0])
        options = dict(vars(site.options))
        options["cache"] = dataclasses.replace(site.options.cache, **shared.cache_changes)
        self.tbe = TableBatchedEmbedding(
            tables,
            optimizer=shared.optimizer,
            pooling=self._pooling.name.lower(),
            device=site.device,
            feature_table_map=self._feature_table_map,
            weights_dtype=shared.weights_dtype,
            output_dtype=shared.output_dtype,
            stochastic_rounding=shared.stochastic_rounding,
            bounds_check=shared.bounds_check,
            **options,
        )
        self._weights_dtype = shared.weights_dtype
        self._views_out = False
        # TorchRec draws the weights here and again in `init_fn`. So do we: one seed, one model.
        self.init_parameters()
        self._optim = FusedOptimizer(config, self, site.pg)
        self._param_per_table = dict(self._table_parameters())

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        self._await_writes()
        weights = features.weights_or_none()
        if weights is not None and (
            self._pooling.name == "NONE" or not weights.is_floating_point()
        ):
            weights = None
        output = self.tbe(features.values(), features.offsets(), weights, _batch_sizes(features))
        if torch.is_grad_enabled() and not output.requires_grad:
            # A rank of frozen tables must still join the backward pass's collectives.
            output.requires_grad_()
        return output

    def prefetch(self, features: KeyedJaggedTensor) -> None:
        self._await_writes()
        self.tbe.prefetch(features.values(), features.offsets(), _batch_sizes(features))

    def flush(self) -> None:
        """TorchRec calls this before it hands out a state dict."""
        check_window_closed(self.tbe)
        self.release_views()

    def purge(self) -> None:
        """TorchRec calls this before it loads a state dict."""
        drop_window(self.tbe)
        self.release_views()

    def release_views(self) -> None:
        """Make the views that TorchRec holds safe to read and write."""
        self._await_writes()
        self.tbe.flush()
        self._views_out = True

    def _await_writes(self) -> None:
        # Views are written on the user's stream; the next user may be another one, or the host.
        if self._views_out:
            self._views_out = False
            if self.tbe.device.type == "cuda":
                torch.cuda.synchronize(self.tbe.device)

    @property
    def emb_module(self) -> "TorchRecKernel":
        return self

    _emb_module = emb_module

    @property
    def fused_optimizer(self) -> "FusedOptimizer":
        return self._optim

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        yield from ()

    def named_parameters(
        self, prefix: str = "", *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in self.named_parameters_by_table():
            yield f"{prefix}.{name}.weight".removeprefix("."), parameter

    def split_embedding_weights(self) -> list[torch.Tensor]:
        self._views_out = True
        return [_on_device(view, self.tbe) for view in self.tbe.split_embedding_weights()]

    def get_optimizer_state(self) -> list[dict[str, torch.Tensor]]:
        self._views_out = True
        return [
            {name: _on_device(view, self.tbe) for name, view in state.items()}
            for state in self.tbe.get_optimizer_state()
        ]

    def get_learning_rate(self) -> float:
        return self.tbe.get_learning_rate()

    def set_learning_rate(self, lr: float) -> None:
        self.tbe.set_learning_rate(lr)

    def set_optimizer_step(self, step: int) -> None:
        self.tbe.step = step

    def update_hyper_parameters(self, values: Mapping[str, float]) -> None:
        # As in FBGEMM, an optimizer ignores the hyperparameters of the others.
        if unknown := values.keys() - {"lr", *HYPERPARAMETERS}:
            raise InvalidValueError(
                f"unknown or unsupported hyperparameters: {', '.join(sorted(unknown))}"
            )
        optimizer: Any = self.tbe.optimizer
        own = {name: value for name, value in values.items() if hasattr(optimizer, name)}
        self.tbe.optimizer = dataclasses.replace(optimizer, **own)

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: torch.Tensor,
        pruned_indices_offsets: torch.Tensor,
        logical_table_ids: torch.Tensor,
        buffer_ids: torch.Tensor,
    ) -> None:
        """Zero the state of rows that TorchRec's own managed-collision sharders evict.

        They then write the weights through views, so unlike `reset_rows` this flushes the cache.
        """
        states = self.get_optimizer_state()
        bounds = itertools.pairwise(pruned_indices_offsets.tolist())
        for table, (start, stop) in zip(logical_table_ids.tolist(), bounds, strict=True):
            for state in states[table].values():
                state[pruned_indices[start:stop]] = 0

    def reset_rows(
        self, number: int, ids: torch.Tensor, init: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Give rows of shard `number` new weights, and no optimizer state."""
        self._await_writes()
        table, dtype = self.tbe.tables[number], self._weights_dtype
        with torch.no_grad():
            drawn = init(ids.new_zeros(len(ids), table.dim, dtype=dtype))
        distinct, lines = ids.unique(return_inverse=True)
        weights = drawn.new_empty(len(distinct), table.dim).index_put_((lines,), drawn)
        state = () if table.frozen or self.tbe.optimizer is None else self.tbe.optimizer.state
        self.tbe.write_rows(table.name, distinct, weights, dict.fromkeys(state, 0))

    def _shard_name(self, table: ShardedEmbeddingTable) -> str:
        name = original_name(table.name)
        if self.table_name_to_count[table.name] == 1:
            return name
        _, start = table.local_metadata.shard_offsets
        return f"{name}[:, {start}:{start + table.local_cols}]"

    def _table_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """One parameter per table: its column shards on this rank, stacked."""
        weights, states = self.tbe.split_embedding_weights(), self.get_optimizer_state()
        names = [table.name for table in self._config.embedding_tables]
        on_device = self.split_embedding_weights()
        for name, count in self.table_name_to_count.items():
            first = weights[names.index(name)]
            size = count * first.numel()
            flat = _on_device(first.as_strided((size,), (1,)), self.tbe)
            parameter = TableBatchedEmbeddingSlice(flat, 0, size, count * len(first), first.size(1))
            parameter._in_backward_optimizers = [
                FusedOptimizer(self._config, self, self._pg, name, parameter, on_device, states)
            ]
            yield name, parameter


class FusedOptimizer(EmbeddingFusedOptimizer):
    """TorchRec's optimizer, for state that may be in a cache: reading `state` flushes it."""

    _kernel: TorchRecKernel | None = None

    def __init__(self, config: GroupedEmbeddingConfig, kernel: TorchRecKernel, *args: Any) -> None:
        super().__init__(config, kernel, *args)
        self._kernel = kernel

    @property
    def state(self) -> Any:
        if self._kernel is not None:
            self._kernel.release_views()
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state


class _MappedMemory:
    """Device-mapped host memory, which unified addressing lets a GPU use at the same address."""

    def __init__(self, view: torch.Tensor, host: HostMemory) -> None:
        # A state dict may outlive its model, so this keeps the memory and its mapping.
        self.owners = view, host
        self.__cuda_array_interface__ = {
            "shape": (view.nbytes,),
            "typestr": "|u1",
            "data": (view.data_ptr(), False),
            "version": 2,
        }


def _on_device(view: torch.Tensor, module: TableBatchedEmbedding) -> torch.Tensor:
    """The same memory as a tensor on the module's device, as FBGEMM presents its host tables.

    A `ShardedTensor` refuses a shard that is not on its placement's device, and TorchRec's
    `module.to(device)` would copy a CPU parameter into device memory.
    """
    device = module.device
    if view.device.type == device.type:
        return view
    if view.numel() == 0:
        return torch.empty_like(view, device=device)
    memory = torch.as_tensor(_MappedMemory(view, module._runtime.storage.host), device=device)
    return memory.view(view.dtype).view(view.shape)


def _batch_sizes(features: KeyedJaggedTensor) -> list[list[int]] | None:
    return features.stride_per_key_per_rank() if features.variable_stride_per_key() else None


def _leave(weights: torch.Tensor) -> None:
    """An initializer that leaves the weights to TorchRec."""

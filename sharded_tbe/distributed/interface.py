"""Our module as TorchRec expects FBGEMM's to be. TorchRec reaches past its kernels to that."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

from sharded_tbe._util.compat.watched import watched
from sharded_tbe.distributed.fused_params import HYPERPARAMETERS, FusedParams
from sharded_tbe.embedding.module import TableBatchedEmbedding
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.storage.host import HostMemory


class FbgemmInterface(SplitTableBatchedEmbeddingBagsCodegen):
    """The methods of FBGEMM's module that TorchRec calls, on a `TableBatchedEmbedding`.

    It has FBGEMM's class only because 2D parallelism and the delta tracker find tables by that.
    None of FBGEMM's own state exists, so its other methods fail.
    """

    def __init__(self, tbe: TableBatchedEmbedding, settings: FusedParams) -> None:
        nn.Module.__init__(self)
        self.tbe = tbe
        self.optimizer = getattr(EmbOptimType, settings.optimizer.fbgemm_name or "NONE")
        # `DMPCollection` takes views once, and averages them in place at every `sync`.
        self.lends_to_replicas = False
        self._settings = settings
        self._views_out = False

    def release_views(self) -> None:
        """Make the views that TorchRec holds safe to read and write."""
        self.await_writes()
        self.tbe.flush()
        self._views_out = True

    flush = release_views

    def await_writes(self) -> None:
        # Views are written on the user's stream; the next user may be another one, or the host.
        if self._views_out:
            self._views_out = False
            if self.tbe.device.type == "cuda":
                torch.cuda.synchronize(self.tbe.device)

    def weight_views(self) -> list[torch.Tensor]:
        self._views_out = True
        return [as_device_tensor(view, self.tbe) for view in self.tbe.split_embedding_weights()]

    def state_views(self) -> list[dict[str, torch.Tensor]]:
        self._views_out = True
        return [
            {name: as_device_tensor(view, self.tbe) for name, view in state.items()}
            for state in self.tbe.get_optimizer_state()
        ]

    def split_embedding_weights(self) -> list[torch.Tensor]:
        return [self._lent(view) for view in self.weight_views()]

    def get_optimizer_state(self) -> list[dict[str, torch.Tensor]]:
        states = self.state_views()
        if not self.lends_to_replicas:
            return states
        # Replicas expect the same state of every table, or none at all. A frozen table has none.
        names = self._settings.optimizer.state
        nothing = torch.empty(0, device=self.tbe.device)
        return [{n: self._lent(each.get(n, nothing)) for n in names} for each in states if names]

    def split_optimizer_states(self) -> list[list[torch.Tensor]]:
        """The delta tracker reads the first kind of state at every lookup."""
        storage, kinds = self.tbe._runtime.storage, list(self._settings.optimizer.state.values())
        if "element" in kinds:  # State for each row is never in the cache.
            self.release_views()
        return [
            [as_device_tensor(view, self.tbe) for view in storage.state(number).values()]
            or [torch.zeros(table.rows, device=self.tbe.device)]
            for number, table in enumerate(self.tbe.tables)
        ]

    def get_learning_rate(self) -> float:
        return self.tbe.get_learning_rate()

    def set_learning_rate(self, lr: float) -> None:
        self.tbe.set_learning_rate(lr)

    def set_optimizer_step(self, step: int) -> None:
        self.tbe.step = step

    def update_hyper_parameters(self, values: Mapping[str, float]) -> None:
        if unknown := values.keys() - {"lr", *HYPERPARAMETERS}:
            raise InvalidValueError(
                f"unknown or unsupported hyperparameters: {', '.join(sorted(unknown))}"
            )
        # As in FBGEMM, an optimizer ignores those of the others, and decay that has no mode.
        optimizer: Any = self.tbe.optimizer
        own = {name: value for name, value in values.items() if hasattr(optimizer, name)}
        if not self._settings.may_decay:
            own.pop("weight_decay", None)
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
        states = self.state_views()
        bounds = itertools.pairwise(pruned_indices_offsets.tolist())
        for table, (start, stop) in zip(logical_table_ids.tolist(), bounds, strict=True):
            for state in states[table].values():
                state[pruned_indices[start:stop]] = 0

    def reset_rows(
        self, number: int, ids: torch.Tensor, init: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Give rows of shard `number` new weights, and no optimizer state."""
        self.await_writes()
        table, dtype = self.tbe.tables[number], self._settings.weights_dtype
        with torch.no_grad():
            drawn = init(ids.new_zeros(len(ids), table.dim, dtype=dtype))
        distinct, lines = ids.unique(return_inverse=True)
        weights = drawn.new_empty(len(distinct), table.dim).index_put_((lines,), drawn)
        state = () if table.frozen else self._settings.optimizer.state
        self.tbe.write_rows(table.name, distinct, weights, dict.fromkeys(state, 0))

    def _lent(self, view: torch.Tensor) -> torch.Tensor:
        if self.lends_to_replicas and self.tbe.memory().host_bytes:
            return watched(view, before_use=self.release_views)
        return view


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


def as_device_tensor(view: torch.Tensor, module: TableBatchedEmbedding) -> torch.Tensor:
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

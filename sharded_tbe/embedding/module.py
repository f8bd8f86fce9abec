"""`TableBatchedEmbedding`: many embedding tables behind one call."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch

from sharded_tbe._util.checks import check_count
from sharded_tbe._util.log import InstanceLogger
from sharded_tbe.embedding.inputs import Reader, read_counts
from sharded_tbe.embedding.monitors import (
    BoundsMonitor,
    CacheMonitor,
    CacheReport,
    CacheStats,
    log_tables,
)
from sharded_tbe.embedding.options import Settings, check_optimizer, resolve_device
from sharded_tbe.embedding.step import Lookup, Training
from sharded_tbe.optim import SGD, Optimizer
from sharded_tbe.storage.buffers import Memory, Storage
from sharded_tbe.tables import BoundsCheck, Cache, Pooling, Table

__all__ = ["TableBatchedEmbedding"]

_SGD, _CACHE, _HERE = SGD(), Cache(), nullcontext()


class TableBatchedEmbedding(torch.nn.Module):
    """Looks up and pools ids in all `tables` at once, and updates their rows in its backward.

    docs/module.md describes every argument.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer: Optimizer | None = _SGD,
        pooling: Pooling = "sum",
        device: torch.device | str | int | None = None,
        *,
        feature_table_map: Sequence[int] | None = None,
        feature_names: Sequence[str] | None = None,
        weights_dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        seed: int | None = None,
        bounds_check: BoundsCheck = "warning",
        cache: Cache = _CACHE,
        accumulate: int = 1,
        host_dir: str | os.PathLike[str] | None = None,
        stats_interval: int = 100,
        stats_reporter: Callable[[CacheReport], object] | None = None,
        check_accesses: bool = False,
    ) -> None:
        super().__init__()
        check_optimizer(optimizer, accumulate)
        features = range(len(tables)) if feature_table_map is None else feature_table_map
        self._settings = Settings(
            tuple(tables), optimizer is not None, pooling, tuple(features), feature_names,
            weights_dtype, output_dtype, torch.initial_seed() if seed is None else seed,
            bounds_check, cache, host_dir, stats_interval, stats_reporter, check_accesses,
        )  # fmt: skip
        rounds = stochastic_rounding and weights_dtype != torch.float32
        self._training = Training(optimizer, accumulate, rounds)
        self.logger = InstanceLogger()
        self._build(resolve_device(device), None)

    def _build(self, device: torch.device, state: Mapping[str, torch.Tensor] | None) -> None:
        s, optimizer = self._settings, self.optimizer
        kinds = {} if optimizer is None else optimizer.state
        storage = Storage(s.tables, s.layout(), kinds, s.weights_dtype, s.cache, device, s.host_dir)
        storage.rows.bind(s.check_accesses)
        self._storage, self._reader = storage, Reader(storage.layout, device, s.feature_names)
        self._bounds = self._monitor = None
        if s.bounds_check != "ignore":
            self._bounds = BoundsMonitor(storage, s.bounds_check, self.logger)
        faults = None if self._bounds is None else self._bounds.faults
        self._lookup = Lookup(storage, s.cache.policy, self._training, s.output_dtype, faults)
        self._pipeline = self._lookup.pipeline
        if self._lookup.cache is not None:
            self._monitor = CacheMonitor(
                storage, self._lookup.cache, self._pipeline.streams, self.logger,
                s.stats_interval, s.stats_reporter,
            )  # fmt: skip
        for number, parameter in enumerate(self._lookup.parameters):
            self.register_parameter(f"weight_{number}", parameter)
        log_tables(self.logger, storage)
        if state is None:
            storage.initialize()
        else:
            self.load_state_dict(state)

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._settings.tables

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def uuid(self) -> str:
        """The tag of this instance's log lines."""
        return self.logger.uuid

    @property
    def optimizer(self) -> Optimizer | None:
        """The fused optimizer. It can be replaced by one of the same class."""
        return self._training.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if type(optimizer) is not type(self.optimizer):
            raise ValueError(f"{optimizer!r} cannot replace {self.optimizer!r}: its class differs")
        self._training.optimizer = optimizer

    @property
    def step(self) -> int:
        """The number of updates applied."""
        return self._training.step

    @step.setter
    def step(self, step: int) -> None:
        self._training.step, self._training.summary = check_count("step", step, 0, 2**62), None

    @property
    def pending_gradients(self) -> int:
        """The number of backward passes that `accumulate` is holding."""
        return self._training.pending

    def _on_device(self) -> AbstractContextManager[Any]:
        device = self._storage.device
        if device.type == "meta":
            raise RuntimeError("the tables are on the meta device: call to_empty(device=...) first")
        if device.type == "cpu" or device.index == torch._C._cuda_getDevice():
            return _HERE
        return torch.cuda.device(device)

    def forward(
        self,
        indices: Any,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> torch.Tensor:
        """Look up `indices` with `offsets`, in FBGEMM's layout, or a `KeyedJaggedTensor`."""
        sizes = batch_size_per_feature_per_rank
        if torch.compiler.is_dynamo_compiling():  # As a decorator this would slow every eager call.
            return _uncompiled_forward(self, indices, offsets, per_sample_weights, sizes)  # type: ignore[no-any-return]
        with self._on_device():
            out = self._lookup(self._reader.read(indices, offsets, per_sample_weights, sizes))
            if self._monitor is not None:
                self._monitor.tick()
            if self._bounds is not None:
                self._bounds.tick()
        return out

    @torch.compiler.disable
    def prefetch(
        self,
        indices: Any,
        offsets: torch.Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Prepare a batch and fetch its rows on side streams, for a forward of the same tensors."""
        with self._on_device():
            sizes = batch_size_per_feature_per_rank
            self._lookup.prefetch(self._reader.read(indices, offsets, None, sizes))

    def apply_gradients(self) -> None:
        """Apply what `accumulate` is holding now, and start a new window."""
        with self._on_device():
            self._lookup.apply_held()

    def flush(self) -> None:
        """Make views of weights and state safe to read and write until the next forward."""
        if self.device.type != "meta":
            with self._on_device():
                self._lookup.flush()

    def split_embedding_weights(self) -> list[torch.Tensor]:
        """A `[rows, dim]` view of each table. Those in host memory are CPU tensors."""
        self.flush()
        return [self._storage.weights(number) for number in range(len(self.tables))]

    def get_optimizer_state(self) -> list[dict[str, torch.Tensor]]:
        """Views of each table's optimizer state, by name."""
        self.flush()
        return [self._storage.state(number) for number in range(len(self.tables))]

    def split_optimizer_states(self) -> list[tuple[torch.Tensor, ...]]:
        """Views of each table's optimizer state, in FBGEMM's order."""
        return [tuple(state.values()) for state in self.get_optimizer_state()]

    def _fused(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError("the module has no fused optimizer, and so no learning rate")
        return self.optimizer

    def get_learning_rate(self) -> float:
        return self._fused().lr

    def set_learning_rate(self, lr: float) -> None:
        if lr != self._fused().lr:
            self._training.optimizer = dataclasses.replace(self._fused(), lr=float(lr))

    def reset_parameters(self) -> None:
        """Initialize the weights again. Optimizer state is left as it is."""
        self.flush()
        self._storage.initialize()

    def memory(self) -> Memory:
        return self._storage.memory

    def warm_cache(self, counts: Mapping[str, Any]) -> None:
        """Load the most used rows. Each table's name maps to `counts[rows]` or `(ids, counts)`."""
        with self._on_device():
            keys, weights = read_counts(self._storage, counts)
            if len(keys):
                self._lookup.warm(keys, weights)

    def cache_stats(self) -> CacheStats:
        """Counts since the start or the last reset. This waits for batches being prepared."""
        return CacheStats() if self._monitor is None else self._monitor.stats()

    def reset_cache_stats(self) -> None:
        if self._monitor is not None:
            self._monitor.reset()

    def bounds_errors(self) -> dict[str, int]:
        """Bad ids and offsets so far, for each table that had any. This waits for the device."""
        return {} if self._bounds is None else self._bounds.totals()

    def extra_repr(self) -> str:
        return f"{len(self.tables)} tables, {self.optimizer}, pooling={self._settings.pooling!r}"

    def _views(self, prefix: str) -> dict[str, torch.Tensor]:
        self.flush()
        views = {}
        for number, table in enumerate(self.tables):
            weights, state = self._storage.weights(number), self._storage.state(number)
            for name, view in {"weight": weights, **state}.items():
                views[f"{prefix}{table.name}.{name}"] = view
        return views | {f"{prefix}step": torch.tensor(self.step, device="cpu")}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.pending_gradients:
            raise RuntimeError(
                f"{self.pending_gradients} of {self._training.accumulate} accumulated gradients "
                "would be lost: save at the end of a window, or call apply_gradients() first"
            )
        destination.update(self._views(prefix))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        views = self._views(prefix)
        missing_keys += [key for key in views if key not in state_dict]
        unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in views]
        given = {key: torch.as_tensor(state_dict[key]) for key in views if key in state_dict}
        wrong = [
            f"{key} has shape {tuple(value.shape)}, and the module's is {tuple(views[key].shape)}"
            for key, value in given.items()
            if value.shape != views[key].shape
        ]
        error_msgs += wrong
        if not wrong:
            for key, value in given.items():
                views[key].copy_(value.detach())
            self.step = int(views[f"{prefix}step"])
            self._training.held, self._training.pending = None, 0

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `to_empty` rebuild the module on the new device. Casts pass it by."""
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            hollow = "meta" in (device.type, self.device.type)
            self._build(resolve_device(device), None if hollow else self.state_dict())
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = None if self.device.type == "meta" else self.state_dict()
        return {"parts": (self._settings, self._training, self.training, self.device, state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._settings, self._training, self.training, device, tensors = state["parts"]
        self.logger = InstanceLogger()
        summary = self._training.summary
        self._build(device, tensors)
        self._training.summary = summary


_uncompiled_forward = torch.compiler.disable(TableBatchedEmbedding.forward)

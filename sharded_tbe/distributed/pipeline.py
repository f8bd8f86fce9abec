"""A train pipeline that prefetches each batch's rows at least a step before they are used."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec.distributed.train_pipeline import TrainPipeline
from torchrec.distributed.train_pipeline.pipeline_context import TrainPipelineContext
from torchrec.distributed.train_pipeline.utils import (
    _rewrite_model,
    _start_data_dist,
    _wait_for_batch,
)
from torchrec.distributed.types import NoWait

from sharded_tbe._util.checks import check_count
from sharded_tbe.distributed.fused_params import COMPUTE_KERNELS
from sharded_tbe.distributed.lookups import LookupMixin
from sharded_tbe.distributed.sharded_collections import collections, embedding_modules
from sharded_tbe.embedding.shards import drop_window
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import DEEP_PREFETCH, MAX_PREFETCH, PLANNED_PREFETCH


@dataclass
class _Entry:
    """A batch on the device, and how far its ids have come."""

    batch: Any
    context: TrainPipelineContext
    sending: bool = False
    prefetched: bool = False


class _Forwards(NamedTuple):
    """The two `forward` functions of a sharded module."""

    own: Any
    pipelined: Any  # This takes the ids that the pipeline has exchanged.


class PrefetchPipeline(TrainPipeline):
    """Train on a batch while the next ones are prefetched, and one more has its ids exchanged.

    `prefetch` is how many. By default that is 1. If a GPU has tables in host memory it is 11, since
    queued batches fetch their rows together, or else what our planner has made room for.

    As with TorchRec's pipelines, `model(batch)` (or `custom_model_fwd(batch)`) returns
    `(losses, output)`, and `progress` trains only if `model.training`. It runs on CPU too, and
    the model can be called directly between steps. With `get_sharders(accumulate=N)` it steps
    `optimizer` once in N batches, together with the tables.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: torch.device | str,
        *,
        custom_model_fwd: Callable[[Any], tuple[torch.Tensor, Any]] | None = None,
        prefetch: int | None = None,
    ) -> None:
        super().__init__()
        windows = {collection.options.accumulate for collection in collections(model)}
        if len(windows) > 1:
            raise InvalidValueError(
                f"the model's sharders disagree on accumulate: {sorted(windows)}"
            )
        self.pending_gradients = 0
        self._accumulate = max(windows, default=1)
        self._model = model
        self._forward = custom_model_fwd or model
        self._optimizer = optimizer
        self._device = torch.device(device)
        cuda = self._device.type == "cuda"
        if prefetch is None:
            prefetch = default_prefetch(model) if cuda else 1
        self._depth = check_count("prefetch", prefetch, 1, MAX_PREFETCH)
        self._copy_stream = torch.cuda.Stream(self._device, priority=-1) if cuda else None
        self._dist_stream = torch.cuda.Stream(self._device, priority=-1) if cuda else None
        self._queue: deque[_Entry] = deque()
        self._exhausted: Iterator[Any] | None = None
        self._modules: dict[Any, _Forwards] | None = None  # Known after the first batch.

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Run one batch and return its output; raise StopIteration when none is left."""
        queue = self._queue
        while len(queue) < self._depth + 2 and self._enqueue(dataloader_iter):
            pass
        if not queue:
            raise StopIteration
        with self._attached():
            current = queue[0]
            arriving = queue[-1] if len(queue) > self._depth + 1 else None
            for entry in itertools.islice(queue, self._depth + 1):
                self._prefetch(entry)
            if arriving is not None:
                self._start_sending(arriving)
            queue.popleft()
            training = self._model.training
            if training and not self.pending_gradients:
                self._optimizer.zero_grad()
            _wait_for_batch(current.batch, self._dist_stream)
            for module in self._pipelined():
                module.forward.set_context(current.context)
            losses, output = self._forward(current.batch)
            # This waits on the host for sizes, so it comes once the device has work to do.
            if arriving is not None:
                self._send_ids(arriving)
            if training:
                torch.sum(losses, dim=0).backward()
                self.pending_gradients += 1
                if self.pending_gradients == self._accumulate:
                    self._step()
        self._enqueue(dataloader_iter)
        return output

    def apply_gradients(self) -> None:
        """End a partial accumulation window: update the tables and step the optimizer."""
        if self.pending_gradients:
            for module in embedding_modules(self._model):
                module.apply_gradients()
            self._step()

    def reset(self) -> None:
        """Drop the queued batches and any partial accumulation window, as after a load."""
        for module in embedding_modules(self._model):
            drop_window(module)
        self.pending_gradients = 0
        self._queue.clear()
        self._exhausted = None

    def _step(self) -> None:
        self._optimizer.step()
        self.pending_gradients = 0

    def _enqueue(self, batches: Iterator[Any]) -> bool:
        if batches is self._exhausted:
            return False
        with _on(self._copy_stream):
            batch = next(batches, None)
            if batch is None:
                self._exhausted = batches
                return False
            batch = batch.to(device=self._device, non_blocking=True)
        self._queue.append(_Entry(batch, TrainPipelineContext(index=0, version=1)))
        return True

    def _start_sending(self, entry: _Entry) -> None:
        """Start to exchange the sizes of a batch's ids."""
        if not entry.sending:
            entry.sending = True
            with _on(self._dist_stream):
                _wait_for_batch(entry.batch, self._copy_stream)
                _start_data_dist(self._pipelined(), entry.batch, entry.context)

    def _send_ids(self, entry: _Entry) -> None:
        """Wait for the sizes, and start to exchange the ids."""
        self._start_sending(entry)
        context = entry.context
        with _on(self._dist_stream):
            for names, sizes in context.fused_splits_awaitables:
                context.input_dist_tensors_requests.update(zip(names, sizes.wait(), strict=True))
        context.input_dist_splits_requests.clear()
        context.fused_splits_awaitables.clear()

    def _prefetch(self, entry: _Entry) -> None:
        if entry.prefetched:
            return
        entry.prefetched = True
        self._send_ids(entry)
        requests = entry.context.input_dist_tensors_requests
        with _on(self._dist_stream):
            for module in self._pipelined():
                received = requests[module.forward.name].wait()
                requests[module.forward.name] = NoWait(received)
                # FBGEMM's cache needs another order of calls, so stock lookups are left alone.
                for index, lookup in enumerate(getattr(module, "_lookups", ())):
                    if isinstance(lookup, LookupMixin):
                        lookup.prefetch(received[index])

    def _pipelined(self) -> list[Any]:
        return list(self._modules or ())

    @contextmanager
    def _attached(self) -> Iterator[None]:
        """Give the sharded modules TorchRec's pipelined forwards, for one step."""
        if self._modules is None:
            first = self._queue[0]
            modules, _, own, _, _ = _rewrite_model(
                self._model, first.context, self._dist_stream, first.batch
            )
            self._modules = {
                module: _Forwards(own=forward, pipelined=module.forward)
                for module, forward in zip(modules, own, strict=True)
            }
        try:
            for module, forwards in self._modules.items():
                vars(module).update(forward=forwards.pipelined, is_pipelined=True)
            yield
        finally:
            for module, forwards in self._modules.items():
                vars(module).update(forward=forwards.own, is_pipelined=False)


def default_prefetch(model: nn.Module) -> int:
    """The depth on a GPU. It follows from the whole plan, as all ranks must have the same."""
    sharded: list[Any] = list(collections(model))
    host_kernels = COMPUTE_KERNELS["uvm"], COMPUTE_KERNELS["cached"]
    depths = [
        getattr(sharding, PLANNED_PREFETCH, DEEP_PREFETCH)
        for collection in sharded
        for sharding in collection.module_sharding_plan.values()
        if sharding.compute_kernel in host_kernels
    ]
    return min(max(min(depths, default=1), 1), MAX_PREFETCH)


def _on(stream: torch.cuda.Stream | None) -> AbstractContextManager[Any]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)

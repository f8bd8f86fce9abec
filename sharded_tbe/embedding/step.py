"""One step's path through the kernels: prefetch, forward, backward and update."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from sharded_tbe.embedding.gradients import RowGradients, sum_by_row
from sharded_tbe.embedding.inputs import Request
from sharded_tbe.kernels import Kernels
from sharded_tbe.kernels.layout import Ids
from sharded_tbe.kernels.lookup.bounds import Faults
from sharded_tbe.kernels.lookup.prepare import Prepared, Uses
from sharded_tbe.kernels.lookup.update import Step
from sharded_tbe.optim import Optimizer
from sharded_tbe.sizing import Policy
from sharded_tbe.storage.buffers import Storage, with_huge_pages
from sharded_tbe.storage.cache import RowCache
from sharded_tbe.storage.inflight import Batch, Pipeline


@dataclass
class Training:
    """How gradients become updates, and how far that has come."""

    optimizer: Optimizer | None
    accumulate: int
    stochastic: bool
    step: int = 0
    pending: int = 0  # backward passes held in `held`
    held: RowGradients | None = None
    summary: torch.Tensor | None = None


class Lookup:
    def __init__(
        self,
        storage: Storage,
        policy: Policy,
        training: Training,
        output_dtype: torch.dtype,
        faults: Faults | None,
    ) -> None:
        self.storage, self.rows, self.layout = storage, storage.rows, storage.layout
        self.training, self.output_dtype, self.faults = training, output_dtype, faults
        self.kernels = Kernels(storage.device)
        self.cache = None
        if storage.slots is not None:
            self.cache = RowCache(self.rows, storage.slots, policy, self.kernels)
        self.pipeline = Pipeline(storage.device, self.cache)
        # What makes autograd call `backward`: the tables themselves, or a stand-in for them.
        self.parameters: list[torch.nn.Parameter] = []
        if training.optimizer is None:
            self.parameters = [
                torch.nn.Parameter(storage.weights(number), requires_grad=not table.frozen)
                for number, table in enumerate(storage.tables)
            ]
        self.trains = not all(table.frozen for table in storage.tables)
        self.anchors: Sequence[torch.Tensor] = self.parameters or [
            torch.empty(0, device=storage.device, requires_grad=self.trains)
        ]

    def _prepare(self, ids: Ids) -> Prepared:
        return self.kernels.group(self.rows, self.kernels.linearize(self.rows, ids))

    def _start_here(self, prepare: Callable[[], Prepared]) -> Batch:
        """Prepare a batch that is needed at once. Only the side streams may change the cache."""
        batch = self.pipeline.start(prepare, aside=self.cache is not None)
        self.pipeline.arrive(batch)
        return batch

    def prefetch(self, request: Request) -> None:
        pipeline, identity = self.pipeline, request.identity()
        if identity is not None and identity not in pipeline.queue:
            batch = pipeline.start(partial(self._prepare, request.ids), aside=True)
            pipeline.enqueue(identity, request.ids, request.given, batch)

    def __call__(self, request: Request) -> torch.Tensor:
        scaled = request.scales is not None and request.scales.requires_grad
        if (self.trains or scaled) and torch.is_grad_enabled():
            return _Function.apply(self, request, request.scales, *self.anchors)  # type: ignore[no-any-return]
        out, batch = self.forward(request, backward=False)
        if batch is not None:
            self.pipeline.release(batch)
        return out

    def forward(self, request: Request, backward: bool) -> tuple[torch.Tensor, Batch | None]:
        pipeline, ids = self.pipeline, request.ids
        batch = pipeline.queue.pop(request.identity(), None) if pipeline.queue else None
        pipeline.refresh()
        if batch is not None:
            pipeline.arrive(batch)
        elif self.cache is not None:
            batch = self._start_here(partial(self._prepare, ids))
        out = ids.indices.new_empty(self.layout.output_shape(ids), dtype=self.output_dtype)
        self.kernels.forward(with_huge_pages(out), self.rows, ids, request.scales, self.faults)
        if backward and batch is None:  # Second, so that the device works while the host launches.
            batch = self._start_here(partial(self._prepare, ids))
        return out, batch

    def backward(
        self, batch: Batch | Ids, grad: torch.Tensor, scales: torch.Tensor | None, to_scales: bool
    ) -> list[torch.Tensor | None]:
        """Returns the gradients of the per-sample weights and of the anchors."""
        training = self.training
        self.pipeline.refresh()
        if isinstance(batch, Ids):
            batch = self._start_here(partial(self._prepare, batch))
        prepared = batch.prepared
        assert prepared is not None
        if training.optimizer is not None and (limit := training.optimizer.max_gradient):
            grad = grad.clamp(-limit, limit)
        if not grad.is_contiguous() or grad.data_ptr() % 16:
            grad = grad.clone(memory_format=torch.contiguous_format)
        gradients: list[torch.Tensor | None] = [None] * (1 + len(self.anchors))
        if scales is not None and to_scales:
            gradients[0] = dots = torch.zeros_like(scales)
            self.kernels.scale_grad(dots, self.rows, prepared, grad)
            if prepared.shares is not None:
                dots *= prepared.shares
        if prepared.shares is not None:
            scales = prepared.shares if scales is None else scales * prepared.shares
        if scales is not None:
            scales = scales.index_select(0, prepared.order)
        if training.optimizer is not None and training.accumulate == 1:
            self._update(prepared, grad, scales)
        else:
            sums = sum_by_row(self.kernels, self.rows, prepared, grad, scales)
            if training.optimizer is None:
                gradients[1:] = sums.sparse(self.layout, self.parameters)
            else:
                training.held = sums if training.held is None else training.held.plus(sums)
                training.pending += 1
        self.pipeline.release(batch)
        if training.pending >= training.accumulate:
            self.apply_held()
        return gradients

    def apply_held(self) -> None:
        held = self.training.held
        if held is not None:
            self.pipeline.refresh()
            uses = held.as_uses(self.layout)
            batch = self._start_here(partial(self.kernels.group, self.rows, uses))
            assert batch.prepared is not None
            self._update(batch.prepared, held.values, None)
            self.pipeline.release(batch)
            self.training.held, self.training.pending = None, 0

    def _update(self, prepared: Prepared, grad: torch.Tensor, scales: torch.Tensor | None) -> None:
        training, optimizer = self.training, self.training.optimizer
        assert optimizer is not None
        training.step += 1
        training.summary = optimizer._summary(training.step, self.rows.states, training.summary)
        step = Step(
            type(optimizer).update,
            optimizer._arguments(training.step),
            training.summary,
            training.step,
            training.stochastic,
        )
        self.kernels.backward(self.rows, prepared, grad, scales, step)

    def flush(self) -> None:
        if self.storage.memory.host_bytes:
            with self.pipeline.alone():
                if self.cache is not None:
                    self.cache.write_back()
            self.pipeline.streams.synchronize()

    def warm(self, keys: torch.Tensor, counts: torch.Tensor) -> None:
        """Give the rows with the highest counts slots, leaving the statistics as they are."""
        cache, pipeline = self.cache, self.pipeline
        assert cache is not None
        counts, top = counts.topk(min(len(counts), len(cache.slots.keys)))
        keys = keys[top].to(self.layout.key_dtype)
        pipeline.streams.synchronize()
        calls, counters = cache.calls, cache.slots.counters.clone()
        pipeline.refresh()
        uses = Uses(keys, torch.zeros_like(keys))
        pipeline.release(self._start_here(partial(self.kernels.group, self.rows, uses)))
        with pipeline.alone():
            cache.credit(keys, counts)
            cache.slots.counters.copy_(counters)
        cache.calls = calls


class _Claim:
    """Gives a batch up when the graph that might have run its backward is dropped."""

    def __init__(self, batch: Batch, abandoned: deque[Batch]) -> None:
        self.batch, self.abandoned = batch, abandoned

    def __del__(self) -> None:
        if self.batch.prepared is not None:
            self.abandoned.append(self.batch)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lookup: Lookup, request: Request, scales: torch.Tensor | None, *_: torch.Tensor
    ) -> torch.Tensor:
        out, batch = lookup.forward(request, backward=True)
        assert batch is not None
        ctx.lookup, ctx.claim = lookup, _Claim(batch, lookup.pipeline.abandoned)
        ctx.segments, ctx.scaled = request.ids.segments, scales is not None
        ctx.save_for_backward(request.ids.indices, request.ids.offsets, scales)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True; the wrapper costs too much to keep on
            return once_differentiable(_Function.backward)(ctx, grad)  # type: ignore[no-any-return]
        batch, scales = ctx.claim.batch, None
        if ctx.scaled or batch.prepared is None:
            indices, offsets, scales = ctx.saved_tensors
            if batch.prepared is None:  # it expired, or this is its second backward
                batch = Ids(indices, offsets, ctx.segments)
        return None, None, *ctx.lookup.backward(batch, grad, scales, ctx.needs_input_grad[2])

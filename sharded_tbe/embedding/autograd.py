"""Ties a module's forward and backward passes to torch's graph."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from sharded_tbe.embedding.inputs import Request
from sharded_tbe.embedding.step import StepRunner
from sharded_tbe.kernels.batch import Ids
from sharded_tbe.storage.inflight import InFlight


def look_up(runner: StepRunner, request: Request, leaves: Sequence[torch.Tensor]) -> torch.Tensor:
    """The lookup's output, in autograd's graph if anything that it depends on wants a gradient.

    `leaves` stand for the tables there. They are the tables' parameters, or with a fused optimizer
    one empty tensor that never gets a gradient.
    """
    weights = request.sample_weights
    if torch.is_grad_enabled():
        learns_weights = weights is not None and weights.requires_grad
        if learns_weights or any(leaf.requires_grad for leaf in leaves):
            return _Lookup.apply(runner, request, weights, *leaves)
    out, _ = runner.forward(request, needs_backward=False)
    return out


class _BatchOwner:
    """Gives a batch up when the graph that might have run its backward pass is dropped."""

    def __init__(self, batch: InFlight, abandoned: deque[InFlight]) -> None:
        self.batch = batch
        self._abandoned = abandoned

    def __del__(self) -> None:
        if self.batch.prepared is not None:
            self._abandoned.append(self.batch)


class _Lookup(torch.autograd.Function):
    """A lookup as a node of the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        runner: StepRunner,
        request: Request,
        sample_weights: torch.Tensor | None,
        *leaves: torch.Tensor,
    ) -> torch.Tensor:
        out, batch = runner.forward(request, needs_backward=True)
        assert batch is not None
        ctx.runner = runner
        ctx.leaves = leaves
        ctx.owner = _BatchOwner(batch, runner.batches.abandoned)
        ctx.segments = request.ids.segments
        ctx.is_weighted = sample_weights is not None
        ctx.save_for_backward(request.ids.indices, request.ids.offsets, sample_weights)
        return out

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Gradients are on under `create_graph=True`. The wrapper costs too much to have always.
        if torch.is_grad_enabled():
            return once_differentiable(_Lookup.backward)(ctx, of_output)
        source, sample_weights = ctx.owner.batch, None
        if ctx.is_weighted or source.prepared is None:
            indices, offsets, sample_weights = ctx.saved_tensors
            if source.prepared is None:  # The batch has expired, or has had a backward pass.
                source = Ids(indices, offsets, ctx.segments)
        _, _, learns_weights, *_ = ctx.needs_input_grad
        result = ctx.runner.backward(source, of_output, sample_weights, learns_weights)
        of_leaves = [None] * len(ctx.leaves)
        if result.of_rows is not None:
            of_leaves = result.of_rows.sparse(ctx.runner.buffers.layout, ctx.leaves)
        return None, None, result.of_sample_weights, *of_leaves

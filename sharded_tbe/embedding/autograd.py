"""Ties a module's forward and backward passes to torch's graph."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from sharded_tbe._util.compat.autograd import fast_apply, will_run
from sharded_tbe.embedding.inputs import Request
from sharded_tbe.embedding.passes import BackwardResult, Passes, Role
from sharded_tbe.embedding.step import Backward
from sharded_tbe.kernels.batch import Ids
from sharded_tbe.storage.inflight import InFlight

_REQUIRES_GRAD = attrgetter("requires_grad")


def look_up(passes: Passes, request: Request, leaves: Sequence[torch.Tensor]) -> torch.Tensor:
    """The lookup's output, in autograd's graph if anything that it depends on wants a gradient.

    `leaves` stand for the tables there: see `TrainableTables`.
    """
    weights = request.sample_weights
    learns_weights = weights is not None and weights.requires_grad
    if torch.is_grad_enabled() and (learns_weights or any(map(_REQUIRES_GRAD, leaves))):
        return _apply_lookup(passes, request, weights, *leaves)
    out, _ = passes.guard.run(passes.runner.forward, request, False)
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
        passes: Passes,
        request: Request,
        sample_weights: torch.Tensor | None,
        *leaves: torch.Tensor,
    ) -> torch.Tensor:
        ctx.trains = any(map(_REQUIRES_GRAD, leaves))
        _, _, learns_weights, *_ = ctx.needs_input_grad
        ctx.enclosing_pass = passes.note_training(learns_weights) if ctx.trains else None
        out, batch = passes.guard.run(passes.runner.forward, request, True)
        assert batch is not None
        ctx.passes = passes
        ctx.leaves = leaves
        ctx.frozen = passes.updates.frozen
        ctx.owner = _BatchOwner(batch, passes.runner.batches.abandoned)
        ctx.segments = request.ids.segments
        ctx.is_weighted = sample_weights is not None
        ctx.save_for_backward(request.ids.indices, request.ids.offsets, sample_weights)
        return out

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Gradients are on under `create_graph=True`. The wrapper costs too much to have always.
        if torch.is_grad_enabled():
            return once_differentiable(_Lookup.backward)(ctx, of_output)
        result = _run_backward(ctx, of_output)
        of_leaves: list[torch.Tensor | None] = [None] * len(ctx.leaves)
        if result.of_rows is not None:
            of_leaves = result.of_rows.sparse(ctx.passes.runner.buffers.layout, ctx.leaves)
        return None, None, result.of_sample_weights, *of_leaves


_apply_lookup = fast_apply(_Lookup)


def _run_backward(ctx: Any, of_output: torch.Tensor) -> BackwardResult:
    passes, batch = ctx.passes, ctx.owner.batch
    guard = passes.guard
    _, _, learns_weights, *_ = ctx.needs_input_grad
    # As in torch, a table trains if it required a gradient in the forward pass and still does.
    trains = ctx.trains and any(map(_REQUIRES_GRAD, ctx.leaves))
    if trains and learns_weights and passes.updates.optimizer is not None:
        # This node may be running for the weights alone, which must not update the tables.
        node_of_tables, _ = ctx.next_functions[-1]
        trains = will_run(node_of_tables)
    with guard.turn:
        ids = sample_weights = None
        # A batch is released if it expires, by a backward pass, and after an interruption.
        may_be_released = batch.prepared is None or guard.is_interrupted or passes.delays_updates
        if ctx.is_weighted or may_be_released:
            indices, offsets, sample_weights = ctx.saved_tensors
            ids = Ids(indices, offsets, ctx.segments)
        lookup = Backward(batch, ids, of_output, sample_weights, ctx.frozen | passes.updates.frozen)
        role = Role(trains, learns_weights, ctx.owner)
        return guard.run(passes.backward, lookup, role, ctx.enclosing_pass)

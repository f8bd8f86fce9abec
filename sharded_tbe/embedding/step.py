"""One step's path through the kernels: prefetch, forward, backward and update."""

from typing import NamedTuple

import torch

from sharded_tbe.embedding.gradients import RowGradients, sum_by_row
from sharded_tbe.embedding.inputs import Request
from sharded_tbe.embedding.updates import UpdateState
from sharded_tbe.kernels.batch import Ids
from sharded_tbe.kernels.buffers import Buffers, Workspace
from sharded_tbe.kernels.launch import ALIGNMENT_BYTES
from sharded_tbe.kernels.lookup.backward import Gradients
from sharded_tbe.kernels.lookup.bounds import Faults
from sharded_tbe.kernels.lookup.runs import Prepared
from sharded_tbe.kernels.ops import ops_for
from sharded_tbe.storage.host import with_huge_pages
from sharded_tbe.storage.inflight import InFlight, InFlightBatches


class BackwardResult(NamedTuple):
    """The gradients that a backward pass hands to autograd."""

    of_sample_weights: torch.Tensor | None
    of_rows: RowGradients | None  # Only without a fused optimizer.


class StepRunner:
    """Runs the passes of a batch in their order. `autograd.py` ties them to torch's graph."""

    def __init__(
        self,
        buffers: Buffers,
        batches: InFlightBatches,
        updates: UpdateState,
        output_dtype: torch.dtype,
        faults: Faults | None,
    ) -> None:
        self.buffers = buffers
        self.batches = batches
        self.updates = updates
        self._output_dtype = output_dtype
        self._faults = faults
        self._ops = ops_for(buffers.device)
        self._workspace = Workspace(buffers.device)

    def prefetch(self, request: Request) -> None:
        identity = request.identity()
        if identity is not None and identity not in self.batches.prefetched:
            self.batches.prefetch(request.ids, identity, request.given)

    def forward(
        self, request: Request, needs_backward: bool
    ) -> tuple[torch.Tensor, InFlight | None]:
        """The output, and the batch that `backward` needs if there is to be one."""
        batches, ids = self.batches, request.ids
        batch = batches.prefetched.pop(request.identity(), None) if batches.prefetched else None
        batches.refresh()
        if batch is not None:
            batches.arrive(batch)
        elif batches.cache is not None:
            batch = batches.start_now(ids)
        shape = ids.output_shape(self.buffers.layout)
        out = with_huge_pages(ids.indices.new_empty(shape, dtype=self._output_dtype))
        self._ops.forward(self.buffers, ids, request.sample_weights, out, self._faults)
        if needs_backward:
            # The sort comes after the forward kernel, so the GPU is busy while the host queues it.
            return out, batch or batches.start_now(ids)
        if batch is not None:
            batches.release(batch)
        return out, None

    def backward(
        self,
        source: InFlight | Ids,
        of_output: torch.Tensor,
        sample_weights: torch.Tensor | None,
        learns_sample_weights: bool,
    ) -> BackwardResult:
        """Update the batch's rows, or hold or return their gradients. Ids are prepared afresh."""
        updates, batches = self.updates, self.batches
        batches.refresh()
        batch = batches.start_now(source) if isinstance(source, Ids) else source
        prepared = batch.prepared
        assert prepared is not None
        gradients = self._gradients(prepared, of_output, sample_weights)

        of_sample_weights = of_rows = None
        if sample_weights is not None and learns_sample_weights:
            of_sample_weights = torch.zeros_like(sample_weights)
            self._ops.weight_grad(self.buffers, prepared, gradients.of_output, of_sample_weights)
            if prepared.mean_factors is not None:
                of_sample_weights *= prepared.mean_factors
        if updates.optimizer is None:
            of_rows = sum_by_row(self.buffers, prepared, gradients, self._workspace)
        elif updates.accumulate == 1:
            self._update(prepared, gradients)
        else:
            updates.hold(sum_by_row(self.buffers, prepared, gradients, self._workspace))
        batches.release(batch)
        if updates.pending >= updates.accumulate:
            self.apply_held()
        return BackwardResult(of_sample_weights, of_rows)

    def apply_held(self) -> None:
        """Make one update from the gradients that accumulation has held."""
        held = self.updates.held
        if held is None:
            return
        self.batches.refresh()
        batch = self.batches.start_now(held.as_batch(self.buffers.layout))
        assert batch.prepared is not None
        self._update(batch.prepared, Gradients(held.values, batch.prepared.grad_offsets))
        self.batches.release(batch)
        self.updates.drop_held()

    def _gradients(
        self, prepared: Prepared, of_output: torch.Tensor, sample_weights: torch.Tensor | None
    ) -> Gradients:
        optimizer = self.updates.optimizer
        if optimizer is not None and optimizer.max_gradient is not None:
            of_output = of_output.clamp(-optimizer.max_gradient, optimizer.max_gradient)
        if not of_output.is_contiguous() or of_output.data_ptr() % ALIGNMENT_BYTES:
            of_output = of_output.clone(memory_format=torch.contiguous_format)
        factors = sample_weights
        if prepared.mean_factors is not None:
            factors = prepared.mean_factors if factors is None else factors * prepared.mean_factors
        if factors is not None:
            factors = factors.index_select(0, prepared.order)
        return Gradients(of_output, prepared.grad_offsets, factors)

    def _update(self, prepared: Prepared, gradients: Gradients) -> None:
        update = self.updates.next_update(self.buffers)
        self._ops.backward(self.buffers, prepared, gradients, update, self._workspace)

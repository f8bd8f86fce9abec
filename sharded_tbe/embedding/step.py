"""One step's path through the kernels: prefetch, forward, backward and update."""

from functools import partial
from typing import NamedTuple

import torch

from sharded_tbe.embedding.capturing import Capturing, cannot_capture
from sharded_tbe.embedding.gradients import RowGradients, sum_by_row
from sharded_tbe.embedding.inputs import Request
from sharded_tbe.embedding.updates import UpdateState
from sharded_tbe.kernels.batch import Ids
from sharded_tbe.kernels.buffers import Buffers, Workspace
from sharded_tbe.kernels.keymap.buffers import Entries
from sharded_tbe.kernels.launch import ALIGNMENT_BYTES
from sharded_tbe.kernels.layout import Layout
from sharded_tbe.kernels.lookup.backward import Gradients
from sharded_tbe.kernels.lookup.bounds import Faults
from sharded_tbe.kernels.lookup.runs import Prepared
from sharded_tbe.kernels.ops import ops_for
from sharded_tbe.storage.host import with_huge_pages
from sharded_tbe.storage.inflight import InFlight, InFlightBatches
from sharded_tbe.storage.replaying import Capturer
from sharded_tbe.storage.translator import Translator


class Backward(NamedTuple):
    """What the backward pass of one lookup works on."""

    batch: InFlight
    ids: Ids | None  # To prepare the batch afresh, should it be outdated.
    of_output: torch.Tensor
    sample_weights: torch.Tensor | None
    frozen: frozenset[int]  # The tables that `requires_grad_` has frozen.


class StepRunner:
    """Launches the kernels of each stage of a step. `Passes` says when."""

    def __init__(
        self,
        buffers: Buffers,
        batches: InFlightBatches,
        updates: UpdateState,
        output_dtype: torch.dtype,
        faults: Faults | None,
        capturing: Capturing,
        translator: Translator | None,
    ) -> None:
        self.buffers = buffers
        self.translator = translator
        if translator is not None:
            translator.keymap.before_renewal = partial(_drop_held_rows, updates, buffers.layout)
        self.capturing = capturing
        self._eager_batches = batches
        self._captured_batches = InFlightBatches(buffers, None, Capturer(), captured=True)
        self.updates = updates
        self._output_dtype = output_dtype
        self._faults = faults
        self._ops = ops_for(buffers.device)
        self._workspace = Workspace(buffers.device)

    @property
    def batches(self) -> InFlightBatches:
        """A capture must touch nothing that eager steps have left in flight."""
        return self._captured_batches if self.capturing.is_active() else self._eager_batches

    def prefetch(self, request: Request) -> None:
        identity = request.identity()
        if identity is None or identity in self.batches.prefetched:
            return
        if self.translator is None:
            self.batches.prefetch(request.ids, identity, request.given, request.ids)
        else:
            frozen = self.updates.frozen if request.may_insert else None
            self.translator.prefetch(request.ids, identity, request.given, frozen)

    def forward(
        self, request: Request, needs_backward: bool
    ) -> tuple[torch.Tensor, InFlight | None]:
        """The output, and the batch that `backward` needs if there is to be one."""
        batches, ids, translator = self.batches, request.ids, self.translator
        batches.refresh()
        if translator is not None:
            frozen = self.updates.frozen if needs_backward and request.may_insert else None
            ids, batch = translator.start(ids, request.identity(), frozen)
        else:
            batch = batches.take_prefetched(ids, request.identity()) if batches.prefetched else None
            if batch is not None:
                batches.arrive(batch)
            elif batches.cache is not None:
                batch = batches.start_now(ids)
        shape = ids.output_shape(self.buffers.layout)
        out = with_huge_pages(ids.indices.new_empty(shape, dtype=self._output_dtype))
        self._ops.forward(self.buffers, ids, request.sample_weights, out, self._faults)
        if needs_backward:
            # The sort comes after the forward kernel, so the GPU is busy while the host queues it.
            batch = batch or batches.start_now(ids)
            if translator is not None:
                batch.map_version = translator.keymap.version
            return out, batch
        if batch is not None:
            batches.release(batch)
        return out, None

    def is_outdated(self, batch: InFlight) -> bool:
        """Whether a backward pass must prepare the batch afresh, from the caller's ids."""
        if self.translator is not None and batch.map_version != self.translator.keymap.version:
            return True  # Some of its rows may have gone to other ids.
        return batch.prepared is None

    def ready(self, lookup: Backward) -> Backward:
        """`lookup` with its batch in flight, and its gradient clipped and aligned."""
        batches = self.batches
        if lookup.batch.is_captured != batches.captured:
            raise cannot_capture("half of a lookup", "capture its forward and its backward pass")
        batches.refresh()
        if self.is_outdated(lookup.batch):
            assert lookup.ids is not None
            batches.release(lookup.batch)
            lookup = lookup._replace(batch=self._start_again(lookup.ids))
        optimizer, of_output = self.updates.optimizer, lookup.of_output
        if optimizer is not None and optimizer.max_gradient is not None:
            of_output = of_output.clamp(-optimizer.max_gradient, optimizer.max_gradient)
        if not of_output.is_contiguous() or of_output.data_ptr() % ALIGNMENT_BYTES:
            of_output = of_output.clone(memory_format=torch.contiguous_format)
        return lookup if of_output is lookup.of_output else lookup._replace(of_output=of_output)

    def sample_weight_gradients(self, lookup: Backward) -> torch.Tensor:
        prepared = lookup.batch.prepared
        assert prepared is not None and lookup.sample_weights is not None
        gradients = torch.zeros_like(lookup.sample_weights)
        self._ops.weight_grad(self.buffers, prepared, lookup.of_output, gradients)
        if prepared.mean_factors is not None:
            gradients *= prepared.mean_factors
        return gradients

    def train(self, lookup: Backward) -> None:
        """Update the batch's rows, and release it."""
        if lookup.frozen:
            self.apply(self.row_gradients(lookup))
            return
        prepared = lookup.batch.prepared
        assert prepared is not None
        self._update(prepared, _gradients(prepared, lookup))
        self.batches.release(lookup.batch)

    def row_gradients(self, lookup: Backward) -> RowGradients:
        """Sum the gradients of the batch's rows, and release it."""
        prepared = lookup.batch.prepared
        assert prepared is not None
        sums = sum_by_row(self.buffers, prepared, _gradients(prepared, lookup), self._workspace)
        self.batches.release(lookup.batch)
        return sums.without(lookup.frozen, self.buffers.layout) if lookup.frozen else sums

    def apply(self, sums: RowGradients) -> None:
        """Make one update from summed gradients."""
        self.batches.refresh()
        batch = self.batches.start_now(sums.as_batch(self.buffers.layout))
        assert batch.prepared is not None
        self._update(batch.prepared, Gradients(sums.values, batch.prepared.grad_offsets))
        self.batches.release(batch)

    def _start_again(self, ids: Ids) -> InFlight:
        if self.translator is None:
            return self.batches.start_now(ids)
        keymap = self.translator.settle()
        batch = self.batches.start_now(keymap.find(ids))
        batch.map_version = keymap.version
        return batch

    def _update(self, prepared: Prepared, gradients: Gradients) -> None:
        update = self.updates.next_update(self.buffers)
        # A graph needs scratch memory of its own, since a larger batch would replace the module's.
        is_captured = self.capturing.is_active()
        workspace = Workspace(self.buffers.device) if is_captured else self._workspace
        self._ops.backward(self.buffers, prepared, gradients, update, workspace)


def _drop_held_rows(updates: UpdateState, layout: Layout, entries: Entries) -> None:
    """What accumulation holds for these rows belongs to the ids that are leaving them."""
    if updates.held is not None:
        for table, own in entries.by_table():
            keys = own.rows.long() + layout.tables[table].first_key
            updates.held = updates.held.without_keys(keys)


def _gradients(prepared: Prepared, lookup: Backward) -> Gradients:
    factors = lookup.sample_weights
    if prepared.mean_factors is not None:
        factors = prepared.mean_factors if factors is None else factors * prepared.mean_factors
    if factors is not None:
        factors = factors.index_select(0, prepared.order)
    return Gradients(lookup.of_output, prepared.grad_offsets, factors)

"""Decides when a lookup's gradient becomes an update: at once, or when its backward pass ends."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_tbe._util.compat.autograd import NO_PASS, PassEnd, backward_pass_id
from sharded_tbe.embedding.gradients import RowGradients
from sharded_tbe.embedding.guard import Guard
from sharded_tbe.embedding.inputs import Request
from sharded_tbe.embedding.step import Backward, StepRunner
from sharded_tbe.embedding.updates import UpdateState
from sharded_tbe.storage.inflight import InFlight

_UNSCALED = (
    "TableBatchedEmbedding is training under fp16 autocast without a grad_scaler. Its backward "
    "pass updates the tables, so a scaled loss would scale that update too. Pass "
    "grad_scaler=scaler to the module or to get_sharders; if you scale no loss, pass "
    "torch.amp.GradScaler(enabled=False)"
)
_REPLICATED = (
    "TableBatchedEmbedding is training on one of several ranks, and nothing keeps its tables equal "
    "to theirs: DDP and FSDP do not see a fused optimizer's gradients. Shard the tables with "
    "sharded_tbe.distributed.get_sharders and DistributedModelParallel. Ignore this if each rank "
    "is meant to have tables of its own"
)
_RECOMPUTED = (
    "activation checkpointing has repeated a lookup after the same backward pass had updated the "
    "tables, so it read other weights than the first time. Checkpoint all lookups of a "
    "TableBatchedEmbedding, or none"
)


class BackwardResult(NamedTuple):
    """The gradients that a backward pass hands to autograd."""

    of_sample_weights: torch.Tensor | None
    of_rows: RowGradients | None  # Only without a fused optimizer.


class Passes:
    """Follows autograd's passes through a module, which may each have several of its lookups.

    An update waits for the end of its pass if that pass counts towards `accumulate`, if it may yet
    overflow under a scaler, or if it repeats lookups for activation checkpointing.
    """

    def __init__(self, runner: StepRunner, updates: UpdateState, guard: Guard) -> None:
        self.runner = runner
        self.guard = guard
        self.updates = updates
        self._device_type = runner.buffers.device.type
        self._end = PassEnd()
        self._is_counted = False  # Whether the running pass is among `updates.pending`.
        # The lookups that wait for that end, each with an object that keeps its batch in flight.
        self._waiting: list[tuple[Backward, Any]] = []
        self._last_updating_pass = NO_PASS
        self._warned: set[str] = set()

    @property
    def delays_updates(self) -> bool:
        return self._end.is_awaited or self.updates.enabled_scaling is not None

    def forward(
        self, request: Request, needs_backward: bool, trains: bool
    ) -> tuple[torch.Tensor, InFlight | None]:
        if trains and self.updates.optimizer is not None:
            self._check_surroundings()
        return self.guard.run(self.runner.forward, request, needs_backward)

    def backward(
        self, lookup: Backward, owner: Any, trains: bool, learns_weights: bool
    ) -> BackwardResult:
        """The backward pass of one lookup. Call it through the guard."""
        runner, updates = self.runner, self.updates
        scaling = updates.enabled_scaling
        if scaling is not None:
            lookup = lookup._replace(of_output=scaling.unscaled(lookup.of_output))
        lookup = runner.ready(lookup)
        of_weights = runner.sample_weight_gradients(lookup) if learns_weights else None
        if scaling is not None and of_weights is not None:
            of_weights *= scaling.scaler.get_scale()  # Autograd goes on with scaled gradients.

        if not trains:
            runner.batches.release(lookup.batch)
        elif updates.optimizer is None:
            return BackwardResult(of_weights, runner.row_gradients(lookup))
        elif updates.accumulate > 1:
            self._await_end()
            updates.hold(runner.row_gradients(lookup), is_new_pass=not self._is_counted)
            self._is_counted = True
        elif self.delays_updates:
            self._await_end()
            self._waiting.append((lookup, owner))
        else:
            self._last_updating_pass = backward_pass_id()
            runner.train(lookup)
        return BackwardResult(of_weights, None)

    def apply_held(self) -> None:
        """Make one update from what accumulation has held. Call it through the guard."""
        updates = self.updates
        held = None if updates.overflowed else updates.held
        updates.drop_held()  # This comes first, so that an interruption applies nothing twice.
        if held is not None:
            self.runner.apply(held)

    def _await_end(self) -> None:
        if not self._end.is_awaited:
            self._waiting, self._is_counted = [], False  # A pass that failed may have left some.
            if (scaling := self.updates.enabled_scaling) is not None:
                scaling.join(self.runner.buffers.device)  # It then concludes before we end.
            self._end.await_with(lambda: self.guard.run(self._end_pass))

    @torch.no_grad()
    def _end_pass(self) -> None:
        updates, runner = self.updates, self.runner
        scaling = updates.enabled_scaling
        overflowed = scaling is not None and scaling.overflowed
        waiting, self._waiting = self._waiting, []
        for lookup, _ in waiting:
            if overflowed:
                runner.batches.release(lookup.batch)
            else:
                runner.train(runner.ready(lookup))
        if updates.pending:
            updates.overflowed |= overflowed
            if updates.pending >= updates.accumulate:
                self.apply_held()

    def _check_surroundings(self) -> None:
        """Warn of what would make a fused update wrong, and notice a lookup that is repeated."""
        updates, device = self.updates, self._device_type
        if (running_pass := backward_pass_id()) != NO_PASS:
            if running_pass == self._last_updating_pass:
                self._warn(_RECOMPUTED)
            # Reentrant checkpointing runs a pass within this one, which must not count as a pass.
            self._await_end()
        casts = torch.is_autocast_enabled(device)
        if casts and torch.get_autocast_dtype(device) == torch.float16 and updates.scaling is None:
            self._warn(_UNSCALED)
        if not updates.is_shard and dist.is_initialized() and dist.get_world_size() > 1:
            self._warn(_REPLICATED)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

"""How a module's gradients become updates, and how far its training has come."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from sharded_tbe._util.checks import check_count
from sharded_tbe._util.compat import is_capturing
from sharded_tbe.embedding.gradients import RowGradients
from sharded_tbe.embedding.live import LiveNumbers
from sharded_tbe.embedding.scaling import LossScaling
from sharded_tbe.errors import InvalidStateError, InvalidTypeError, InvalidValueError
from sharded_tbe.kernels.buffers import Buffers
from sharded_tbe.kernels.lookup.update import Number, Update
from sharded_tbe.optim import Optimizer
from sharded_tbe.sizing import MAX_ACCUMULATE


@dataclass
class UpdateState:
    """The part of a module that changes as it trains, apart from its rows.

    A module that is saved whole holds one of these, so a new field needs a default.
    """

    optimizer: Optimizer | None
    accumulate: int
    stochastic: bool  # Whether updated weights are rounded stochastically.
    step: int = 0  # The updates so far, until `live` takes over the count.
    pending: int = 0  # The backward passes whose gradients are in `held`.
    held: RowGradients | None = None
    summary: torch.Tensor | None = None  # See `Optimizer._summary`.
    # The numbers of the tables that `requires_grad_` has frozen, which keep their optimizer state.
    frozen: frozenset[int] = frozenset()
    scaling: LossScaling | None = None
    has_lost_scaler: bool = False  # Whether this is a copy of a state that had one.
    overflowed: bool = False  # Whether a scaled gradient in `held` was not finite.
    is_shard: bool = False  # Whether a sharder has built the module.
    live: LiveNumbers | None = None  # Set once a CUDA graph has captured an update.

    def __post_init__(self) -> None:
        optimizer = self.optimizer
        check_count("accumulate", self.accumulate, 1, MAX_ACCUMULATE)
        if optimizer is None and self.accumulate != 1:
            raise InvalidValueError(
                "accumulate needs a fused optimizer; without one, .grad accumulates"
            )
        is_complete = isinstance(optimizer, Optimizer) and hasattr(optimizer, "update")
        if optimizer is not None and not is_complete:
            raise InvalidTypeError(
                f"optimizer must be like sharded_tbe.optim.SGD(lr=0.01), or None, not {optimizer!r}"
            )

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the scaler would not follow the one that scales the loss.
        has_lost_scaler = self.has_lost_scaler or self.enabled_scaling is not None
        replaced = {"scaling": None, "has_lost_scaler": has_lost_scaler}
        return {**vars(self), **replaced, "step": self.read_step(), "live": None}

    def read_step(self) -> int:
        return self.step if self.live is None else self.live.read_step()

    def set_step(self, step: int) -> None:
        self.step, self.summary = step, None
        if self.live is not None:
            self.live.set_step(step)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        if type(optimizer) is not type(self.optimizer):
            raise InvalidValueError(
                f"{optimizer!r} cannot replace {self.optimizer!r}: its class differs"
            )
        if self.live is not None and optimizer != self.optimizer:
            assert self.optimizer is not None
            if replace(optimizer, lr=self.optimizer.lr) != self.optimizer:
                raise InvalidStateError(
                    f"{optimizer!r} cannot replace {self.optimizer!r}: a CUDA graph has captured "
                    "that one, and can follow only its learning rate"
                )
            if torch.cuda.is_initialized() and is_capturing():
                raise InvalidStateError(
                    "a learning rate that is set during a capture would be set again by every "
                    "replay: set it between replays"
                )
            self.live.set_rate(optimizer.lr)
        self.optimizer = optimizer

    def leave_device(self) -> None:
        """Count on the host again, as the memory that graphs have captured is being replaced."""
        self.step, self.live = self.read_step(), None

    @property
    def enabled_scaling(self) -> LossScaling | None:
        scaling = self.scaling
        return scaling if scaling is not None and scaling.scaler.is_enabled() else None

    def next_update(self, buffers: Buffers) -> Update:
        """Count one more step, and return what the kernels need for it."""
        optimizer = self.optimizer
        assert optimizer is not None
        step: int | torch.Tensor
        if self.live is None:
            step = self.step = self.step + 1
            hyperparameters: tuple[Number, ...] = optimizer._arguments(step)
            self.summary = summary = optimizer._summary(step, buffers.per_row_states, self.summary)
        else:
            step, hyperparameters = self.live.advance(optimizer)
            # A summary that matters is never captured, so any valid one will do.
            summary = optimizer._summary(1, buffers.per_row_states, self.live.one)
        return Update(type(optimizer).update, hyperparameters, summary, step, self.stochastic)

    def hold(self, gradients: RowGradients) -> None:
        self.held = gradients if self.held is None else self.held.plus(gradients)
        self.pending += 1

    def drop_held(self) -> None:
        self.held, self.pending, self.overflowed = None, 0, False

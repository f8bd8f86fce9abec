"""How a module's gradients become updates, and how far its training has come."""

from dataclasses import dataclass
from typing import Any

import torch

from sharded_tbe._util.checks import check_count
from sharded_tbe.embedding.gradients import RowGradients
from sharded_tbe.embedding.scaling import LossScaling
from sharded_tbe.errors import InvalidTypeError, InvalidValueError
from sharded_tbe.kernels.buffers import Buffers
from sharded_tbe.kernels.lookup.update import Update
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
    step: int = 0  # The updates so far.
    pending: int = 0  # The backward passes whose gradients are in `held`.
    held: RowGradients | None = None
    summary: torch.Tensor | None = None  # See `Optimizer._summary`.
    # The numbers of the tables that `requires_grad_` has frozen, which keep their optimizer state.
    frozen: frozenset[int] = frozenset()
    scaling: LossScaling | None = None
    has_lost_scaler: bool = False  # Whether this is a copy of a state that had one.
    overflowed: bool = False  # Whether a scaled gradient in `held` was not finite.
    is_shard: bool = False  # Whether a sharder has built the module.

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
        return {**vars(self), "scaling": None, "has_lost_scaler": has_lost_scaler}

    @property
    def enabled_scaling(self) -> LossScaling | None:
        scaling = self.scaling
        return scaling if scaling is not None and scaling.scaler.is_enabled() else None

    def next_update(self, buffers: Buffers) -> Update:
        """Count one more step, and return what the kernels need for it."""
        optimizer = self.optimizer
        assert optimizer is not None
        self.step += 1
        self.summary = optimizer._summary(self.step, buffers.per_row_states, self.summary)
        return Update(
            function=type(optimizer).update,
            hyperparameters=optimizer._arguments(self.step),
            summary=self.summary,
            step=self.step,
            stochastic_rounding=self.stochastic,
        )

    def hold(self, gradients: RowGradients) -> None:
        self.held = gradients if self.held is None else self.held.plus(gradients)
        self.pending += 1

    def drop_held(self) -> None:
        self.held, self.pending, self.overflowed = None, 0, False

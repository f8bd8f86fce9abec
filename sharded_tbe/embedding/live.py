"""The step count and the learning rate on the device, where a replayed CUDA graph can read them."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from sharded_tbe.errors import InvalidStateError
from sharded_tbe.kernels.lookup.update import Number
from sharded_tbe.optim import Optimizer


class LiveNumbers:
    """A module's step and rate from its first capture on. Eager steps then use them too.

    A write during a capture would be replayed instead of run, so the memory cannot be given its
    first values then. It is allocated with the module and holds only what has changed since
    `start`; the values at `start` are constants of each graph.
    """

    def __init__(self, device: torch.device) -> None:
        self._added_steps = torch.zeros((), dtype=torch.float64, device=device)
        self._new_rate = torch.full_like(self._added_steps, math.nan)
        self._first_step, self._first_rate = 0, 0.0
        self.one = torch.ones(1, dtype=torch.float32, device=device)

    def start(self, step: int, optimizer: Optimizer) -> None:
        """Go on from this step and rate, if `optimizer.numbers` can be worked out on the device."""
        # A tensor on the meta device has no value, so any use of one on the host fails here.
        unknown = torch.empty((), dtype=torch.float64, device="meta")
        try:
            _hyperparameters(optimizer, unknown, unknown)
        except (RuntimeError, TypeError) as error:
            raise InvalidStateError(
                f"{type(optimizer).__name__} cannot be captured in a CUDA graph: its `numbers` "
                f"then gets `step` and `self.lr` as tensors, and must keep to arithmetic ({error})"
            ) from error
        self._first_step, self._first_rate = step, optimizer.lr

    def read_step(self) -> int:
        """This waits for the device."""
        return self._first_step + int(self._added_steps)

    def set_step(self, step: int) -> None:
        self._added_steps.fill_(step - self._first_step)

    def set_rate(self, rate: float) -> None:
        self._new_rate.fill_(rate)

    def advance(self, optimizer: Optimizer) -> tuple[Tensor, tuple[Number, ...]]:
        """Count one more step. Returns it, and the optimizer's hyperparameters for it."""
        step = self._added_steps.add_(1) + self._first_step
        rate = self._new_rate.nan_to_num(self._first_rate)
        return step, _hyperparameters(optimizer, step, rate)


def _hyperparameters(optimizer: Optimizer, step: Any, rate: Tensor) -> tuple[Number, ...]:
    """Those that depend on the step or the rate are fp64 tensors, and the others floats."""
    with_live_rate = copy.copy(optimizer)
    object.__setattr__(with_live_rate, "lr", rate)  # The class is frozen.
    return tuple(
        value.double() if isinstance(value, Tensor) else float(value)
        for value in with_live_rate._values(step)
    )

"""Works with a `torch.amp.GradScaler`, which cannot see the gradients of a fused optimizer."""

import weakref
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from sharded_tbe._util.compat.autograd import PassEnd
from sharded_tbe._util.devices import on_device
from sharded_tbe._util.ranks import on_any_rank
from sharded_tbe.errors import InvalidTypeError

_BY_SCALER: "weakref.WeakValueDictionary[int, LossScaling]" = weakref.WeakValueDictionary()


class LossScaling:
    """Unscales gradients, and finds out at the end of a backward pass whether any overflowed.

    All modules with one scaler share one of these, so they skip the same steps.
    """

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self.scaler = scaler
        self.overflowed = False  # In the last backward pass that has ended.
        # Under sharders, the ranks whose tables must agree. Each must `join` the same passes.
        self.group: dist.ProcessGroup | None = None
        self._end = PassEnd()
        self._device = torch.device("cpu")
        self._are_finite: list[torch.Tensor] = []
        # To the scaler these are two more optimizers, one of which has an infinite gradient.
        self._reports: dict[bool, Any] = {False: SimpleNamespace(), True: SimpleNamespace()}

    @staticmethod
    def of(scaler: Any) -> "LossScaling":
        if not isinstance(scaler, torch.amp.GradScaler):
            raise InvalidTypeError(f"grad_scaler must be a torch.amp.GradScaler, not {scaler!r}")
        return _BY_SCALER.setdefault(id(scaler), LossScaling(scaler))

    def join(self, device: torch.device) -> None:
        """Take part in the backward pass that is running."""
        if not self._end.is_awaited:
            self._device, self._are_finite = device, []
            self._end.await_with(self._conclude)

    def unscaled(self, gradient: torch.Tensor) -> torch.Tensor:
        self.join(gradient.device)
        unscaled = gradient.float() / self.scaler.get_scale()
        self._are_finite.append(unscaled.isfinite().all())
        return unscaled

    def _conclude(self) -> None:
        self.overflowed = not all(self._are_finite)
        if self.group is not None:
            with on_device(self._device):
                self.overflowed = on_any_rank(self.overflowed, self.group)
        parameter, report = torch.zeros(1, device=self._device), self._reports[self.overflowed]
        parameter.grad = torch.full_like(parameter, torch.inf if self.overflowed else 0)
        report.param_groups = [{"params": [parameter]}]
        # The scaler refuses the same report again before its `update`, and does not need it.
        with suppress(RuntimeError):
            self.scaler.unscale_(report)

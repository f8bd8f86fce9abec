"""Decides what of a module may go into the caller's own CUDA graph.

A replay repeats kernels and nothing else. So whatever needs the host in every step is refused.
"""

import traceback

import torch

from sharded_tbe._util.compat import is_capturing
from sharded_tbe.embedding.live import LiveNumbers
from sharded_tbe.embedding.updates import UpdateState
from sharded_tbe.errors import InvalidStateError


def cannot_capture(what: str, advice: str) -> InvalidStateError:
    return InvalidStateError(f"{what} cannot be captured in a CUDA graph: {advice}")


class Capturing:
    """One module's view of the caller's captures."""

    def __init__(self, updates: UpdateState, device: torch.device) -> None:
        self._updates = updates
        self._on_gpu = device.type == "cuda"
        self._live = LiveNumbers(device)

    def is_active(self) -> bool:
        return self._on_gpu and is_capturing()

    def begin_training(self) -> None:
        """Before a captured lookup that trains, move the step count and the rate to the device."""
        updates, optimizer = self._updates, self._updates.optimizer
        counts_rows = "the host has to count the rows of its gradients"
        if optimizer is None:
            raise cannot_capture("training with optimizer=None", counts_rows)
        if updates.accumulate > 1:
            raise cannot_capture(f"accumulate={updates.accumulate}", counts_rows)
        if updates.frozen:
            raise cannot_capture("a table frozen by requires_grad_", "use Table(frozen=True)")
        if updates.enabled_scaling is not None:
            raise cannot_capture("a grad_scaler", "the host decides whether to skip each step")
        if optimizer._needs_summary:
            raise cannot_capture(repr(optimizer), "the host decides when to read all of its state")
        if _is_in_make_graphed_callables():
            raise InvalidStateError(
                "make_graphed_callables would never train the tables, as they are no parameters: "
                "give it only the model above them, or capture the step with torch.cuda.graph"
            )
        if updates.live is None:
            self._live.start(updates.step, optimizer)
            updates.live = self._live


def _is_in_make_graphed_callables() -> bool:
    code = torch.cuda.make_graphed_callables.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))

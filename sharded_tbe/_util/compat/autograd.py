"""What only torch's private names tell: the passes that are running, and a call that freezes."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

NO_PASS = -1
# The id of the backward pass that this thread is running, or NO_PASS.
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the preparations for `torch.func` while that is not in use."""
    native = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    is_transformed = torch._C._are_functorch_transforms_active
    return lambda *args: function.apply(*args) if is_transformed() else native(*args)


def will_run(node: Any) -> bool:
    """Whether this backward pass reaches `node`. `autograd.grad` and `inputs=` leave some out."""
    return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]


def saved_tensors_are_hooked() -> bool:
    """Whether this forward pass is under activation checkpointing, or another such hook."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # type: ignore[attr-defined]


def is_under_ddp() -> bool:
    """Whether the forward pass of a `DistributedDataParallel` is running."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """Have the running backward pass call this as it ends. One that fails drops it uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class PassEnd:
    """Calls a function once, when the backward pass that is running has ended."""

    def __init__(self) -> None:
        # The engine owns the callback, so a pass that fails takes its callback with it.
        self._callback: weakref.ref[Callable[[], None]] | None = None

    @property
    def is_awaited(self) -> bool:
        return self._callback is not None and self._callback() is not None

    def await_with(self, function: Callable[[], None]) -> None:
        def callback() -> None:
            self._callback = None
            function()

        self._callback = weakref.ref(callback)
        at_end_of_pass(callback)


def requires_grad_being_set() -> bool | None:
    """The argument of the `nn.Module.requires_grad_` that has called us, if one has.

    That method goes through parameters, and tells a child module nothing. A child sees it only as
    a walk over its `named_modules`.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is torch.nn.Module.requires_grad_.__code__:
            return bool(frame.f_locals["requires_grad"])
        frame = frame.f_back
    return None

"""Runs a function of tensors from a CUDA graph, once it has run a few times as it is."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from operator import is_not
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from sharded_tbe.storage.capture import Graph, capture

T = TypeVar("T")

# The first call compiles kernels and creates state. The second may still differ from later ones.
WARM_UP_CALLS = 2
# Each graph keeps its own memory. A model that branches has countless sets of gradients.
MAX_GRAPHS = 8


class _Captured(NamedTuple):
    """A graph, and the tensors that it reads."""

    graph: Graph
    inputs: tuple[Tensor | None, ...]


class Replayed(Generic[T]):
    """`function`, with a graph for each set of shapes that recurs.

    A graph keeps the tensors that it was captured with, and later ones are copied into those. The
    tensors of a result last until the next call. If a capture fails, or `obstacle` gives a reason
    against it, `on_failure` gets the reason and nothing more is captured.
    """

    def __init__(
        self,
        function: Callable[..., T],
        on_failure: Callable[[str], None],
        obstacle: Callable[[], str | None],
    ) -> None:
        self._obstacle = obstacle
        self._function = function
        self._on_failure = on_failure
        self._has_failed = False
        self._calls: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, _Captured] = {}

    def __call__(self, *inputs: Tensor | None) -> T:
        shapes = tuple([None if each is None else each.shape for each in inputs])
        if shapes not in self._captured and not self._has_failed:
            self._calls[shapes] += 1
            if self._calls[shapes] > WARM_UP_CALLS:
                self._capture(shapes, inputs)
        if (captured := self._captured.get(shapes)) is None:
            return self._function(*inputs)
        pairs = [pair for pair in zip(captured.inputs, inputs, strict=True) if is_not(*pair)]
        if pairs:
            # Each call of torch lets another thread take Python's lock, so this makes only one.
            kept, given = zip(*pairs, strict=True)
            torch._foreach_copy_(kept, given)
        return captured.graph.replay()

    def _capture(self, shapes: Hashable, inputs: tuple[Tensor | None, ...]) -> None:
        def work() -> T:
            with _waiting_forbidden():
                return self._function(*inputs)

        if len(self._captured) == MAX_GRAPHS:
            return self._give_up(f"its inputs come in more than {MAX_GRAPHS} sets of shapes")
        if reason := self._obstacle():
            return self._give_up(reason)
        # A graph has a pool of its own, and cannot use what the warm-up has left in torch's cache.
        torch.cuda.empty_cache()
        try:
            self._captured[shapes] = _Captured(capture(work), inputs)
        except Exception as error:  # An error that is not the capture's comes again, eagerly.
            cause, _, _ = str(error).strip().partition("\n")
            self._give_up(cause)

    def _give_up(self, reason: str) -> None:
        self._has_failed = True
        self._on_failure(reason)


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """Have torch refuse to wait for the device, with a clearer error than CUDA would give."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)

"""The streams on which batches are prepared and rows are moved, and the order among them."""

import weakref
from typing import Any

import torch

from sharded_tbe._util.compat import current_stream_handle
from sharded_tbe.storage.capture import outside_captures

_HIGH_PRIORITY = -1


class Streams:
    """A module's three streams. This class is the CPU's, where everything happens at once."""

    model: Any = None  # The stream on which the last forward or backward pass ran.
    prepare: Any = None  # Sorts batches, and decides which rows move.
    copy: Any = None  # Moves them.

    def current(self) -> Any:
        return None

    def use(self, stream: Any) -> None:
        """Make `stream` the current one."""

    def mark(self, stream: Any, name: int | None = None) -> Any:
        """An event for what `stream` holds now. It lasts until its `name` is marked again."""

    def wait(self, stream: Any, event: Any) -> None:
        """Hold back what `stream` gets from now on, until `event`."""

    def order(self, first: Any, then: Any) -> None:
        """Hold back what `then` gets from now on, until `first` has run what it holds now."""
        self.wait(then, self.mark(first))

    def follow(self) -> None:
        """Take the current stream as the model's."""

    def synchronize(self) -> None:
        """Wait on the host for all three."""

    def leave_side_streams(self) -> None:
        """Go back to the model's stream, if an interruption has left a side stream current."""
        if self.current() in (self.prepare, self.copy):
            self.use(self.model)


class CudaStreams(Streams):
    """The streams on a GPU. One batch can be sorted while another's rows move."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._by_handle: dict[int, torch.cuda.Stream] = {}
        self.model = self.current()
        self.prepare = torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
        self.copy = torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
        self._events: dict[int | None, torch.cuda.Event] = {}
        # Buffers belong to the model's stream, and must not be reused while the others still run.
        for stream in (self.prepare, self.copy):
            weakref.finalize(self, outside_captures, stream.synchronize).atexit = False

    def current(self) -> Any:
        # Torch makes a new object in each call, which takes longer than a launch.
        handle = current_stream_handle(self._index)
        if handle not in self._by_handle:
            self._by_handle[handle] = torch.cuda.current_stream(self._index)
        return self._by_handle[handle]

    def use(self, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def mark(self, stream: Any, name: int | None = None) -> Any:
        if name not in self._events:
            self._events[name] = torch.cuda.Event()
        self._events[name].record(stream)
        return self._events[name]

    def wait(self, stream: Any, event: Any) -> None:
        event.wait(stream)

    def follow(self) -> None:
        if current_stream_handle(self._index) != self.model.cuda_stream:
            current = self.current()
            self.order(self.model, current)
            self.model = current

    def synchronize(self) -> None:
        for stream in (self.model, self.prepare, self.copy):
            stream.synchronize()

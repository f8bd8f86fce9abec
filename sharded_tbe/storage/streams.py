"""The streams on which batches are prepared and rows are moved, and the order among them."""

import weakref
from typing import Any

import torch


class Streams:
    """On the CPU everything happens at once, and these do nothing."""

    compute: Any = None  # where the last forward or backward ran
    prepare: Any = None
    copy: Any = None

    def current(self) -> Any:
        return None

    def use(self, stream: Any) -> None:
        """Make `stream` the current one."""

    def mark(self, stream: Any, name: int = -1) -> Any:
        """An event for what `stream` holds now. It lasts until its `name` is marked again."""

    def wait(self, stream: Any, event: Any) -> None:
        """Hold back what `stream` gets from now on, until `event`."""

    def order(self, first: Any, then: Any) -> None:
        self.wait(then, self.mark(first))

    def follow(self) -> None:
        """Take the current stream as the model's."""

    def synchronize(self) -> None:
        """Wait on the host for all three."""


class CudaStreams(Streams):
    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self.compute = self.current()
        # Two, so that the next batch is sorted while this one's rows cross PCIe.
        self.prepare, self.copy = (torch.cuda.Stream(device, priority=-1) for _ in range(2))
        self.events: dict[int, torch.cuda.Event] = {}
        # Buffers belong to the model's stream, and must not be reused while these still run.
        for stream in (self.prepare, self.copy):
            weakref.finalize(self, stream.synchronize).atexit = False

    def current(self) -> Any:
        return torch.cuda.current_stream(self.index)

    def use(self, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def mark(self, stream: Any, name: int = -1) -> Any:
        if name not in self.events:
            self.events[name] = torch.cuda.Event()
        self.events[name].record(stream)
        return self.events[name]

    def wait(self, stream: Any, event: Any) -> None:
        event.wait(stream)

    def follow(self) -> None:
        if torch._C._cuda_getCurrentRawStream(self.index) != self.compute.cuda_stream:
            self.order(self.compute, current := self.current())
            self.compute = current

    def synchronize(self) -> None:
        for stream in (self.compute, self.prepare, self.copy):
            stream.synchronize()

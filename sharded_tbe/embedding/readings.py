"""Reads counters from the device without stalling a step."""

from typing import Any

import torch


class Reading:
    """A copy of device counters, on its way to the host behind the work queued on `stream`."""

    def __init__(self, counters: torch.Tensor, stream: Any) -> None:
        self.values = torch.empty_like(counters, device="cpu", pin_memory=counters.is_cuda)
        self._copied = None
        with torch.cuda.stream(stream):
            self.values.copy_(counters, non_blocking=True)
            if counters.is_cuda:
                self._copied = stream.record_event()

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()

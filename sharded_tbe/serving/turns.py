"""Orders the work of several threads and CUDA streams on one lookup."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sharded_tbe._util.compat import current_device_index, current_stream_handle

T = TypeVar("T")


class Turns:
    """Runs each caller's work after all earlier work, on the host and on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._lock = threading.RLock()
        self._index = device.index
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[..., T], *args: Any) -> T:
        with self._lock:
            if self._stream is None:
                return work(*args)
            if current_stream_handle(self._index) != self._stream.cuda_stream:
                stream = torch.cuda.current_stream(self._index)
                stream.wait_stream(self._stream)
                self._stream = stream
            if current_device_index() == self._index:
                return work(*args)
            with torch.cuda.device(self._index):
                return work(*args)

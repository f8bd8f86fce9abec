"""`torch.sort`, replayed from a CUDA graph for the sizes that keep coming.

The sort is fourteen launches, and a third of a step's time on the host. A graph needs fixed
buffers, so sizes are rounded up by at most a sixteenth and the rest is padded.
"""

import os
from collections import Counter
from typing import Any, NamedTuple

import torch

_SEEN_BEFORE_CAPTURE = 3
_MOST_GRAPHS = 6
_SIZES = range(1 << 13, 1 << 22)  # below, it is one launch; above, the host is not what counts


class _Graph(NamedTuple):
    graph: Any
    keys: torch.Tensor
    result: tuple[torch.Tensor, torch.Tensor]


class Sorter:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # A capture takes its memory from torch's caching allocator.
        self.captures = device.type == "cuda" and "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
        self.graphs: dict[tuple[int, int], _Graph] = {}  # by stream and size
        self.seen: Counter[tuple[int, int]] = Counter()
        self.lent: _Graph | None = None

    def buffer(self, count: int) -> torch.Tensor:
        """Room for at least `count` keys. Fill all of it, the rest with the largest key."""
        if self.captures and count in _SIZES:
            unit = 1 << count.bit_length() - 5
            name = torch._C._cuda_getCurrentRawStream(self.device.index), -(-count // unit) * unit
            if name not in self.graphs and len(self.graphs) < _MOST_GRAPHS:
                self.seen[name] += 1
                if self.seen[name] > _SEEN_BEFORE_CAPTURE:
                    self.graphs[name] = self._capture(name[1])
            self.lent = self.graphs.get(name)
            if self.lent is not None:
                return self.lent.keys
        return torch.empty(count, dtype=self.dtype, device=self.device)

    def sort(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys in stable order, and their positions. Both last until the stream's next sort."""
        if self.lent is None or keys is not self.lent.keys:
            return keys.sort(stable=True)
        self.lent.graph.replay()
        return self.lent.result

    @torch.inference_mode(False)
    def _capture(self, size: int) -> _Graph:
        keys = torch.empty(size, dtype=self.dtype, device=self.device)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        current = torch.cuda.current_stream()
        default = current == torch.cuda.default_stream()  # which cannot be captured
        with torch.cuda.stream(torch.cuda.Stream() if default else current):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = keys.sort(stable=True)
            finally:
                graph.capture_end()
        return _Graph(graph, keys, result)

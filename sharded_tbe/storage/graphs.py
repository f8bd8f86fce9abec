"""`torch.sort` and the cache's work on its result, replayed from CUDA graphs for recurring sizes.

Each is over a dozen launches, which would be most of a step's time on the host. A graph needs
fixed buffers, so it serves a narrow range of sizes and the rest is padded.
"""

import gc
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

_SEEN_BEFORE_CAPTURE = 3
_MOST_SIZES, _IDLE_SORTS = 4, 256  # One more replaces a size that has been idle so long.
_SIZES = range(1 << 10, 1 << 22)  # above, the host is not what counts

T = TypeVar("T")


class _Graph(NamedTuple):
    graph: Any
    result: Any

    def replay(self) -> Any:
        self.graph.replay()
        return self.result


@dataclass(eq=False)
class _Size:
    serves: int  # the stream
    counts: range
    keys: torch.Tensor
    stream: Any  # on which its graphs are captured
    sort: _Graph
    then: _Graph | None = None
    used: int = 0  # the last sort that it served


class Sorter:
    def __init__(self, device: torch.device, dtype: torch.dtype, checked: bool) -> None:
        self.device, self.dtype = device, dtype
        # A capture takes its memory from torch's caching allocator, and cannot wait for a check.
        caching = "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
        self.captures = device.type == "cuda" and caching and not checked
        self.sizes: list[_Size] = []
        self.seen: Counter[tuple[int, int]] = Counter()  # by stream and rounded size
        self.lent: _Size | None = None
        self.sorts = 0

    def buffer(self, count: int) -> torch.Tensor:
        """Room for at least `count` keys. Fill all of it, the rest with the largest key."""
        self.lent = None
        if self.captures and count in _SIZES:
            self.lent = self.size_for(torch._C._cuda_getCurrentRawStream(self.device.index), count)
        if self.lent is None:
            return torch.empty(count, dtype=self.dtype, device=self.device)
        return self.lent.keys

    def sort(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys in stable order, and their positions. Both last until the stream's next sort."""
        if self.lent is None or keys is not self.lent.keys:
            self.lent = None
            return keys.sort(stable=True)
        return self.lent.sort.replay()  # type: ignore[no-any-return]

    def then(self, work: Callable[[torch.Tensor], T], keys: torch.Tensor) -> T:
        """`work(keys)` for the keys just sorted, perhaps padded. It must be the same work every
        time, and its result too lasts until the stream's next sort."""
        size = self.lent
        if size is None:
            return work(keys)
        if size.then is None:
            pool = size.sort.graph.pool()
            size.then = _capture(partial(work, size.sort.result[0]), size.stream, pool)
        return size.then.replay()  # type: ignore[no-any-return]

    def size_for(self, serves: int, count: int) -> _Size | None:
        """A larger size replaces those that it can serve, so counts that vary end up with one."""
        self.sorts += 1
        for size in self.sizes:
            if size.serves == serves and count in size.counts:
                size.used = self.sorts
                return size
        dropped = count.bit_length() - 5
        self.seen[name := (serves, count >> dropped << dropped)] += 1
        if self.seen[name] <= _SEEN_BEFORE_CAPTURE:
            return None
        counts = range(count * 3 // 4, count + count // 32)
        kept = [s for s in self.sizes if s.serves != serves or s.counts[-1] not in counts]
        if len(kept) == _MOST_SIZES:
            kept = [s for s in kept if self.sorts - s.used < _IDLE_SORTS]
        if len(kept) == _MOST_SIZES:
            return None
        size = self.new_size(serves, counts)
        self.sizes, size.used = [*kept, size], self.sorts
        return size

    @torch.inference_mode(False)
    def new_size(self, serves: int, counts: range) -> _Size:
        keys = torch.empty(counts.stop, dtype=self.dtype, device=self.device)
        stream = torch.cuda.current_stream()
        if stream == torch.cuda.default_stream():  # which cannot be captured
            stream = torch.cuda.Stream()
        sort = _capture(partial(keys.sort, stable=True), stream, None)
        return _Size(serves, counts, keys, stream, sort)


@torch.inference_mode(False)
def _capture(work: Callable[[], Any], stream: Any, pool: Any) -> _Graph:
    # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), ExitStack() as end:
        if gc.isenabled():  # Collecting a module waits for the device, which breaks a capture.
            gc.disable()
            end.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        end.callback(graph.capture_end)
        return _Graph(graph, work())
